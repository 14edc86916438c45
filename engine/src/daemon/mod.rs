//! The engine's containers, networks and volumes, and what can be done with them.

mod create;
mod exec;
mod health;
mod mounts;
mod start;
mod stop;
mod watch;
mod wiring;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use indexmap::IndexMap;
use jiff::Timestamp;
use repro_containers::NamedVolumes;
use repro_model::Digest;
use repro_sandbox::{ProcessTable, Sandbox, SandboxHandle};
use tokio::runtime::Handle;

pub use self::exec::Exec;
pub use self::health::{HealthCheck, MAX_OUTPUT_BYTES};
pub use self::stop::parse_signal;
use crate::container::{Container, Volume};
use crate::events::Events;
use crate::fault::{Fault, Outcome};
use crate::job::Job;
use crate::locked;
use crate::networks::Networks;

pub struct Settings {
    /// An empty folder of the job's lease.
    pub folder: PathBuf,
    /// The job's own sandbox, which is the host as far as a container knows.
    pub machine: Arc<SandboxHandle>,
    /// The engine upgrades this for as long as that sandbox must not start again.
    pub machine_in_use: Weak<()>,
    /// Whether the job has a network of its own.
    pub has_network: bool,
    /// Whether the job's own sandbox stands for a container. Published ports are then not on its loopback.
    pub is_container: bool,
    /// Whether each user has an id of its own.
    pub has_range: bool,
    pub volumes: NamedVolumes,
    /// Whether the user has said what a container gets that asks for GPUs.
    pub has_chosen_gpus: bool,
    /// Takes the processes of each container that a client starts.
    pub observe: Box<dyn Fn(ProcessTable) + Send + Sync>,
}

pub struct Daemon {
    pub settings: Settings,
    pub job: Job,
    pub runtime: Handle,
    pub events: Events,
    containers: Mutex<IndexMap<String, Arc<Container>>>,
    execs: Mutex<IndexMap<String, Arc<Exec>>>,
    networks: Mutex<Networks>,
    volumes: Mutex<IndexMap<String, Arc<Volume>>>,
    /// Held while a container is created or renamed, so that names stay unique and a volume is filled once.
    creating: Mutex<()>,
    /// Held while ports are chosen.
    publishing: Mutex<()>,
    ids: AtomicUsize,
    is_stopped: AtomicBool,
}

/// The place of a Docker action's container in the network of the job's services.
pub struct Guest {
    daemon: Arc<Daemon>,
    id: String,
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.daemon.networks().release(&self.id);
    }
}

impl Daemon {
    pub fn new(settings: Settings, job: Job, runtime: Handle) -> Self {
        let volume = |(name, folder): (&String, &PathBuf)| {
            let volume = Volume {
                name: name.clone(),
                folder: folder.clone(),
                created: Timestamp::now(),
                labels: HashMap::new(),
                is_anonymous: false,
                mounted: Arc::default(),
            };
            (name.clone(), Arc::new(volume))
        };
        Self {
            networks: Networks::new(settings.has_network.then(|| settings.machine.clone())).into(),
            volumes: settings.volumes.iter().map(volume).collect::<IndexMap<_, _>>().into(),
            settings,
            job,
            runtime,
            events: Events::default(),
            containers: Mutex::default(),
            execs: Mutex::default(),
            creating: Mutex::default(),
            publishing: Mutex::default(),
            ids: AtomicUsize::new(0),
            is_stopped: AtomicBool::new(false),
        }
    }

    /// Ids follow from a count, so that a replay has the same.
    fn new_id(&self) -> String {
        Digest::of(self.ids.fetch_add(1, Ordering::SeqCst).to_string()).hex()
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped.load(Ordering::SeqCst)
    }

    pub fn networks(&self) -> MutexGuard<'_, Networks> {
        locked(&self.networks)
    }

    /// Lists the containers, the oldest first.
    pub fn containers(&self) -> Vec<Arc<Container>> {
        locked(&self.containers).values().cloned().collect()
    }

    /// Finds a container by its name, or by the start of its id.
    pub fn find(&self, name: &str) -> Outcome<Arc<Container>> {
        let all = self.containers();
        if let Some(named) = all.iter().find(|container| container.name() == name.trim_start_matches('/')) {
            return Ok(named.clone());
        }
        match all
            .iter()
            .filter(|container| !name.is_empty() && container.id.starts_with(name))
            .collect::<Vec<_>>()[..]
        {
            [only] => Ok(only.clone()),
            [] => Err(Fault::absent(format!("No such container: {name}"))),
            _ => Err(Fault::invalid(format!("multiple IDs found with provided prefix: {name}"))),
        }
    }

    pub fn announce(&self, container: &Container, action: &str, details: &[(&str, String)]) {
        let mut attributes = container.config.labels.clone().unwrap_or_default();
        attributes.insert("image".into(), container.config.image.clone().unwrap_or_default());
        attributes.insert("name".into(), container.name());
        attributes.extend(details.iter().map(|(key, value)| ((*key).into(), value.clone())));
        self.events.add("container", action, &container.id, attributes);
    }

    /// Joins a sandbox that has a card of its own to a network, until the result is dropped.
    pub fn admit(self: &Arc<Self>, network: &str, sandbox: &Sandbox) -> Outcome<Guest> {
        let guest = Guest { daemon: self.clone(), id: self.new_id() };
        let handle = sandbox.handle()?.into();
        let mut networks = self.networks();
        let joined = networks.reserve(network, &guest.id, vec![guest.id[..12].into()], &Default::default());
        let joined = joined.and_then(|_| networks.plug(&guest.id, &handle, 1));
        drop(networks);
        joined.map(|()| guest)
    }

    /// Kills every container, and returns once their processes are gone.
    pub fn stop_all(&self) {
        self.is_stopped.store(true, Ordering::SeqCst);
        let runs: Vec<_> = self.containers().iter().filter_map(|container| container.run().ok()).collect();
        std::thread::scope(|scope| {
            for run in &runs {
                scope.spawn(|| run.sandbox.lock().stop());
            }
        });
    }
}
