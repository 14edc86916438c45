//! Does the work of steps in a sandbox. The state lies in the parts, and this only joins them.

mod checkpoint;
mod conditions;
mod events;
mod kept;
mod script;
mod service_containers;
mod services;
mod snapshot;
mod stage;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::{Instant, SystemTime};

use repro_builtins::{ActionContext, ActionInputs, ActionLocation, Role};
use repro_containers::{Containers, JobImages, Launch, Settings};
use repro_core::{Error, Log, Result, StepResult, listed};
use repro_envs::Environment;
use repro_model::{Level, RootfsId, RunInputs, RunRecord};
use repro_plan::fetch::name_of;
use repro_recorder::Fault;
use repro_sandbox::{Files, Sandbox};

pub use self::checkpoint::{Checkpoint, Loss};
pub use self::conditions::ESCAPE_WARNING;
use crate::action_files;
use crate::caches::Caches;
use crate::compiler_cache::CompiledObjects;
use crate::context::JobContext;
use crate::docker::{Docker, DockerContext};
use crate::effects::Effects;
use crate::handler::{Handler, Script, Stage, StartedServices, StepContext};
use crate::machine::Machine;
use crate::part::Part;
use crate::pinning::Pinning;
use crate::processes::Processes;
use crate::state::{JobState, Variables};
use crate::step_cache::{StepCache, UnpublishedStep};
use crate::toolkit::Toolkit;
use crate::watch::Watcher;
use crate::written_reports::WrittenReports;

pub struct Worker<'a> {
    job: JobContext<'a>,
    machine: Machine<'a>,
    processes: Processes<'a>,
    docker: Docker<'a>,
    caches: Caches<'a>,
    toolkit: Toolkit,
    step_cache: StepCache<'a>,
    watcher: Watcher<'a>,
    pinning: Pinning<'a>,
    /// When the current step began, or else the earliest step that may still be running in the background.
    step_began: SystemTime,
    /// Only a job with a seed looks for reports.
    reports: Option<WrittenReports>,
    /// Whether a process has run for the current step.
    has_run_process: bool,
}

/// What is left of a worker once its sandbox is gone.
pub struct Remains {
    pub consumed: RunInputs,
    pub results: Vec<UnpublishedStep>,
    pub used_origin: Option<PathBuf>,
    pub installing: BTreeSet<usize>,
    pub compiled: Option<CompiledObjects>,
    /// The root filesystem, from the bottom up.
    pub stack: Vec<Part>,
}

impl<'a> Worker<'a> {
    pub fn new(
        job: JobContext<'a>,
        machine: Machine<'a>,
        images: JobImages<'a>,
        pinning: Pinning<'a>,
        state: &JobState,
    ) -> Result<Self> {
        let is_watched = job.observing_recorder().is_some();
        let watcher =
            Watcher::new(state.workspace(), is_watched, move |instance| job.lease.close_later(instance));
        // With steps in the background, the watcher cannot tell whose a file is.
        if !job.spec.steps().iter().any(|step| step.background) {
            pinning.observer.watch_workspace(watcher.watch(), machine.home.try_clone()?);
        }
        let settings = Settings {
            host: *job.host,
            lease: job.lease,
            recorder: job.recorder,
            provider: job.inputs,
            project: &job.spec.project,
            gpus: job.spec.gpus.as_ref(),
            ids: job.spec.resources.ids,
            share: job.allotment.share(),
            pins: job.observing_recorder().map(|_| pinning.pins.clone()),
            keeps_layers: job.outputs.image_layers,
            pushes: job.outputs.pushes,
        };
        Ok(Self {
            job,
            reports: job.spec.conditions.seed.map(|_| WrittenReports::new(machine.files())),
            has_run_process: false,
            machine,
            processes: Processes::default(),
            docker: Docker::new(Containers::new(settings, images)),
            caches: Caches::new(job),
            toolkit: Toolkit::default(),
            step_cache: StepCache::new(job),
            watcher,
            pinning,
            step_began: SystemTime::now(),
        })
    }

    pub fn environment(&self) -> &Environment<'a> {
        &self.machine.environment
    }

    pub fn sandbox(&mut self) -> &mut Sandbox {
        &mut self.machine.sandbox
    }

    pub fn pinning(&self) -> &Pinning<'a> {
        &self.pinning
    }

    /// Puts the layers that the job has by now into its record.
    pub fn note_layers(&self, record: &mut RunRecord) {
        let environment = &self.machine.environment;
        if environment.image.is_none() {
            record.base = environment.base.to_string();
        }
        record.layers = environment.layer_ids();
        record.rootfs = Some(RootfsId::of(&record.layers));
    }

    /// Splits off the `docker` part, with the other parts that it works with.
    fn docker<'s>(
        &'s mut self,
        step: &'s mut StepContext<'_, 'a>,
    ) -> (&'s mut Docker<'a>, DockerContext<'s, 'a>) {
        let Self { job, machine, processes, docker, pinning, .. } = self;
        (docker, DockerContext { job: *job, machine, processes, pinning, step: step.reborrow() })
    }

    /// Ends all processes, and logs the last of their output. Returns whether the job can be replayed.
    pub fn shut_down(&mut self, log: &mut Log) -> Result<bool> {
        self.docker.kill_all();
        self.stop_kept_services();
        self.machine.sandbox.stop();
        self.processes.drain_output(log, self.machine.files())?;
        Ok(self.job.recorder.is_some() && !self.step_cache.had_head_start && self.job.kept.is_none())
    }

    pub fn into_remains(mut self, consumed: RunInputs) -> Remains {
        self.docker.kill_all();
        self.pinning.finish();
        Remains {
            stack: self.machine.stack(),
            consumed: RunInputs {
                environment: self.machine.environment.record(),
                images: self.docker.containers.images.consumed,
                ..consumed
            },
            results: self.step_cache.unpublished,
            used_origin: self.machine.has_used_origin.then_some(self.machine.origin),
            installing: self.pinning.installing,
            compiled: self.machine.compiler_cache.map(|cache| cache.into_objects(self.caches.is_private)),
        }
    }
}

impl<'a> Handler<'a> for Worker<'a> {
    fn files(&self) -> &Files {
        self.machine.files()
    }

    fn begin_step(&mut self, position: usize, record: &RunRecord) -> Result<()> {
        if self.job.outputs.record {
            self.job.lease.save_run(record)?;
        }
        if self.processes.first_background().is_none() {
            self.step_began = SystemTime::now();
        }
        self.begin_pre(position);
        Ok(())
    }

    fn begin_pre(&mut self, position: usize) {
        self.watcher.begin_step();
        self.job.allotment.determinism().inspect(|determinism| determinism.begin_step(position));
        if let Some(recorder) = self.job.recorder {
            recorder.begin_step(position);
        }
    }

    /// Tells of what had no effect and of what the recorder refused, and judges what the step installed.
    fn end_step(&mut self, has_failed: bool, step: &mut StepContext<'_, 'a>) -> Result<()> {
        let ignored = self.machine.take_ignored_settings();
        if !ignored.is_empty() {
            let notice =
                format!("accepted without effect, since the kernel is the host's: {}", listed(&ignored));
            step.effects.annotate(Level::Notice, &notice, None, step.log)?;
        }
        for warning in self.take_escapes() {
            step.effects.annotate(Level::Warning, &warning, None, step.log)?;
        }
        self.read_written_reports(step)?;
        let Some(recorder) = self.job.recorder else { return Ok(()) };
        self.machine.note_installed(self.step_began);
        for notice in recorder.take_notices() {
            step.effects.annotate(Level::Warning, &notice, None, step.log)?;
        }
        self.machine.note_origin_use();
        let masker = &step.log.masker;
        match recorder.take_fault() {
            Some(Fault::Undated(cause)) => {
                Err(repro_envs::Error::Undated(masker.mask(&cause).to_string()).into())
            }
            Some(Fault::Store(error)) => Err(error.into()),
            Some(Fault::Moved { url, name, expected, found }) => {
                let message =
                    format!("{url} has changed since it was pinned: expected {expected}, got {found}");
                Err(Error::Moved { message: masker.mask(&message), name })
            }
            None => {
                self.pinning.note_step(step.effects.step, has_failed);
                // What steps install while one runs in the background is judged as a whole, once that has ended.
                match self.processes.first_background() {
                    Some(_) => Ok(()),
                    None => self.pinning.judge(recorder, step.effects.step, self.docker.calls(), step.log),
                }
            }
        }
    }

    fn run_script(&mut self, script: &Script, step: &mut StepContext<'_, 'a>) -> StepResult {
        self.run_or_reuse(script, step)
    }

    fn run_built_in(
        &mut self,
        role: Role,
        inputs: &ActionInputs,
        env: &Variables,
        work: &mut dyn FnMut(&mut ActionContext) -> StepResult,
        step: &mut StepContext<'_, 'a>,
    ) -> StepResult {
        self.keep_built_in(role, inputs, step, |worker, step| worker.serve_action(inputs, env, work, step))
    }

    fn action_root(
        &mut self,
        location: &ActionLocation,
        step: &mut StepContext<'_, 'a>,
    ) -> StepResult<PathBuf> {
        action_files::lay_out(self.job, self.machine.files(), location, step)
    }

    fn lacks_action(&self, location: &ActionLocation) -> bool {
        let ActionLocation::Remote { repository, git_ref, .. } = location else { return false };
        self.job.inputs.lacks_action(&name_of(repository, git_ref))
    }

    fn prepare_stage(&mut self, stage: Stage, step: &mut StepContext<'_, 'a>) -> StepResult<Launch> {
        self.launch_of(stage, step)
    }

    fn launch(&mut self, launch: &Launch, is_background: bool, step: &mut StepContext<'_, 'a>) -> StepResult {
        self.keep_stage(&launch.command, step, |worker, step| {
            worker.run_or_start(launch, is_background, step)
        })
    }

    fn detach(&mut self, effects: Effects) {
        self.processes.attach_effects(effects);
    }

    fn cancel(&mut self, position: usize) {
        if let Some(process) = self.processes.of_background(position) {
            self.processes.cancel(process);
        }
    }

    fn join(&mut self, position: usize, step: &mut StepContext<'_, 'a>) -> (StepResult, Instant) {
        let Some(process) = self.processes.of_background(position) else { return (Ok(()), Instant::now()) };
        *step.effects = self.processes.move_to_foreground(process);
        step.limits = self.processes.limits_of(process).unwrap_or(step.limits);
        self.finish_process(process, step)
    }

    fn start_services(&mut self, step: &mut StepContext<'_, 'a>) -> Result<StartedServices> {
        self.start_service_containers(step)
    }

    fn stop_services(&mut self, step: &mut StepContext<'_, 'a>) -> StepResult {
        self.stop_service_containers(step)
    }

    fn keep_failure(&mut self, step: &mut StepContext<'_, 'a>) {
        self.snapshot_failure(step);
    }
}
