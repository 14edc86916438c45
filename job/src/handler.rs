//! The line between GitHub's rules for steps and the machine that does their work.

use std::path::PathBuf;
use std::time::Instant;

use repro_builtins::{ActionContext, ActionInputs, ActionLocation, Role};
use repro_containers::Launch;
use repro_core::{Limits, Log, Result, StepResult};
use repro_model::{Level, RunInputs, RunRecord};
use repro_sandbox::Files;
use repro_workflow::{Object, Step};

use crate::effects::Effects;
use crate::inputs::InputKey;
use crate::state::{JobState, Variables};

pub trait Handler<'a> {
    /// The filesystem that steps see.
    fn files(&self) -> &Files;

    /// One of the job's own steps is about to do its work. `record` has it as it would stand if repro were killed now.
    fn begin_step(&mut self, position: usize, record: &RunRecord) -> Result<()>;

    /// The `pre` of an action is about to run, on behalf of the step at this position.
    fn begin_pre(&mut self, position: usize);

    /// One of the job's own steps has done its work. An error ends the job.
    fn end_step(&mut self, has_failed: bool, step: &mut StepContext<'_, 'a>) -> Result<()>;

    /// Runs a script, or only starts it if it is for the background.
    fn run_script(&mut self, script: &Script, step: &mut StepContext<'_, 'a>) -> StepResult;

    /// Gives `work` what a built-in action may use. `env` is the step's `env` context.
    fn run_built_in(
        &mut self,
        role: Role,
        inputs: &ActionInputs,
        env: &Variables,
        work: &mut dyn FnMut(&mut ActionContext) -> StepResult,
        step: &mut StepContext<'_, 'a>,
    ) -> StepResult;

    /// Makes sure that the files of an action's repository are there, and returns their folder.
    fn action_root(
        &mut self,
        location: &ActionLocation,
        step: &mut StepContext<'_, 'a>,
    ) -> StepResult<PathBuf>;

    /// Whether an action's repository is known to be out of reach.
    fn lacks_action(&self, location: &ActionLocation) -> bool;

    /// Gets a stage of a JavaScript or Docker action ready, and returns the command that runs it.
    fn prepare_stage(&mut self, stage: Stage, step: &mut StepContext<'_, 'a>) -> StepResult<Launch>;

    /// Runs a command as the step's process. One for the background is only started, and sets `effects.is_detached`.
    fn launch(&mut self, launch: &Launch, is_background: bool, step: &mut StepContext<'_, 'a>) -> StepResult;

    /// Takes the effects of a step that has been started in the background, since its output goes on adding to them.
    fn detach(&mut self, effects: Effects);

    /// Asks the background step at this position to stop.
    fn cancel(&mut self, position: usize);

    /// Waits for the background step at this position, and puts its effects into `step`. Also returns when it ended.
    fn join(&mut self, position: usize, step: &mut StepContext<'_, 'a>) -> (StepResult, Instant);

    /// Starts the containers of the job's `services`, and waits until all are ready, one has failed, or the job stops.
    fn start_services(&mut self, step: &mut StepContext<'_, 'a>) -> Result<StartedServices>;

    /// Stops them, and prints their logs.
    fn stop_services(&mut self, step: &mut StepContext<'_, 'a>) -> StepResult;

    /// A step has failed, and its effects do not count yet.
    fn keep_failure(&mut self, step: &mut StepContext<'_, 'a>);
}

/// What a handler may read and change while it does one step's work.
pub struct StepContext<'s, 'a> {
    pub state: &'s JobState,
    pub log: &'s mut Log<'a>,
    pub record: &'s mut RunRecord,
    /// What the job has taken in so far.
    pub consumed: &'s mut RunInputs,
    pub effects: &'s mut Effects,
    pub limits: Limits<'a>,
}

impl<'a> StepContext<'_, 'a> {
    pub fn reborrow(&mut self) -> StepContext<'_, 'a> {
        let Self { state, log, record, consumed, effects, limits } = self;
        StepContext { state, log, record, consumed, effects, limits: *limits }
    }

    pub fn print(&mut self, line: &str) -> StepResult {
        Ok(self.log.line(self.effects.step, line)?)
    }

    pub fn warn(&mut self, message: &str) -> StepResult {
        Ok(self.effects.annotate(Level::Warning, message, None, self.log)?)
    }

    /// Identifies the next checkout, cache or artifact that this step takes in.
    pub fn next_input(&self) -> InputKey {
        let step = self.effects.step;
        InputKey { step, index: self.consumed.taken.get(&step).map_or(0, Vec::len) }
    }

    pub fn take_in(&mut self, taken: repro_model::Taken) {
        self.consumed.taken.entry(self.effects.step).or_default().push(taken);
    }
}

#[derive(Default)]
pub struct StartedServices {
    /// The value of `job.services`.
    pub context: Object,
    pub network: String,
    /// Why the job has failed, if it has.
    pub failure: Option<String>,
}

/// A `run` step, with its expressions evaluated.
pub struct Script<'s> {
    pub step: &'s Step,
    pub text: String,
    /// `None` leaves the choice to the machine.
    pub shell: Option<String>,
    pub directory: PathBuf,
    /// The step's `env` context.
    pub env: &'s Variables,
    pub is_background: bool,
}

/// The `pre`, the main part or the `post` of an action, with its expressions evaluated.
pub struct Stage {
    pub program: Program,
    /// The step's `env` context.
    pub env: Variables,
    /// The variables that carry the action's inputs and its state.
    pub own: Variables,
}

pub enum Program {
    Node {
        version: u32,
        script: PathBuf,
    },
    Docker {
        /// `docker://NAME`, or a Dockerfile within `folder`.
        image: String,
        folder: PathBuf,
        entrypoint: Option<String>,
        arguments: Vec<String>,
        /// The `env` of the action's own definition, which the step's overrides.
        env: Vec<(String, String)>,
    },
}
