//! One step: its condition, its work, and its place in the record.

use std::time::Instant;

use repro_builtins::{Action, ActionContext, ActionInputs, ActionLocation, CacheKey, Served, needs_docker};
use repro_core::{Error, Event, Limits, Result, StepError, StepResult, Stop};
use repro_model::{Level, Outcome, StepRecord, TestReport};
use repro_plan::display_name;
use repro_sandbox::Exit;
use repro_workflow::expr::{Context, Status};
use repro_workflow::{Diagnostic, Step, StepBody, Template};

use super::{DueStep, PostStep, PostWork, Select, Selection, StepRunner};
use crate::effects::Effects;
use crate::handler::Handler;
use crate::state::Variables;

/// A record has this much of why a step failed.
const MAX_REASON_BYTES: usize = 2000;

impl<'a, H: Handler<'a>> StepRunner<'a, H> {
    /// Runs one of the job's own steps.
    pub(super) fn run_step(&mut self, step: &Step, select: Select) -> Result<()> {
        let mut effects = self.begin(step.id.as_deref());
        let record = self.attempt(step, select, &mut effects)?;
        if effects.is_detached {
            self.leave_running(step, record, effects);
            return Ok(());
        }
        if record.conclusion == Outcome::Failure {
            self.keep_failure();
        }
        self.finish(record, effects);
        Ok(())
    }

    /// Runs an action that the workflow has no step for, with its default inputs.
    pub fn run_implicit_step(&mut self, name: &str, action: &dyn Action) -> Result<()> {
        let mut effects = self.begin(None);
        let mut record = StepRecord::skipped(None, name.into());
        self.perform(&mut record, &mut effects, |this, effects| {
            this.run_built_in(action, ActionInputs::default(), name, &Variables::new(), this.limits, effects)
        })?;
        self.finish(record, effects);
        Ok(())
    }

    pub(super) fn keep_failure(&mut self) {
        self.with_handler(&mut Effects::default(), self.limits, H::keep_failure);
    }

    /// Evaluates the step's own `env`.
    pub fn own_env(&self, step: &Step) -> Result<Vec<(String, String)>, Diagnostic> {
        let own = |context: &Context| step.env.as_ref().map_or(Ok(Vec::new()), |env| env.pairs(context));
        self.with_context(&self.state.env(), own)
    }

    /// Does the work of a step of the job or of an action, if its condition holds.
    pub(super) fn attempt(
        &mut self,
        step: &Step,
        select: Select,
        effects: &mut Effects,
    ) -> Result<StepRecord> {
        let name = self.with_context(&self.state.env(), |context| display_name(step, context));
        let env = self.own_env(step).map(|own| self.state.env_with(own));
        let mut record = StepRecord::skipped(step.id.clone(), self.log.masker.mask(&name));
        // In a condition, `hashFiles` is the usual way to ask whether a file exists, and so gets no warning.
        let unmatched = self.state.hashes.unmatched.take();
        // A fault in `env` fails the step only if the step is due.
        let visible = env.clone().unwrap_or_else(|_| self.state.env());
        let holds = |status| {
            self.with_context(&visible, |context| {
                step.condition.holds(&Context { status, ..context.clone() })
            })
        };
        let is_due = holds(self.state.own_status()).map(|holds| holds || select(step) == Selection::Forced);
        let checked = self.check_skips(step, &visible, is_due == Ok(true), effects);
        if let Some(why) = self.spec.why_skipped(step).filter(|_| checked.is_ok()) {
            record.reason = Some(why);
            return Ok(record);
        }
        let is_due = checked.and(is_due);
        if self.limits.stop() == Some(Stop::Aborted) || is_due == Ok(false) {
            return Ok(record);
        }

        let outlasts_cancel = holds(Status::Cancelled) == Ok(true);
        self.state.hashes.unmatched.replace(unmatched);
        effects.allow_unsafe =
            visible.get("ACTIONS_ALLOW_UNSECURE_COMMANDS").is_some_and(|set| set == "true");
        self.perform(&mut record, effects, |this, effects| {
            let env = &is_due.and(env)?;
            let minutes =
                this.with_context(env, |context| step.timeout_minutes.as_ref().map(|it| it.number(context)));
            let limits = this.limits.for_step(minutes.transpose()?, outlasts_cancel);
            let due = DueStep { step, name: &name, env, limits, select };
            this.work(due, effects).map_err(|error| error.stopped_by(limits))
        })?;
        if record.outcome == Outcome::Failure && self.tolerates(step, &visible) {
            record.conclusion = Outcome::Success;
        }
        Ok(record)
    }

    /// Evaluates the step's `continue-on-error`.
    pub(super) fn tolerates(&self, step: &Step, env: &Variables) -> bool {
        let flag =
            self.with_context(env, |context| step.continue_on_error.as_ref().map(|flag| flag.flag(context)));
        flag.is_some_and(|flag| flag.map_err(|fault| self.report_fault(self.file(), fault)) == Ok(true))
    }

    /// Begins the job's next step.
    pub fn begin(&mut self, id: Option<&str>) -> Effects {
        self.begin_part(id, self.record.steps.len(), 0)
    }

    /// Begins the next part of the step at that position: a step of its composite action, or its `pre`.
    pub(super) fn begin_within(&mut self, position: usize) -> Effects {
        let part = self.state.next_part();
        self.begin_part(Some(&format!("__step_{}_{part}", position + 1)), position, part)
    }

    fn begin_part(&mut self, id: Option<&str>, position: usize, part: usize) -> Effects {
        if self.limits.stop().is_some() {
            self.state.count(Outcome::Cancelled);
        }
        self.state.hashes.unmatched.take();
        let mut effects = Effects::new(position);
        effects.part = part;
        effects.debug = self.state.debug;
        effects.blocks_node_options = !self.spec.is_format_1();
        self.state.begin_step(id.unwrap_or(&format!("__step_{}", position + 1)), &effects);
        effects
    }

    pub(super) fn warn_of_empty_hashes(&mut self, effects: &mut Effects) -> StepResult {
        for patterns in self.state.hashes.unmatched.take() {
            let message = format!("hashFiles('{}') matches no file, so it is empty", patterns.join("', '"));
            effects.annotate(Level::Warning, &message, None, &mut self.log)?;
        }
        Ok(())
    }

    fn work(&mut self, due: DueStep<'_, 'a>, effects: &mut Effects) -> StepResult {
        let DueStep { step, name, env, limits, .. } = due;
        self.state.name_action(step);
        if let Some(script) = self.script_of(step, env)? {
            self.warn_of_empty_hashes(effects)?;
            return self.with_handler(effects, limits, |handler, step| handler.run_script(&script, step));
        }
        match (&step.body, self.spec.served(step)) {
            (StepBody::Wait(positions), _) if self.state.scopes.is_empty() => self.wait_for_steps(positions),
            (StepBody::Cancel(position), _) if self.state.scopes.is_empty() => self.cancel(*position),
            // Within an action, no step is left running.
            (StepBody::Wait(_) | StepBody::Cancel(_), _) => Ok(()),
            (StepBody::Uses { with, .. }, Some(Served::BuiltIn(action))) => {
                let inputs = self.built_in_inputs(step, with.as_ref(), env)?;
                self.warn_of_empty_hashes(effects)?;
                self.run_built_in(action, inputs, name, env, limits, effects)
            }
            (_, Some(Served::Files(location))) => self.run_action(due, location, effects),
            (_, Some(Served::Image(image))) => {
                let location = ActionLocation::Workspace(".".into());
                let action =
                    self.docker_action(location, self.state.workspace().into(), format!("docker://{image}"));
                self.run_stages(due, &action, effects)
            }
            _ => Err(needs_docker(step).into()),
        }
    }

    fn built_in_inputs(
        &self,
        step: &Step,
        with: Option<&Template>,
        env: &Variables,
    ) -> StepResult<ActionInputs> {
        self.with_context(env, |context| {
            let given = with.map(|with| with.pairs(context)).transpose()?;
            let key =
                with.and_then(|with| with.get("key")).map(|key| key.parts(context, &self.file().source));
            Ok(ActionInputs::new(given.unwrap_or_default()).of_step(
                self.file(),
                step,
                CacheKey(key.unwrap_or_default()),
            ))
        })
    }

    fn run_built_in(
        &mut self,
        action: &dyn Action,
        inputs: ActionInputs,
        name: &str,
        env: &Variables,
        limits: Limits<'a>,
        effects: &mut Effects,
    ) -> StepResult {
        let mut post = None;
        let mut work = |step: &mut ActionContext| {
            for name in action.unsupported_inputs() {
                step.refuse_unless(name, &["false"])?;
            }
            for ignored in inputs.beyond(&[action.inputs(), action.unsupported_inputs()].concat()) {
                step.warn(&format!("the input `{ignored}` is not supported, and is ignored"))?;
            }
            post = action.run(step)?;
            Ok(())
        };
        self.with_handler(effects, limits, |handler, step| {
            handler.run_built_in(action.role(), &inputs, env, &mut work, step)
        })?;
        if let Some(post) = post {
            let work = PostWork::BuiltIn { post, inputs: inputs.into(), env: env.clone() };
            self.posts.push(PostStep { name: name.into(), work });
        }
        Ok(())
    }

    /// Does a step's work, and writes into `record` how it went.
    pub(super) fn perform(
        &mut self,
        record: &mut StepRecord,
        effects: &mut Effects,
        work: impl FnOnce(&mut Self, &mut Effects) -> StepResult,
    ) -> Result<()> {
        let _span = tracing::info_span!("step", number = effects.step + 1, name = record.name).entered();
        if !self.state.scopes.is_empty() {
            self.log
                .line(effects.step, &format!("{}> {}", "--".repeat(self.state.scopes.len()), record.name))?;
            let ended = work(self, effects);
            return self.conclude(record, effects, ended);
        }
        self.log.report(Event::StepStarted(&record.name));
        self.log.forget_tail();
        self.record.steps.push(record.ended_as(Outcome::Cancelled));
        let begun = self.handler.begin_step(effects.step, self.record);
        self.record.steps.pop();
        begun?;

        let clock = Instant::now();
        let ended = work(self, effects);
        let settled =
            self.with_handler(effects, self.limits, |handler, step| handler.end_step(ended.is_err(), step));
        record.duration_ms = clock.elapsed().as_millis() as u64;
        let concluded = self.conclude(record, effects, settled.map_err(StepError::Fatal).and(ended));
        if concluded.is_err() {
            // The job ends here, and its record must show where.
            self.record.steps.push(record.ended_as(Outcome::Failure));
        }
        concluded
    }

    /// Writes into `record` how a step's work ended. This fails only if the job cannot go on.
    pub(super) fn conclude(
        &mut self,
        record: &mut StepRecord,
        effects: &Effects,
        ended: StepResult,
    ) -> Result<()> {
        let failure = |reason| (Outcome::Failure, Some(reason));
        let (outcome, reason) = match ended {
            Ok(()) => (Outcome::Success, None),
            Err(StepError::Exited(Exit::Code(_))) => (Outcome::Failure, None),
            Err(StepError::Exited(Exit::Signal(signal))) => failure(format!("ended by signal {signal}")),
            Err(StepError::Failed(message)) => failure(message),
            Err(StepError::Workflow(fault)) => failure(self.report_fault(self.file(), *fault)),
            Err(StepError::Fatal(Error::Workflow(file, fault))) => failure(self.report_fault(&file, *fault)),
            Err(StepError::Stopped(Some(Stop::TimedOut(minutes)))) => {
                failure(format!("timed out after {minutes} minutes"))
            }
            Err(StepError::Stopped(_)) => (Outcome::Cancelled, None),
            Err(StepError::Fatal(error)) => return Err(error),
        };
        if let Some(reason) = reason.map(|reason| self.log.masker.mask(&reason)) {
            let reason = &reason[..reason.floor_char_boundary(MAX_REASON_BYTES)];
            self.log.line(effects.step, &format!("error: {reason}"))?;
            record.reason = Some(reason.into());
        }
        *record = StepRecord {
            exit_code: effects.exit_code,
            saved_ms: effects.saved_ms,
            usage: effects.usage,
            ..record.ended_as(outcome)
        };
        Ok(())
    }

    /// Lets later steps see what this one did.
    pub(super) fn pass_on(&mut self, record: &StepRecord, effects: &Effects) {
        self.state.end_step(record, effects);
        if let Some(owner) = self.uses.get_mut(&effects.owner) {
            owner.state.extend(effects.state.clone());
        }
    }

    /// Adds a step that has ended to the job's record.
    pub(super) fn finish(&mut self, mut record: StepRecord, effects: Effects) {
        self.pass_on(&record, &effects);
        self.state.count(record.conclusion);
        record.annotations = effects.annotations;
        record.summary = effects.summary;
        record.groups = self.log.groups.take(effects.step);
        record.tests = effects.tests;
        if let Some(tests) = &mut record.tests {
            let used: usize =
                self.record.steps.iter().flat_map(|step| &step.tests).map(TestReport::size).sum();
            tests.trim(TestReport::MAX_BYTES.saturating_sub(used));
        }
        self.log.report(Event::StepFinished(&record));
        self.record.steps.push(record);
    }
}
