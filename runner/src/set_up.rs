//! Runs only the steps that set a cell up, for a shell, an image or the lock.

use repro_builtins::{Role, Served};
use repro_core::Result;
use repro_job::{Job, Selection};
use repro_plan::analysis::{Outlook, role_of};
use repro_plan::{JobSpec, Planner};
use repro_workflow::Step;

pub struct SetUp<'a> {
    pub planner: Planner<'a>,
    pub spec: &'a JobSpec,
    pub restores_caches: bool,
}

impl SetUp<'_> {
    pub fn outlook(&self, step: &Step) -> Outlook {
        Outlook::of(self.spec, step, &mut |location| self.planner.peek(location).ok()?)
    }

    /// Whether a step is among those to run.
    pub fn select(&self, step: &Step, with_scripts: bool) -> Selection {
        let applies = match role_of(self.spec, step) {
            Some(Role::Checkout | Role::Layers) => true,
            Some(Role::Restore) => self.restores_caches,
            Some(Role::Other) => false,
            Some(Role::Images) => with_scripts,
            None => match self.spec.served(step) {
                Some(Served::Files(_)) => with_scripts || self.outlook(step).adds_layers,
                other => with_scripts && matches!(other, None | Some(Served::Image(_))),
            },
        };
        if applies { Selection::IfDue } else { Selection::Omitted }
    }

    /// Applies the actions that set the cell up. Scripts run only before an action that may read what they write.
    pub fn run(&self, job: &mut Job) -> Result<()> {
        let steps = self.spec.steps();
        let scripts_end = end_of(steps.len(), |index| self.outlook(&steps[index]).reads_earlier_steps);
        (0..steps.len()).try_for_each(|index| job.run_next(&|step| self.select(step, index < scripts_end)))
    }
}

/// The position after the last of `count` steps that `fits`.
pub fn end_of(count: usize, fits: impl Fn(usize) -> bool) -> usize {
    (0..count).rfind(|index| fits(*index)).map_or(0, |last| last + 1)
}
