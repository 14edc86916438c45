//! Prepares a cell's sandbox for a person rather than for its steps.

use repro_model::{Outcome, RunId};
use repro_sandbox::{Command, Sandbox};
use repro_workflow::{ActionRef, StepBody};

use super::{Job, Purpose, Request, built_in, new_record, step_names};
use crate::graph::no_such_step;
use crate::{Error, Event, Result, actions};

/// A ready sandbox, and a command with the variables and directory that a step would have.
pub struct Shell<'a> {
    pub sandbox: &'a mut Sandbox,
    /// Its arguments are left to the caller.
    pub command: Command,
}

/// With `before`, all earlier steps run. Without, only those that set the cell up.
pub fn shell<T>(request: &Request, before: Option<&str>, session: impl FnOnce(Shell) -> T) -> Result<T> {
    let steps = &request.body()?.steps;
    let names = step_names(request.runner.plan, &request.cell);
    let position = |wanted: &str| {
        let mut found = (0..names.len()).filter(|index| names[*index].iter().any(|name| name == wanted));
        match (found.next(), found.next()) {
            (Some(first), Some(second)) => Err(Error::with_hint(
                format!("several steps are called `{wanted}`"),
                format!("give its number, such as {} or {}", first + 1, second + 1),
            )),
            (first, _) => first.ok_or_else(|| no_such_step(wanted, &names.concat())),
        }
    };
    let next = before.map(position).transpose()?;

    let (lease, mut record) = (request.runner.store.lease()?, new_record(request, RunId::new(0)));
    let mut job = Job::start(request, &lease, &mut record, Purpose::Shell)?;
    match next {
        Some(next) => steps[..next].iter().try_for_each(|step| job.step(step))?,
        None => job.set_up()?,
    }
    let checks_out = |step: &repro_workflow::Step| {
        built_in(&step.body).is_some_and(|action| action.role() == actions::Role::Checkout)
    };
    if next.is_none() && !steps.iter().any(checks_out) {
        let checkout = ActionRef::Remote { name: "actions/checkout".into(), git_ref: String::new() };
        actions::find(&checkout).map(|action| job.implicit_step("Check out", action)).transpose()?;
    }
    if request.runner.interrupt.is_cancelled() {
        return Err(Error::Interrupted);
    }
    if let Some(failed) = job.record.steps.iter().find(|step| step.conclusion == Outcome::Failure) {
        let cause = failed.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        request.runner.report(Event::Warning(&format!("the step `{}` failed{cause}", failed.name)));
    }

    let next = next.map(|index| &steps[index]);
    job.begin(next.and_then(|step| step.id.as_deref())).create_files(job.machine.sandbox.files())?;
    let own_directory = next.and_then(|step| match &step.body {
        StepBody::Run { working_directory, .. } => working_directory.as_ref(),
        _ => None,
    });
    let evaluated = job.with_context(&job.state.env_with(Vec::new()), |context| {
        let own = next.and_then(|step| step.env.as_ref()).map(|env| env.pairs(context)).transpose()?;
        let env = job.state.env_with(own.unwrap_or_default());
        Ok((job.with_context(&env, |context| job.working_directory(own_directory, context))?, env))
    });
    let (directory, env) = evaluated.map_err(|fault| request.error(super::masked(fault, &job.log.masker)))?;
    let exists = job.machine.sandbox.files().metadata(&directory).is_ok();
    let command = job.command(Vec::new(), if exists { &directory } else { job.state.workspace() }, &env);
    job.machine.discard_output();
    Ok(session(Shell { sandbox: &mut job.machine.sandbox, command }))
}
