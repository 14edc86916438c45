//! A job's recorder: how it is set up, and what it means for each step.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use repro_cache::{Lease, Node};
use repro_envs::{APT_HOST, APT_LISTS, CA_BUNDLE, Environment, Fittings, Gateway};
use repro_model::{LayerId, Level, StepPins};
use repro_recorder::{Archives, Attached, Authority, Doors, Fault, Recorder, Settings};
use repro_sandbox::{GATEWAY, Sandbox};

use super::effects::Effects;
use super::installed::Changes;
use super::step_pins::why_unpinned;
use super::{Job, Purpose, Request};
use crate::pinning::{StepPinning, StepWitness};
use crate::recorded::Repeat;
use crate::{Error, Result};

/// Gives the environment its lists. Returns the recorder, and the files that lead to it.
pub fn prepare<'a>(
    request: &Request,
    lease: &'a Lease<'a>,
    environment: &mut Environment,
    purpose: Purpose,
    pinning: &StepPinning,
    witness: &Arc<StepWitness>,
) -> Result<(Option<Recorder<'a>>, Fittings)> {
    let mut pins = pinning.pins();
    let (options, policy) = (request.runner.options, &request.runner.options.pins.policy);
    crate::network::mirrors::lead_clients(request, environment);
    if options.network.is_hosts {
        environment.add_lists(None)?;
        return Ok((None, environment.fittings(None)?));
    }
    if request.repeat.is_none() {
        environment.add_lists(Some(&pins.apt_in(None)))?;
    }
    let archives = Archives { host: APT_HOST.into(), mirrors: environment.mirrors()? };
    // The tape has all that a replay may fetch.
    let is_replay = request.repeat.is_some_and(Repeat::is_replay);
    if is_replay {
        pins = StepPins::default();
    }
    let is_unpinned = why_unpinned(request, purpose).is_some();
    let as_of = if is_unpinned { policy.as_of } else { options.pins.as_of() };
    let settings = Settings {
        hosts: options.network.hosts.clone(),
        allow_writes: options.network.allow_writes,
        offline: policy.offline,
        locked: policy.locked && !is_unpinned,
        refresh: options.pins.is_updating(),
        as_of: as_of.and_then(|day| format!("{day}T23:59:59Z").parse().ok()),
        tape: request.repeat.map(|repeat| repeat.of.inputs.exchanges.clone()),
        pins,
        unpinned_steps: pinning.probed_steps(),
        witness: (!is_replay).then(|| Arc::clone(witness) as _),
        archives,
        mirrors: crate::network::mirrors::for_steps(&options.sources.indexes),
    };
    let recorder = Recorder::new(lease, settings, Authority::of_store(lease)?, GATEWAY)?;
    environment.lists.iter().try_for_each(|lists| serve_lists(&recorder, lease, *lists))?;
    let fittings = environment.fittings(Some(gateway(&recorder)))?;
    Ok((Some(recorder), fittings))
}

pub fn gateway<'r>(recorder: &'r Recorder) -> Gateway<'r> {
    Gateway { address: GATEWAY, authority: recorder.certificate() }
}

pub fn serve_lists(recorder: &Recorder, lease: &Lease, lists: LayerId) -> Result<()> {
    recorder.add_lists(lease.store().read_tree(lists.0)?.entries().iter().filter_map(|entry| {
        let Node::File { digest, size, .. } = entry.node else { return None };
        Some((entry.path.strip_prefix(APT_LISTS).ok().and_then(Path::to_str)?.into(), (digest, size)))
    }));
    Ok(())
}

/// Lets the recorder serve a sandbox that has just started.
pub fn attach(recorder: Option<&Recorder>, sandbox: &mut Sandbox) -> Result<Option<Attached>> {
    let Some((recorder, gateway)) = recorder.zip(sandbox.gateway.take()) else { return Ok(None) };
    let repro_sandbox::Gateway { names, listeners, destinations } = gateway;
    Ok(Some(recorder.attach(Doors {
        names,
        listeners,
        destination: Arc::new(move |peer| destinations.take(peer)),
    })?))
}

impl Job<'_> {
    /// If a step rebuilt the list of CAs, that has the authority of the store that it ran in, and needs ours.
    pub(super) fn trust_recorder(&self) -> std::io::Result<()> {
        let files = self.machine.sandbox.files();
        if let (Ok(listed), Some(recorder)) = (files.read(CA_BUNDLE.as_ref(), 16 << 20), self.recorder)
            && self.environment.image.is_none()
            && memchr::memmem::find(&listed, recorder.certificate().as_bytes()).is_none()
        {
            files.write(CA_BUNDLE.as_ref(), &[&listed, recorder.certificate().as_bytes()].concat())?;
        }
        Ok(())
    }

    /// Call it after each start of the sandbox.
    pub(super) fn attach_recorder(&mut self) -> Result<()> {
        self.machine.attached =
            attach(self.recorder, &mut self.machine.sandbox)?.or(self.machine.attached.take());
        self.pinning.witness.watch_sandbox(self.machine.sandbox.processes()?);
        // As on GitHub, a container's steps have no Docker.
        self.machine.sandbox.desk.take_if(|_| self.request.container.is_some());
        Ok(())
    }

    /// Has the recorder work out what has been installed since then.
    pub(super) fn note_installed(&self, since: SystemTime) {
        let Some(recorder) = self.recorder.filter(|_| !self.request.repeat.is_some_and(Repeat::is_replay))
        else {
            return;
        };
        recorder.end_step(&Changes {
            files: self.machine.sandbox.files(),
            folders: self
                .machine
                .folders()
                .map(|bind| bind.source.clone())
                .chain([self.machine.upper().into()])
                .collect(),
            layers: &self.environment.layers,
            image: self.environment.image.as_ref().map(|(_, view)| (view, self.lease.store())),
            since,
        });
    }

    /// After a step that began at `since`: tells of refusals, and judges what it installed.
    pub(super) fn settle_network(
        &mut self,
        effects: &mut Effects,
        since: SystemTime,
        has_failed: bool,
    ) -> Result<()> {
        let Some(recorder) = self.recorder else { return Ok(()) };
        self.note_installed(since);
        for notice in recorder.take_notices() {
            effects.annotate(Level::Warning, &notice, None, &mut self.log)?;
        }
        self.note_origin_use();
        match recorder.take_fault() {
            Some(Fault::Undated(index)) => {
                let cause =
                    format!("{} does not say when its packages were released", self.log.masker.mask(&index));
                Err(repro_envs::Error::Undated(cause).into())
            }
            Some(Fault::Store(error)) => Err(error.into()),
            Some(Fault::Moved { url, name, expected, found }) => {
                let message =
                    format!("{url} has changed since it was pinned: expected {expected}, got {found}");
                Err(Error::Moved { message: self.log.masker.mask(&message), name })
            }
            None => self.judge_pins(recorder, effects.step, has_failed),
        }
    }
}
