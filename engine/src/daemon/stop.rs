//! Signals, stops and removes containers.

use std::sync::Arc;
use std::time::Duration;

use repro_sandbox::Signal;

use super::Daemon;
use crate::container::{Container, Status};
use crate::fault::{Fault, Outcome};
use crate::locked;

const DEFAULT_STOP_SECONDS: i64 = 10;
const FOR_EVER: Duration = Duration::from_secs(1 << 30);

/// Reads a signal's name or number. An empty text gives `None`.
pub fn parse_signal(text: &str) -> Outcome<Option<Signal>> {
    let by_name = || format!("SIG{}", text.to_uppercase().trim_start_matches("SIG")).parse().ok();
    let signal = text.parse::<i32>().map_or_else(|_| by_name(), |number| Signal::try_from(number).ok());
    if signal.is_some() || text.is_empty() {
        Ok(signal)
    } else {
        Err(Fault::invalid(format!("invalid signal: {text}")))
    }
}

impl Daemon {
    fn stop_signal(container: &Container) -> Signal {
        parse_signal(container.config.stop_signal.as_deref().unwrap_or_default())
            .ok()
            .flatten()
            .unwrap_or(Signal::SIGTERM)
    }

    pub fn kill(&self, container: &Container, signal: Signal) -> Outcome {
        let run = container.run()?;
        if signal == Signal::SIGKILL {
            return self.stop(container, Some(signal), None).map(drop);
        }
        container.update(|state| state.is_stopped_by_client |= signal == Self::stop_signal(container));
        self.announce(container, "kill", &[("signal", (signal as i32).to_string())]);
        Ok(run.sandbox.lock().signal_alone(run.main, signal)?)
    }

    /// Sends a signal, and kills the container if it still runs after `seconds`. Returns whether it was running.
    pub fn stop(&self, container: &Container, signal: Option<Signal>, seconds: Option<i64>) -> Outcome<bool> {
        // A start that is under way gets to its end first.
        let operation = locked(&container.operation);
        let (was_running, run, exits) = container.update(|state| {
            let was_running = state.status.is_running();
            state.is_stopped_by_client = true;
            if state.status == Status::Restarting {
                state.status = Status::Exited;
            }
            (was_running, state.run.clone(), state.exits)
        });
        drop(operation);
        let Some(run) = run else { return Ok(was_running) };
        let signal = signal.unwrap_or(Self::stop_signal(container));
        self.announce(container, "kill", &[("signal", (signal as i32).to_string())]);
        // These fail only if the container has ended meanwhile.
        run.sandbox.lock().signal_alone(run.main, signal).ok();
        run.sandbox.lock().signal_all(Signal::SIGCONT).ok();
        let seconds = seconds.or(container.config.stop_timeout).unwrap_or(DEFAULT_STOP_SECONDS);
        let patience = u64::try_from(seconds).map_or(FOR_EVER, Duration::from_secs).min(FOR_EVER);
        if !container.wait_until(patience, |state| state.exits > exits) {
            run.sandbox.lock().stop();
            container.wait_until(FOR_EVER, |state| state.exits > exits);
        }
        self.announce(container, "stop", &[]);
        Ok(true)
    }

    pub fn restart(
        self: &Arc<Self>,
        container: &Arc<Container>,
        signal: Option<Signal>,
        seconds: Option<i64>,
    ) -> Outcome {
        container.update(|state| state.is_due_again = true);
        let stopped = self.stop(container, signal, seconds);
        container.update(|state| state.is_due_again = false);
        stopped.and_then(|_| self.start(container))?;
        self.announce(container, "restart", &[]);
        Ok(())
    }

    pub fn pause(&self, container: &Container, pauses: bool) -> Outcome {
        let run = container.run()?;
        let (from, to) =
            if pauses { (Status::Running, Status::Paused) } else { (Status::Paused, Status::Running) };
        container.update(|state| {
            if state.status != from {
                return Err(Fault::conflict(format!(
                    "Container {} is {}",
                    container.id,
                    if pauses { "already paused" } else { "not paused" }
                )));
            }
            state.status = to;
            Ok(())
        })?;
        run.sandbox.lock().signal_all(if pauses { Signal::SIGSTOP } else { Signal::SIGCONT })?;
        self.announce(container, if pauses { "pause" } else { "unpause" }, &[]);
        Ok(())
    }

    pub fn remove(&self, container: &Container, may_kill: bool, with_volumes: bool) -> Outcome {
        if may_kill {
            self.stop(container, Some(Signal::SIGKILL), None)?;
        }
        let operation = locked(&container.operation);
        if container.state().is_removed {
            return Ok(());
        } else if container.state().status.is_running() {
            return Err(Fault::conflict(format!(
                "cannot remove container \"/{}\": container is running: stop the container before removing or force remove",
                container.name()
            )));
        }
        locked(&self.containers).shift_remove(&container.id);
        locked(&self.execs).retain(|_, exec| exec.container.id != container.id);
        let deleted = container.prepared.delete();
        for (_, volume) in container.volumes().filter(|(_, volume)| with_volumes && volume.is_anonymous) {
            // Another container may have it too.
            self.remove_volume(volume).ok();
        }
        if !container.state().is_draining {
            container.output.close();
        }
        container.update(|state| state.is_removed = true);
        drop(operation);
        self.announce(container, "destroy", &[]);
        Ok(deleted?)
    }
}
