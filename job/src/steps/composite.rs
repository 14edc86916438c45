//! Steps whose action is made of files, and the scopes of composite actions.

use repro_builtins::{ActionLocation, retired};
use repro_core::{Event, StepError, StepResult};
use repro_model::{Level, Outcome};
use repro_workflow::expr::Status;
use repro_workflow::{Object, Runs, Step, StepBody, Template};

use super::{DueStep, LoadedAction, Select, Selection, StepRunner};
use crate::effects::Effects;
use crate::handler::Handler;
use crate::state::{Scope, Variables};

impl<'a, H: Handler<'a>> StepRunner<'a, H> {
    pub(super) fn run_action(
        &mut self,
        due: DueStep<'_, 'a>,
        location: ActionLocation,
        effects: &mut Effects,
    ) -> StepResult {
        let action = self.load(due.step, location)?;
        self.report_doubts(due.step, &action);
        let Runs::Composite { steps, outputs } = &action.definition.action.runs else {
            let lacks_token = action.definition.takes_token() && self.state.github("token").is_empty();
            let ended = self.run_stages(due, &action, effects);
            if lacks_token && matches!(ended, Err(StepError::Exited(_))) {
                let hint =
                    "hint: this action takes `github.token`, which is empty without --secret GITHUB_TOKEN";
                self.log.line(effects.step, hint)?;
            }
            return ended;
        };
        if due.step.background {
            let notice = "a composite action runs to its end before the next step";
            effects.annotate(Level::Notice, notice, None, &mut self.log)?;
        }
        self.enter_scope(due.step, &action)?;
        self.warn_of_empty_hashes(effects)?;
        let outer = std::mem::replace(&mut self.limits, due.limits.for_action());
        let ended = self.run_composite(steps, outputs, due.select, effects);
        self.limits = outer;
        self.state.scopes.pop();
        ended.map_err(|error| error.written_in(&action.definition.file))
    }

    fn report_doubts(&self, step: &Step, action: &LoadedAction) {
        let file = &action.definition.file;
        // The user cannot mend another repository's file.
        if !matches!(action.location, ActionLocation::Remote { .. }) {
            file.diagnostics.iter().for_each(|doubt| self.log.report(Event::Diagnostic(file, doubt)));
        }
        for warning in retired(action.definition.steps(), file) {
            self.log.report(Event::Diagnostic(file, &warning));
        }
        for doubt in action.definition.input_warnings(step) {
            self.log.report(Event::Diagnostic(self.file(), &doubt));
        }
    }

    /// The step's `with`, and the defaults of its action's other inputs.
    pub(super) fn inputs_of(
        &self,
        step: &Step,
        action: &LoadedAction,
        env: &Variables,
    ) -> StepResult<Object> {
        let with = if let StepBody::Uses { with, .. } = &step.body { with.as_ref() } else { None };
        self.with_context(env, |context| {
            let given = with.map(|with| with.pairs(context)).transpose()?;
            Ok(action.definition.inputs(given.unwrap_or_default(), context)?)
        })
    }

    pub(super) fn enter_scope(&mut self, step: &Step, action: &LoadedAction) -> StepResult {
        let env = self.own_env(step)?;
        let scope = Scope {
            location: action.location.clone(),
            file: action.definition.file.clone(),
            start: step.span.start,
            github: action.github(),
            inputs: self.inputs_of(step, action, &self.state.env_with(env.clone()))?,
            env,
            steps: Object::default(),
            status: Status::Success,
        };
        self.state.scopes.push(scope);
        Ok(())
    }

    /// `whole` has the effects of the step that uses the action.
    fn run_composite(
        &mut self,
        steps: &[Step],
        outputs: &[(String, Template)],
        select: Select,
        whole: &mut Effects,
    ) -> StepResult {
        let mut failed = None;
        for step in steps.iter().filter(|step| select(step) != Selection::Omitted) {
            let mut effects = self.begin_within(whole.step);
            let record = self.attempt(step, select, &mut effects).map_err(StepError::Fatal)?;
            if let Some(why) = record.reason.as_ref().filter(|_| record.outcome == Outcome::Skipped) {
                effects.annotate(
                    Level::Notice,
                    &format!("`{}` is {why}", record.name),
                    None,
                    &mut self.log,
                )?;
            }
            self.pass_on(&record, &effects);
            self.state.count(record.conclusion);
            whole.absorb(effects);
            failed = failed.or((record.conclusion == Outcome::Failure).then_some(record));
        }
        for (name, value) in outputs {
            self.check_outputs_in(value)?;
            let value = self.with_context(&self.state.env(), |context| value.text(context))?;
            whole.set("output", name, &value).map_err(StepError::Failed)?;
        }
        whole.exit_code = failed.as_ref().and_then(|failed| failed.exit_code);
        match (self.limits.stop(), failed) {
            (stop @ Some(_), _) => Err(StepError::Stopped(stop)),
            (None, Some(failed)) => Err(StepError::Failed(failed.failure())),
            (None, None) => Ok(()),
        }
    }
}
