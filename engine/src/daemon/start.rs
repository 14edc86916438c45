//! Starts a container.

use std::sync::{Arc, RwLock};
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use repro_sandbox::{Command, Network, Passed};

use super::Daemon;
use super::health::HealthCheck;
use super::watch::Held;
use crate::container::{Container, Run, Source, State, Status};
use crate::fault::{Fault, Outcome};
use crate::process::{SharedSandbox, code_of};
use crate::{locked, networks};

const MAX_RUNNING: usize = 64;

impl Daemon {
    /// Returns `false` if the container is running already.
    pub fn start(self: &Arc<Self>, container: &Arc<Container>) -> Outcome<bool> {
        self.start_if(container, |state| state.run.is_none())
    }

    pub(super) fn start_if(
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
        let machine =
            self.settings.machine_in_use.upgrade().filter(|_| has_jobs_files || !container.is_service);
        let in_use = machine.into_iter().chain(self.hold_volumes(container)).collect();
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
        let fixed_ports: Vec<u16> =
            container.bindings.iter().map(|binding| *binding.numbers.start()).collect();
        let (_attached, answered) = self.job.call(move |containers, _, _| {
            containers.images.published_ports.extend(fixed_ports);
            if let Some(recorder) = containers.recorder().filter(|_| has_jobs_gateway) {
                recorder.set_system(Some(prepared.system.clone()));
            }
            Ok((
                containers.attach(gateway, &prepared)?,
                containers.recorder().map_or(0, |recorder| recorder.answered()),
            ))
        })?;
        self.networks().plug(&container.id, &handle, 0)?;
        let proxy = self.publish(container, &handle)?;
        if !container.is_service {
            (self.settings.observe)(sandbox.processes()?);
        }
        let held = Held { proxy, _attached, in_use, since: SystemTime::now(), answered, has_jobs_gateway };

        let sandbox = SharedSandbox::new(sandbox)?;
        let command = Command { terminal: container.has_terminal(), ..container.prepared.command.clone() };
        let child = sandbox.spawn(&command, container.config.open_stdin == Some(true))?;
        sandbox.await_command();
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
            copies: RwLock::default(),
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

    /// Lends `work` a sandbox with the container's files, whether or not it runs.
    pub fn with_files<T>(
        &self,
        container: &Container,
        work: impl FnOnce(&SharedSandbox) -> Outcome<T>,
    ) -> Outcome<T> {
        loop {
            let operation = locked(&container.operation);
            let Ok(run) = container.run() else {
                let _volumes = self.hold_volumes(container);
                let passed = Passed { network: None, mounts: self.clone_mounts(container)? };
                return work(&SharedSandbox::new(container.prepared.start(Network::None, passed)?)?);
            };
            let exits = container.state().exits;
            drop(operation);
            let copying = run.copies.read();
            if !run.sandbox.lock().is_stopped() {
                return work(&run.sandbox);
            }
            drop(copying);
            container.wait_until(Duration::from_secs(60), |state| state.exits > exits);
        }
    }
}
