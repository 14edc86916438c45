//! Takes a job through its steps by GitHub's rules. All work is handed to a [`Handler`], so this needs no sandbox.

mod background;
mod composite;
mod load;
mod post;
mod script;
mod services;
mod skipped;
mod stages;
mod step;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use repro_builtins::{ActionInputs, ActionLocation, Post, Served};
use repro_core::{Event, Limits, Log, Result, SourceFile};
use repro_model::{Outcome, RunInputs, RunRecord, StepRecord};
use repro_plan::{Definition, JobSpec};
use repro_workflow::expr::{Context, Status};
use repro_workflow::{Diagnostic, Hook, Step};

use crate::effects::Effects;
use crate::handler::{Handler, StepContext};
use crate::state::{JobState, Scope, Variables};

/// Whether a step is among those that a job is to run.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Selection {
    /// It runs if its condition holds.
    IfDue,
    /// It runs whatever its condition.
    Forced,
    Omitted,
}

/// Decides on a step, and on each step within its action.
type Select<'s> = &'s dyn Fn(&Step) -> Selection;

pub struct StepRunner<'a, H> {
    pub spec: &'a JobSpec,
    pub state: JobState,
    pub log: Log<'a>,
    pub record: &'a mut RunRecord,
    /// What the job has taken in so far.
    pub consumed: RunInputs,
    /// The limits of the job, or of the composite action that is running.
    pub limits: Limits<'a>,
    pub handler: H,
    /// They run from the last to the first.
    posts: Vec<PostStep>,
    /// The JavaScript and Docker actions that have begun, by [`Effects::owner`].
    uses: HashMap<String, ActionUse>,
    background: Vec<BackgroundStep>,
    /// How the start of the services went, once they have been started.
    services: Option<Result<(), String>>,
}

/// A step that is about to do its work.
#[derive(Clone, Copy)]
struct DueStep<'s, 'a> {
    step: &'s Step,
    name: &'s str,
    /// Its `env` context.
    env: &'s Variables,
    limits: Limits<'a>,
    select: Select<'s>,
}

/// An action whose files are in the sandbox.
#[derive(Clone)]
struct LoadedAction {
    location: ActionLocation,
    folder: std::path::PathBuf,
    definition: Definition,
}

/// One use of a JavaScript or Docker action, between its stages.
#[derive(Default)]
struct ActionUse {
    /// What its stages have written to `$GITHUB_STATE`.
    state: Variables,
    /// Its `pre` has had its turn, whether or not it ran.
    has_offered_pre: bool,
    /// What its `pre` has to show, and how that failed if it did.
    pre: Option<(Effects, Option<String>)>,
    /// The position of its `post` among the job's post steps.
    post: Option<usize>,
}

/// Work that an action has left for the end of the job.
struct PostStep {
    name: String,
    work: PostWork,
}

enum PostWork {
    BuiltIn {
        post: Post,
        inputs: Box<ActionInputs>,
        env: Variables,
    },
    /// `scopes` are the composite actions that `step` lies in.
    Stage {
        hook: Hook,
        step: Box<Step>,
        action: Box<LoadedAction>,
        scopes: Vec<Scope>,
        owner: String,
    },
}

/// A step that has been started in the background, and whose results no other step sees yet.
struct BackgroundStep {
    position: usize,
    began: Instant,
    is_tolerated: bool,
}

impl<'a, H: Handler<'a>> StepRunner<'a, H> {
    pub fn new(
        spec: &'a JobSpec,
        state: JobState,
        mut log: Log<'a>,
        record: &'a mut RunRecord,
        limits: Limits<'a>,
        handler: H,
    ) -> Self {
        log.matchers.workspace = state.workspace().into();
        Self {
            spec,
            state,
            log,
            record,
            consumed: RunInputs::default(),
            limits,
            handler,
            posts: Vec::new(),
            uses: HashMap::new(),
            background: Vec::new(),
            services: None,
        }
    }

    /// Runs the steps from where the job stands, up to that position.
    pub fn run_until(&mut self, end: usize) -> Result<()> {
        self.run_each_until(end, |_, _| Ok(()))
    }

    /// The same, and calls `after` with the position of each step that has had its turn.
    pub fn run_each_until(
        &mut self,
        end: usize,
        mut after: impl FnMut(&mut Self, usize) -> Result<()>,
    ) -> Result<()> {
        self.start_services()?;
        let mut due = self.spec.steps().iter().enumerate().take(end).skip(self.record.steps.len());
        due.clone().try_for_each(|(position, step)| self.run_pre_scripts(position, step))?;
        due.try_for_each(|(position, step)| {
            self.run_step(step, &|_| Selection::IfDue)?;
            after(self, position)
        })
    }

    /// Runs the next step, unless `select` omits it. An omitted step has no name in the record.
    pub fn run_next(&mut self, select: Select) -> Result<()> {
        match self.spec.steps().get(self.record.steps.len()) {
            Some(step) if select(step) != Selection::Omitted => {
                // Pinning or exporting a cell runs mostly built-in actions, and none of those needs a service.
                if !matches!(self.spec.served(step), Some(Served::BuiltIn(_))) {
                    self.start_services()?;
                }
                return self.run_step(step, select);
            }
            Some(_) => self.record.steps.push(StepRecord::skipped(None, String::new())),
            None => {}
        }
        Ok(())
    }

    /// Runs the remaining steps and the post steps, and evaluates the job's outputs.
    pub fn run_to_end(&mut self) -> Result<Outcome> {
        let body = self.spec.body()?;
        self.run_until(body.steps.len())?;
        self.wait_for_background()?;
        while let Some(post) = self.posts.pop() {
            self.run_post_step(post)?;
        }
        self.stop_services()?;
        if self.state.status == Status::Success && self.limits.stop().is_some() {
            self.state.status = Status::Cancelled;
        }
        let evaluate =
            |outputs| self.check_outputs_in(outputs).and_then(|()| outputs.pairs(&self.state.context()));
        match body.outputs.as_ref().map(evaluate).transpose() {
            Ok(outputs) => self.keep_outputs(outputs.unwrap_or_default()),
            Err(fault) => {
                self.record.error = Some(self.report_fault(self.file(), fault));
                self.state.status = Status::Failure;
            }
        }
        if self.record.error.is_none() && self.state.status != Status::Success {
            self.record.error = self.limits.timeout_message();
        }
        Ok(match self.state.status {
            Status::Success | Status::Skipped => Outcome::Success,
            Status::Failure => Outcome::Failure,
            Status::Cancelled => Outcome::Cancelled,
        })
    }

    pub fn forgive_last_step(&mut self) {
        if let Some(last) = self.record.steps.last_mut() {
            last.conclusion = Outcome::Success;
        }
        self.state.status = Status::Success;
    }

    fn keep_outputs(&mut self, outputs: Vec<(String, String)>) {
        for (name, value) in outputs {
            if self.log.masker.finds_given(&value) {
                self.log
                    .report(Event::Warning(&format!("the output `{name}` holds a secret, and is dropped")));
            } else {
                self.record.outputs.insert(name, value);
            }
        }
    }

    /// Lends the handler what it may use for the step that has these effects.
    pub fn with_handler<T>(
        &mut self,
        effects: &mut Effects,
        limits: Limits<'a>,
        work: impl FnOnce(&mut H, &mut StepContext<'_, 'a>) -> T,
    ) -> T {
        let Self { state, log, record, consumed, handler, .. } = self;
        work(handler, &mut StepContext { state, log, record, consumed, effects, limits })
    }

    /// Evaluates with `env` as the `env` context, and with `hashFiles` at hand.
    fn with_context<T>(&self, env: &Variables, evaluate: impl FnOnce(&Context) -> T) -> T {
        self.state.with_context(self.handler.files(), env, evaluate)
    }

    /// The workflow, or the action, that the current step is written in.
    fn file(&self) -> &Arc<SourceFile> {
        self.state.scopes.last().map_or(&self.spec.file, |scope| &scope.file)
    }

    /// Shows a fault in a file's text, and returns its message.
    fn report_fault(&self, file: &SourceFile, fault: Diagnostic) -> String {
        let fault = self.log.masker.mask_diagnostic(fault);
        self.log.report(Event::Diagnostic(file, &fault));
        fault.message
    }
}

impl LoadedAction {
    /// The action's properties of the `github` context.
    fn github(&self) -> Vec<(&'static str, String)> {
        let (repository, git_ref) = match &self.location {
            ActionLocation::Remote { repository, git_ref, .. } => (repository.clone(), git_ref.clone()),
            _ => Default::default(),
        };
        vec![
            ("action_path", self.folder.display().to_string()),
            ("action_repository", repository),
            ("action_ref", git_ref),
        ]
    }
}
