//! Starts a container, and watches it until it ends.

use std::net::Ipv4Addr;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, SystemTime};

use bollard_stubs::models::{HealthStatusEnum, RestartPolicyNameEnum as Policy};
use jiff::Timestamp;
use repro_recorder::AttachedGateway;
use repro_sandbox::{Command, Network, Passed, SandboxHandle};

use super::Daemon;
use super::health::HealthCheck;
use crate::container::{Container, Run, Source, State, Status};
use crate::fault::{Fault, Outcome};
use crate::locked;
use crate::networks::{self, HOST_GATEWAY};
use crate::ports::{Proxy, Published};
use crate::process::{Outputs, SharedSandbox, code_of};

const MAX_RUNNING: usize = 64;
/// How long the end of a container waits for a client that is slow to take its last output.
const DRAIN: Duration = Duration::from_secs(2);
const FIRST_RESTART_DELAY: Duration = Duration::from_millis(100);

/// What lasts as long as a run.
struct Held {
    proxy: Option<Proxy>,
    _attached: Option<AttachedGateway>,
    _machine: Option<Arc<()>>,
    since: SystemTime,
    /// How many requests the recorder had answered at the start.
    answered: usize,
    has_jobs_gateway: bool,
}

impl Daemon {
    /// Returns `false` if the container is running already.
    pub fn start(self: &Arc<Self>, container: &Arc<Container>) -> Outcome<bool> {
        self.start_if(container, |state| state.run.is_none())
    }

    fn start_if(
        self: &Arc<Self>,
        container: &Arc<Container>,
        is_due: impl FnOnce(&State) -> bool,
    ) -> Outcome<bool> {
        let _span = tracing::info_span!("start_container").entered();
        let operation = locked(&container.operation);
        if container.state().is_removed {
            return Err(Fault::absent(format!("No such container: {}", container.id)));
        } else if !is_due(&container.state()) {
            return Ok(false);
        }
        let Err(fault) = self.launch(container) else { return Ok(true) };
        self.networks().release(&container.id);
        container.output.close();
        container.update(|state| {
            state.status = if state.started.is_some() { Status::Exited } else { Status::Created };
            state.error.clone_from(&fault.message);
            state.exit_code = code_of(&fault);
            state.published.clear();
            state.exits += 1;
        });
        drop(operation);
        if container.host_config.auto_remove == Some(true) {
            self.remove(container, false, true)?;
        }
        Err(fault)
    }

    fn launch(self: &Arc<Self>, container: &Arc<Container>) -> Outcome {
        if self.containers().iter().filter(|other| other.state().run.is_some()).count() >= MAX_RUNNING {
            return Err(Fault::failed(format!("{MAX_RUNNING} containers are running, which is the limit")));
        }
        // A service's network outlasts a restart of the job's sandbox, but a mount of its files would not.
        let has_jobs_files = container.mounts.iter().any(|mount| matches!(mount.source, Source::Job { .. }));
        let _machine =
            self.settings.machine_in_use.upgrade().filter(|_| has_jobs_files || !container.is_service);
        let (network, joined) = self.network_of(container)?;
        let addresses =
            if network == Network::Unplugged { self.reserve_addresses(container)? } else { Vec::new() };
        container.prepared.overlay.rewrite("/etc/hosts", &self.hosts_of(container, &addresses)?)?;
        let passed = Passed { network: joined.as_deref(), mounts: self.clone_mounts(container)? };
        let mut sandbox = container.prepared.start(network, passed)?;
        let handle = Arc::new(sandbox.handle()?);

        let gateway = sandbox.gateway.take();
        let prepared = container.prepared.clone();
        let has_jobs_gateway = container.network_mode() == networks::HOST;
        let (_attached, answered) = self.job.call(move |containers, _, _| {
            if let Some(recorder) = containers.recorder().filter(|_| has_jobs_gateway) {
                recorder.set_system(Some(prepared.system.clone()));
            }
            Ok((
                containers.attach(gateway, &prepared)?,
                containers.recorder().map_or(0, |recorder| recorder.answered()),
            ))
        })?;
        self.networks().plug(&container.id, &handle, 0)?;
        let proxy =
            addresses.first().map(|address| self.publish(container, &handle, *address)).transpose()?;
        if !container.is_service {
            (self.settings.observe)(sandbox.processes()?);
        }
        let held = Held { proxy, _attached, _machine, since: SystemTime::now(), answered, has_jobs_gateway };

        let sandbox = SharedSandbox::new(sandbox)?;
        let command = Command { terminal: container.has_terminal(), ..container.prepared.command.clone() };
        let child = sandbox.spawn(&command, container.config.open_stdin == Some(true))?;
        if let (Some(terminal), Some(&[rows, columns])) =
            (&child.terminal, container.host_config.console_size.as_deref())
        {
            terminal.resize(rows as u16, columns as u16);
        }
        let run = Arc::new(Run {
            sandbox,
            handle,
            main: child.process,
            input: child.input.map(Arc::new).into(),
            terminal: child.terminal,
        });
        let check = HealthCheck::of(container);
        container.update(|state| {
            state.status = Status::Running;
            state.run = Some(run.clone());
            state.started = Some(Timestamp::now());
            state.exit_code = 0;
            state.error.clear();
            state.is_stopped_by_client = false;
            state.health = check.as_ref().map(|_| HealthCheck::starting());
        });
        // The job may have ended just too early to see this run.
        if self.is_stopped() {
            run.sandbox.lock().stop();
        }
        self.announce(container, "start", &[]);
        if let Some(check) = check {
            let owned = (self.clone(), container.clone(), run.clone());
            std::thread::spawn(move || owned.0.watch_health(&owned.1, &owned.2, &check));
        }
        let owned = (self.clone(), container.clone());
        std::thread::spawn(move || owned.0.watch(&owned.1, run, child.outputs, held));
        Ok(())
    }

    /// Returns the container's kind of network, and the sandbox whose network that is if it is another's.
    fn network_of(&self, container: &Container) -> Outcome<(Network, Option<Arc<SandboxHandle>>)> {
        let mode = container.network_mode();
        Ok(match mode.strip_prefix("container:") {
            _ if mode == networks::NONE => (Network::None, None),
            _ if !self.settings.has_network => {
                if !container.bindings.is_empty() || ![networks::DEFAULT, networks::HOST].contains(&mode) {
                    return Err(Fault::unsupported(
                        "a published port or a network of containers together with --network host",
                    ));
                }
                (Network::Host, None)
            }
            Some(other) => (Network::Joined, Some(self.find(other)?.run()?.handle.clone())),
            None if mode == networks::HOST => (Network::Joined, Some(self.settings.machine.clone())),
            None => (Network::Unplugged, None),
        })
    }

    fn reserve_addresses(&self, container: &Container) -> Outcome<Vec<Ipv4Addr>> {
        let endpoints = container.state().endpoints.clone();
        let names = names_of(container);
        let mut networks = self.networks();
        endpoints
            .iter()
            .map(|(network, endpoint)| networks.reserve(network, &container.id, names.clone(), endpoint))
            .collect()
    }

    pub fn connect(
        &self,
        container: &Container,
        network: &str,
        endpoint: bollard_stubs::models::EndpointSettings,
    ) -> Outcome {
        let _operation = locked(&container.operation);
        let names = names_of(container);
        let mut networks = self.networks();
        let (position, _) = networks.raise(network)?;
        let network = networks.all[position].name().to_owned();
        if [networks::HOST, networks::NONE].contains(&container.network_mode())
            || container.network_mode().starts_with("container:")
        {
            return Err(Fault::invalid(
                "container sharing network namespace with another container or host cannot be connected to any other network",
            ));
        } else if let Ok(run) = container.run() {
            if container.state().endpoints.contains_key(&network) {
                return Err(Fault::forbidden(format!(
                    "endpoint with name {} already exists in network {network}",
                    container.name()
                )));
            }
            networks.reserve(&network, &container.id, names, &endpoint)?;
            networks.plug(&container.id, &run.handle, 0)?;
        }
        container.update(|state| state.endpoints.insert(network, endpoint));
        Ok(())
    }

    fn hosts_of(&self, container: &Container, addresses: &[Ipv4Addr]) -> Outcome<String> {
        let mut text = String::from("127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n");
        for extra in container.host_config.extra_hosts.iter().flatten() {
            let (name, address) = extra
                .split_once(['=', ':'])
                .ok_or_else(|| Fault::invalid(format!("invalid extra host: {extra}")))?;
            if address == "host-gateway" && self.settings.has_network {
                self.networks().raise(networks::DEFAULT)?;
            }
            text += &format!("{}\t{name}\n", address.replace("host-gateway", &HOST_GATEWAY.to_string()));
        }
        let hostname = container.config.hostname.as_deref().unwrap_or_default();
        let without_card = addresses.is_empty().then_some(Ipv4Addr::new(127, 0, 1, 1));
        text.extend(addresses.iter().chain(&without_card).map(|address| format!("{address}\t{hostname}\n")));
        Ok(text)
    }

    fn publish(
        &self,
        container: &Container,
        handle: &Arc<SandboxHandle>,
        address: Ipv4Addr,
    ) -> Outcome<Proxy> {
        let _publishing = locked(&self.publishing);
        let taken: Vec<Published> =
            self.containers().iter().flat_map(|other| other.state().published.clone()).collect();
        let machine = Some(&*self.settings.machine).filter(|_| !self.settings.is_container);
        let mut proxy = Proxy::new(self.runtime.clone(), handle.clone(), address);
        container.bindings.iter().try_for_each(|binding| proxy.publish(binding, machine, &taken))?;
        container.update(|state| state.published.clone_from(&proxy.published));
        Ok(proxy)
    }

    fn watch(self: &Arc<Self>, container: &Arc<Container>, run: Arc<Run>, outputs: Outputs, held: Held) {
        let clock = Instant::now();
        let (is_pumping, drained) = mpsc::channel::<()>();
        let owned = container.clone();
        std::thread::spawn(move || {
            outputs.pump(|_| false, |stream, bytes| owned.output.write(stream, bytes));
            drop(is_pumping);
        });
        let code = run.sandbox.wait(run.main);
        // Nothing in a container outlives its command.
        run.sandbox.lock().stop();
        let is_drained = drained.recv_timeout(DRAIN) == Err(mpsc::RecvTimeoutError::Disconnected);
        drop(run);

        let operation = locked(&container.operation);
        self.note_installed(container, &held);
        self.networks().release(&container.id);
        drop(held.proxy);
        drop(held._machine);
        let (restarts, is_kept) = container.update(|state| {
            let restarts = !self.is_stopped()
                && !state.is_stopped_by_client
                && must_restart(container, code, state.restarts);
            state.status = if restarts { Status::Restarting } else { Status::Exited };
            state.restarts += i64::from(restarts);
            state.run = None;
            state.published.clear();
            state.finished = Some(Timestamp::now());
            state.exit_code = code;
            state.exits += 1;
            if let Some(health) = &mut state.health {
                health.status = Some(HealthStatusEnum::UNHEALTHY);
            }
            (restarts.then_some(state.restarts), state.is_due_again)
        });
        self.announce(container, "die", &[("exitCode", code.to_string())]);
        // A client that sees the end of the output must find the container stopped.
        if is_drained {
            container.output.close();
        } else {
            let owned = container.clone();
            std::thread::spawn(move || {
                drained.recv().ok();
                owned.output.close();
            });
        }
        drop(operation);
        if let Some(count) = restarts {
            // As with Docker, the delay doubles unless the container has run for a while.
            let doublings =
                if clock.elapsed() < Duration::from_secs(10) { count.clamp(1, 10) - 1 } else { 0 };
            container.wait_until(FIRST_RESTART_DELAY * (1 << doublings), |state| {
                state.status != Status::Restarting
            });
            self.start_if(container, |state| state.status == Status::Restarting && !self.is_stopped()).ok();
        } else if container.host_config.auto_remove == Some(true) && !is_kept && !self.is_stopped() {
            self.remove(container, false, true).ok();
        }
    }

    fn note_installed(&self, container: &Container, held: &Held) {
        let Held { since, answered, has_jobs_gateway, .. } = *held;
        let prepared = container.prepared.clone();
        let is_service = container.is_service;
        // This fails only if the job has ended.
        let noted = self.job.call(move |containers, _, _| {
            let Some(recorder) = containers.recorder() else { return Ok(()) };
            if has_jobs_gateway {
                recorder.set_system(None);
            }
            if recorder.answered() > answered && !is_service {
                containers.note_installed(&prepared, since)?;
            }
            Ok(())
        });
        noted.ok();
    }

    /// Lends `work` a sandbox with the container's files, whether or not it runs.
    pub fn with_files<T>(
        &self,
        container: &Container,
        work: impl FnOnce(&SharedSandbox) -> Outcome<T>,
    ) -> Outcome<T> {
        let operation = locked(&container.operation);
        if let Ok(run) = container.run() {
            drop(operation);
            return work(&run.sandbox);
        }
        let passed = Passed { network: None, mounts: self.clone_mounts(container)? };
        work(&SharedSandbox::new(container.prepared.start(Network::None, passed)?)?)
    }
}

/// Lists the names by which the other containers of a network know this one.
fn names_of(container: &Container) -> Vec<String> {
    [container.name(), container.id[..12].into()]
        .into_iter()
        .chain(container.config.hostname.clone())
        .collect()
}

fn must_restart(container: &Container, code: i32, restarts: i64) -> bool {
    let Some(policy) = &container.host_config.restart_policy else { return false };
    match policy.name {
        Some(Policy::ALWAYS | Policy::UNLESS_STOPPED) => true,
        Some(Policy::ON_FAILURE) => {
            code != 0 && policy.maximum_retry_count.is_none_or(|limit| limit == 0 || restarts < limit)
        }
        _ => false,
    }
}
