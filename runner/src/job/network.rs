//! A job's recorder: how it is set up, and what it means for each step.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use repro_cache::{Lease, Node};
use repro_envs::{APT_HOST, APT_LISTS, CA_BUNDLE, Environment, Fittings, Gateway};
use repro_model::{LayerId, Level, StepPins, normalised};
use repro_recorder::{Archives, Attached, Authority, Doors, Fault, Recorder, Settings};
use repro_sandbox::{GATEWAY, Sandbox};

use super::effects::Effects;
use super::installed::Changes;
use super::{Job, Purpose, Request};
use crate::recorded::Repeat;
use crate::{Error, Result};

/// How pip, uv, apt and conda begin to say that they cannot meet a request.
const COMPLAINTS: [&str; 9] = [
    "ERROR: Could not find a version",
    "ERROR: Cannot install",
    "No solution found",
    "have unmet dependencies",
    "E: Version '",
    "PackagesNotFoundError",
    "UnsatisfiableError",
    "Could not solve for environment specs",
    "Cannot solve the request",
];

pub fn pins(request: &Request) -> StepPins {
    match request.repeat {
        Some(repeat) => repeat.of.inputs.met.clone(),
        None => request.runner.options.pins.steps_of(request.cell.cell.id.as_str()),
    }
}

/// Gives the environment its lists. Returns the recorder, and the files that lead to it.
pub fn prepare<'a>(
    request: &Request,
    lease: &'a Lease<'a>,
    environment: &mut Environment,
    pins: &StepPins,
) -> Result<(Option<Recorder<'a>>, Fittings)> {
    let (options, policy) = (request.runner.options, &request.runner.options.pins.policy);
    if options.network.is_hosts {
        environment.add_lists(None)?;
        return Ok((None, environment.fittings(None)?));
    }
    if request.repeat.is_none() {
        environment.add_lists(Some(&pins.apt_in(None)))?;
    }
    let archives = Archives { host: APT_HOST.into(), mirrors: environment.mirrors()? };
    let mut pins = pins.clone();
    // The tape has all that a replay may fetch.
    if request.repeat.is_some_and(Repeat::is_replay) {
        pins = StepPins::default();
    }
    let settings = Settings {
        hosts: options.network.hosts.clone(),
        allow_writes: options.network.allow_writes,
        offline: policy.offline,
        locked: policy.locked,
        refresh: options.pins.is_updating(),
        as_of: options.pins.as_of().and_then(|day| format!("{day}T23:59:59Z").parse().ok()),
        tape: request.repeat.map(|repeat| repeat.of.inputs.exchanges.clone()),
        pins,
        archives,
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
        let complaint = self.log.tail();
        self.note_installed(since);
        for notice in recorder.take_notices() {
            effects.annotate(Level::Warning, &notice, None, &mut self.log)?;
        }
        self.note_origin_use();
        match recorder.take_fault() {
            Some(Fault::Store(error)) => return Err(error.into()),
            Some(Fault::Moved { url, name, expected, found }) => {
                let message =
                    format!("{url} has changed since it was pinned: expected {expected}, got {found}");
                return Err(Error::Moved { message: self.log.masker.mask(&message), name });
            }
            None if self.request.repeat.is_some() => return Ok(()),
            None => {}
        }

        let is_locked = self.request.runner.options.pins.policy.locked;
        let not_locked = |what: &str, names: Vec<&str>| {
            let what = format!(
                "what step {} of {} {what}: {}",
                effects.step + 1,
                self.record.cell,
                names.join(", ")
            );
            Err(repro_envs::Error::NotLocked(what).into())
        };
        let mut narrowed = recorder.narrowed();
        narrowed.extend(
            self.pins.apt.iter().filter(|_| complaint.contains("\nE: ")).map(|pin| (pin.name.clone(), true)),
        );
        let unfit = if has_failed { at_fault(&complaint, narrowed.keys()) } else { Vec::new() };
        if let Some(name) = unfit.iter().find(|name| !narrowed[*name]) {
            let message = format!("the pinned release of {name} is no longer in its index, nor in the store");
            return Err(Error::Moved { message, name: name.clone() });
        }
        let new = if is_locked {
            recorder.met(&self.log.masker.screen()).beyond(&self.pins)
        } else {
            StepPins::default()
        };
        match (unfit.is_empty() || self.purpose == Purpose::Shell, is_locked) {
            (false, true) => not_locked("now asks for", unfit.iter().map(String::as_str).collect()),
            (false, false) => Err(Error::Unfit(unfit)),
            (true, _) if new.is_empty() => Ok(()),
            (true, _) => not_locked("fetched", new.names().map(String::as_str).collect()),
        }
    }
}

/// Those of `pinned` that a resolver's complaint in this output names. Where it tells what is asked for from
/// who asks, only the former count: the others get their turn if it complains again.
fn at_fault<'p>(output: &str, pinned: impl Iterator<Item = &'p String> + Clone) -> Vec<String> {
    const ASKING: [&str; 7] = ["on", "require", "requires", "requirement", "requested", "depends", "for"];
    let lines = output.lines().skip_while(|line| !COMPLAINTS.iter().any(|start| line.contains(start)));
    let words = lines
        .filter(|line| !line.starts_with("[notice]"))
        .flat_map(|line| line.split(|letter: char| !letter.is_alphanumeric() && !"-_.+".contains(letter)));
    let words: Vec<String> = words.filter(|word| !word.is_empty()).map(normalised).collect();
    let asked =
        words.windows(2).filter(|pair| ASKING.contains(&pair[0].as_str())).map(|pair| &pair[1]).collect();
    let among = |words: HashSet<&String>| -> BTreeSet<String> {
        pinned.clone().filter(|name| words.contains(&normalised(name))).cloned().collect()
    };
    Some(among(asked))
        .filter(|names| !names.is_empty())
        .unwrap_or_else(|| among(words.iter().collect()))
        .into_iter()
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_complaint_blames_what_is_asked_for() {
        let pinned = ["app", "my-lib", "other"].map(String::from);
        for (output, blamed) in [
            (
                "Collecting other\nERROR: Could not find a version that satisfies the requirement My_Lib>=2 (from app)",
                "my-lib",
            ),
            ("No solution found:\nBecause app==1 depends on my-lib<2 and you require my-lib>=2", "my-lib"),
            (
                "The following packages have unmet dependencies:\n app : Depends: my-lib (>= 2) but 1 is to be installed",
                "my-lib",
            ),
            ("PackagesNotFoundError: not available:\n  - app=2", "app"),
            ("Collecting app\nFAILED test_app.py: it depends on other", ""),
        ] {
            assert_eq!(super::at_fault(output, pinned.iter()).join(" "), blamed);
        }
    }
}
