//! A container's files and its command, which any thread can start, as often as it likes.

use std::io;
use std::path::PathBuf;
use std::time::SystemTime;

use indexmap::IndexMap;
use repro_cache::{Captured, Entry, Meter, Node, Ownership, Screen, remove_all};
use repro_core::{FolderKind, GpuDriver, Result, StepError, StepResult, store_folder};
use repro_envs::RuntimeOverlay;
use repro_envs::image::{Lookup, View};
use repro_model::{Digest, ImageConfig};
use repro_sandbox::{
    Command, Files, HOSTNAME, Hardware, Network, Passed, PendingSandbox, Role, Root, SWITCH_USER, Sandbox,
    Spec, Users,
};

use super::{ContainerSpec, Containers, JobAccess, Settings};
use crate::{NewFiles, gateway};

/// Where images keep the programs with which an entry point stops being root.
const USER_SWITCHERS: [&str; 6] = [
    "/sbin/su-exec",
    "/usr/bin/gosu",
    "/usr/bin/setpriv",
    "/usr/local/bin/gosu",
    "/usr/local/bin/su-exec",
    "/usr/sbin/gosu",
];

pub struct PreparedContainer {
    spec: Spec,
    pub command: Command,
    /// The overlay's upper directory, which has what the container has written.
    pub(super) upper: PathBuf,
    work: PathBuf,
    pub overlay: RuntimeOverlay,
    /// The image's distribution and release, which select its apt pins.
    pub system: String,
    /// The uid and gid of its command.
    pub(super) user: (u32, u32),
    ownership: Ownership<'static>,
    gpus: Option<GpuDriver>,
}

impl PreparedContainer {
    /// At most one sandbox may run on its files at a time.
    pub fn start(&self, network: Network, passed: Passed) -> StepResult<Sandbox> {
        let pending = PendingSandbox::launch().map_err(repro_core::Error::from)?;
        // The kernel refuses the work directory that a volatile overlay has left.
        remove_all(&self.work)?;
        fs_err::create_dir(&self.work)?;
        // The job's own sandbox has started, so it is the image or a mount that is at fault.
        let mut sandbox = pending
            .start(&Spec { network, ..self.spec.clone() }, passed)
            .map_err(|cause| StepError::failed(format!("the container cannot start: {cause}")))?;
        sandbox.docker_socket = None;
        let directory = self.command.directory.as_ref();
        if sandbox.files().metadata(directory).is_err() {
            // Docker makes a working directory that the image lacks, as root.
            let made = sandbox.files().create_directory(directory)?;
            if self.spec.users.ids().is_some() {
                self.ownership
                    .give(&Entry::new("", Node::Directory { mode: 0o755, opaque: false }), &made)?;
            }
        }
        if let Some(driver) = &self.gpus {
            driver.update_loader_cache(&mut sandbox)?;
        }
        Ok(sandbox)
    }

    pub fn delete(&self) -> io::Result<()> {
        [&self.upper, &self.work, &self.overlay.directory]
            .into_iter()
            .try_for_each(|folder| remove_all(folder))
    }
}

impl Containers<'_> {
    pub fn prepare(&mut self, spec: ContainerSpec, site: &JobAccess) -> StepResult<PreparedContainer> {
        let Settings { lease, recorder, gpus, ids, .. } = self.settings;
        let ContainerSpec { image, view, mut binds, options, .. } = spec;
        let config = &image.config;
        let arguments = command_line(config, spec.entrypoint, spec.arguments);
        if arguments.is_empty() {
            return Err(StepError::failed("the image has no command, and none is given"));
        }
        let view = view.map_or_else(|| View::of(lease.store(), &image.layers), Ok)?;
        let user =
            view.user(lease.store(), spec.user.as_ref().or(config.user.as_ref()).map_or("", String::as_str));
        let user = user.map_err(|fault| match fault {
            repro_envs::Error::Invalid(message) => StepError::Failed(message),
            other => other.into(),
        })?;
        let system = view.system(lease.store())?;
        let directory = spec.directory.unwrap_or(config.directory().into());
        let hostname = options.hostname.as_deref().unwrap_or(HOSTNAME);
        let clients = &site.environment.clients;
        let mut overlay =
            RuntimeOverlay::of_image(lease, view, recorder.map(gateway))?.with_clients(clients)?;
        overlay.write("/etc/hostname", format!("{hostname}\n"))?;
        if options.is_read_only {
            overlay.stub(&directory, true)?;
        }
        for path in USER_SWITCHERS.into_iter().filter(|_| spec.replaces_user_switchers && ids.is_none()) {
            if overlay.view.find(path).is_some() {
                overlay.link(path, SWITCH_USER)?;
            }
        }

        // Outer mounts go first, because a mount hides any earlier mount below its target.
        binds.sort_by_key(|bind| bind.target.components().count());
        for bind in &binds {
            overlay.stub(&bind.target, fs_err::metadata(&bind.source)?.is_dir())?;
        }
        let mut devices = Vec::new();
        let gpus = gpus.filter(|_| spec.has_gpus).cloned();
        if let Some(driver) = &gpus {
            binds.extend(driver.mount_into(&mut overlay)?);
            devices = driver.device_nodes();
        }

        let ownership = self.settings.ownership();
        let mut layers = Vec::new();
        for layer in self.layer_stack(&image, &system, site.environment)? {
            layers.extend(lease.checkout_with_owners(layer, ownership)?);
        }
        overlay.give_owners(ownership)?;
        layers.push(overlay.directory.clone().into());

        let usual = [("PATH", ImageConfig::PATH), ("HOME", &user.home), ("HOSTNAME", hostname)];
        let mut env: IndexMap<String, String> =
            usual.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        env.extend(repro_envs::client_variable(clients));
        env.extend(config.variables().chain(spec.env).chain(RuntimeOverlay::variables()));
        let command = Command {
            arguments,
            env: env.into_iter().collect(),
            directory,
            user: Some(user.ids),
            ..Command::default()
        };
        let upper = lease.directory("upper")?;
        let work = lease.directory("work")?;
        let spec = Spec {
            root: Root::Overlay { layers, upper: upper.clone(), work: work.clone() },
            binds,
            network: Network::None,
            hardware: Hardware {
                devices,
                shared_memory: spec.shared_memory,
                share: self.settings.share.clone(),
            },
            users: ids.map_or(Users::Shared, Users::Range),
            role: Role::Container,
            options,
        };
        Ok(PreparedContainer { spec, command, upper, work, overlay, system, user: user.ids, ownership, gpus })
    }

    /// Has the recorder note what a container has installed since then.
    pub fn note_installed(&self, container: &PreparedContainer, since: SystemTime) -> Result<()> {
        if let Some(recorder) = self.settings.recorder.filter(|_| self.settings.pins.is_some()) {
            let files = NewFiles {
                files: &Files::under(&container.upper)?,
                folders: vec![container.upper.clone()],
                layers: &[],
                image: Some((&container.overlay.view, self.settings.lease.store())),
                since,
            };
            recorder.end_step(&files, Some(container.system.clone()));
        }
        Ok(())
    }

    /// Stores what a container has changed of its image.
    pub fn store_changes(
        &self,
        container: &PreparedContainer,
        screen: Screen,
        meter: &dyn Meter,
    ) -> Result<Captured> {
        let Settings { lease, ids, .. } = self.settings;
        store_folder(lease, &container.upper, "/".as_ref(), FolderKind::Upper(ids), screen, meter)
    }

    /// Gives such changes to a container that has never started.
    pub fn restore_changes(&self, container: &PreparedContainer, changes: Digest) -> Result<()> {
        Ok(self.settings.lease.copy_with_owners(changes, &container.upper, container.ownership)?)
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
