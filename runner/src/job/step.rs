//! One step: its condition, its work, and its place in the record.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::time::{Instant, SystemTime};

use repro_model::{Level, Outcome, StepRecord};
use repro_sandbox::{Command, Exit};
use repro_workflow::expr::{Context, Status};
use repro_workflow::{Diagnostic, Step, StepBody};

use super::action_step::Inputs;
use super::effects::Effects;
use super::limits::{Limits, Stop};
use super::request::display_name;
use super::state::Variables;
use super::{ActionStep, Job, built_in};
use crate::actions::{Action, Post};
use crate::{Error, Event, Result};

pub type StepResult<T = ()> = Result<T, StepError>;

/// Why a step did not succeed.
#[derive(Debug)]
pub enum StepError {
    Exited(Exit),
    Failed(String),
    /// The workflow's text is at fault.
    Workflow(Box<Diagnostic>),
    /// It was interrupted or timed out. The limits say which.
    Stopped(Option<Stop>),
    /// The machine is at fault, and the run cannot go on.
    Fatal(Error),
}

impl StepError {
    pub fn failed(message: impl Into<String>) -> Self {
        Self::Failed(message.into())
    }
}

impl From<Diagnostic> for StepError {
    fn from(fault: Diagnostic) -> Self {
        Self::Workflow(fault.into())
    }
}

impl From<Error> for StepError {
    fn from(error: Error) -> Self {
        match error {
            Error::Interrupted => Self::Stopped(None),
            Error::Input { message, hint: Some(hint) } => Self::Failed(format!("{message}: {hint}")),
            Error::Store(repro_cache::Error::Io(cause)) if cause.kind() != io::ErrorKind::StorageFull => {
                Self::Failed(cause.to_string())
            }
            Error::Input { .. } | Error::Git { .. } | Error::Sandbox(repro_sandbox::Error::Spawn { .. }) => {
                Self::Failed(error.to_string())
            }
            other => Self::Fatal(other),
        }
    }
}

impl From<repro_cache::Error> for StepError {
    fn from(error: repro_cache::Error) -> Self {
        Error::from(error).into()
    }
}

impl From<repro_envs::Error> for StepError {
    fn from(error: repro_envs::Error) -> Self {
        Error::from(error).into()
    }
}

impl From<io::Error> for StepError {
    fn from(error: io::Error) -> Self {
        Error::from(error).into()
    }
}

pub struct PendingPost {
    name: String,
    inputs: Inputs,
    post: Post,
}

/// A step with its expressions evaluated.
enum Work {
    Script(Command),
    Action(&'static dyn Action, Box<Inputs>),
}

/// What in this step cannot be run yet.
pub fn unsupported(step: &Step) -> Option<Diagnostic> {
    let (span, what) = match &step.body {
        StepBody::Control(keyword) => (keyword.span, format!("a `{}` step", keyword.value)),
        _ if step.background => (step.span, "a `background` step".into()),
        StepBody::Uses { action, .. } if built_in(&step.body).is_none() => {
            (action.span, format!("the action {}", action.value))
        }
        _ => return None,
    };
    Some(Diagnostic::error(span, format!("{what} is not supported yet")))
}

impl<'a> Job<'a> {
    pub(super) fn step(&mut self, step: &Step) -> Result<()> {
        let mut effects = self.begin(step.id.as_deref());
        let (name, env) = self.with_context(&self.state.env_with(Vec::new()), |context| {
            let own = step.env.as_ref().map(|env| env.pairs(context)).transpose();
            (display_name(step, context), own.map(|own| self.state.env_with(own.unwrap_or_default())))
        });
        let mut record = StepRecord::skipped(step.id.clone(), self.log.masker.mask(&name));
        // In a condition, `hashFiles` is the usual way to ask whether a file exists.
        let unmatched = self.hashes.unmatched.take();
        let visible = env.clone().unwrap_or_else(|_| self.state.env_with(Vec::new()));
        let holds = |status| {
            self.with_context(&visible, |context| {
                step.condition.holds(&Context { status, ..context.clone() })
            })
        };
        let runs = holds(self.state.status);
        if let Some(why) = self.request.why_skipped(step) {
            record.reason = Some(why.into());
        } else if self.limits.stop() != Some(Stop::Aborted) && runs != Ok(false) {
            let outlasts_cancel = holds(Status::Cancelled) == Ok(true);
            self.hashes.unmatched.replace(unmatched);
            effects.allow_unsafe =
                visible.get("ACTIONS_ALLOW_UNSECURE_COMMANDS").is_some_and(|set| set == "true");
            self.perform(&mut record, &mut effects, |job, effects| {
                let env = runs.and(env)?;
                let minutes = job
                    .with_context(&env, |context| step.timeout_minutes.as_ref().map(|it| it.number(context)));
                let limits = job.limits.for_step(minutes.transpose()?, outlasts_cancel);
                job.work(step, &name, &env, limits, effects).map_err(|error| error.stopped_by(limits))
            })?;
            if record.outcome == Outcome::Failure {
                let tolerates =
                    |context: &Context| step.continue_on_error.as_ref().map(|flag| flag.flag(context));
                match self.with_context(&visible, tolerates) {
                    Some(Ok(true)) => record.conclusion = Outcome::Success,
                    Some(Err(fault)) => drop(self.report_fault(fault)),
                    _ => {}
                }
            }
        }
        if record.conclusion == Outcome::Failure {
            self.keep_failure();
        }
        self.finish(record, effects);
        Ok(())
    }

    pub(super) fn post_step(&mut self, PendingPost { name, inputs, post }: PendingPost) -> Result<()> {
        let mut effects = self.begin(None);
        let mut record = StepRecord::skipped(None, self.log.masker.mask(&format!("Post {name}")));
        let limits = self.limits.for_step(None, !post.only_after_success);
        if limits.stop().is_none() && (self.state.status == Status::Success || !post.only_after_success) {
            self.perform(&mut record, &mut effects, |job, effects| {
                (post.run)(&mut ActionStep::new(job, &inputs, effects, limits))
                    .map_err(|error| error.stopped_by(limits))
            })?;
        }
        self.finish(record, effects);
        Ok(())
    }

    /// Runs an action that the workflow has no step for, with its default inputs.
    pub(super) fn implicit_step(&mut self, name: &str, action: &'static dyn Action) -> Result<()> {
        let (mut effects, mut record) = (self.begin(None), StepRecord::skipped(None, name.into()));
        self.perform(&mut record, &mut effects, |job, effects| {
            job.action(action, Inputs::default(), name, job.limits, effects)
        })?;
        self.finish(record, effects);
        Ok(())
    }

    pub(super) fn begin(&mut self, id: Option<&str>) -> Effects {
        if self.limits.stop().is_some() {
            self.state.status = Status::Cancelled;
        }
        self.hashes.unmatched.take();
        let mut effects = Effects::new(self.record.steps.len());
        effects.debug = self.state.debug;
        self.state.begin_step(id.unwrap_or(&format!("__step_{}", effects.step + 1)), &effects);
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

    fn work(
        &mut self,
        step: &Step,
        name: &str,
        env: &Variables,
        limits: Limits<'a>,
        effects: &mut Effects,
    ) -> StepResult {
        let work =
            self.with_context(env, |context| match (&step.body, built_in(&step.body), unsupported(step)) {
                (StepBody::Run { script, shell, working_directory }, _, None) => {
                    let directory = self.working_directory(working_directory.as_ref(), context)?;
                    self.script_command(script, shell.as_ref(), &directory, context, env).map(Work::Script)
                }
                (StepBody::Uses { with, .. }, Some(action), None) => {
                    let inputs = with.as_ref().map(|with| with.pairs(context)).transpose()?;
                    let key = with.as_ref().and_then(|with| with.get("key"));
                    let parts = key.map(|key| key.parts(context, &self.request.cell.file().source));
                    let inputs = Inputs::new(inputs.unwrap_or_default());
                    Ok(Work::Action(action, inputs.at(step, env.clone(), parts.unwrap_or_default()).into()))
                }
                (.., gap) => Err(StepError::failed(gap.map(|gap| gap.message).unwrap_or_default())),
            })?;
        for patterns in self.hashes.unmatched.take() {
            let message = format!("hashFiles('{}') matches no file, so it is empty", patterns.join("', '"));
            effects.annotate(Level::Warning, &message, None, &mut self.log)?;
        }
        match work {
            Work::Script(command) => {
                let result = self.script(&command, limits, effects);
                if result.is_err() {
                    self.advise_on_missing_command(effects.step)?;
                }
                result
            }
            Work::Action(action, inputs) => self.action(action, *inputs, name, limits, effects),
        }
    }

    pub(super) fn script(&mut self, command: &Command, limits: Limits, effects: &mut Effects) -> StepResult {
        effects.create_files(self.machine.sandbox.files())?;
        let (exit, stop) = self.machine.run(command, limits, &mut self.log, effects)?;
        effects.exit_code = Some(exit.code());
        effects.read_files(self.machine.sandbox.files(), &mut self.log)?;
        match (stop, exit, effects.fault.take()) {
            (Some(_), ..) => Err(StepError::Stopped(stop)),
            (_, _, Some(fault)) => Err(StepError::Failed(fault)),
            (_, Exit::Code(0), _) => Ok(()),
            _ => Err(StepError::Exited(exit)),
        }
    }

    fn action(
        &mut self,
        action: &dyn Action,
        inputs: Inputs,
        name: &str,
        limits: Limits<'a>,
        effects: &mut Effects,
    ) -> StepResult {
        let mut step = ActionStep::new(self, &inputs, effects, limits);
        for ignored in inputs.beyond(action.inputs()) {
            step.warn(&format!("the input `{ignored}` is not supported, and is ignored"))?;
        }
        let post = action.run(&mut step)?;
        self.posts.extend(post.map(|post| PendingPost { name: name.into(), inputs, post }));
        Ok(())
    }

    /// Does a step's work, and writes into `record` how it went.
    fn perform(
        &mut self,
        record: &mut StepRecord,
        effects: &mut Effects,
        work: impl FnOnce(&mut Self, &mut Effects) -> StepResult,
    ) -> Result<()> {
        self.request.runner.report(Event::StepStarted(&record.name));
        self.log.forget_tail();
        // Saved as it would stand if repro were killed now.
        self.record.steps.push(StepRecord {
            outcome: Outcome::Cancelled,
            conclusion: Outcome::Cancelled,
            ..record.clone()
        });
        let saved = self.log.is_kept().then(|| self.lease.save_run(self.record));
        self.record.steps.pop();
        saved.transpose()?;

        let (clock, since) = (Instant::now(), SystemTime::now());
        self.recorder.inspect(|recorder| recorder.begin_step(effects.step));
        let ended = work(self, effects);
        let ended = self.settle_network(effects, since, ended.is_err()).map_err(StepError::Fatal).and(ended);
        let (outcome, reason) = match ended {
            Ok(()) => (Outcome::Success, None),
            Err(StepError::Exited(Exit::Code(_))) => (Outcome::Failure, None),
            Err(StepError::Exited(Exit::Signal(signal))) => {
                (Outcome::Failure, Some(format!("ended by signal {signal}")))
            }
            Err(StepError::Failed(message)) => (Outcome::Failure, Some(message)),
            Err(StepError::Workflow(fault)) => (Outcome::Failure, Some(self.report_fault(*fault))),
            Err(StepError::Stopped(Some(Stop::TimedOut(minutes)))) => {
                (Outcome::Failure, Some(format!("timed out after {minutes} minutes")))
            }
            Err(StepError::Stopped(_)) => (Outcome::Cancelled, None),
            Err(StepError::Fatal(error)) => {
                let (outcome, conclusion) = (Outcome::Failure, Outcome::Failure);
                self.record.steps.push(StepRecord { outcome, conclusion, ..record.clone() });
                return Err(error);
            }
        };
        if let Some(reason) = reason.map(|reason| self.log.masker.mask(&reason)) {
            let reason = &reason[..reason.floor_char_boundary(2000)];
            self.log.line(effects.step, &format!("error: {reason}"))?;
            record.reason = Some(reason.into());
        }
        (record.outcome, record.conclusion) = (outcome, outcome);
        (record.exit_code, record.duration_ms) = (effects.exit_code, clock.elapsed().as_millis() as u64);
        Ok(())
    }

    fn finish(&mut self, mut record: StepRecord, effects: Effects) {
        self.state.end_step(&record, &effects);
        self.state.status = match (record.conclusion, self.state.status) {
            (Outcome::Cancelled, _) => Status::Cancelled,
            (Outcome::Failure, Status::Success) => Status::Failure,
            (_, status) => status,
        };
        (record.annotations, record.summary) = (effects.annotations, effects.summary);
        self.request.runner.report(Event::StepFinished(&record));
        self.record.steps.push(record);
    }
}

impl StepError {
    /// Fills in the cause of a stop that only knows that it was asked to stop.
    fn stopped_by(self, limits: Limits) -> Self {
        if matches!(self, Self::Stopped(None)) { Self::Stopped(limits.stop()) } else { self }
    }
}
