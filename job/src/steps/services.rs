//! The job's `services`, which start before its first step and stop after its last.

use repro_core::{Event, Result, StepError};
use repro_model::{Outcome, StepRecord};

use super::StepRunner;
use crate::effects::Effects;
use crate::handler::{Handler, StartedServices};

impl<'a, H: Handler<'a>> StepRunner<'a, H> {
    /// Starts the services, unless that has been done.
    pub fn start_services(&mut self) -> Result<()> {
        if self.spec.services.is_empty() || self.services.is_some() {
            return Ok(());
        }
        let effects = &mut Effects::new(self.record.steps.len());
        let StartedServices { context, network, failure } =
            self.with_handler(effects, self.limits, H::start_services)?;
        self.state.add_services(context, &network);
        if let Some(cause) = &failure {
            self.log.report(Event::Warning(cause));
            self.state.count(Outcome::Failure);
        }
        self.services = Some(failure.map_or(Ok(()), Err));
        Ok(())
    }

    /// Ends the job with a step that has the services' logs. A record has no place before the workflow's own steps, so
    /// this one also stands for a start that has failed.
    pub(super) fn stop_services(&mut self) -> Result<()> {
        let Some(started) = self.services.clone() else { return Ok(()) };
        let name = if started.is_ok() { "Stop containers" } else { "Initialize containers" };
        let mut effects = self.begin(None);
        let mut record = StepRecord::skipped(None, name.into());
        self.perform(&mut record, &mut effects, |this, effects| {
            this.with_handler(effects, this.limits, H::stop_services)?;
            started.map_err(StepError::Failed)
        })?;
        self.finish(record, effects);
        Ok(())
    }
}
