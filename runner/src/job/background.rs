//! `background` steps, and the steps that wait for them or cancel them.

use std::time::{Instant, SystemTime};

use repro_model::{Outcome, StepRecord};
use repro_workflow::Step;

use super::effects::Effects;
use super::process::{Launch, Running};
use super::step::Due;
use super::{Job, StepError, StepResult};
use crate::{Event, Result};

/// GitHub's limit. A further one starts when one has ended.
const MAX_AT_ONCE: usize = 10;

/// A step whose results no other step sees yet.
pub struct Background<'a> {
    pub running: Running<'a>,
    pub effects: Effects,
    pub since: SystemTime,
    clock: Instant,
    is_tolerated: bool,
}

impl<'a> Job<'a> {
    /// Runs the step's process, or only starts it if it is for the background.
    pub(super) fn launch(&mut self, due: Due<'_, 'a>, command: &Launch, effects: &mut Effects) -> StepResult {
        if !due.step.background || !self.state.scopes.is_empty() {
            return self.script(command, due.limits, effects);
        }
        while self.background.iter().filter(|step| step.running.ended.is_none()).count() >= MAX_AT_ONCE {
            self.turn(effects, due.limits)?;
        }
        self.detached = Some(self.start_script(command, due.limits, effects)?);
        Ok(())
    }

    pub(super) fn leave_running(
        &mut self,
        step: &Step,
        running: Running<'a>,
        record: StepRecord,
        effects: Effects,
    ) {
        let is_tolerated = self.tolerates(step, &self.state.env_with(self.own_env(step).unwrap_or_default()));
        self.background.push(Background {
            running,
            effects,
            since: SystemTime::now(),
            clock: Instant::now(),
            is_tolerated,
        });
        self.record.steps.push(record.ended_as(Outcome::Cancelled));
    }

    /// Waits for the step at this position, unless it has been waited for or never ran.
    fn gather(&mut self, position: usize) -> Result<Option<StepRecord>> {
        let Some(index) = self.background.iter().position(|step| step.effects.step == position) else {
            return Ok(None);
        };
        let Background { running, mut effects, clock, is_tolerated, .. } = self.background.remove(index);
        let (ended_at, mut record) =
            (running.ended.map(|(_, time)| time), self.record.steps[position].clone());
        let ended = self.end_script(running, &mut effects);
        record.duration_ms = (ended_at.unwrap_or_else(Instant::now) - clock).as_millis() as u64;
        self.conclude(&mut record, &effects, ended)?;
        if record.outcome == Outcome::Failure && is_tolerated {
            record.conclusion = Outcome::Success;
        }
        self.pass_on(&record, &effects);
        (record.annotations, record.summary) = (effects.annotations, effects.summary);
        self.request.runner.report(Event::StepFinished(&record));
        self.record.steps[position] = record.clone();
        Ok(Some(record))
    }

    /// Fails if one of these steps does.
    pub(super) fn join(&mut self, positions: &[usize]) -> StepResult {
        let ended = positions.iter().map(|position| self.gather(*position)).collect::<Result<Vec<_>>>();
        match ended
            .map_err(StepError::Fatal)?
            .into_iter()
            .flatten()
            .find(|record| record.conclusion == Outcome::Failure)
        {
            Some(failed) => Err(StepError::Failed(failed.failure())),
            None => Ok(()),
        }
    }

    pub(super) fn cancel(&mut self, position: usize) -> StepResult {
        let named = self.background.iter_mut().filter(|step| step.effects.step == position);
        named.for_each(|step| step.running.is_cancelled = true);
        self.join(&[position])
    }

    /// The job waits for those that no step did, before its post steps.
    pub(super) fn join_the_rest(&mut self) -> Result<()> {
        let Some(since) = self.background.first().map(|first| first.since) else { return Ok(()) };
        self.request.runner.report(Event::StepStarted("Wait for the background steps"));
        let mut last = 0;
        while let Some(position) = self.background.first().map(|first| first.effects.step) {
            let conclusion = self.gather(position)?.map_or(Outcome::Success, |record| record.conclusion);
            if conclusion == Outcome::Failure {
                self.keep_failure();
            }
            self.state.count(conclusion);
            last = position;
        }
        self.settle_network(&mut Effects::new(last), since, false)
    }
}
