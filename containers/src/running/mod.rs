//! The containers of a job's Docker actions and builds. Each runs one command, through the job's recorder.

mod instruction;
mod output;
mod owners;
mod prepared;
mod volumes;

use std::collections::BTreeMap;
use std::io::{PipeWriter, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::SystemTime;

use repro_cache::{Lease, Ownership};
use repro_core::{GpuDriver, Host, Log, Result, StepError, StepResult};
use repro_envs::image::{ImageName, View, mountable};
use repro_envs::{Base, Environment};
use repro_model::{IdMap, Image, LayerId, StepPins};
use repro_recorder::{AttachedGateway, Recorder};
use repro_sandbox::{Bind, Command, Files, Network, Options, Passed, Sandbox, Share};

pub use self::instruction::{InstructionStart, RunningInstruction, is_recorder_file};
pub use self::output::BuiltImage;
pub use self::prepared::PreparedContainer;
pub use self::volumes::{NamedVolumes, mounts_of};
use crate::{AptLists, ImageProvider, JobImages, attach, serve_lists};

/// How many containers may run at once.
const MAX_CONTAINERS: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ContainerId(usize);

/// A command, and the container to run it in. Without a container it runs in the job's own sandbox.
pub struct Launch {
    pub command: Command,
    pub container: Option<ContainerId>,
}

impl From<Command> for Launch {
    fn from(command: Command) -> Self {
        Self { command, container: None }
    }
}

/// What to run in a new container. The image's configuration fills in what is not given.
#[derive(Default)]
pub struct ContainerSpec {
    pub image: Image,
    /// The image's files, if they have been listed already.
    pub view: Option<View>,
    /// Overrides the image's entrypoint and discards its command. An empty string means no entrypoint.
    pub entrypoint: Option<String>,
    pub arguments: Vec<String>,
    pub env: Vec<(String, String)>,
    pub user: Option<String>,
    pub directory: Option<String>,
    pub options: Options,
    pub binds: Vec<Bind>,
    pub is_offline: bool,
    /// With one id, `gosu` and its kin are replaced by programs that work. Their paths then enter no layer.
    pub replaces_user_switchers: bool,
    pub has_gpus: bool,
    pub shared_memory: Option<u64>,
}

/// The settings that all containers of a job share.
pub struct Settings<'a> {
    pub host: Host<'a>,
    pub lease: &'a Lease<'a>,
    /// The job's recorder. A job on the host's network has none.
    pub recorder: Option<&'a Recorder<'a>>,
    pub provider: &'a dyn ImageProvider,
    pub project: &'a str,
    pub gpus: Option<&'a GpuDriver>,
    /// The ids of the containers' users, unless all share one.
    pub ids: Option<IdMap>,
    /// The cores and the memory that the job has, for all its sandboxes together.
    pub share: Share,
    /// The pins that installs must follow. With `None`, installs are neither pinned nor observed.
    pub pins: Option<StepPins>,
    /// Whether later builds may have the layers that this job makes.
    pub keeps_layers: bool,
    /// Unless this is set, a push succeeds and sends nothing.
    pub pushes: bool,
}

impl Settings<'_> {
    fn ownership(&self) -> Ownership<'static> {
        self.ids.map_or(Ownership::Remembered, |ids| Ownership::Real { ids, of_runner: &[] })
    }
}

/// The parts of a job that its containers and builds need.
pub struct JobAccess<'s, 'a> {
    pub environment: &'s mut Environment<'a>,
    /// The filesystem of the job's sandbox, which is the host as far as a container knows.
    pub files: &'s Files,
    pub log: &'s mut Log<'a>,
    /// The position of the step whose log gets the messages.
    pub step: usize,
    /// Where the messages go instead, while a client of Docker's waits for them.
    pub client: Option<&'s PipeWriter>,
}

impl JobAccess<'_, '_> {
    pub fn print(&mut self, line: &str) -> Result<()> {
        match self.client {
            // A client that has gone needs no message.
            Some(mut client) => _ = client.write_all(format!("{line}\n").as_bytes()),
            None => self.log.line(self.step, line)?,
        }
        Ok(())
    }
}

pub struct Containers<'a> {
    settings: Settings<'a>,
    pub images: JobImages<'a>,
    running: BTreeMap<ContainerId, Container>,
    started: usize,
}

struct Container {
    sandbox: Sandbox,
    _attached: Option<AttachedGateway>,
    prepared: PreparedContainer,
    since: SystemTime,
}

impl<'a> Containers<'a> {
    pub fn new(settings: Settings<'a>, images: JobImages<'a>) -> Self {
        Self { settings, images, running: BTreeMap::new(), started: 0 }
    }

    pub fn sandbox(&mut self, id: ContainerId) -> Option<&mut Sandbox> {
        self.running.get_mut(&id).map(|container| &mut container.sandbox)
    }

    /// One of these descriptors is readable when a container's command has ended.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let live = self.running.values().filter(|container| !container.sandbox.is_stopped());
        live.map(|container| container.sandbox.as_fd())
    }

    pub fn find_image(&mut self, name: &ImageName, site: &mut JobAccess) -> Result<Image> {
        if let Some(known) = self.images.tags.get(&name.to_string()) {
            return Ok(known.clone());
        }
        self.pull(name, site)
    }

    /// Gets an image from outside the job, whatever the job has tagged with that name.
    pub fn pull(&mut self, name: &ImageName, site: &mut JobAccess) -> Result<Image> {
        let shown = name.to_string();
        if let Some(known) = self.images.consumed.named.get(&shown) {
            return Ok(known.clone());
        }
        self.images.check_outside(name)?;
        let (image, note) = self.settings.provider.image(name, &mut self.images, site.environment)?;
        self.images.consumed.named.insert(shown, image.clone());
        if let Some(note) = note {
            site.print(&format!("note: {note}"))?;
        }
        Ok(image)
    }

    /// Returns one of apt's layers, and has the recorder serve its lists.
    fn apt_layer(&mut self, lists: &AptLists, environment: &Environment) -> Result<Option<LayerId>> {
        let Settings { lease, recorder, provider, .. } = self.settings;
        let layer = match self.images.consumed.lists.get(&lists.name()) {
            Some(known) => Some(*known),
            None => provider.apt_lists(lists, environment)?,
        };
        let Some(layer) = layer else { return Ok(None) };
        if let Some(recorder) = recorder {
            serve_lists(recorder, lease, layer)?;
        }
        self.images.consumed.lists.insert(lists.name(), layer);
        Ok(Some(layer))
    }

    /// Returns the layers to stack: the image's layers, apt's sources just above a stand-in base, and apt's pins on
    /// top.
    fn layer_stack(
        &mut self,
        image: &Image,
        system: &str,
        environment: &Environment,
    ) -> Result<Vec<LayerId>> {
        let lease = self.settings.lease;
        let has_recorder = self.settings.recorder.is_some();
        let mut stack = mountable(lease, &image.layers)?;
        if let Some(base) = image.base.as_deref().and_then(Base::named).filter(|_| !stack.is_empty()) {
            let sources = self.apt_layer(&AptLists::Sources { base, has_recorder }, environment)?;
            stack.splice(1..1, sources);
        }
        let pins = self.settings.pins.as_ref().filter(|_| has_recorder);
        let packages = &pins.map(|pins| pins.apt_in(Some(system))).unwrap_or_default();
        stack.extend(self.apt_layer(&AptLists::Pins { system, packages }, environment)?);
        Ok(stack)
    }

    /// Starts a container, and returns the command that is to run in it.
    pub fn start(
        &mut self,
        spec: ContainerSpec,
        mounts: Vec<OwnedFd>,
        site: &JobAccess,
    ) -> StepResult<Launch> {
        let _span = tracing::info_span!("start_container").entered();
        if self.running.len() == MAX_CONTAINERS {
            return Err(StepError::failed(format!(
                "{MAX_CONTAINERS} containers are running, which is the limit"
            )));
        }
        let network = if spec.is_offline { Network::None } else { self.settings.host.sandbox_network() };
        let prepared = self.prepare(spec, site)?;
        let mut sandbox = prepared.start(network, Passed { network: None, mounts })?;
        let _attached = self.attach(sandbox.gateway.take(), &prepared)?;
        self.started += 1;
        let id = ContainerId(self.started);
        let command = prepared.command.clone();
        self.running.insert(id, Container { sandbox, _attached, prepared, since: SystemTime::now() });
        Ok(Launch { command, container: Some(id) })
    }

    /// Lets the recorder serve a container that has just started, until the result is dropped.
    pub fn attach(
        &self,
        gateway: Option<repro_sandbox::Gateway>,
        container: &PreparedContainer,
    ) -> Result<Option<AttachedGateway>> {
        attach(self.settings.recorder, gateway, Some(container.system.clone()))
    }

    pub fn recorder(&self) -> Option<&'a Recorder<'a>> {
        self.settings.recorder
    }

    pub fn lease(&self) -> &'a Lease<'a> {
        self.settings.lease
    }

    /// Ends a container, and has the recorder note what it installed. Its files stay.
    fn stop(&mut self, id: ContainerId) -> Result<Option<PreparedContainer>> {
        let Some(mut container) = self.running.remove(&id) else { return Ok(None) };
        let _span = tracing::debug_span!("stop_container", id = id.0).entered();
        container.sandbox.stop();
        self.note_installed(&container.prepared, container.since)?;
        Ok(Some(container.prepared))
    }

    /// Ends a container, and deletes what it wrote.
    pub fn remove(&mut self, id: ContainerId) -> Result<()> {
        if let Some(container) = self.stop(id)? {
            container.delete()?;
        }
        Ok(())
    }

    /// Ends the containers that are still running when the job ends.
    pub fn kill_all(&mut self) {
        self.running.clear();
    }
}
