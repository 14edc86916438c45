//! Containers that a job starts beside its own sandbox. Each runs one command, through the job's recorder.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::time::SystemTime;

use repro_cache::remove_all;
use repro_envs::image::{ImageName, View, mountable};
use repro_envs::{Base, Fittings};
use repro_model::{Image, ImageConfig, LayerId};
use repro_recorder::Attached;
use repro_sandbox::{Bind, Command, Files, Hardware, Network, Root, Sandbox, Spec};

use super::baseline::owned;
use super::docker_command::Call;
use super::installed::Changes;
use super::process::Launch;
use super::{Job, StepError, StepResult, network, volumes};
use crate::containers::Volume;
use crate::{Event, Result};

/// How many may run at once.
const MAX_GUESTS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct GuestId(usize);

#[derive(Default)]
pub struct Guests<'a> {
    running: BTreeMap<GuestId, Guest>,
    started: usize,
    pub volumes: volumes::Named,
    /// Those that a step's `docker run` waits for.
    pub calls: Vec<Call<'a>>,
    /// How many calls of `docker` have been taken.
    pub served: usize,
    /// A step's `docker` is being answered.
    pub is_serving: bool,
}

pub struct Guest {
    sandbox: Sandbox,
    _attached: Option<Attached>,
    /// What it has written, and the kernel's folder beside that.
    pub upper: PathBuf,
    work: PathBuf,
    pub fittings: Fittings,
    system: String,
    since: SystemTime,
}

/// What to run. The image's configuration fills in what is not given.
#[derive(Default)]
pub struct Visit {
    pub image: Image,
    /// What the image shows, if that is at hand.
    pub view: Option<View>,
    /// It replaces the image's command too. An empty one means none.
    pub entrypoint: Option<String>,
    pub arguments: Vec<String>,
    pub env: Vec<(String, String)>,
    pub user: Option<String>,
    pub directory: Option<String>,
    pub volumes: Vec<Volume>,
    pub binds: Vec<Bind>,
    pub is_offline: bool,
    pub has_gpus: bool,
    pub shared_memory: Option<u64>,
}

impl Guests<'_> {
    pub fn sandbox(&mut self, id: Option<GuestId>) -> Option<&mut Sandbox> {
        self.running.get_mut(&id?).map(|guest| &mut guest.sandbox)
    }

    /// One of these is readable when a command has ended.
    pub fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.running.values().filter(|guest| !guest.sandbox.is_stopped()).map(|guest| guest.sandbox.as_fd())
    }
}

impl Guest {
    pub fn delete(self) -> Result<()> {
        Ok([self.upper, self.work, self.fittings.directory]
            .iter()
            .try_for_each(|folder| remove_all(folder))?)
    }
}

impl Job<'_> {
    pub(super) fn find_image(&mut self, name: &ImageName, step: usize) -> Result<Image> {
        let (image, stand_in) = self.images.find(&mut self.environment, name)?;
        stand_in.map(|note| self.log.line(step, &format!("note: {note}"))).transpose()?;
        Ok(image)
    }

    /// One of apt's layers, as the record has it or as `make` gives it.
    fn lists(
        &mut self,
        name: String,
        make: impl FnOnce(&Self) -> repro_envs::Result<Option<LayerId>>,
    ) -> Result<Option<PathBuf>> {
        let is_replay = self.request.repeat.is_some_and(|repeat| repeat.is_replay());
        let lists = match self.images.inputs.lists.get(&name) {
            None if !is_replay => make(self).inspect(|_| self.request.runner.report(Event::TaskEnded))?,
            known => known.copied(),
        };
        let Some(lists) = lists else { return Ok(None) };
        self.recorder.map(|recorder| network::serve_lists(recorder, self.lease, lists)).transpose()?;
        self.images.inputs.lists.insert(name, lists);
        Ok(Some(self.lease.checkout(lists)?))
    }

    /// The image's layers, with apt's sources above a base that stands in, and apt's pins on top.
    fn stack_of(&mut self, image: &Image, system: &str) -> Result<Vec<PathBuf>> {
        let layers = mountable(self.lease, &image.layers)?;
        let mut stack =
            layers.into_iter().map(|layer| self.lease.checkout(layer)).collect::<Result<Vec<_>, _>>()?;
        if let Some(base) = image.base.as_deref().and_then(Base::named).filter(|_| !stack.is_empty()) {
            let sources =
                self.lists(base.to_string(), |job| job.environment.lists_of(base, job.recorder.is_some()))?;
            stack.splice(1..1, sources);
        }
        let pins = if self.recorder.is_some() { self.pins.apt_in(Some(system)) } else { Vec::new() };
        stack.extend(self.lists(format!("pins of {system}"), |job| job.environment.pinned_lists(&pins))?);
        Ok(stack)
    }

    /// Starts a guest, and returns the command for it.
    pub(super) fn visit(&mut self, visit: Visit) -> StepResult<Launch> {
        let Visit { image, view, entrypoint, arguments, mut binds, .. } = visit;
        let (lease, config) = (self.lease, &image.config);
        let arguments: Vec<String> = match entrypoint {
            Some(program) => {
                Some(program).filter(|program| !program.is_empty()).into_iter().chain(arguments).collect()
            }
            None if arguments.is_empty() => {
                config.entrypoint.iter().chain(&config.cmd).flatten().cloned().collect()
            }
            None => config.entrypoint.iter().flatten().cloned().chain(arguments).collect(),
        };
        if arguments.is_empty() {
            return Err(StepError::failed("the image has no command, and none is given"));
        } else if self.guests.running.len() == MAX_GUESTS {
            return Err(StepError::failed(format!(
                "{MAX_GUESTS} containers are running, which is the limit"
            )));
        }
        let view = view.map_or_else(|| View::of(lease.store(), &image.layers), Ok)?;
        let user = view
            .user(lease.store(), visit.user.as_ref().or(config.user.as_ref()).map_or("", String::as_str))?;
        let (system, directory) =
            (view.system(lease.store())?, visit.directory.unwrap_or(config.directory().into()));
        let mut fittings = Fittings::of_image(lease, view, self.recorder.map(network::gateway))?
            .with_clients(&self.environment.clients)?;
        for volume in &visit.volumes {
            binds.push(self.lend(volume)?);
        }
        binds.sort_by_key(|bind| bind.target.components().count());
        for Bind { source, target, within, .. } in &binds {
            let found = within
                .as_ref()
                .map_or_else(|| source.metadata(), |part| Files::under(source)?.metadata(part))?;
            fittings.stub(target, found.is_dir())?;
        }
        let gpus = self.gpus.as_ref().filter(|_| visit.has_gpus);
        binds.extend(gpus.map(|driver| driver.fit(&mut fittings)).transpose()?.into_iter().flatten());
        let devices = gpus.map(|driver| driver.device_nodes()).unwrap_or_default();

        let (mut layers, upper, work) =
            (self.stack_of(&image, &system)?, lease.directory("upper")?, lease.directory("work")?);
        layers.push(fittings.directory.clone());
        let started = Sandbox::start(&Spec {
            root: Root::Overlay { layers, upper: upper.clone(), work: work.clone() },
            binds,
            network: if visit.is_offline { Network::None } else { self.request.network() },
            hardware: Hardware { devices, shared_memory: visit.shared_memory },
        });
        // The job's own sandbox has started, so it is the image or a mount that is at fault.
        let mut sandbox =
            started.map_err(|cause| StepError::failed(format!("the container cannot start: {cause}")))?;
        sandbox.desk = None;
        sandbox.files().create_directory(directory.as_ref())?;
        let _attached = network::attach(self.recorder, &mut sandbox)?;
        self.recorder.inspect(|recorder| recorder.set_system(Some(system.clone())));
        let processes = sandbox.processes()?;
        self.guests.started += 1;
        let (id, since) = (GuestId(self.guests.started), SystemTime::now());
        self.guests.running.insert(id, Guest { sandbox, _attached, upper, work, fittings, system, since });

        let mut env =
            owned([("PATH", ImageConfig::PATH), ("HOME", &user.home), ("HOSTNAME", repro_sandbox::HOSTNAME)]);
        env.extend(repro_envs::client_variable(&self.environment.clients));
        env.extend(config.variables().chain(visit.env).chain(Fittings::variables()));
        let command = Command {
            arguments,
            env: env.into_iter().collect(),
            directory,
            user: Some(user.ids),
            terminal: false,
        };
        self.pinning.witness.begin_container(processes, &command.arguments, &command.env);
        Ok(Launch { command, guest: Some(id) })
    }

    /// Ends a guest, and notes what it installed.
    pub(super) fn end_guest(&mut self, id: GuestId) -> Result<Option<Guest>> {
        let Some(mut guest) = self.guests.running.remove(&id) else { return Ok(None) };
        guest.sandbox.stop();
        if let Some(recorder) =
            self.recorder.filter(|_| !self.request.repeat.is_some_and(|repeat| repeat.is_replay()))
        {
            recorder.set_system(Some(guest.system.clone()));
            recorder.end_step(&Changes {
                files: &Files::under(&guest.upper)?,
                folders: vec![guest.upper.clone()],
                layers: &[],
                image: Some((&guest.fittings.view, self.lease.store())),
                since: guest.since,
            });
        }
        self.pinning.witness.end_container();
        let latest = self.guests.running.values().next_back();
        self.recorder.inspect(|recorder| recorder.set_system(latest.map(|other| other.system.clone())));
        Ok(Some(guest))
    }

    /// The same, and deletes what it wrote.
    pub(super) fn dismiss(&mut self, id: GuestId) -> Result<()> {
        self.end_guest(id)?.map_or(Ok(()), Guest::delete)
    }
}
