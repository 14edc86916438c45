//! Health checks, on Docker's schedule.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bollard_stubs::models::{Health, HealthStatusEnum, HealthcheckResult};
use jiff::Timestamp;
use repro_sandbox::{Command, Signal};

use super::Daemon;
use crate::container::{Container, Run, State, Status};

/// Docker keeps this much of a check's output, and this many results.
pub const MAX_OUTPUT_BYTES: usize = 4096;
const MAX_RESULTS: usize = 5;

pub struct HealthCheck {
    command: Command,
    interval: Duration,
    timeout: Duration,
    retries: i64,
    start_period: Duration,
    start_interval: Duration,
}

impl HealthCheck {
    pub fn of(container: &Container) -> Option<Self> {
        let config = container.config.healthcheck.as_ref()?;
        let (kind, words) = config.test.as_ref()?.split_first()?;
        let shell = || container.image.config.shell.clone().unwrap_or(vec!["/bin/sh".into(), "-c".into()]);
        let arguments = match kind.as_str() {
            "CMD" => words.into(),
            "CMD-SHELL" => [shell(), words.into()].concat(),
            _ => return None,
        };
        let or = |nanoseconds: Option<i64>, seconds| {
            nanoseconds
                .filter(|count| *count > 0)
                .map_or(Duration::from_secs(seconds), |count| Duration::from_nanos(count.cast_unsigned()))
        };
        Some(Self {
            command: Command { arguments, ..container.prepared.command.clone() },
            interval: or(config.interval, 30),
            timeout: or(config.timeout, 30),
            retries: config.retries.filter(|count| *count > 0).unwrap_or(3),
            start_period: or(config.start_period, 0),
            start_interval: or(config.start_interval, 5),
        })
    }

    pub(super) fn starting() -> Health {
        Health { status: Some(HealthStatusEnum::STARTING), failing_streak: Some(0), log: Some(Vec::new()) }
    }

    /// How long after the start Docker checks for the first time.
    pub fn first_pause(&self) -> Duration {
        if self.start_period.is_zero() { self.interval } else { self.start_interval }
    }

    /// Runs the check once.
    pub fn probe(&self, run: &Run) -> HealthcheckResult {
        let start = Some(Timestamp::now().to_string());
        let clock = Instant::now();
        let is_late = || clock.elapsed() > self.timeout;
        let (code, output) = match run.sandbox.spawn(&self.command, false) {
            Err(fault) => (-1, fault.message),
            Ok(child) => {
                let mut output = Vec::new();
                child.outputs.pump(
                    |_| is_late(),
                    |_, bytes| output.extend(bytes.iter().take(MAX_OUTPUT_BYTES - output.len())),
                );
                match run.sandbox.wait_unless(child.process, is_late) {
                    Some(exit) => (exit.code(), String::from_utf8_lossy(&output).into()),
                    None => {
                        run.sandbox.lock().signal(child.process, Signal::SIGKILL).ok();
                        run.sandbox.wait(child.process);
                        (-1, format!("Health check exceeded timeout ({:?})", self.timeout))
                    }
                }
            }
        };
        HealthcheckResult {
            start,
            end: Some(Timestamp::now().to_string()),
            exit_code: Some(code.into()),
            output: Some(output),
        }
    }

    /// Takes in a result that came this long after the start. Returns the new status, if it has changed.
    fn judge(
        &self,
        health: &mut Health,
        result: HealthcheckResult,
        age: Duration,
    ) -> Option<HealthStatusEnum> {
        let before = health.status;
        let streak = health.failing_streak.get_or_insert_default();
        if result.exit_code == Some(0) {
            *streak = 0;
            health.status = Some(HealthStatusEnum::HEALTHY);
        } else if before != Some(HealthStatusEnum::STARTING) || age >= self.start_period {
            *streak += 1;
            health.status = if *streak >= self.retries { Some(HealthStatusEnum::UNHEALTHY) } else { before };
        }
        let log = health.log.get_or_insert_default();
        log.push(result);
        log.drain(..log.len().saturating_sub(MAX_RESULTS));
        health.status.filter(|_| health.status != before)
    }
}

impl Daemon {
    pub(super) fn watch_health(&self, container: &Container, run: &Arc<Run>, check: &HealthCheck) {
        let clock = Instant::now();
        loop {
            let is_starting = container.state().health.as_ref().and_then(|health| health.status)
                == Some(HealthStatusEnum::STARTING);
            let pause = if is_starting && clock.elapsed() < check.start_period {
                check.start_interval
            } else {
                check.interval
            };
            if container.wait_until(pause, |state| !has_run(state, run)) {
                return;
            } else if container.state().status != Status::Paused {
                let age = clock.elapsed();
                self.note_health(container, run, check, check.probe(run), age);
            }
        }
    }

    pub fn note_health(
        &self,
        container: &Container,
        run: &Arc<Run>,
        check: &HealthCheck,
        result: HealthcheckResult,
        age: Duration,
    ) {
        let changed = container.update(|state| {
            has_run(state, run).then_some(())?;
            check.judge(state.health.as_mut()?, result, age)
        });
        if let Some(status) = changed {
            self.announce(container, &format!("health_status: {status}"), &[]);
        }
    }
}

fn has_run(state: &State, run: &Arc<Run>) -> bool {
    state.run.as_ref().is_some_and(|current| Arc::ptr_eq(current, run))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_count_in_a_row_and_not_while_the_container_starts() {
        let second = Duration::from_secs(1);
        let check = HealthCheck {
            command: Command::default(),
            interval: second,
            timeout: second,
            retries: 2,
            start_period: second * 3,
            start_interval: second,
        };
        let statuses = |codes: &[i64]| {
            let mut health = HealthCheck::starting();
            let status = |(age, code): (u32, &i64)| {
                check.judge(
                    &mut health,
                    HealthcheckResult { exit_code: Some(*code), ..Default::default() },
                    second * age,
                );
                health.status.unwrap().to_string().remove(0)
            };
            (0..).zip(codes).map(status).collect::<String>()
        };
        assert_eq!(statuses(&[1, 1, 1, 1, 1, 0, 1, 0, 1, 1]), "ssssuhhhhu");
        assert_eq!(statuses(&[0, 1, 1]), "hhu");
    }
}
