//! Pins a cell's environment, running as little of the job as that takes.

use repro_model::{Outcome, RunId};
use repro_workflow::{Step, StepBody};

use super::{Job, Request, built_in, new_record};
use crate::{Error, Result};

pub fn pin(request: &Request) -> Result<()> {
    let (lease, mut record) = (request.runner.store.lease()?, new_record(request, RunId::new(0)));
    let mut job = Job::start(request, &lease, &mut record, None)?;
    job.set_up(false)?;
    match job.record.steps.iter().find(|step| step.conclusion == Outcome::Failure) {
        _ if request.runner.interrupt.is_cancelled() => Err(Error::Interrupted),
        Some(failed) => {
            let (cell, name) = (&request.cell.cell.id, &failed.name);
            let cause = failed
                .reason
                .clone()
                .unwrap_or_else(|| format!("`repro build --cell {cell}` shows its output"));
            Err(Error::Unpinned(format!(
                "{cell} cannot be pinned, because its step `{name}` failed: {cause}"
            )))
        }
        None => Ok(()),
    }
}

impl Job<'_> {
    /// Applies the built-in actions: `all`, or up to the last that adds layers. Scripts run only before
    /// an action that may read what they write.
    pub(super) fn set_up(&mut self, all: bool) -> Result<()> {
        let (steps, context) = (&self.request.body()?.steps, &self.request.context);
        let adds_layers = |step: &Step| {
            built_in(&step.body).is_some_and(|action| action.adds_layers())
                && !step.condition.never_holds(context)
        };
        let end =
            if all { steps.len() } else { steps.iter().rposition(adds_layers).map_or(0, |last| last + 1) };
        let scripts_end =
            steps.iter().rposition(|step| adds_layers(step) && reads_earlier_steps(step)).unwrap_or(0);
        for (index, step) in steps[..end].iter().enumerate() {
            if built_in(&step.body).is_some()
                || index < scripts_end && matches!(step.body, StepBody::Run { .. })
            {
                self.step(step)?;
            }
        }
        Ok(())
    }
}

fn reads_earlier_steps(step: &Step) -> bool {
    let StepBody::Uses { with: Some(with), .. } = &step.body else { return false };
    let files =
        ["environment-file", "condarc-file", "python-version-file", "node-version-file", "version-file"];
    with.reads("steps") || with.reads("env") || files.iter().any(|input| with.get(input).is_some())
}
