//! The containers that a job starts beside its own sandbox. Each runs one command, through the job's recorder.

mod instruction;
mod output;
mod owners;
mod volumes;

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::time::SystemTime;

use indexmap::IndexMap;
use repro_cache::{Entry, Lease, Node, Ownership, remove_all};
use repro_core::{GpuDriver, Host, Log, Result, StepError, StepResult};
use repro_envs::image::{ImageName, View, mountable};
use repro_envs::{Base, Environment, RuntimeOverlay};
use repro_model::{IdMap, Image, ImageConfig, LayerId, StepPins};
use repro_recorder::{AttachedGateway, Recorder};
use repro_sandbox::{Bind, Command, Files, Hardware, Network, Role, Root, Sandbox, Share, Spec, Users};

pub use self::instruction::{InstructionStart, RunningInstruction, is_recorder_file};
pub use self::output::BuiltImage;
use self::volumes::NamedVolumes;
pub use self::volumes::mounts_of;
use crate::{AptLists, ImageProvider, JobImages, NewFiles, Volume, attach, gateway, parse_name, serve_lists};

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
    pub volumes: Vec<Volume>,
    pub binds: Vec<Bind>,
    pub is_offline: bool,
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

/// The parts of a job that its containers and builds need.
pub struct JobAccess<'s, 'a> {
    pub environment: &'s mut Environment<'a>,
    /// The filesystem of the job's sandbox, which is the host as far as a container knows.
    pub files: &'s Files,
    /// The folders of that filesystem which a container may mount.
    pub folders: &'s [Bind],
    pub log: &'s mut Log<'a>,
    /// The position of the step whose log gets the messages.
    pub step: usize,
}

impl JobAccess<'_, '_> {
    fn print(&mut self, line: &str) -> Result<()> {
        Ok(self.log.line(self.step, line)?)
    }
}

pub struct Containers<'a> {
    settings: Settings<'a>,
    pub images: JobImages<'a>,
    running: BTreeMap<ContainerId, Container>,
    started: usize,
    volumes: NamedVolumes,
}

struct Container {
    sandbox: Sandbox,
    _attached: Option<AttachedGateway>,
    /// The overlay's upper directory, which has what the container has written.
    upper: PathBuf,
    work: PathBuf,
    overlay: RuntimeOverlay,
    /// The image's distribution and release, which select its apt pins.
    system: String,
    /// The uid and gid of its command.
    user: (u32, u32),
    since: SystemTime,
}

impl Container {
    fn delete(self) -> Result<()> {
        for folder in [self.upper, self.work, self.overlay.directory] {
            remove_all(&folder)?;
        }
        Ok(())
    }
}

impl<'a> Containers<'a> {
    pub fn new(settings: Settings<'a>, images: JobImages<'a>) -> Self {
        Self { settings, images, running: BTreeMap::new(), started: 0, volumes: NamedVolumes::default() }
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
        let shown = name.to_string();
        if let Some(known) = self.images.tags.get(&shown).or(self.images.consumed.named.get(&shown)) {
            return Ok(known.clone());
        }
        let (image, note) = self.settings.provider.image(name, &mut self.images, site.environment)?;
        self.images.consumed.named.insert(shown, image.clone());
        if let Some(note) = note {
            site.print(&format!("note: {note}"))?;
        }
        Ok(image)
    }

    /// Finds an image as `docker` does: by its name, or by the start of the id that its build gave.
    pub fn image_called(&mut self, name: &str, site: &mut JobAccess) -> Result<Image> {
        let id = format!("sha256:{}", name.trim_start_matches("sha256:"));
        match self.images.tags.iter().find(|(known, _)| name.len() >= 12 && known.starts_with(&id)) {
            Some((_, built)) => Ok(built.clone()),
            None => self.find_image(&parse_name(name)?, site),
        }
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
    pub fn start(&mut self, spec: ContainerSpec, site: &JobAccess) -> StepResult<Launch> {
        let _span = tracing::info_span!("start_container").entered();
        let Settings { host, lease, recorder, gpus, ids, .. } = self.settings;
        let ContainerSpec { image, view, mut binds, .. } = spec;
        let config = &image.config;
        let arguments = command_line(config, spec.entrypoint, spec.arguments);
        if arguments.is_empty() {
            return Err(StepError::failed("the image has no command, and none is given"));
        } else if self.running.len() == MAX_CONTAINERS {
            return Err(StepError::failed(format!(
                "{MAX_CONTAINERS} containers are running, which is the limit"
            )));
        }
        let view = view.map_or_else(|| View::of(lease.store(), &image.layers), Ok)?;
        let user =
            view.user(lease.store(), spec.user.as_ref().or(config.user.as_ref()).map_or("", String::as_str))?;
        let system = view.system(lease.store())?;
        let directory = spec.directory.unwrap_or(config.directory().into());
        let clients = &site.environment.clients;
        let mut overlay =
            RuntimeOverlay::of_image(lease, view, recorder.map(gateway))?.with_clients(clients)?;

        for volume in &spec.volumes {
            binds.push(self.volumes.mount_from_job(lease, volume, site.folders)?);
        }
        // Outer mounts go first, because a mount hides any earlier mount below its target.
        binds.sort_by_key(|bind| bind.target.components().count());
        for Bind { source, target, within, .. } in &binds {
            let found = within
                .as_ref()
                .map_or_else(|| fs_err::metadata(source), |part| Files::under(source)?.metadata(part))?;
            overlay.stub(target, found.is_dir())?;
        }
        let mut devices = Vec::new();
        if let Some(driver) = gpus.filter(|_| spec.has_gpus) {
            binds.extend(driver.mount_into(&mut overlay)?);
            devices = driver.device_nodes();
        }

        let ownership = ids.map_or(Ownership::Remembered, |ids| Ownership::Real { ids, of_runner: &[] });
        let mut layers = Vec::new();
        for layer in self.layer_stack(&image, &system, site.environment)? {
            layers.extend(lease.checkout_with_owners(layer, ownership)?);
        }
        overlay.give_owners(ownership)?;
        layers.push(overlay.directory.clone().into());
        let upper = lease.directory("upper")?;
        let work = lease.directory("work")?;
        let started = Sandbox::start(&Spec {
            root: Root::Overlay { layers, upper: upper.clone(), work: work.clone() },
            binds,
            network: if spec.is_offline { Network::None } else { host.sandbox_network() },
            hardware: Hardware {
                devices,
                shared_memory: spec.shared_memory,
                share: self.settings.share.clone(),
            },
            users: ids.map_or(Users::Shared, Users::Range),
            role: Role::Container,
        });
        // The job's own sandbox has started, so it is the image or a mount that is at fault.
        let mut sandbox =
            started.map_err(|cause| StepError::failed(format!("the container cannot start: {cause}")))?;
        sandbox.docker_socket = None;
        if sandbox.files().metadata(directory.as_ref()).is_err() {
            // Docker makes a working directory that the image lacks, as root.
            let made = sandbox.files().create_directory(directory.as_ref())?;
            if ids.is_some() {
                ownership.give(&Entry::new("", Node::Directory { mode: 0o755, opaque: false }), &made)?;
            }
        }
        let _attached = attach(recorder, &mut sandbox)?;
        if let Some(recorder) = recorder {
            recorder.set_system(Some(system.clone()));
        }
        self.started += 1;
        let id = ContainerId(self.started);
        let since = SystemTime::now();
        self.running.insert(
            id,
            Container { sandbox, _attached, upper, work, overlay, system, user: user.ids, since },
        );

        let usual =
            [("PATH", ImageConfig::PATH), ("HOME", &user.home), ("HOSTNAME", repro_sandbox::HOSTNAME)];
        let mut env: IndexMap<String, String> =
            usual.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        env.extend(repro_envs::client_variable(clients));
        env.extend(config.variables().chain(spec.env).chain(RuntimeOverlay::variables()));
        let command = Command {
            arguments,
            env: env.into_iter().collect(),
            directory,
            user: Some(user.ids),
            terminal: false,
        };
        Ok(Launch { command, container: Some(id) })
    }

    /// Ends a container, and has the recorder note what it installed. Its files stay.
    fn stop(&mut self, id: ContainerId) -> Result<Option<Container>> {
        let Some(mut container) = self.running.remove(&id) else { return Ok(None) };
        let _span = tracing::debug_span!("stop_container", id = id.0).entered();
        container.sandbox.stop();
        let Some(recorder) = self.settings.recorder else { return Ok(Some(container)) };
        if self.settings.pins.is_some() {
            recorder.set_system(Some(container.system.clone()));
            recorder.end_step(&NewFiles {
                files: &Files::under(&container.upper)?,
                folders: vec![container.upper.clone()],
                layers: &[],
                image: Some((&container.overlay.view, self.settings.lease.store())),
                since: container.since,
            });
        }
        recorder.set_system(self.running.values().next_back().map(|latest| latest.system.clone()));
        Ok(Some(container))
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

/// Combines what the caller gave with the image's `ENTRYPOINT` and `CMD`, as Docker does.
fn command_line(config: &ImageConfig, entrypoint: Option<String>, arguments: Vec<String>) -> Vec<String> {
    match entrypoint {
        Some(program) => {
            Some(program).filter(|program| !program.is_empty()).into_iter().chain(arguments).collect()
        }
        None if arguments.is_empty() => {
            config.entrypoint.iter().chain(&config.cmd).flatten().cloned().collect()
        }
        None => config.entrypoint.iter().flatten().cloned().chain(arguments).collect(),
    }
}
