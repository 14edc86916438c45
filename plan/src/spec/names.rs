//! The names by which a user can refer to a step.

use repro_core::{Error, Result};
use repro_model::StepRecord;
use repro_workflow::expr::Context;
use repro_workflow::{Step, nearest};

use super::JobSpec;

/// The longest name that messages suggest for use on a command line.
const MAX_HANDLE_BYTES: usize = 40;

/// The name that GitHub shows for a step, on one line.
pub fn display_name(step: &Step, context: &Context) -> String {
    let name = step.name.as_ref().and_then(|name| name.text(context).ok()).unwrap_or_default();
    name.trim().lines().next().unwrap_or(&step.written_name).into()
}

/// Returns the step's id, its name as shown and as written, and last its number.
pub fn names_of_step(position: usize, step: &Step, context: &Context) -> Vec<String> {
    let others = [display_name(step, context), step.written_name.clone(), (position + 1).to_string()];
    step.id.clone().into_iter().chain(others).collect()
}

/// The names of each of a job's steps.
pub fn step_names(steps: &[Step], context: &Context) -> Vec<Vec<String>> {
    steps.iter().enumerate().map(|(position, step)| names_of_step(position, step, context)).collect()
}

pub fn no_such_step(wanted: &str, names: &[String]) -> Error {
    let hint =
        nearest(wanted, names.iter().map(String::as_str)).map(|name| format!("did you mean `{name}`?"));
    Error::Input { message: format!("no step has the id or name `{wanted}`"), hint }
}

impl JobSpec {
    /// Returns a short name that identifies the step at this position, both in this spec and in the step's record.
    pub fn handle(&self, position: usize, ran: &StepRecord) -> Option<String> {
        let all = step_names(self.steps(), &self.context);
        let names = all.get(position)?;
        let is_unique = |name: &&String| all.iter().filter(|names| names.contains(name)).count() == 1;
        let recorded = ran.id.iter().chain([&ran.name]);
        let mut fitting = recorded.filter(|name| names.contains(name) && name.len() <= MAX_HANDLE_BYTES);
        fitting.find(is_unique).or(names.last()).cloned()
    }

    /// The position of the one step that has this name.
    pub fn position_of(&self, wanted: &str) -> Result<usize> {
        let names = step_names(self.steps(), &self.context);
        let mut found = (0..names.len()).filter(|index| names[*index].iter().any(|name| name == wanted));
        match (found.next(), found.next()) {
            (Some(first), Some(second)) => Err(Error::with_hint(
                format!("several steps are called `{wanted}`"),
                format!("give its number, such as {} or {}", first + 1, second + 1),
            )),
            (first, _) => first.ok_or_else(|| no_such_step(wanted, &names.concat())),
        }
    }
}
