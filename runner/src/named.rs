//! Finds the preinstalled tools that a job takes for granted, by the words in it.

use repro_envs::{Compiler, Spec, Tool};
use repro_workflow::expr::Context;
use repro_workflow::{StepBody, Template, Value};

use crate::actions;
use crate::job::{Inputs, Request};

/// Adds what the cell's scripts, variables and matrix values name, and what its actions declare.
pub fn add_to(spec: &mut Spec, request: &Request) {
    let Ok(body) = request.body() else { return };
    let context = Context { hash_files: Some(&|_| Ok(String::new())), ..request.context.clone() };
    let may_run = |step: &&repro_workflow::Step| {
        request.why_skipped(step).is_none() && !step.condition.never_holds(&request.context)
    };
    let steps: Vec<_> = body.steps.iter().filter(may_run).collect();
    let scripts = steps
        .iter()
        .filter_map(|step| if let StepBody::Run { script, .. } = &step.body { Some(script) } else { None });
    let variables =
        steps.iter().map(|step| &step.env).chain([&body.env, &request.cell.workflow.model().env]).flatten();
    let values = scripts.chain(variables).filter_map(|template: &Template| template.evaluate(&context).ok());
    for value in values.chain([request.cell.cell.matrix.clone()]) {
        for text in value.leaves().into_iter().map(Value::text) {
            let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
            for word in lines.flat_map(|line| {
                line.split(|letter: char| !letter.is_alphanumeric() && !"+-_.".contains(letter))
            }) {
                spec.compilers.extend(Compiler::named(word));
                spec.tools.extend(Tool::named(word));
            }
        }
    }
    for step in steps {
        if let StepBody::Uses { action, with } = &step.body
            && let Some(action) = actions::find(&action.value)
        {
            let inputs = with.as_ref().and_then(|with| with.pairs(&context).ok()).unwrap_or_default();
            action.declare(&Inputs::new(inputs), spec);
        }
    }
}
