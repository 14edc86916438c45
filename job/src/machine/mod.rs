//! The sandbox of one job, laid out like a GitHub runner, and the layers that it stands on.

mod copy;
mod services;
mod start;
mod system;
mod tools;

use std::collections::HashSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use repro_containers::{JobAccess, NamedVolumes, NewFiles, attach};
use repro_core::{Log, Result};
use repro_envs::{CA_BUNDLE, Environment};
use repro_git::ORIGIN_USED;
use repro_model::{IdMap, LayerId, Slice};
use repro_recorder::AttachedGateway;
use repro_sandbox::{
    Bind, Command, Files, Network, Passed, PendingSandbox, Root, Sandbox, SandboxHandle, Spec,
};
use rustix::fs::OFlags;

use self::copy::Copier;
pub use self::system::ownership_of;
use crate::compiler_cache::CompilerCache;
use crate::context::JobContext;
use crate::part::Part;
use crate::pinning::StepObserver;
use crate::rights::Rights;
use crate::state::{JobState, Variables};

/// The first binds of the sandbox are the home folder and `/tmp`.
const WRITABLE_FOLDERS: usize = 2;
const MAX_CA_BUNDLE_BYTES: u64 = 16 << 20;

pub struct Machine<'a> {
    job: JobContext<'a>,
    pub environment: Environment<'a>,
    pub sandbox: Sandbox,
    spec: Spec,
    /// Keeps the recorder listening in the sandbox.
    attached: Option<AttachedGateway>,
    observer: Arc<StepObserver>,
    /// The engine's hold on the sandbox. From then on its network outlasts a restart.
    shared: Option<Arc<SandboxHandle>>,
    /// Each container that a restart would harm has a copy of this.
    pub in_use: Arc<()>,
    /// The volumes of the job's own container.
    pub volumes: NamedVolumes,
    /// Who steps run as, if not the runner.
    user: Option<(u32, u32)>,
    /// Whether scripts get bash unless they name a shell.
    pub prefers_bash: bool,
    /// The home folder as the host has it, where files can be moved in from the store's filesystem.
    pub home: Files,
    /// The folder that the sandbox sees, read-only, as the workspace's `origin`.
    pub origin: PathBuf,
    pub has_used_origin: bool,
    /// The settings of the host's kernel that steps have written, and that have been reported.
    ignored_settings: Vec<String>,
    /// How many processes the kernel had killed for memory when that was last asked.
    memory_kills: u64,
    /// The paths of the tools that were copied in, relative to the root.
    pub copied: HashSet<PathBuf>,
    pub compiler_cache: Option<CompilerCache<'a>>,
    /// What lies below the current upper directory.
    stack: Vec<Part>,
}

impl<'a> Machine<'a> {
    pub fn files(&self) -> &Files {
        self.sandbox.files()
    }

    /// Where changes to the root filesystem land.
    pub fn upper(&self) -> &Path {
        let (Root::Overlay { upper, .. } | Root::Directory(upper)) = &self.spec.root;
        upper
    }

    /// The root filesystem, from the bottom up.
    pub fn stack(&self) -> Vec<Part> {
        self.stack.iter().cloned().chain([Part::Upper(self.upper().into())]).collect()
    }

    /// The home folder and `/tmp`.
    pub fn folders(&self) -> &[Bind] {
        &self.spec.binds[..WRITABLE_FOLDERS]
    }

    fn copier(&self) -> Copier<'_> {
        Copier {
            store: self.job.lease.store(),
            files: self.files(),
            ownership: system::ownership_of(self.job.spec),
        }
    }

    /// What a container needs of this machine, for the step at that position.
    pub fn site<'s>(&'s mut self, log: &'s mut Log<'a>, step: usize) -> JobAccess<'s, 'a> {
        JobAccess { environment: &mut self.environment, files: self.sandbox.files(), log, step, client: None }
    }

    /// Returns a handle that stands for the sandbox across its restarts.
    pub fn share(&mut self) -> Result<Arc<SandboxHandle>> {
        Ok(self.shared.insert(self.sandbox.handle()?.into()).clone())
    }

    /// Whether a restart would end a process, or take something from a container.
    pub fn is_busy(&self) -> std::io::Result<bool> {
        Ok(Arc::strong_count(&self.in_use) > 1 || self.sandbox.is_busy()?)
    }

    /// A command with the variables of a step whose `env` context is `env`.
    pub fn command(
        &self,
        state: &JobState,
        arguments: Vec<String>,
        directory: &Path,
        env: &Variables,
    ) -> Command {
        let env = state.variables(env).into_iter().collect();
        Command {
            arguments,
            env,
            directory: directory.to_string_lossy().into(),
            user: self.user,
            // The path of a script within an action depends on where the job began.
            purpose: Some("step".into()),
            ..Command::default()
        }
    }

    /// Brings the compiler cache up to date with what earlier steps have installed, before `command` starts.
    pub fn prepare_compilers(&mut self, command: &Command) -> Result<()> {
        let Some(cache) = &mut self.compiler_cache else { return Ok(()) };
        cache.refresh(&self.environment, self.sandbox.files(), command)
    }

    /// Starts again with what steps have changed as a layer, and the new layers above it. No process may be running.
    pub fn restart(&mut self, new: impl IntoIterator<Item = LayerId>) -> Result<()> {
        let _span = tracing::debug_span!("restart sandbox").entered();
        // The file that tells of it does not outlive the sandbox.
        self.note_origin_use();
        let lease = self.job.lease;
        let Root::Overlay { layers, upper, work } = &mut self.spec.root else { return Ok(()) };
        self.stack.push(Part::Upper(upper.clone()));
        let next = self.job.directory(&format!("upper-{}", self.stack.len()))?;
        layers.push(std::mem::replace(upper, next).into());
        for id in new {
            self.stack.push(Part::Stored(Slice::Layer(id)));
            layers.extend(lease.checkout_with_owners(id, system::ownership_of(self.job.spec))?);
        }
        *work = lease.directory("work")?;
        self.sandbox.stop();
        let network = self.shared.as_deref().filter(|_| self.spec.network != Network::Host);
        if network.is_some() {
            self.spec.network = Network::Joined;
        }
        self.sandbox = PendingSandbox::launch()?.start(&self.spec, Passed { network, mounts: Vec::new() })?;
        self.shared.iter().for_each(|handle| self.sandbox.take_over(handle));
        self.connect()
    }

    /// Connects a sandbox that has just started to the recorder and the observer.
    fn connect(&mut self) -> Result<()> {
        // A network that outlasts its sandbox keeps its gateway.
        if let Some(attached) = attach(self.job.recorder, self.sandbox.gateway.take(), None)? {
            self.attached = Some(attached);
        }
        self.observer.watch_sandbox(self.sandbox.processes()?);
        Ok(())
    }

    /// Makes the environment's layers from that position on a part of the sandbox. A restart would end background
    /// processes and undo mounts, so while there may be any the layers are copied in instead.
    pub fn mount_layers_from(&mut self, first: usize, may_restart: bool) -> Result<()> {
        let new = &self.environment.layers[first..];
        if may_restart && !new.is_empty() && !self.is_busy()? && self.sandbox.alterations()?.is_empty() {
            let new: Vec<_> = new.iter().map(|layer| layer.id).collect();
            self.restart(new)?;
        } else {
            for layer in new {
                self.copier().on_top(&self.job.lease.store().read_tree(layer.id.0)?)?;
            }
        }
        // A layer may bring a cache of its own.
        self.update_loader_cache()
    }

    fn update_loader_cache(&mut self) -> Result<()> {
        self.job.spec.gpus.iter().try_for_each(|driver| driver.update_loader_cache(&mut self.sandbox))
    }

    /// If a step rebuilt the list of CAs, that list has the authority of the store that it ran in, and needs ours.
    pub fn trust_recorder(&self) -> std::io::Result<()> {
        let files = self.files();
        if let (Ok(listed), Some(recorder)) =
            (files.read(CA_BUNDLE.as_ref(), MAX_CA_BUNDLE_BYTES), self.job.recorder)
            && self.environment.image.is_none()
            && memchr::memmem::find(&listed, recorder.certificate().as_bytes()).is_none()
        {
            // The file is written in place, so that it keeps its owner.
            let bundle =
                files.resolve(CA_BUNDLE.as_ref(), OFlags::WRONLY | OFlags::APPEND | OFlags::NONBLOCK)?;
            std::fs::File::from(bundle).write_all(recorder.certificate().as_bytes())?;
        }
        Ok(())
    }

    /// The ids of the sandbox's users, unless all share one.
    pub fn ids(&self) -> Option<IdMap> {
        self.spec.users.ids()
    }

    /// The host's uid and gid of a container's user, if those are not the host user's own.
    pub fn ids_of_container(&self) -> Option<(u32, u32)> {
        Some(self.ids()?.to_host(self.user?))
    }

    pub fn rights(&self) -> Rights<'_> {
        Rights { sandbox: &self.sandbox, is_runner: self.user.is_none(), owner: self.ids_of_container() }
    }

    /// Names the settings of the host's kernel that steps have written since the last call.
    pub fn take_ignored_settings(&mut self) -> Vec<String> {
        // A sandbox that has ended has nothing more to tell.
        let mut new = self.sandbox.ignored_settings().unwrap_or_default();
        new.retain(|name| !self.ignored_settings.contains(name));
        new.dedup();
        self.ignored_settings.extend_from_slice(&new);
        new
    }

    /// Whether the kernel has killed a process for memory since the last call.
    pub fn take_memory_kill(&mut self) -> bool {
        let count = self.job.allotment.memory_kills();
        std::mem::replace(&mut self.memory_kills, count) < count
    }

    pub fn note_origin_use(&mut self) {
        self.has_used_origin |= self.files().metadata(ORIGIN_USED.as_ref()).is_ok();
    }

    /// Has the recorder work out what has been installed since then.
    pub fn note_installed(&self, since: SystemTime) {
        let Some(recorder) = self.job.observing_recorder() else { return };
        recorder.end_step(
            &NewFiles {
                files: self.files(),
                folders: self
                    .folders()
                    .iter()
                    .map(|bind| bind.source.clone())
                    .chain([self.upper().into()])
                    .collect(),
                layers: &self.environment.layers,
                image: self.environment.image.as_ref().map(|(_, view)| (view, self.job.lease.store())),
                since,
            },
            None,
        );
    }
}
