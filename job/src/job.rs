//! A job from outside: starting it, taking it through its steps, and what it reports at its end.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use repro_builtins::WithheldFiles;
use repro_cache::{Lease, Screen};
use repro_containers::{JobImages, gateway, serve_lists};
use repro_core::{Error, Event, Host, Log, Result, StepError};
use repro_envs::{APT_HOST, Environment, Session};
use repro_model::{Conditions, Outcome, PinName, RunInputs, RunRecord, Snapshot, StepPins};
use repro_plan::{JobSpec, PinMode, check_seed};
use repro_recorder::{Archives, Authority, Recorder, Settings};
use repro_sandbox::{Allotment, GATEWAY, Load, PendingSandbox};
use repro_workflow::Step;
use repro_workflow::expr::Status;

use crate::compiler_cache::{COMPILERS, CompiledObjects};
use crate::context::{JobContext, JobOutputs};
use crate::effects::Effects;
use crate::inputs::JobInputs;
use crate::keep::KeptFiles;
use crate::machine::{Machine, ownership_of};
use crate::masking::masker_of;
use crate::pinning::{PinSearch, Pinning, StepObserver, holds};
use crate::shell::{JobInShell, Shell};
use crate::state::JobState;
use crate::steps::{Selection, StepRunner};
use crate::worker::{Checkpoint, Worker};

/// A job that is ready to start.
pub struct JobRun<'a> {
    pub spec: &'a JobSpec,
    pub inputs: &'a dyn JobInputs,
    pub outputs: JobOutputs,
    pub host: &'a Host<'a>,
    /// It holds all that the job takes in or stores.
    pub lease: &'a Lease<'a>,
    /// The files of the build's artifacts that hold a secret.
    pub withheld: &'a WithheldFiles,
    /// The files that the job is to work in and to keep. Without them it starts fresh and leaves none.
    pub kept: Option<&'a KeptFiles>,
}

/// What is known of a job once its sandbox is gone.
pub struct JobReport {
    /// What it took in. The fields that only repeat its spec are empty.
    pub consumed: RunInputs,
    /// Finds every secret that it had.
    pub screen: Screen,
    /// The folder that it saw as `origin`, if a step fetched from there.
    pub used_origin: Option<PathBuf>,
    /// The positions of the steps that had anything to pin.
    pub installing: BTreeSet<usize>,
    /// What its compiler cache holds, if it had one and may save that.
    pub compiled: Option<CompiledObjects>,
    /// The pins that edited requests let go of. `None` if what its steps met must not be pinned.
    pub released: Option<BTreeSet<PinName>>,
}

/// A job whose sandbox is running.
pub struct Job<'a>(StepRunner<'a, Worker<'a>>);

impl JobRun<'_> {
    /// Starts the job, and lets `work` take it through its steps. If pins may have kept a step from installing what it
    /// asks for, all that begins again with other pins.
    ///
    /// A job that has started has a report, even if `work` fails.
    pub fn start<T>(
        &self,
        record: &mut RunRecord,
        mut work: impl FnMut(&mut Job) -> Result<T>,
    ) -> Result<(Result<T>, JobReport)> {
        let _span = tracing::info_span!("job", cell = self.spec.id()).entered();
        let blank = record.clone();
        let mut search = PinSearch::new(self.spec.pins.first_pins().unwrap_or_default());
        loop {
            match self.attempt(&blank, record, &mut search, &mut work)? {
                (Err(Error::StartAgain(cause)), _) => self.host.note(&cause),
                ended => return Ok(ended),
            }
            record.clone_from(&blank);
            if self.outputs.record {
                self.lease.clear_run(&record.id)?;
            }
        }
    }

    fn attempt<T>(
        &self,
        run: &RunRecord,
        record: &mut RunRecord,
        search: &mut PinSearch,
        work: &mut dyn FnMut(&mut Job) -> Result<T>,
    ) -> Result<(Result<T>, JobReport)> {
        let Self { spec, inputs, outputs, host, lease, withheld, kept } = *self;
        let Conditions { seed, load, clock } = spec.conditions;
        seed.map(|_| check_seed(host)).transpose()?;
        let outputs = if spec.conditions.are_ordinary() { outputs } else { outputs.for_this_run_alone() };
        let allotment = Allotment::new(spec.resources.cores, spec.resources.memory)?;
        let allotment = &allotment.with_determinism(seed, clock.map(jiff::Timestamp::as_second))?;
        // The sandbox's helper loads while the layers are looked up.
        let pending = PendingSandbox::launch()?;
        let mut images = JobImages::new(*host, spec.id(), !spec.is_foreign);
        let session = Session { ownership: ownership_of(spec), ..host.session(lease) };
        let mut environment = tracing::info_span!("environment")
            .in_scope(|| inputs.environment(session, &mut images, &search.pins()))?;
        search.drop_left_behind(host.pins, spec.id());
        let observer = Arc::new(StepObserver::default());
        let recorder = self.recorder(&environment, search, &observer)?;
        let recorder = recorder.as_ref();
        let overlay = environment.runtime_overlay(recorder.map(gateway))?;
        let context =
            JobContext { spec, inputs, outputs, host, lease, withheld, kept, allotment, recorder, run };
        kept.map(|kept| kept.begin(spec, host, &mut environment)).transpose()?;

        let serve = || {
            let masker = masker_of(spec, inputs)?;
            let image = environment.image.as_ref().map(|(image, _)| image);
            let fault = |diagnostic| spec.error(masker.mask_diagnostic(diagnostic));
            let mut state = JobState::new(spec, image).map_err(fault)?;
            let minutes = spec.body()?.timeout_minutes.as_ref().map(|minutes| minutes.number(&spec.context));
            let minutes = minutes.transpose().map_err(fault)?;
            environment.runner_image().into_iter().for_each(|runner| state.add_runner(runner));
            state.add_environment(environment.variables.clone(), &environment.path);

            let machine =
                Machine::start(context, environment, overlay, pending, &observer, state.workspace())?;
            // Among kept files only the first run has the cache, and build folders remember the compilers' paths.
            if machine.compiler_cache.is_some() || kept.is_some() && machine.environment.has_ccache() {
                state.put_before_system(COMPILERS);
            }
            host.report(Event::TaskEnded);
            let worker =
                Worker::new(context, machine, images, Pinning::new(context, search, observer), &state)?;
            let log = Log::new(masker, host.reporter, outputs.record.then(|| (host.store, run.id.clone())));
            let limits = repro_core::Limits::for_job(host.interrupt, minutes);
            let mut job = Job(StepRunner::new(spec, state, log, record, limits, worker));
            // A job without a record is a person's shell, which a load would only slow.
            let _load = Load::start(&allotment.share(), if outputs.record { load } else { 0 })?;
            let ended = job.enter().and_then(|()| work(&mut job));
            job.0.handler.stop_kept_services();
            let StepRunner { handler, log, consumed, .. } = job.0;
            Result::<_>::Ok((ended, handler.into_remains(consumed), log.masker))
        };
        let (ended, remains, masker) = match recorder {
            Some(recorder) => recorder.serve_during(serve),
            None => serve(),
        }?;

        record.compiler_cache = remains.compiled.as_ref().map(|compiled| compiled.used);
        let mut report = JobReport {
            consumed: remains.consumed,
            screen: masker.screen(),
            used_origin: remains.used_origin,
            installing: remains.installing,
            compiled: remains.compiled.filter(|_| outputs.caches),
            released: None,
        };
        // Without its ledger, the next job drops the kept files.
        let keep = |ended: &Result<T>, consumed: &RunInputs| match (kept, ended) {
            (Some(kept), Err(Error::StartAgain(_))) => kept.clear(lease),
            (Some(kept), _) if !host.interrupt.is_aborted() => {
                kept.end(host, lease, &remains.stack, consumed, outputs.record.then_some(&run.id))
            }
            _ => Ok(()),
        };
        let Some(recorder) = recorder else {
            return Ok((keep(&ended, &report.consumed).and(ended), report));
        };
        // Only now is every secret known, so only now may responses and the results of steps enter the store.
        let mut store = || {
            let JobReport { consumed, screen, .. } = &mut report;
            recorder.take_notices().iter().for_each(|notice| host.warn(&screen.mask(notice)));
            consumed.met = recorder.met(screen);
            let recording = recorder.finish(screen)?;
            remains
                .results
                .iter()
                .try_for_each(|result| result.publish(lease, &recording.exchanges, &masker))?;
            consumed.exchanges = recording.exchanges;
            consumed.bodies = recording.bodies;
            consumed.left_out.extend(recording.left_out);
            Ok(())
        };
        let stored = store().and_then(|()| keep(&ended, &report.consumed));
        let ended = ended.and_then(|value| stored.map(|()| value));
        // A step that ran without pins, only to show what it would get, must not decide the lock. Nor must a job that has
        // skipped its installs.
        let may_pin = ended.is_ok() && search.probed_steps().is_none() && !context.is_continued();
        report.released = may_pin.then(|| search.released());
        Ok((ended, report))
    }

    /// There is none on the host's network.
    fn recorder(
        &self,
        environment: &Environment,
        search: &PinSearch,
        observer: &Arc<StepObserver>,
    ) -> Result<Option<Recorder<'_>>> {
        let Self { spec, inputs, host, lease, .. } = *self;
        if host.network.uses_host_network {
            return Ok(None);
        }
        let policy = &host.pins.policy;
        // A day that only the lock has belongs to its pins.
        let as_of = if spec.pins.is_newest() { policy.as_of } else { host.pins.as_of() };
        let settings = Settings {
            hosts: host.network.hosts.clone(),
            allow_writes: host.network.allow_writes,
            offline: policy.offline,
            locked: policy.locked && !spec.pins.is_newest(),
            refresh: host.pins.is_updating(),
            as_of: as_of.map(repro_model::end_of_day),
            unpinned_as_of: policy.as_of.map(repro_model::end_of_day),
            tape: inputs.responses(),
            is_foreign: spec.is_foreign,
            pins: search.pins(),
            holds: holds::for_recorder(&policy.holds),
            unpinned_steps: search.probed_steps(),
            observer: (!matches!(spec.pins, PinMode::Off)).then(|| Arc::clone(observer) as _),
            limits_silence: false,
            archives: Archives { host: APT_HOST.into(), mirrors: environment.mirrors()? },
            mirrors: repro_core::http::mirrors::for_steps(&host.sources.indexes),
        };
        let recorder = Recorder::new(lease, settings, Authority::of_store(lease)?, GATEWAY)?;
        environment.lists.iter().try_for_each(|lists| serve_lists(&recorder, lease, *lists))?;
        Ok(Some(recorder))
    }
}

impl<'a> Job<'a> {
    /// Makes the job ready for its next step.
    fn enter(&mut self) -> Result<()> {
        let steps = &mut self.0;
        steps.handler.note_layers(steps.record);
        let Some(start) = &steps.spec.start else {
            steps.with_handler(&mut Effects::new(0), steps.limits, Worker::pull_services)?;
            let variables = steps.with_handler(&mut Effects::new(0), steps.limits, Worker::activate)?;
            steps.state.add_environment(variables, &[]);
            return Ok(());
        };
        steps.state.restore(&start.snapshot);
        steps.record.steps.clone_from(&start.earlier_steps);
        steps.handler.enter_snapshot(start, &mut steps.consumed, steps.limits)
    }

    /// Runs the remaining steps and the post steps, and ends all processes.
    pub fn run_to_end(&mut self) -> Result<Outcome> {
        let steps = &mut self.0;
        let outcome = steps.run_to_end()?;
        steps.record.is_replayable = steps.handler.shut_down(&mut steps.log)?;
        Ok(outcome)
    }

    /// Runs the steps from where the job stands, up to that position.
    pub fn run_until(&mut self, end: usize) -> Result<()> {
        self.0.run_until(end)
    }

    /// Runs the steps up to that position, and keeps the state that they leave. The job cannot go on afterwards, unless
    /// this returns `None` because a step has failed or was cancelled.
    pub fn run_to_checkpoint(&mut self, end: usize) -> Result<Option<Checkpoint>> {
        let steps = &mut self.0;
        let masked = steps.log.masker.size();
        let mut since = steps.record.steps.len();
        steps.run_each_until(end, |steps, position| {
            let loss =
                steps.with_handler(&mut Effects::default(), steps.limits, |it, step| it.loss(masked, step));
            since = if loss?.is_some() { since } else { position + 1 };
            Ok(())
        })?;
        if steps.state.status != Status::Success || steps.limits.stop().is_some() {
            return Ok(None);
        }
        let since = since.min(end.saturating_sub(1));
        steps
            .with_handler(&mut Effects::default(), steps.limits, |it, step| {
                it.checkpoint(masked, since, step)
            })
            .map(Some)
    }

    /// Runs the next step alone, without the `pre` of any action. `select` decides on it, and on the steps within it.
    pub fn run_next(&mut self, select: &dyn Fn(&Step) -> Selection) -> Result<()> {
        self.0.run_next(select)
    }

    /// Lets the job go on as if the last step had not failed.
    pub fn forgive_last_step(&mut self) {
        self.0.forgive_last_step();
    }

    pub fn wait_for_background(&mut self) -> Result<()> {
        self.0.wait_for_background()
    }

    /// Checks the project out, although the workflow has no step for that.
    pub fn check_out(&mut self) -> Result<()> {
        self.0.run_implicit_step("Check out", &repro_builtins::Checkout)
    }

    /// Adds the Node that a JavaScript action would run on.
    pub fn add_node(&mut self, version: u32) -> Result<()> {
        let steps = &mut self.0;
        steps.handler.add_node(version, steps.record).map(drop).map_err(StepError::into_error)
    }

    /// Hands the sandbox to a person, with the variables and the directory of the step at that position.
    pub fn open_shell(&mut self, position: Option<usize>) -> Result<Shell<'_>> {
        let steps = &mut self.0;
        steps.start_services()?;
        let next = position.and_then(|position| steps.spec.steps().get(position));
        let effects = steps.begin(next.and_then(|step| step.id.as_deref()));
        let fault = |fault| steps.spec.error(steps.log.masker.mask_diagnostic(fault));
        let own = next.map(|step| steps.own_env(step)).transpose().map_err(fault)?;
        let env = &steps.state.env_with(own.unwrap_or_default());
        let directory = steps.working_directory(next, env).map_err(fault)?;
        // The shell must open even if the step's script is at fault.
        let script = next.and_then(|step| steps.script_of(step, env).ok()?);
        let stands_at = steps.record.first_failure().or(position).unwrap_or_default();
        steps.handler.note_shell(stands_at)?;
        let (command, has_script) =
            steps.handler.open_shell(&steps.state, &effects, env, &directory, script)?;
        let follows_failure = steps.record.first_failure().is_some();
        Ok(Shell { machine: Box::new(JobInShell { steps, effects }), command, has_script, follows_failure })
    }

    pub fn record(&self) -> &RunRecord {
        self.0.record
    }

    /// What the job has taken in so far.
    pub fn consumed(&self) -> &RunInputs {
        &self.0.consumed
    }

    pub fn environment(&self) -> &Environment<'a> {
        self.0.handler.environment()
    }

    /// The variables and the `PATH` that the steps so far have passed on, with secrets as they are.
    pub fn variables(&self) -> Snapshot {
        self.0.state.snapshot(&Screen::default())
    }

    /// Finds the job's secrets.
    pub fn screen(&self) -> Screen {
        self.0.log.masker.screen()
    }

    /// What the steps have installed and downloaded so far.
    pub fn met(&self) -> &StepPins {
        self.0.handler.pinning().met()
    }

    /// The positions of the steps that had anything to pin.
    pub fn installing(&self) -> &BTreeSet<usize> {
        &self.0.handler.pinning().installing
    }
}
