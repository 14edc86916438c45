//! Keeps a skipped action from deciding a job's result unseen.

use repro_builtins::{SkippedUse, is_address_or_token, unsupported};
use repro_workflow::{Diagnostic, Forecast, OutputRead, Step, StepBody, Template};

use super::StepRunner;
use crate::effects::Effects;
use crate::handler::Handler;
use crate::state::Variables;

impl<'a, H: Handler<'a>> StepRunner<'a, H> {
    /// Fails if the step's action is one that is skipped and this use of it cannot be, or if the step needs an
    /// output of such an action. `runs` says whether its condition holds.
    pub(super) fn check_skips(
        &self,
        step: &Step,
        env: &Variables,
        runs: bool,
        effects: &mut Effects,
    ) -> Result<(), Diagnostic> {
        if self.spec.why_skipped(step).is_none() {
            self.check_condition(step, env)?;
            return step.work().filter(|_| runs).try_for_each(|part| self.check_outputs_in(part));
        }
        if runs
            && self.spec.is_skipped_by_default(step)
            && let StepBody::Uses { action, .. } = &step.body
            && let Some(mut skipped) =
                self.with_context(env, |context| SkippedUse::new(step, self.file(), context))
        {
            skipped.workspace = Some((self.handler.files(), self.state.workspace()));
            if let Some(objection) = skipped.objection() {
                return Err(Diagnostic::error(action.span, objection));
            }
            effects.skipped_action = Some(skipped.name.into());
        }
        Ok(())
    }

    /// Fails if the step's condition turns on an output of a skipped action.
    fn check_condition(&self, step: &Step, env: &Variables) -> Result<(), Diagnostic> {
        let reads = step.condition.written().map(Template::outputs_read).unwrap_or_default();
        let Some(fault) = reads.iter().find_map(|read| self.unknown_output(read)) else { return Ok(()) };
        let is_unknown = |path: &[&str]| match path {
            ["steps", id, part, ..] => {
                part.eq_ignore_ascii_case("outputs") && self.state.skipped_action(id).is_some()
            }
            _ => false,
        };
        match self.with_context(env, |context| step.condition.forecast(context, &is_unknown)) {
            Forecast::Depends(_) => Err(fault),
            _ => Ok(()),
        }
    }

    /// Fails if the template reads an output of a skipped action, other than an address or a token.
    pub(super) fn check_outputs_in(&self, template: &Template) -> Result<(), Diagnostic> {
        let mut reads = template.outputs_read();
        reads.retain(|read| !read.name.as_deref().is_some_and(is_address_or_token));
        reads.iter().find_map(|read| self.unknown_output(read)).map_or(Ok(()), Err)
    }

    fn unknown_output(&self, read: &OutputRead) -> Option<Diagnostic> {
        let action = self.state.skipped_action(&read.step)?;
        let output = read.name.as_ref().map_or("its outputs".into(), |name| format!("its output `{name}`"));
        Some(Diagnostic::error(
            read.span,
            unsupported(&action, &format!("it is skipped, and this needs {output}")),
        ))
    }
}
