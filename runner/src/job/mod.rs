//! Takes one cell through its steps, and keeps its record.

mod action_files;
mod action_step;
mod advice;
mod artifacts;
mod background;
mod baseline;
mod caches;
mod clean;
mod composite;
mod docker_action;
mod docker_command;
mod effects;
mod export;
mod given_secrets;
mod guest;
mod image_build;
mod image_engine;
mod image_output;
mod installed;
mod javascript;
mod keep;
mod limits;
mod machine;
mod network;
mod pin;
mod post;
mod process;
mod quiet;
mod request;
mod resume;
mod run;
mod script;
mod shell;
mod skipped_step;
mod staged;
mod state;
mod step;
mod step_error;
mod step_pins;
mod stored;
mod toolkit;
mod volumes;
mod watch;

use std::sync::Arc;

use repro_cache::Lease;
use repro_envs::{Environment, Fittings};
use repro_model::{Outcome, RootfsId, RunInputs, RunRecord, StepPins};
use repro_recorder::Recorder;
use repro_workflow::Diagnostic;
use repro_workflow::expr::Status;

use self::action_files::Actions;
pub use self::action_step::{ActionStep, Inputs};
pub use self::artifacts::Available;
use self::caches::Caches;
pub use self::caches::{Keyed, Wanted};
pub use self::export::export;
use self::limits::Limits;
use self::machine::Machine;
pub use self::pin::pin;
pub use self::request::{Request, display_name, step_names, with_matrix};
pub use self::resume::capture_sources;
pub use self::run::run;
use self::run::{new_record, with_job};
pub use self::shell::{Shell, shell};
use self::state::State;
pub use self::step_error::{StepError, StepResult};
pub use self::watch::{Opened, Watch};
use crate::containers::Shelf;
use crate::gpus::Driver;
use crate::hash_files::Hashes;
use crate::output::{Log, Masker};
use crate::{Event, Result, WorkflowFile};

/// Only a run leaves a record, entries and artifacts.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Run,
    Shell,
    /// Nothing is restored either, so the steps that a miss leads to are pinned.
    Pin,
    Export,
}

/// What is made ready before a job's sandbox starts.
struct Parts<'a> {
    environment: Environment<'a>,
    fittings: Fittings,
    standby: repro_sandbox::Standby,
    images: Shelf<'a>,
    actions: Actions,
    pins: StepPins,
    pinning: step_pins::Pinning<'a>,
    gpus: Option<Driver>,
}

/// A cell whose sandbox is running.
struct Job<'a> {
    request: &'a Request<'a>,
    purpose: Purpose,
    lease: &'a Lease<'a>,
    record: &'a mut RunRecord,
    environment: Environment<'a>,
    machine: Machine,
    log: Log<'a>,
    state: State,
    limits: Limits<'a>,
    posts: Vec<post::Pending>,
    actions: Actions,
    toolkit: toolkit::Toolkit,
    images: Shelf<'a>,
    guests: guest::Guests<'a>,
    gpus: Option<Driver>,
    /// How many parts of steps have begun.
    parts: usize,
    background: Vec<background::Background<'a>>,
    /// The process of a `background` step that has just been started.
    detached: Option<process::Running<'a>>,
    /// While only what sets the cell up is applied: whether that includes scripts.
    setting_up: Option<bool>,
    hashes: Hashes,
    caches: Caches,
    stored: stored::Stored,
    /// Sees which files of the workspace its steps open, unless it is a replay or on the host's network.
    watcher: watch::Watcher<'a>,
    /// None on the host's network.
    recorder: Option<&'a Recorder<'a>>,
    /// What its steps are held to.
    pins: StepPins,
    pinning: step_pins::Pinning<'a>,
    /// What it has consumed so far.
    inputs: RunInputs,
    has_used_origin: bool,
    /// The entries that it saves never leave this machine.
    is_private: bool,
}

impl<'a> Job<'a> {
    fn start(
        request: &'a Request,
        lease: &'a Lease,
        record: &'a mut RunRecord,
        purpose: Purpose,
        Parts { environment, fittings, standby, images, actions, pins, pinning, gpus }: Parts<'a>,
        recorder: Option<&'a Recorder<'a>>,
    ) -> Result<Self> {
        let runner = request.runner;
        let masker = request.masker_of_job()?;
        let fault = |diagnostic| request.error(masked(diagnostic, &masker));
        let mut state = State::new(request, &environment).map_err(fault)?;
        let minutes =
            request.body()?.timeout_minutes.as_ref().map(|minutes| minutes.number(&request.context));
        let minutes = minutes.transpose().map_err(fault)?;

        state.add_environment(environment.variables.clone(), &environment.path);
        let machine = Machine::start(
            request,
            lease,
            &environment,
            fittings,
            standby,
            gpus.as_ref(),
            state.workspace(),
        )?;
        runner.report(Event::TaskEnded);
        let mut log = Log::new(
            masker,
            runner.reporter,
            (purpose == Purpose::Run).then(|| (runner.store, record.id.clone())),
        );
        log.matchers.workspace = state.workspace().into();
        let (guests, toolkit, parts, background, detached, setting_up) = Default::default();
        let limits = Limits::for_job(runner.interrupt, minutes);
        let (posts, hashes, caches, stored, inputs, has_used_origin) = Default::default();
        let is_watched = recorder.is_some() && !request.repeat.is_some_and(|repeat| repeat.is_replay());
        let watcher =
            watch::Watcher::new(state.workspace(), is_watched, |instance| lease.close_later(instance));
        if !request.body()?.steps.iter().any(|step| step.background) {
            pinning.witness.watch_workspace(watcher.watch(), machine.home.try_clone()?);
        }
        Ok(Self {
            request,
            purpose,
            lease,
            record,
            environment,
            machine,
            log,
            state,
            limits,
            posts,
            actions,
            toolkit,
            images,
            guests,
            gpus,
            parts,
            background,
            detached,
            setting_up,
            hashes,
            caches,
            stored,
            watcher,
            recorder,
            pins,
            pinning,
            inputs,
            has_used_origin,
            is_private: request.is_private(),
        })
    }

    /// Makes the job ready for its first step.
    fn enter(&mut self) -> Result<()> {
        self.attach_recorder()?;
        self.note_layers();
        match self.request.repeat.and_then(|repeat| repeat.resumed.as_ref()) {
            Some(resumed) => self.resume(resumed),
            None => self.activate(),
        }
    }

    /// Runs the steps from where the job stands, up to that position.
    fn run_until(&mut self, end: usize) -> Result<()> {
        let steps = &self.request.body()?.steps;
        let mut due = steps.iter().enumerate().take(end).skip(self.record.steps.len());
        due.clone().try_for_each(|(position, step)| self.run_pre_scripts(position, step))?;
        due.try_for_each(|(_, step)| self.step(step))
    }

    fn note_layers(&mut self) {
        self.record.layers = self.environment.layers.iter().map(|layer| layer.id).collect();
        self.record.rootfs = Some(RootfsId::of(&self.record.layers));
    }

    /// Runs the activation scripts of `repro.toml`'s conda packages, and keeps the variables that they set.
    fn activate(&mut self) -> Result<()> {
        let hooks = self.environment.declared.as_ref().map(|prefix| format!("{prefix}/etc/conda/activate.d"));
        let Some(hooks) = hooks.filter(|hooks| self.machine.sandbox.files().metadata(hooks.as_ref()).is_ok())
        else {
            return Ok(());
        };
        let script = format!("for hook in {hooks}/*.sh; do [ ! -f \"$hook\" ] || . \"$hook\"; done");
        let env = self.state.env_with(Vec::new());
        let changed = self.variables_after(&script, &env, self.limits, &mut effects::Effects::new(0))?;
        self.state.add_environment(changed.unwrap_or_default(), &[]);
        Ok(())
    }

    fn run_steps(&mut self) -> Result<Outcome> {
        let body = self.request.body()?;
        self.run_until(body.steps.len())?;
        self.join_the_rest()?;
        while let Some(post) = self.posts.pop() {
            self.post_step(post)?;
        }
        if self.state.status == Status::Success && self.limits.stop().is_some() {
            self.state.status = Status::Cancelled;
        }
        let evaluate =
            |outputs| self.check_outputs_in(outputs).and_then(|()| outputs.pairs(&self.state.context()));
        match body.outputs.as_ref().map(evaluate).transpose() {
            Ok(outputs) => self.keep_outputs(outputs.unwrap_or_default()),
            Err(fault) => {
                self.record.error = Some(self.report_fault(fault));
                self.state.status = Status::Failure;
            }
        }
        self.record.error = self
            .record
            .error
            .take()
            .or(self.limits.timeout_message().filter(|_| self.state.status != Status::Success));
        self.guests = Default::default();
        self.machine.shut_down(&mut self.log)?;
        self.record.is_replayable = self.recorder.is_some();
        Ok(match self.state.status {
            Status::Success | Status::Skipped => Outcome::Success,
            Status::Failure => Outcome::Failure,
            Status::Cancelled => Outcome::Cancelled,
        })
    }

    fn keep_outputs(&mut self, outputs: Vec<(String, String)>) {
        for (name, value) in outputs {
            if !self.log.masker.finds_given(&value) {
                self.record.outputs.insert(name, value);
            } else {
                self.request
                    .runner
                    .report(Event::Warning(&format!("the output `{name}` holds a secret, and is dropped")));
            }
        }
    }

    /// The workflow, or the action, that the current step is written in.
    fn file(&self) -> &Arc<WorkflowFile> {
        self.state.scopes.last().map_or(self.request.cell.file(), |scope| &scope.file)
    }

    /// Shows a fault in that file's text, and returns its message.
    fn report_fault(&self, fault: Diagnostic) -> String {
        self.report_fault_in(self.file(), fault)
    }

    fn report_fault_in(&self, file: &WorkflowFile, fault: Diagnostic) -> String {
        let fault = masked(fault, &self.log.masker);
        self.request.runner.report(Event::Diagnostic(file, &fault));
        fault.message
    }
}

fn masked(diagnostic: Diagnostic, masker: &Masker) -> Diagnostic {
    Diagnostic { message: masker.mask(&diagnostic.message), ..diagnostic }
}
