//! The time at which a repeated run's clock starts.

use jiff::{SignedDuration, Timestamp};

use super::run::Recorded;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ClockStart {
    /// The time that the run's own steps saw.
    AsInRun,
    At(Timestamp),
}

impl Recorded {
    /// Returns this run with a clock for the job that repeats it. `is_at_failure` says that the job begins at the
    /// failed step. Without a `start`, the clock stays that of the run, which as a rule is the real one.
    #[must_use]
    pub fn with_clock(&self, start: Option<ClockStart>, is_at_failure: bool) -> Self {
        let record = &self.record;
        let skipped =
            self.inputs.failure.as_ref().filter(|_| is_at_failure).map_or(0, |failure| failure.step);
        let of_run = || {
            let begun = record.conditions.clock.unwrap_or(record.started);
            let earlier = record.steps.iter().take(skipped);
            let elapsed = earlier.fold(0u64, |sum, step| sum.saturating_add(step.duration_ms));
            begun.checked_add(SignedDuration::from_millis(elapsed.cast_signed())).unwrap_or(begun)
        };
        let mut run = self.clone();
        run.record.conditions.clock = match start {
            Some(ClockStart::At(time)) => Some(time),
            Some(ClockStart::AsInRun) => Some(of_run()),
            None => record.conditions.clock,
        };
        run
    }
}
