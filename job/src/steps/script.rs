//! Evaluates a `run` step.

use std::path::PathBuf;

use repro_workflow::expr::Context;
use repro_workflow::{Diagnostic, Step, StepBody, Template};

use super::StepRunner;
use crate::handler::{Handler, Script};
use crate::state::Variables;

impl<'a, H: Handler<'a>> StepRunner<'a, H> {
    /// Any other kind of step gives `None`. `env` is the step's `env` context.
    pub fn script_of<'s>(
        &self,
        step: &'s Step,
        env: &'s Variables,
    ) -> Result<Option<Script<'s>>, Diagnostic> {
        if let Some(text) = self.spec.substitute_for(step) {
            let directory = self.working_directory(Some(step), env)?;
            // A workflow's login shell is what activates its conda environment.
            let own = if let StepBody::Run { shell, .. } = &step.body { shell.as_ref() } else { None };
            let shell = self.with_context(env, |context| self.run_setting("shell", own, context))?;
            let shell =
                shell.filter(|shell| shell.split(' ').next().is_some_and(|name| name.ends_with("bash")));
            return Ok(Some(Script { step, text: text.into(), shell, directory, env, is_background: false }));
        }
        let StepBody::Run { script, shell, .. } = &step.body else { return Ok(None) };
        let directory = self.working_directory(Some(step), env)?;
        self.with_context(env, |context| {
            let shell = self.run_setting("shell", shell.as_ref(), context)?;
            let text = script.text(context)?;
            Ok(Some(Script { step, text, shell, directory, env, is_background: self.is_background(step) }))
        })
    }

    /// The directory of a `run` step. For any other step, or none, it is the job's default.
    pub fn working_directory(&self, step: Option<&Step>, env: &Variables) -> Result<PathBuf, Diagnostic> {
        let own = match step.map(|step| &step.body) {
            Some(StepBody::Run { working_directory, .. }) => working_directory.as_ref(),
            _ => None,
        };
        let given = self.with_context(env, |context| self.run_setting("working-directory", own, context))?;
        let workspace = self.state.workspace();
        Ok(given.map_or(workspace.into(), |path| workspace.join(path)))
    }

    /// A setting of a `run` step: its own, else the job's default, else the workflow's. Actions have no defaults.
    fn run_setting(
        &self,
        name: &str,
        own: Option<&Template>,
        context: &Context,
    ) -> Result<Option<String>, Diagnostic> {
        let mut values = Vec::from_iter(own.map(|own| own.text(context)).transpose()?);
        let of_job = self.spec.body().ok().and_then(|body| body.run_defaults.as_ref());
        let all = of_job.into_iter().chain(&self.spec.workflow().run_defaults);
        for defaults in all.filter(|_| self.state.scopes.is_empty()) {
            values.extend(
                defaults.pairs(context)?.into_iter().filter(|(key, _)| key == name).map(|(_, value)| value),
            );
        }
        Ok(values.into_iter().find(|value| !value.is_empty()))
    }
}
