//! Steps whose action is made of files, and the scopes of composite ones.

use repro_model::{Level, Outcome};
use repro_workflow::expr::Status;
use repro_workflow::{Object, Runs, Step, StepBody, Template};

use super::action_files::Loaded;
use super::effects::Effects;
use super::state::{Scope, Variables};
use super::step::Due;
use super::{Job, StepError, StepResult};
use crate::Event;
use crate::actions::{Place, retired};

impl<'a> Job<'a> {
    pub(super) fn custom(&mut self, due: Due<'_, 'a>, place: Place, effects: &mut Effects) -> StepResult {
        let loaded = self.load(due.step, place)?;
        let file = &loaded.definition.file;
        let of_file = file.diagnostics.iter().filter(|_| !matches!(loaded.place, Place::Remote { .. }));
        of_file.for_each(|doubt| self.request.runner.report(Event::Diagnostic(file, doubt)));
        for warning in retired(loaded.definition.steps(), file) {
            self.request.runner.report(Event::Diagnostic(file, &warning));
        }
        for doubt in loaded.definition.doubts(due.step) {
            self.request.runner.report(Event::Diagnostic(self.file(), &doubt));
        }
        match &loaded.definition.action.runs {
            Runs::Node { .. } | Runs::Docker(_) => {
                let lacks_token = loaded.definition.takes_token() && self.state.github("token").is_empty();
                let ended = self.staged(due, loaded, effects);
                if lacks_token && matches!(ended, Err(StepError::Exited(_))) {
                    self.log.line(effects.step, "hint: this action takes `github.token`, which is empty without --secret GITHUB_TOKEN")?;
                }
                ended
            }
            Runs::Composite { steps, outputs } => {
                if due.step.background {
                    effects.annotate(
                        Level::Notice,
                        "a composite action runs to its end before the next step",
                        None,
                        &mut self.log,
                    )?;
                }
                self.enter_scope(due.step, &loaded)?;
                self.warn_of_empty_hashes(effects)?;
                let outer = std::mem::replace(&mut self.limits, due.limits.for_action());
                let ended = self.composite(steps, outputs, effects);
                self.limits = outer;
                self.state.scopes.pop();
                ended.map_err(|error| error.written_in(file))
            }
        }
    }

    /// The step's `with`, and the defaults of its action's other inputs.
    pub(super) fn inputs_of(&self, step: &Step, loaded: &Loaded, env: &Variables) -> StepResult<Object> {
        let with = if let StepBody::Uses { with, .. } = &step.body { with.as_ref() } else { None };
        self.with_context(env, |context| {
            let given = with.map(|with| with.pairs(context)).transpose()?;
            Ok(loaded.definition.inputs(given.unwrap_or_default(), context)?)
        })
    }

    pub(super) fn enter_scope(&mut self, step: &Step, loaded: &Loaded) -> StepResult {
        let env = self.own_env(step)?;
        let scope = Scope {
            place: loaded.place.clone(),
            file: loaded.definition.file.clone(),
            start: step.span.start,
            github: loaded.github(),
            inputs: self.inputs_of(step, loaded, &self.state.env_with(env.clone()))?,
            env,
            steps: Object::default(),
            status: Status::Success,
        };
        self.state.scopes.push(scope);
        Ok(())
    }

    fn composite(
        &mut self,
        steps: &[Step],
        outputs: &[(String, Template)],
        whole: &mut Effects,
    ) -> StepResult {
        let mut failed = None;
        for step in steps {
            if !self.applies(step) {
                continue;
            }
            let mut effects = self.begin_within(whole.step);
            let record = self.attempt(step, &mut effects).map_err(StepError::Fatal)?;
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
            let value = self.with_context(&self.state.env_with(Vec::new()), |context| value.text(context))?;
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
