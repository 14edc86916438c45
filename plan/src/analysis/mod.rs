//! Goes through a job's steps and into their composite actions, before anything runs.

mod declared;
mod outlook;

use repro_builtins::{ActionLocation, Served};
use repro_workflow::expr::Context;
use repro_workflow::{Step, StepBody};

pub use self::declared::with_declarations;
pub use self::outlook::{Outlook, role_of};
use crate::{Definition, JobSpec, MAX_DEPTH};

/// Returns an action's definition. The walk does not enter an action for which it returns `None`.
pub type ReadAction<'r> = &'r mut dyn FnMut(&ActionLocation) -> Option<Definition>;

/// A visitor of the steps that may run, including those within composite actions.
pub struct Walk<'w> {
    pub spec: &'w JobSpec,
    /// The contexts that count as unknown in conditions.
    pub open: &'w [&'w str],
    pub read: ReadAction<'w>,
    /// Receives each step that may run, its context, and its action's definition if that was read.
    pub visit: &'w mut dyn FnMut(&Step, &Context, Option<&Definition>),
}

impl Walk<'_> {
    pub fn over(&mut self, steps: &[Step]) {
        let context = Context { hash_files: Some(&|_| Ok(String::new())), ..self.spec.context.clone() };
        let home =
            self.spec.home.as_ref().map(|(repository, git_ref)| ActionLocation::remote(repository, git_ref));
        self.steps(steps, &context, true, &mut Vec::from_iter(home));
    }

    /// `within` has the actions that led here. Unless `is_sure`, the inputs in `context` may differ in a run.
    fn steps(&mut self, steps: &[Step], context: &Context, is_sure: bool, within: &mut Vec<ActionLocation>) {
        let spec = self.spec;
        let known = context.without(&[self.open, if is_sure { &[] } else { &["inputs"] }].concat());
        let may_run = |step: &&Step| spec.why_skipped(step).is_none() && !step.condition.never_holds(&known);
        for step in steps.iter().filter(may_run) {
            let Some(Served::Files(location)) = spec.served(step) else {
                (self.visit)(step, context, None);
                continue;
            };
            let location = location.named_by(within.last());
            let may_enter = !within.contains(&location) && within.len() < MAX_DEPTH;
            let definition = may_enter.then(|| (self.read)(&location)).flatten();
            (self.visit)(step, context, definition.as_ref());
            if let Some(definition) = definition
                && let StepBody::Uses { with, .. } = &step.body
            {
                let (inputs, known) = definition.foresee(with.as_ref(), context);
                let is_sure = is_sure && inputs.iter().count() == known.iter().count();
                within.push(location);
                self.steps(definition.steps(), &context.with("inputs", inputs), is_sure, within);
                within.pop();
            }
        }
    }
}
