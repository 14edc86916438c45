//! A job's `services`, run as GitHub's runner has Docker run them.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bollard_stubs::models::{
    ContainerCreateBody, EndpointSettings, HealthStatusEnum, HostConfig, NetworkCreateRequest,
    NetworkingConfig,
};
use repro_cache::{Meter, Screen};
use repro_containers::{Containers, Service};
use repro_core::{Result, StepError, StepResult};
use repro_model::{ContainerFiles, Image};
use repro_sandbox::{Sandbox, Signal};

use crate::Engine;
use crate::container::{Container, Run, Status};
use crate::daemon::{Daemon, Guest, HealthCheck, MAX_OUTPUT_BYTES};
use crate::fault::{Fault, Outcome};
use crate::ports::Port;

pub const NETWORK: &str = "github_network_repro";
/// How long a service with no health check has to open its ports.
const PATIENCE: Duration = Duration::from_secs(60);
const MAX_WARM_UP: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_millis(5);
const MAX_PROBE_PAUSE: Duration = Duration::from_millis(500);

/// The services of a job, from the moment at which they begin to start.
pub struct Services {
    daemon: Arc<Daemon>,
    started: Arc<OnceLock<Started>>,
}

struct Started {
    services: Vec<RunningService>,
    /// What is worth a note, or why the job has failed.
    outcome: Outcome<Vec<String>>,
}

pub struct RunningService {
    /// Its key in `services`.
    pub id: String,
    container: Arc<Container>,
    /// Maps the number of each published port to the number that it has outside.
    pub ports: BTreeMap<u16, u16>,
}

impl Engine {
    /// Begins to start the services, each on its image and on any files that an earlier run has left. The job's event
    /// loop must run until [`Services::outcome`] has a value.
    pub fn start_services(&self, wanted: Vec<(Service, Image, Option<ContainerFiles>)>) -> Services {
        let services = Services { daemon: self.daemon.clone(), started: Arc::default() };
        let daemon = self.daemon.clone();
        let started = services.started.clone();
        std::thread::spawn(move || {
            let mut services = Vec::new();
            let outcome = start_all(&daemon, wanted, &mut services);
            started.get_or_init(|| Started { services, outcome });
            // This wakes the event loop.
            daemon.job.call(|_, _, _| Ok(())).ok();
        });
        services
    }
}

impl Services {
    /// Once all are ready or one has failed, returns the notes for the user or the cause.
    pub fn outcome(&self) -> Option<Result<&[String], &str>> {
        Some(self.started.get()?.outcome.as_deref().map_err(|fault| fault.message.as_str()))
    }

    pub fn all(&self) -> &[RunningService] {
        self.started.get().map_or(&[], |started| &started.services)
    }

    /// Lets the container of a Docker action reach the services by their names.
    pub fn admit(&self, sandbox: &Sandbox) -> StepResult<Guest> {
        self.daemon.admit(NETWORK, sandbox).map_err(|fault| StepError::Failed(fault.message))
    }
}

impl RunningService {
    pub fn container_id(&self) -> &str {
        &self.container.id
    }

    /// Fails if the service passed an early check, but ended before Docker would have made its first.
    pub fn check_lifetime(&self) -> StepResult {
        let state = self.container.state();
        let lifetime =
            state.started.zip(state.finished).map(|(start, end)| end.duration_since(start).unsigned_abs());
        let is_short = HealthCheck::of(&self.container)
            .zip(lifetime)
            .is_some_and(|(check, lifetime)| lifetime < check.first_pause());
        if is_short && state.status == Status::Exited && !state.is_stopped_by_client {
            let code = state.exit_code;
            return Err(StepError::failed(format!(
                "the service `{}` ended with the exit code {code} before Docker would have checked its health",
                self.id
            )));
        }
        Ok(())
    }

    /// Returns what it has printed so far, line by line.
    pub fn log(&self) -> impl Iterator<Item = String> + use<> {
        self.container.output.history().lines()
    }

    /// Stores its files as a power cut would leave them. `left_out` gets those that hold a secret.
    pub fn store_files(
        &self,
        containers: &Containers,
        screen: &Screen,
        meter: &dyn Meter,
        left_out: &mut Vec<String>,
    ) -> Result<Option<ContainerFiles>> {
        if self.container.state().is_removed {
            return Ok(None);
        }
        let run = self.container.active_run().ok();
        let signal = |signal| run.iter().for_each(|run| _ = run.sandbox.lock().signal_all(signal));
        signal(Signal::SIGSTOP);
        let mut store = || {
            let changes = containers.store_changes(&self.container.prepared, screen.clone(), meter)?;
            left_out.extend(changes.left_out);
            let mut volumes = BTreeMap::new();
            for (target, volume) in self.container.volumes() {
                let (files, secret) =
                    containers.store_volume(&volume.folder, target, screen.clone(), meter)?;
                left_out.extend(secret);
                volumes.insert(target.display().to_string(), files);
            }
            Ok(Some(ContainerFiles { changes: changes.tree, volumes }))
        };
        let stored = store();
        signal(Signal::SIGCONT);
        stored
    }
}

fn start_all(
    daemon: &Arc<Daemon>,
    wanted: Vec<(Service, Image, Option<ContainerFiles>)>,
    all: &mut Vec<RunningService>,
) -> Outcome<Vec<String>> {
    daemon.networks().create(NetworkCreateRequest { name: NETWORK.into(), ..Default::default() })?.has_job =
        daemon.settings.is_container;
    let cannot_start =
        |id: &str, fault: Fault| Fault::failed(format!("the service `{id}` cannot start: {}", fault.message));
    // Files are restored by plain paths, so that is done before any container runs.
    for (service, image, files) in wanted {
        let id = service.id.clone();
        let container = create(daemon, service, image, files).map_err(|fault| cannot_start(&id, fault))?;
        all.push(RunningService { id, container, ports: BTreeMap::new() });
    }
    for RunningService { id, container, ports } in all.iter_mut() {
        daemon.start(container).map_err(|fault| cannot_start(id, fault))?;
        ports.extend(
            container
                .state()
                .published
                .iter()
                .map(|published| (published.port.number, published.address.port())),
        );
    }
    let notes = all.iter().map(|service| await_readiness(daemon, service).transpose());
    notes.flatten().collect()
}

fn create(
    daemon: &Daemon,
    service: Service,
    image: Image,
    files: Option<ContainerFiles>,
) -> Outcome<Arc<Container>> {
    let Service { id, name, mut aliases, config, host_config, .. } = service;
    aliases.push(id.clone());
    let endpoint = EndpointSettings { aliases: Some(aliases), ..Default::default() };
    let config = ContainerCreateBody {
        host_config: Some(HostConfig { network_mode: Some(NETWORK.into()), ..host_config }),
        networking_config: Some(NetworkingConfig {
            endpoints_config: Some(HashMap::from([(NETWORK.into(), endpoint)])),
        }),
        ..config
    };
    // GitHub's names are random, but have the image's in them, and scripts search for that.
    let of_image: String =
        config.image.iter().flat_map(|name| name.chars()).filter(char::is_ascii_alphanumeric).collect();
    let name = name.unwrap_or(format!("{}_{of_image:.200}", &repro_model::Digest::of(&id).hex()[..32]));
    let container = daemon.create(&name, config, Some(image))?;
    let Some(ContainerFiles { changes, volumes }) = files else { return Ok(container) };
    let owned = container.clone();
    // A volume of the job's own container is mounted already.
    let of_job = daemon.settings.volumes.clone();
    daemon.job.call(move |containers, _, _| {
        containers.restore_changes(&owned.prepared, changes)?;
        for (target, volume) in owned.volumes().filter(|(_, volume)| !of_job.contains_key(&volume.name)) {
            if let Some(files) = volumes.get(&target.display().to_string()) {
                repro_cache::remove_all(&volume.folder)?;
                fs_err::create_dir(&volume.folder)?;
                containers.restore_volume(&volume.folder, files)?;
            }
        }
        Ok(())
    })?;
    Ok(container)
}

/// Waits until a service is healthy, and returns any note for the user.
///
/// Docker's first check comes only after a whole interval. We check at once, but believe it only when the ports are
/// open, since the entry points of databases first run a server that listens on none. On GitHub a service with no check
/// has the seconds that the first steps take. Here those take none, so we wait for its ports.
fn await_readiness(
    daemon: &Daemon,
    RunningService { id, container, .. }: &RunningService,
) -> Outcome<Option<String>> {
    let clock = Instant::now();
    let check = HealthCheck::of(container);
    let mut pause = TICK;
    while !daemon.is_stopped() {
        let (status, code, run, health) = {
            let state = container.state();
            (state.status, state.exit_code, state.run.clone(), state.health.clone().unwrap_or_default())
        };
        let ended = format!("the service `{id}` has ended with the exit code {code}");
        match (&check, run) {
            (Some(_), _) if health.status == Some(HealthStatusEnum::HEALTHY) => return Ok(None),
            (Some(_), None) if status != Status::Restarting => return Err(Fault::failed(ended)),
            (Some(_), Some(_)) if health.status == Some(HealthStatusEnum::UNHEALTHY) => {
                let said = health.log.and_then(|mut log| log.pop()?.output).unwrap_or_default();
                let said = said
                    .trim()
                    .lines()
                    .next()
                    // A line that has been cut may end within a secret, which could then not be masked.
                    .filter(|line| line.len() < MAX_OUTPUT_BYTES / 2)
                    .map(|said| format!(": its check said `{said}`"));
                return Err(Fault::failed(format!(
                    "the service `{id}` never became healthy{}",
                    said.unwrap_or_default()
                )));
            }
            (Some(check), Some(run)) if has_open_ports(container, &run) => {
                let result = check.probe(&run);
                if result.exit_code == Some(0) {
                    daemon.note_health(container, &run, check, result, clock.elapsed());
                    continue;
                }
                pause = (pause * 3 / 2).min(MAX_PROBE_PAUSE);
            }
            (None, None) => return Ok(Some(ended)),
            (None, Some(run)) if has_open_ports(container, &run) => {
                await_rest(&run);
                return Ok(None);
            }
            (None, Some(_)) if clock.elapsed() > PATIENCE => {
                return Ok(Some(format!(
                    "the service `{id}` has no health check, and has not opened its ports in a minute"
                )));
            }
            _ => {}
        }
        std::thread::sleep(pause);
    }
    Err(StepError::Stopped(None).into())
}

/// A database opens its port before it has read its files, and turns clients away until then.
fn await_rest(run: &Run) {
    let Ok(processes) = run.sandbox.lock().processes() else { return };
    let clock = Instant::now();
    let mut idle_ticks = 0;
    while idle_ticks < 3 && clock.elapsed() < MAX_WARM_UP {
        idle_ticks = if processes.is_idle() { idle_ticks + 1 } else { 0 };
        std::thread::sleep(TICK);
    }
}

/// Whether the service listens on all its published ports, or else on one of those that its image names.
fn has_open_ports(container: &Container, run: &Run) -> bool {
    let tables = run.sandbox.lock().processes().map(|table| table.tcp_sockets()).unwrap_or_default();
    let open: Vec<u16> = tables.lines().filter_map(listening_port).collect();
    let numbers = |ports: &mut dyn Iterator<Item = Port>| {
        ports.filter(|port| !port.is_udp).map(|port| port.number).collect::<Vec<_>>()
    };
    let published = numbers(&mut container.bindings.iter().map(|binding| binding.port));
    let exposed = numbers(
        &mut container.config.exposed_ports.iter().flatten().filter_map(|port| Port::parse(port).ok()),
    );
    published.iter().all(|port| open.contains(port))
        && (exposed.is_empty() || exposed.iter().any(|port| open.contains(port)))
}

/// Returns the port in a line of `/proc/net/tcp` or `tcp6`, if it is a listener that other machines can reach.
fn listening_port(line: &str) -> Option<u16> {
    let [_, local, _, "0A", ..] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    let (address, port) = local.split_once(':')?;
    // The kernel prints each four bytes as one number.
    let word = |start| Some(u32::from_str_radix(address.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..address.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let address = <[u8; 4]>::try_from(&*bytes)
        .map(IpAddr::from)
        .or(<[u8; 16]>::try_from(&*bytes).map(IpAddr::from))
        .ok()?
        .to_canonical();
    u16::from_str_radix(port, 16).ok().filter(|_| !address.is_loopback() && address != repro_sandbox::GATEWAY)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_listener_beyond_the_loopback_and_the_gateway_counts() {
        for (local, state, port) in [
            ("00000000:1538", "0A", Some(5432)),
            ("00000000000000000000000000000000:18EB", "0A", Some(6379)),
            ("020012AC:1538", "01", None),
            ("0100007F:1538", "0A", None),
            ("00000000000000000000000001000000:1538", "0A", None),
            ("010012C6:0050", "0A", None),
        ] {
            assert_eq!(listening_port(&format!("   0: {local} 00000000:0000 {state} 0")), port, "{local}");
        }
    }
}
