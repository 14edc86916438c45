//! What the engine knows of one container.

use std::collections::HashMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, RwLock};
use std::time::Duration;

use bollard_stubs::models::{ContainerCreateBody, EndpointSettings, Health, HostConfig};
use indexmap::IndexMap;
use jiff::Timestamp;
use repro_containers::PreparedContainer;
use repro_model::Image;
use repro_sandbox::{Process, SandboxHandle};

use crate::fault::{Fault, Outcome};
use crate::locked;
use crate::output::Output;
use crate::ports::{Binding, Published};
use crate::process::{SharedSandbox, Terminal};

pub struct Container {
    pub id: String,
    pub created: Timestamp,
    /// What the client asked for, completed from the image.
    pub config: ContainerCreateBody,
    pub host_config: HostConfig,
    pub image: Image,
    pub prepared: Arc<PreparedContainer>,
    /// An outer one comes first.
    pub mounts: Vec<Mount>,
    pub bindings: Vec<Binding>,
    pub is_service: bool,
    pub output: Output,
    /// Whoever starts, finishes or removes the container, or mounts its files, holds this. It may be held while the
    /// job's event loop is waited for, so that must never take it.
    pub operation: Mutex<()>,
    pub state: Mutex<State>,
    pub changed: Condvar,
}

#[derive(Clone)]
pub struct Mount {
    pub source: Source,
    pub target: PathBuf,
    pub is_writable: bool,
}

#[derive(Clone)]
pub enum Source {
    /// A path of the job's own sandbox.
    Job {
        path: PathBuf,
        creates_folder: bool,
    },
    Volume(Arc<Volume>),
    /// Its options, as `mount` takes them.
    Tmpfs(String),
}

pub struct Volume {
    pub name: String,
    pub folder: PathBuf,
    pub created: Timestamp,
    pub labels: HashMap<String, String>,
    pub is_anonymous: bool,
    /// Each sandbox that has it mounted holds a copy of this.
    pub mounted: Arc<()>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Status {
    #[default]
    Created,
    Running,
    Paused,
    Restarting,
    Exited,
}

#[derive(Default)]
pub struct State {
    pub name: String,
    pub status: Status,
    pub run: Option<Arc<Run>>,
    pub started: Option<Timestamp>,
    pub finished: Option<Timestamp>,
    pub exit_code: i32,
    /// Why it could not start.
    pub error: String,
    /// How often it has ended, or has failed to start.
    pub exits: usize,
    /// How often its restart policy has started it again.
    pub restarts: i64,
    pub health: Option<Health>,
    /// The networks that it joins whenever it runs, by their names.
    pub endpoints: IndexMap<String, EndpointSettings>,
    pub published: Vec<Published>,
    /// A client has stopped it, so its restart policy does not apply.
    pub is_stopped_by_client: bool,
    /// A client is restarting it, so it is not removed when it ends.
    pub is_due_again: bool,
    /// It has ended, but a slow client has yet to take the last of its output.
    pub is_draining: bool,
    pub is_removed: bool,
}

/// A container from one start to its end.
pub struct Run {
    pub sandbox: SharedSandbox,
    pub handle: Arc<SandboxHandle>,
    pub main: Process,
    pub input: Mutex<Option<Arc<File>>>,
    pub terminal: Option<Terminal>,
    /// Whoever copies files holds this for reading, and the sandbox stays until they are done.
    pub copies: RwLock<()>,
}

impl Status {
    pub fn word(self) -> &'static str {
        match self {
            Self::Created => "created",
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Restarting => "restarting",
            Self::Exited => "exited",
        }
    }

    pub fn is_running(self) -> bool {
        !matches!(self, Self::Created | Self::Exited)
    }
}

impl Container {
    pub fn state(&self) -> MutexGuard<'_, State> {
        locked(&self.state)
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state());
        self.changed.notify_all();
        result
    }

    /// Waits at most `timeout` for the state to be as wanted, and says whether it is.
    pub fn wait_until(&self, timeout: Duration, is_wanted: impl Fn(&State) -> bool) -> bool {
        let waited = self.changed.wait_timeout_while(self.state(), timeout, |state| !is_wanted(state));
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    pub fn name(&self) -> String {
        self.state().name.clone()
    }

    pub fn run(&self) -> Outcome<Arc<Run>> {
        self.state()
            .run
            .clone()
            .ok_or_else(|| Fault::conflict(format!("container {} is not running", self.id)))
    }

    /// Returns the run, if it can start a process.
    pub fn active_run(&self) -> Outcome<Arc<Run>> {
        if self.state().status == Status::Paused {
            return Err(Fault::conflict(format!(
                "Container {} is paused, unpause the container first",
                self.id
            )));
        }
        self.run()
    }

    pub fn has_terminal(&self) -> bool {
        self.config.tty == Some(true)
    }

    pub fn label(&self, key: &str) -> Option<&String> {
        self.config.labels.as_ref()?.get(key)
    }

    pub fn network_mode(&self) -> &str {
        self.host_config.network_mode.as_deref().unwrap_or_default()
    }

    /// Lists its volumes, each with where it has it.
    pub fn volumes(&self) -> impl Iterator<Item = (&PathBuf, &Arc<Volume>)> {
        self.mounts.iter().filter_map(|mount| match &mount.source {
            Source::Volume(volume) => Some((&mount.target, volume)),
            _ => None,
        })
    }
}
