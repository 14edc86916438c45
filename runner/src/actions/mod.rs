//! The actions that are built in.

mod checkout;

use repro_workflow::ActionRef;

use crate::job::{ActionStep, StepResult};

pub trait Action: Sync {
    /// The inputs that the action honours, or that make no difference here. Others get a warning.
    fn inputs(&self) -> &'static [&'static str];

    /// Whether `repro shell` applies it.
    fn sets_up(&self) -> bool {
        false
    }

    /// Does the step's work, and may leave some for the end of the job.
    fn run(&self, step: &mut ActionStep) -> StepResult<Option<Post>>;
}

/// Work that runs after the job's steps, the latest first.
pub struct Post {
    /// Otherwise it runs even after a failure or a cancellation.
    pub only_after_success: bool,
    pub run: Box<dyn FnOnce(&mut ActionStep) -> StepResult>,
}

/// Each is served at any ref.
const BUILT_IN: &[(&str, &dyn Action)] = &[("actions/checkout", &checkout::Checkout)];

pub fn find(action: &ActionRef) -> Option<&'static dyn Action> {
    let ActionRef::Remote { name, .. } = action else { return None };
    BUILT_IN.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, action)| *action)
}
