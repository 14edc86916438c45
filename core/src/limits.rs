//! When a step must stop: timeouts, and the user's interrupts.

use std::time::{Duration, Instant};

use crate::Interrupt;

/// GitHub's default `timeout-minutes` of a job.
const JOB_MINUTES: f64 = 360.0;
/// How long GitHub lets `always()` steps go on after a job has timed out.
const OVERTIME: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stop {
    /// The step's own `timeout-minutes`, which makes it fail.
    TimedOut(f64),
    /// The step's processes are asked to stop, and get time to clean up.
    Cancelled,
    /// The step's processes are killed at once, and no further step runs.
    Aborted,
}

#[derive(Clone, Copy)]
pub struct Limits<'a> {
    interrupt: &'a Interrupt,
    job: Timeout,
    step: Option<Timeout>,
    /// The step's condition holds even in a cancelled job.
    outlasts_cancel: bool,
}

#[derive(Clone, Copy)]
struct Timeout {
    start: Instant,
    minutes: f64,
}

impl Timeout {
    /// GitHub ignores a timeout that is not positive.
    fn new(minutes: Option<f64>) -> Option<Self> {
        minutes.filter(|minutes| *minutes > 0.0).map(|minutes| Self { start: Instant::now(), minutes })
    }

    fn is_over_by(&self, extra: Duration) -> bool {
        self.start.elapsed().saturating_sub(extra).as_secs_f64() > self.minutes * 60.0
    }
}

impl repro_cache::Meter for Limits<'_> {
    fn should_stop(&self) -> bool {
        self.stop().is_some()
    }
}

impl<'a> Limits<'a> {
    pub fn for_job(interrupt: &'a Interrupt, minutes: Option<f64>) -> Self {
        let job = Timeout::new(minutes).unwrap_or(Timeout { start: Instant::now(), minutes: JOB_MINUTES });
        Self { interrupt, job, step: None, outlasts_cancel: false }
    }

    /// Returns the limits of a step. Within an action, the timeout of the step that uses the action applies.
    pub fn for_step(self, minutes: Option<f64>, outlasts_cancel: bool) -> Self {
        Self {
            step: self.step.or(Timeout::new(minutes)),
            outlasts_cancel: outlasts_cancel || self.outlasts_cancel,
            ..self
        }
    }

    /// Returns the limits of work that only the end of the whole job stops.
    pub fn outlasting_cancel(self) -> Self {
        Self { step: None, outlasts_cancel: true, ..self }
    }

    /// Returns the limits of a composite action. If the job is cancelled while the action runs, the action's steps
    /// stop as a job's do. An action that starts after the cancellation keeps its step's limits.
    pub fn for_action(self) -> Self {
        let cancellable = Self { outlasts_cancel: false, ..self };
        if cancellable.stop().is_some() { self } else { cancellable }
    }

    /// Returns why the step must stop now, if it must.
    pub fn stop(&self) -> Option<Stop> {
        if self.interrupt.is_aborted() || self.job.is_over_by(OVERTIME) {
            Some(Stop::Aborted)
        } else if !self.outlasts_cancel
            && (self.interrupt.is_cancelled() || self.job.is_over_by(Duration::ZERO))
        {
            Some(Stop::Cancelled)
        } else {
            self.step.filter(|step| step.is_over_by(Duration::ZERO)).map(|step| Stop::TimedOut(step.minutes))
        }
    }

    pub fn timeout_message(&self) -> Option<String> {
        self.job
            .is_over_by(Duration::ZERO)
            .then(|| format!("the job timed out after {} minutes", self.job.minutes))
    }
}
