//! Finds the preinstalled tools that a job takes for granted, by the words in it.

use repro_envs::{Compiler, Spec, Tool};
use repro_workflow::{StepBody, Value};

use crate::actions::{Definition, Place, Served, Walk};
use crate::job::{Inputs, Request};

/// Adds what the cell's scripts, variables and matrix values name, and what its actions declare. The composite
/// actions that `read` gives count as its steps.
pub fn add_to(spec: &mut Spec, request: &Request, read: &mut dyn FnMut(&Place) -> Option<Definition>) {
    let Ok(body) = request.body() else { return };
    let variables = [&body.env, &request.cell.workflow.model().env].into_iter().flatten();
    variables.flat_map(|env| env.rough_values(&request.context)).for_each(|env| add_words(spec, &env));
    add_words(spec, &request.cell.cell.matrix);
    let mut declaring = Vec::new();
    let mut walk = Walk {
        request,
        // The lock has no outputs to go by, and must come to the same environment.
        open: &["needs"],
        read,
        visit: &mut |step, context, _| {
            let script = if let StepBody::Run { script, .. } = &step.body { Some(script) } else { None };
            let values =
                script.into_iter().chain(&step.env).flat_map(|template| template.rough_values(context));
            values.for_each(|value| add_words(spec, &value));
            if let (StepBody::Uses { with, .. }, Some(Served::BuiltIn(action))) =
                (&step.body, request.served(step))
            {
                declaring.push((
                    action,
                    with.as_ref().and_then(|with| with.pairs(context).ok()).unwrap_or_default(),
                ));
            }
        },
    };
    walk.over(&body.steps);
    declaring.into_iter().for_each(|(action, inputs)| action.declare(&Inputs::new(inputs), spec));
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
