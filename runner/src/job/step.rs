//! One step: its condition, its work, and its place in the record.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::{Instant, SystemTime};

use repro_model::{Level, Outcome, StepRecord, TestReport};
use repro_sandbox::Exit;
use repro_workflow::expr::{Context, Status};
use repro_workflow::{Diagnostic, Step, StepBody};

use super::action_step::Inputs;
use super::effects::Effects;
use super::limits::{Limits, Stop};
use super::request::display_name;
use super::state::Variables;
use super::{ActionStep, Job, StepError, StepResult};
use crate::actions::{Action, Place, Served};
use crate::{Error, Event, Result};

/// A step that is about to do its work.
#[derive(Clone, Copy)]
pub struct Due<'s, 'a> {
    pub step: &'s Step,
    pub name: &'s str,
    pub env: &'s Variables,
    pub limits: Limits<'a>,
}

/// Whatever needs a Docker daemon fails with this.
pub fn needs_docker(step: &Step) -> Diagnostic {
    let (span, action) = match &step.body {
        StepBody::Uses { action, .. } => (action.span, action.value.to_string()),
        _ => (step.span, step.written_name.clone()),
    };
    Diagnostic::error(span, format!("the action {action} needs a Docker daemon, and there is none"))
}

impl<'a> Job<'a> {
    pub(super) fn step(&mut self, step: &Step) -> Result<()> {
        let mut effects = self.begin(step.id.as_deref());
        let record = self.attempt(step, &mut effects)?;
        if let Some(running) = self.detached.take() {
            self.leave_running(step, running, record, effects);
            return Ok(());
        }
        if record.conclusion == Outcome::Failure {
            self.keep_failure();
        }
        self.finish(record, effects);
        Ok(())
    }

    /// The step's own `env`.
    pub(super) fn own_env(&self, step: &Step) -> Result<Vec<(String, String)>, Diagnostic> {
        let own = |context: &Context| step.env.as_ref().map_or(Ok(Vec::new()), |env| env.pairs(context));
        self.with_context(&self.state.env_with(Vec::new()), own)
    }

    /// Does the work of a step of the job or of an action, if its condition holds.
    pub(super) fn attempt(&mut self, step: &Step, effects: &mut Effects) -> Result<StepRecord> {
        let name = self.with_context(&self.state.env_with(Vec::new()), |context| display_name(step, context));
        let env = self.own_env(step).map(|own| self.state.env_with(own));
        let mut record = StepRecord::skipped(step.id.clone(), self.log.masker.mask(&name));
        // In a condition, `hashFiles` is the usual way to ask whether a file exists.
        let unmatched = self.hashes.unmatched.take();
        let visible = env.clone().unwrap_or_else(|_| self.state.env_with(Vec::new()));
        let holds = |status| {
            self.with_context(&visible, |context| {
                step.condition.holds(&Context { status, ..context.clone() })
            })
        };
        let runs = holds(self.state.own_status()).map(|holds| holds || self.is_forced(step));
        let runs = self.check_skips(step, &visible, runs == Ok(true), effects).map(|()| runs);
        if let Some(why) = self.request.why_skipped(step).filter(|_| runs.is_ok()) {
            record.reason = Some(why);
        } else if self.limits.stop() != Some(Stop::Aborted) && runs != Ok(Ok(false)) {
            let outlasts_cancel = holds(Status::Cancelled) == Ok(true);
            self.hashes.unmatched.replace(unmatched);
            effects.allow_unsafe =
                visible.get("ACTIONS_ALLOW_UNSECURE_COMMANDS").is_some_and(|set| set == "true");
            self.perform(&mut record, effects, |job, effects| {
                let env = &runs?.and(env)?;
                let minutes = job
                    .with_context(env, |context| step.timeout_minutes.as_ref().map(|it| it.number(context)));
                let limits = job.limits.for_step(minutes.transpose()?, outlasts_cancel);
                job.work(Due { step, name: &name, env, limits }, effects)
                    .map_err(|error| error.stopped_by(limits))
            })?;
            if record.outcome == Outcome::Failure && self.tolerates(step, &visible) {
                record.conclusion = Outcome::Success;
            }
        }
        Ok(record)
    }

    pub(super) fn tolerates(&self, step: &Step, env: &Variables) -> bool {
        let flag =
            self.with_context(env, |context| step.continue_on_error.as_ref().map(|flag| flag.flag(context)));
        flag.is_some_and(|flag| flag.map_err(|fault| self.report_fault(fault)) == Ok(true))
    }

    /// Runs an action that the workflow has no step for, with its default inputs.
    pub(super) fn implicit_step(&mut self, name: &str, action: &'static dyn Action) -> Result<()> {
        let (mut effects, mut record) = (self.begin(None), StepRecord::skipped(None, name.into()));
        self.perform(&mut record, &mut effects, |job, effects| {
            job.built_in(action, Inputs::default(), name, job.limits, effects)
        })?;
        self.finish(record, effects);
        Ok(())
    }

    pub(super) fn begin(&mut self, id: Option<&str>) -> Effects {
        self.begin_part(id, self.record.steps.len(), 0)
    }

    /// The next part of the step at that position.
    pub(super) fn begin_within(&mut self, position: usize) -> Effects {
        self.parts += 1;
        self.begin_part(Some(&format!("__step_{}_{}", position + 1, self.parts)), position, self.parts)
    }

    fn begin_part(&mut self, id: Option<&str>, position: usize, part: usize) -> Effects {
        if self.limits.stop().is_some() {
            self.state.count(Outcome::Cancelled);
        }
        self.hashes.unmatched.take();
        let mut effects = Effects::new(position);
        (effects.part, effects.debug) = (part, self.state.debug);
        effects.blocks_node_options = !self.request.repeats_format_1();
        self.state.begin_step(id.unwrap_or(&format!("__step_{}", position + 1)), &effects);
        effects
    }

    /// Evaluates with `env` as the `env` context, and with `hashFiles` at hand.
    pub(super) fn with_context<T>(&self, env: &Variables, evaluate: impl FnOnce(&Context) -> T) -> T {
        let known = RefCell::new(HashMap::new());
        let hash = |patterns: &[String]| {
            let hash = || self.hashes.hash(self.machine.sandbox.files(), self.state.workspace(), patterns);
            known.borrow_mut().entry(patterns.to_vec()).or_insert_with(hash).clone()
        };
        evaluate(&Context { hash_files: Some(&hash), ..self.state.context_with(env) })
    }

    pub(super) fn warn_of_empty_hashes(&mut self, effects: &mut Effects) -> StepResult {
        for patterns in self.hashes.unmatched.take() {
            let message = format!("hashFiles('{}') matches no file, so it is empty", patterns.join("', '"));
            effects.annotate(Level::Warning, &message, None, &mut self.log)?;
        }
        Ok(())
    }

    fn work(&mut self, due: Due<'_, 'a>, effects: &mut Effects) -> StepResult {
        let Due { step, name, env, limits } = due;
        self.state.name_action(step);
        match (&step.body, self.request.served(step)) {
            (StepBody::Run { script, shell, working_directory }, _) => {
                let command = self.with_context(env, |context| {
                    let directory = self.working_directory(working_directory.as_ref(), context)?;
                    self.script_command((script, shell.as_ref()), effects, &directory, context, env)
                })?;
                self.warn_of_empty_hashes(effects)?;
                let text = self.with_context(env, |context| script.text(context))?;
                let result = self.run_or_reuse(due, command, &text, effects);
                if result.is_err() {
                    self.advise(effects.step)?;
                }
                result
            }
            (StepBody::Wait(positions), _) if self.state.scopes.is_empty() => self.join(positions),
            (StepBody::Cancel(position), _) if self.state.scopes.is_empty() => self.cancel(*position),
            // Within an action, no step is left running.
            (StepBody::Wait(_) | StepBody::Cancel(_), _) => Ok(()),
            (StepBody::Uses { with, .. }, Some(Served::BuiltIn(action))) => {
                let inputs = self.with_context(env, |context| {
                    let given = with.as_ref().map(|with| with.pairs(context)).transpose()?;
                    let key = with.as_ref().and_then(|with| with.get("key"));
                    let parts = key.map(|key| key.parts(context, &self.file().source));
                    StepResult::Ok(Inputs::new(given.unwrap_or_default()).at(
                        self.file(),
                        step,
                        env.clone(),
                        parts.unwrap_or_default(),
                    ))
                })?;
                self.warn_of_empty_hashes(effects)?;
                self.built_in(action, inputs, name, limits, effects)
            }
            (_, Some(Served::Files(place))) => self.custom(due, place, effects),
            (_, Some(Served::Image(image))) => {
                let loaded = self.docker_action(
                    Place::Workspace(".".into()),
                    self.state.workspace().into(),
                    format!("docker://{image}"),
                );
                self.staged(due, loaded, effects)
            }
            _ => Err(needs_docker(step).into()),
        }
    }

    fn built_in(
        &mut self,
        action: &dyn Action,
        inputs: Inputs,
        name: &str,
        limits: Limits<'a>,
        effects: &mut Effects,
    ) -> StepResult {
        let mut step = ActionStep::new(self, &inputs, effects, limits);
        for name in action.unsupported_inputs() {
            step.refuse_unless(name, &["false"])?;
        }
        for ignored in inputs.beyond(&[action.inputs(), action.unsupported_inputs()].concat()) {
            step.warn(&format!("the input `{ignored}` is not supported, and is ignored"))?;
        }
        let post = action.run(&mut step)?;
        self.posts.extend(post.map(|post| super::post::Pending::of_built_in(name, inputs, post)));
        Ok(())
    }

    /// Does a step's work, and writes into `record` how it went.
    pub(super) fn perform(
        &mut self,
        record: &mut StepRecord,
        effects: &mut Effects,
        work: impl FnOnce(&mut Self, &mut Effects) -> StepResult,
    ) -> Result<()> {
        if !self.state.scopes.is_empty() {
            self.log
                .line(effects.step, &format!("{}> {}", "--".repeat(self.state.scopes.len()), record.name))?;
            let ended = work(self, effects);
            return self.conclude(record, effects, ended);
        }
        self.request.runner.report(Event::StepStarted(&record.name));
        self.log.forget_tail();
        // Saved as it would stand if repro were killed now.
        self.record.steps.push(record.ended_as(Outcome::Cancelled));
        let saved = self.log.is_kept().then(|| self.lease.save_run(self.record));
        self.record.steps.pop();
        saved.transpose()?;

        let (clock, since) =
            (Instant::now(), self.background.first().map_or(SystemTime::now(), |first| first.since));
        self.stored.step_began = Some(since);
        self.watcher.begin_step();
        self.recorder.inspect(|recorder| recorder.begin_step(effects.step));
        let ended = work(self, effects);
        let ended = self.settle_network(effects, since, ended.is_err()).map_err(StepError::Fatal).and(ended);
        record.duration_ms = clock.elapsed().as_millis() as u64;
        self.conclude(record, effects, ended)
            .inspect_err(|_| self.record.steps.push(record.ended_as(Outcome::Failure)))
    }

    /// Fails only if the run cannot go on.
    pub(super) fn conclude(
        &mut self,
        record: &mut StepRecord,
        effects: &Effects,
        ended: StepResult,
    ) -> Result<()> {
        let (outcome, reason) = match ended {
            Ok(()) => (Outcome::Success, None),
            Err(StepError::Exited(Exit::Code(_))) => (Outcome::Failure, None),
            Err(StepError::Exited(Exit::Signal(signal))) => {
                (Outcome::Failure, Some(format!("ended by signal {signal}")))
            }
            Err(StepError::Failed(message)) => (Outcome::Failure, Some(message)),
            Err(StepError::Workflow(fault)) => (Outcome::Failure, Some(self.report_fault(*fault))),
            Err(StepError::Fatal(Error::Workflow(file, fault))) => {
                (Outcome::Failure, Some(self.report_fault_in(&file, *fault)))
            }
            Err(StepError::Stopped(Some(Stop::TimedOut(minutes)))) => {
                (Outcome::Failure, Some(format!("timed out after {minutes} minutes")))
            }
            Err(StepError::Stopped(_)) => (Outcome::Cancelled, None),
            Err(StepError::Fatal(error)) => return Err(error),
        };
        if let Some(reason) = reason.map(|reason| self.log.masker.mask(&reason)) {
            let reason = &reason[..reason.floor_char_boundary(2000)];
            self.log.line(effects.step, &format!("error: {reason}"))?;
            record.reason = Some(reason.into());
        }
        *record = StepRecord {
            exit_code: effects.exit_code,
            saved_ms: effects.saved_ms,
            ..record.ended_as(outcome)
        };
        Ok(())
    }

    /// Lets later steps see what this one did.
    pub(super) fn pass_on(&mut self, record: &StepRecord, effects: &Effects) {
        self.state.end_step(record, effects);
        if let Some(staged) = self.actions.staged.get_mut(&effects.owner) {
            staged.state.extend(effects.state.clone());
        }
    }

    pub(super) fn finish(&mut self, mut record: StepRecord, effects: Effects) {
        self.pass_on(&record, &effects);
        self.state.count(record.conclusion);
        (record.annotations, record.summary) = (effects.annotations, effects.summary);
        record.tests = effects.tests;
        if let Some(tests) = &mut record.tests {
            let used: usize =
                self.record.steps.iter().flat_map(|step| &step.tests).map(TestReport::size).sum();
            tests.trim(TestReport::MAX_BYTES.saturating_sub(used));
        }
        self.request.runner.report(Event::StepFinished(&record));
        self.record.steps.push(record);
    }
}
