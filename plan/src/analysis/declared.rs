//! Finds what a job's built-in actions need before its first step.

use repro_builtins::{ActionInputs, Served};
use repro_envs::Spec;
use repro_workflow::StepBody;

use super::{ReadAction, Walk};
use crate::JobSpec;

/// Returns the job's environment, with what its actions declare. It also searches the composite actions that `read`
/// returns.
pub fn with_declarations(job: &JobSpec, read: ReadAction) -> Spec {
    let mut spec = job.declared.spec.clone();
    let mut walk = Walk {
        spec: job,
        // `repro lock` does not know the outputs of needed jobs, and must arrive at the same environment as a build.
        open: &["needs"],
        read,
        visit: &mut |step, context, _| {
            if let (StepBody::Uses { with, .. }, Some(Served::BuiltIn(action))) =
                (&step.body, job.served(step))
            {
                let inputs = with.as_ref().and_then(|with| with.pairs(context).ok()).unwrap_or_default();
                action.declare(&ActionInputs::new(inputs), &mut spec);
            }
        },
    };
    walk.over(job.steps());
    spec
}
