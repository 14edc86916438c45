//! `background` steps, and the steps that wait for them or cancel them.

use std::time::Instant;

use repro_core::{Event, Result, StepError, StepResult};
use repro_model::{Outcome, StepRecord};
use repro_workflow::Step;

use super::{BackgroundStep, StepRunner};
use crate::effects::Effects;
use crate::handler::Handler;

impl<'a, H: Handler<'a>> StepRunner<'a, H> {
    /// Only the job's own steps can run in the background.
    pub(super) fn is_background(&self, step: &Step) -> bool {
        step.background && self.state.scopes.is_empty()
    }

    pub(super) fn leave_running(&mut self, step: &Step, record: StepRecord, effects: Effects) {
        let is_tolerated = self.tolerates(step, &self.state.env_with(self.own_env(step).unwrap_or_default()));
        self.background.push(BackgroundStep { position: effects.step, began: Instant::now(), is_tolerated });
        self.handler.detach(effects);
        // This stands until a step waits for it, and so also if repro is killed before that.
        self.record.steps.push(record.ended_as(Outcome::Cancelled));
    }

    /// Waits for the step at this position, unless it has been waited for or never ran.
    fn join(&mut self, position: usize) -> Result<Option<StepRecord>> {
        let Some(index) = self.background.iter().position(|step| step.position == position) else {
            return Ok(None);
        };
        let BackgroundStep { began, is_tolerated, .. } = self.background.remove(index);
        let mut effects = Effects::default();
        let (ended, time) =
            self.with_handler(&mut effects, self.limits, |handler, step| handler.join(position, step));
        let mut record = self.record.steps[position].clone();
        record.duration_ms = (time - began).as_millis() as u64;
        self.conclude(&mut record, &effects, ended)?;
        if record.outcome == Outcome::Failure && is_tolerated {
            record.conclusion = Outcome::Success;
        }
        self.pass_on(&record, &effects);
        record.annotations = effects.annotations;
        record.summary = effects.summary;
        self.log.report(Event::StepFinished(&record));
        self.record.steps[position] = record.clone();
        Ok(Some(record))
    }

    /// Fails if one of these steps does.
    pub(super) fn wait_for_steps(&mut self, positions: &[usize]) -> StepResult {
        let ended = positions.iter().map(|position| self.join(*position)).collect::<Result<Vec<_>>>();
        let mut ended = ended.map_err(StepError::Fatal)?.into_iter().flatten();
        match ended.find(|record| record.conclusion == Outcome::Failure) {
            Some(failed) => Err(StepError::Failed(failed.failure())),
            None => Ok(()),
        }
    }

    pub(super) fn cancel(&mut self, position: usize) -> StepResult {
        self.handler.cancel(position);
        self.wait_for_steps(&[position])
    }

    /// Waits for the steps that no other step has waited for, as a job does before its post steps.
    pub fn wait_for_background(&mut self) -> Result<()> {
        let Some(last) = self.background.last().map(|last| last.position) else { return Ok(()) };
        self.log.report(Event::StepStarted("Wait for the background steps"));
        while let Some(position) = self.background.first().map(|first| first.position) {
            let conclusion = self.join(position)?.map_or(Outcome::Success, |record| record.conclusion);
            if conclusion == Outcome::Failure {
                self.keep_failure();
            }
            self.state.count(conclusion);
        }
        self.with_handler(&mut Effects::new(last), self.limits, |handler, step| handler.end_step(false, step))
    }
}
