//! Pins a cell's environment, running as little of the job as that takes.

use repro_model::{Outcome, RunId};
use repro_workflow::{Step, StepBody};

use super::{Job, Purpose, Request, built_in, new_record};
use crate::actions::Role;
use crate::{Error, Result};

pub fn pin(request: &Request) -> Result<()> {
    let (lease, mut record) = (request.runner.store.lease()?, new_record(request, RunId::new(0)));
    let mut job = Job::start(request, &lease, &mut record, Purpose::Pin)?;
    job.set_up()?;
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
    /// Applies the actions that set a cell up: for a shell all, else up to the last that adds layers. Scripts
    /// run only before an action that may read what they write.
    pub(super) fn set_up(&mut self) -> Result<()> {
        let (steps, context) = (&self.request.body()?.steps, &self.request.context);
        let all = self.purpose == Purpose::Shell;
        let role = |step: &Step| built_in(&step.body).map(|action| action.role());
        let adds_layers =
            |step: &Step| role(step) == Some(Role::Layers) && !step.condition.never_holds(context);
        let end =
            if all { steps.len() } else { steps.iter().rposition(adds_layers).map_or(0, |last| last + 1) };
        let scripts_end =
            steps.iter().rposition(|step| adds_layers(step) && reads_earlier_steps(step)).unwrap_or(0);
        for (index, step) in steps[..end].iter().enumerate() {
            let applies = match role(step) {
                Some(Role::Checkout | Role::Layers) => true,
                Some(Role::Restore) => all,
                Some(Role::Other) => false,
                None => index < scripts_end && matches!(step.body, StepBody::Run { .. }),
            };
            if applies {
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
