//! Prepares a cell's sandbox for a person rather than for its steps.

use std::os::unix::fs::PermissionsExt;

use repro_model::RunId;
use repro_sandbox::{Command, Sandbox};
use repro_workflow::{Step, StepBody};

use super::{Job, Purpose, Request, new_record, with_job};
use crate::{Error, Event, Result, actions};

/// Runs the script of the step that a shell stands at.
const STEP_PROGRAM: &str = "/usr/local/bin/repro-step";

/// A ready sandbox, and a command with the variables and directory that a step would have.
pub struct Shell<'a> {
    pub sandbox: &'a mut Sandbox,
    /// Its arguments are left to the caller.
    pub command: Command,
    /// The program `repro-step` is there.
    pub has_script: bool,
}

/// With `next`, all steps before that position run. Without, only those that set the cell up.
pub fn shell<T>(request: &Request, next: Option<usize>, session: impl FnOnce(Shell) -> T) -> Result<T> {
    let (lease, mut record) = (request.runner.store.lease()?, new_record(request, RunId::new(0)));
    let mut session = Some(session);
    with_job(request, &lease, &mut record, Purpose::Shell, |job| {
        let shell = job.prepare_shell(next)?;
        session.take().map(|session| session(shell)).ok_or(Error::Interrupted)
    })
}

impl Job<'_> {
    fn prepare_shell(&mut self, next: Option<usize>) -> Result<Shell<'_>> {
        let (request, steps) = (self.request, &self.request.body()?.steps);
        match next {
            Some(next) => self.run_until(next)?,
            None => self.set_up()?,
        }
        let checks_out = |step: &Step| self.role_of(step) == Some(actions::Role::Checkout);
        if next.is_none() && !steps.iter().any(checks_out) {
            self.implicit_step("Check out", &actions::Checkout)?;
        }
        if request.runner.interrupt.is_cancelled() {
            return Err(Error::Interrupted);
        }
        if let Some(failed) = self.record.first_failure().map(|position| &self.record.steps[position]) {
            let cause = failed.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
            request.runner.report(Event::Warning(&format!("the step `{}` failed{cause}", failed.name)));
        }

        let next = next.and_then(|index| steps.get(index));
        let effects = self.begin(next.and_then(|step| step.id.as_deref()));
        effects.create_files(self.machine.sandbox.files())?;
        self.recorder.inspect(|recorder| recorder.begin_step(effects.step));
        let fault = |fault| request.error(super::masked(fault, &self.log.masker));
        let env = self
            .state
            .env_with(next.map(|step| self.own_env(step)).transpose().map_err(fault)?.unwrap_or_default());
        let (directory, script) = self
            .with_context(&env, |context| match next.map(|step| &step.body) {
                Some(StepBody::Run { script, shell, working_directory }) => {
                    let directory = self.working_directory(working_directory.as_ref(), context)?;
                    let command = self
                        .script_command((script, shell.as_ref()), &effects, &directory, context, &env)
                        .ok();
                    Ok((directory, command))
                }
                _ => Ok((self.working_directory(None, context)?, None)),
            })
            .map_err(fault)?;
        let files = self.machine.sandbox.files();
        if let Some(Command { arguments, directory, .. }) = &script {
            let [enter, run] =
                [shlex::try_join(["cd", directory]), shlex::try_join(arguments.iter().map(String::as_str))]
                    .map(Result::unwrap_or_default);
            files.write(STEP_PROGRAM.as_ref(), format!("#!/bin/sh\n{enter} && exec {run}\n").as_bytes())?;
            files.open(STEP_PROGRAM.as_ref())?.set_permissions(std::fs::Permissions::from_mode(0o755))?;
        }
        let exists = files.metadata(&directory).is_ok();
        let command =
            self.command(Vec::new(), if exists { &directory } else { self.state.workspace() }, &env);
        self.machine.discard_output();
        // No one would attend it.
        self.machine.sandbox.desk = None;
        Ok(Shell { sandbox: &mut self.machine.sandbox, command, has_script: script.is_some() })
    }
}
