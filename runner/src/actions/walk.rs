//! Goes through steps and into their composite actions, before anything runs.

use repro_workflow::expr::Context;
use repro_workflow::{Step, StepBody};

use super::{Definition, MAX_DEPTH, Place, Served};
use crate::job::Request;

pub struct Walk<'w> {
    pub request: &'w Request<'w>,
    /// The contexts that count as unknown in conditions.
    pub open: &'w [&'w str],
    /// An action that this does not give is not entered.
    pub read: &'w mut dyn FnMut(&Place) -> Option<Definition>,
    /// Is given each step that may run, and its action if that was read.
    pub visit: &'w mut dyn FnMut(&Step, &Context, Option<&Definition>),
}

impl Walk<'_> {
    pub fn over(&mut self, steps: &[Step]) {
        let context = Context { hash_files: Some(&|_| Ok(String::new())), ..self.request.context.clone() };
        let home =
            self.request.cell.workflow.home().map(|(repository, git_ref)| Place::remote(repository, git_ref));
        self.steps(steps, (&context, true), &mut Vec::from_iter(home));
    }

    /// `within` has the actions that led here. Unless `is_sure`, a run may give them other inputs.
    fn steps(&mut self, steps: &[Step], (context, is_sure): (&Context, bool), within: &mut Vec<Place>) {
        let (request, known) =
            (self.request, context.without(&[self.open, if is_sure { &[] } else { &["inputs"] }].concat()));
        for step in steps
            .iter()
            .filter(|step| request.why_skipped(step).is_none() && !step.condition.never_holds(&known))
        {
            let (StepBody::Uses { with, .. }, Some(Served::Files(place))) =
                (&step.body, request.served(step))
            else {
                (self.visit)(step, context, None);
                continue;
            };
            let place = place.named_by(within.last());
            let definition =
                (!within.contains(&place) && within.len() < MAX_DEPTH).then(|| (self.read)(&place)).flatten();
            (self.visit)(step, context, definition.as_ref());
            if let Some(definition) = definition {
                let (inputs, known) = definition.foresee(with.as_ref(), context);
                let is_sure = is_sure && inputs.iter().count() == known.iter().count();
                within.push(place);
                self.steps(definition.steps(), (&context.with("inputs", inputs), is_sure), within);
                within.pop();
            }
        }
    }
}
