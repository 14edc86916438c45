//! Watches a container until it ends, and then restarts or removes it if it asks for that.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, SystemTime};

use bollard_stubs::models::{HealthStatusEnum, RestartPolicyNameEnum as Policy};
use jiff::Timestamp;
use repro_recorder::AttachedGateway;
use repro_sandbox::Exit;

use super::Daemon;
use crate::container::{Container, Run, Status};
use crate::locked;
use crate::ports::Proxy;
use crate::process::{KILLED, Outputs};

/// How long the end of a container waits for a client that is slow to take its last output.
const DRAIN: Duration = Duration::from_secs(2);
const FIRST_RESTART_DELAY: Duration = Duration::from_millis(100);

/// What lasts as long as a run.
pub struct Held {
    pub proxy: Option<Proxy>,
    pub _attached: Option<AttachedGateway>,
    /// Keeps its volumes from being filled, and the job's sandbox from starting again.
    pub in_use: Vec<Arc<()>>,
    pub since: SystemTime,
    /// How many requests the recorder had answered at the start.
    pub answered: usize,
    pub has_jobs_gateway: bool,
}

impl Daemon {
    pub(super) fn watch(
        self: &Arc<Self>,
        container: &Arc<Container>,
        run: Arc<Run>,
        outputs: Outputs,
        held: Held,
    ) {
        let clock = Instant::now();
        let (is_pumping, drained) = mpsc::channel::<()>();
        let owned = container.clone();
        std::thread::spawn(move || {
            outputs.pump(|_| false, |stream, bytes| owned.output.write(stream, bytes));
            drop(is_pumping);
        });
        let code = match run.sandbox.wait(run.main) {
            // Under Docker it would be process 1, which ignores a signal that it has no handler for until it is killed.
            Exit::Signal(_)
                if container.state().is_stopped_by_client && container.host_config.init != Some(true) =>
            {
                KILLED.code()
            }
            exit => exit.code(),
        };
        let copies = run.copies.write();
        // Nothing in a container outlives its command.
        run.sandbox.lock().stop();
        drop(copies);
        let is_drained = drained.recv_timeout(DRAIN) == Err(mpsc::RecvTimeoutError::Disconnected);
        drop(run);

        let operation = locked(&container.operation);
        self.note_installed(container, &held);
        self.networks().release(&container.id);
        drop(held.proxy);
        drop(held.in_use);
        let (restarts, is_kept) = container.update(|state| {
            let restarts = !self.is_stopped()
                && !state.is_stopped_by_client
                && must_restart(container, code, state.restarts);
            state.status = if restarts { Status::Restarting } else { Status::Exited };
            state.restarts += i64::from(restarts);
            state.run = None;
            state.is_draining = !is_drained;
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
                owned.update(|state| state.is_draining = false);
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
