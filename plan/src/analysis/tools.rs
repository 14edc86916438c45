//! Finds the preinstalled tools that a job takes for granted, by the words in it.

use repro_builtins::{ActionInputs, Served};
use repro_envs::{Compiler, Spec, Tool};
use repro_workflow::{StepBody, Value};

use super::{ReadAction, Walk};
use crate::JobSpec;

/// Returns the job's environment, with the tools that its scripts, variables and matrix values name and that its
/// actions declare. It also searches the composite actions that `read` returns.
pub fn with_named_tools(job: &JobSpec, read: ReadAction) -> Spec {
    let mut spec = job.declared.spec.clone();
    let Ok(body) = job.body() else { return spec };
    let variables = [&body.env, &job.workflow().env].into_iter().flatten();
    for env in variables.flat_map(|env| env.best_effort_values(&job.context)) {
        add_words(&mut spec, &env);
    }
    add_words(&mut spec, &job.cell.matrix);
    let mut walk = Walk {
        spec: job,
        // `repro lock` does not know the outputs of needed jobs, and must arrive at the same environment as a build.
        open: &["needs"],
        read,
        visit: &mut |step, context, _| {
            let script = if let StepBody::Run { script, .. } = &step.body { Some(script) } else { None };
            let values =
                script.into_iter().chain(&step.env).flat_map(|template| template.best_effort_values(context));
            for value in values {
                add_words(&mut spec, &value);
            }
            if let (StepBody::Uses { with, .. }, Some(Served::BuiltIn(action))) =
                (&step.body, job.served(step))
            {
                let inputs = with.as_ref().and_then(|with| with.pairs(context).ok()).unwrap_or_default();
                action.declare(&ActionInputs::new(inputs), &mut spec);
            }
        },
    };
    walk.over(&body.steps);
    spec
}

fn add_words(spec: &mut Spec, value: &Value) {
    for text in value.leaves().into_iter().map(Value::text) {
        let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
        for word in lines
            .flat_map(|line| line.split(|letter: char| !letter.is_alphanumeric() && !"+-_.".contains(letter)))
        {
            spec.compilers.extend(Compiler::named(word));
            spec.tools.extend(Tool::named(word));
            spec.packaged.extend(repro_envs::packaged(word));
        }
    }
}
