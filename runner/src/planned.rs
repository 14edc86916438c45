//! The job of a planned cell, which takes in the project and the world as they are now.

use std::collections::BTreeSet;

use repro_cache::Lease;
use repro_core::{CellResult, FolderKind, GpuDriver, Result, grant, store_folder};
use repro_git::Source;
use repro_job::{Job, JobOutputs, JobReport, JobRun, KeptFiles, name_in_lock};
use repro_model::{Coverage, Deviation, Outcome, PinName, RunRecord, StepPins};
use repro_plan::{JobSpec, PinMode, PlannedCell};
use repro_workflow::expr::Context;

use crate::announce::announce_gaps;
use crate::inputs::{LiveInputs, LiveProject};
use crate::quiet::seen_quiet;
use crate::record::{new_record, record_run, save_inputs, unsaved_record};
use crate::runner::Runner;
use crate::{clean, compiler_cache};

pub struct PlannedJob<'a> {
    /// Its reporter and its interrupt may be the cell's own.
    pub runner: Runner<'a>,
    pub source: &'a Source<'a>,
    pub cell: PlannedCell,
    pub spec: JobSpec,
    /// The files that the job works in, once `open_kept` has found that it is to keep them.
    pub(crate) kept: Option<KeptFiles>,
}

impl<'a> PlannedJob<'a> {
    /// `context` is the workflow's, with `needs`.
    pub(crate) fn new(
        runner: Runner<'a>,
        source: &'a Source<'a>,
        cell: PlannedCell,
        context: &Context,
    ) -> Result<Self> {
        let mut spec = runner.planner().spec(&cell, context)?;
        if let Some(trial) = &runner.options.trial {
            trial.apply(&mut spec, &runner.options.pins)?;
        }
        // Reused artifacts may come of another commit or of edits, and so may all that is made of them.
        spec.cache.is_private |= runner.options.reuse_needs && cell.inherited().contains(&Deviation::Needs);
        Ok(Self { spec, runner, source, cell, kept: None })
    }

    pub(crate) fn granted_gpus(&self) -> Result<Option<GpuDriver>> {
        grant(self.runner.options.gpus.as_ref(), self.spec.wants_gpus().then_some(self.spec.id()))
    }

    /// Fetches the actions that the job may use, and returns the inputs that have them.
    pub(crate) fn inputs<'i>(&'i self, lease: &'i Lease<'i>) -> LiveInputs<'i> {
        lease.read_as(&self.spec.project, self.spec.id(), self.spec.cache.scopes.clone());
        let project =
            LiveProject { plan: self.runner.plan, source: self.source, trigger: &self.cell.workflow.trigger };
        let mut inputs = LiveInputs::new(self.runner.host(), lease, &self.spec, Some(project));
        inputs.reads_caches = self.runner.options.trial.is_none();
        inputs.fetch_actions(&self.runner.planner());
        inputs
    }

    /// The record of a job that leaves none. It belongs to the build of any needed jobs, whose artifacts it may take.
    pub(crate) fn unsaved_record(&self) -> RunRecord {
        let record = unsaved_record(&self.spec);
        RunRecord { build: self.cell.workflow.build().map_or(record.build, |(build, _)| build), ..record }
    }

    /// What any job of a plan leaves behind, even one without a record.
    pub(crate) fn basic_outputs(&self) -> JobOutputs {
        JobOutputs {
            steps: !self.runner.options.no_step_cache,
            image_layers: true,
            pushes: self.runner.options.trial.is_none(),
            ..JobOutputs::default()
        }
    }

    pub(crate) fn start<T>(
        &self,
        lease: &Lease,
        inputs: &LiveInputs,
        outputs: JobOutputs,
        record: &mut RunRecord,
        work: impl FnMut(&mut Job) -> Result<T>,
    ) -> Result<(Result<T>, JobReport)> {
        let host = &self.runner.host();
        let withheld = &self.runner.plan.withheld;
        JobRun { spec: &self.spec, inputs, outputs, host, lease, withheld, kept: self.kept.as_ref() }
            .start(record, work)
    }

    /// Runs all steps, and leaves a record, cache entries, artifacts and pins.
    pub(crate) fn build(mut self) -> Result<CellResult> {
        // A run that cannot begin would become `last`, in the place of one that is to be repeated.
        self.spec.is_tolerated()?;
        self.spec.gpus = self.granted_gpus()?;
        let host = self.runner.host();
        let lease = host.store.lease()?;
        self.open_kept(&lease)?;
        let id = lease.begin_run()?;
        let (build, number) =
            self.cell.workflow.begin_build(host.store, &self.spec.project, || id.clone())?;
        self.spec.build = (build.number(), number);
        let mut deviations = clean::deviations(&self.runner, &self.cell, &self.spec);
        deviations.extend(self.kept.as_ref().map(|_| Deviation::Kept));
        let deviations = Some(deviations);
        let commit = crate::commit::summary(&self.source.revision, &self.spec)?;
        let record = RunRecord { build, deviations, commit, ..new_record(&self.spec, id) };
        record_run(&host, &lease, &self.spec, record, |record| {
            announce_gaps(&host, &self.spec, &self.runner.plan.config.images)?;
            let is_real = self.runner.options.trial.is_none() && self.kept.is_none();
            let outputs =
                JobOutputs { record: true, caches: is_real, deletions: is_real, ..self.basic_outputs() };
            let (ended, report) =
                self.start(&lease, &self.inputs(&lease), outputs, record, |job| job.run_to_end())?;
            // The inputs of a job that broke off are kept too, and its own error is the one to tell.
            let kept = self.keep(&lease, record, report);
            ended.and_then(|outcome| kept.map(|()| outcome))
        })
    }

    pub(crate) fn keep(&self, lease: &Lease, record: &mut RunRecord, mut report: JobReport) -> Result<()> {
        let host = self.runner.host();
        let JobReport { consumed, screen, used_origin, installing, compiled, released } = &mut report;
        if clean::took_unclean_artifact(host.store, record, consumed)? {
            record.deviations.get_or_insert_default().insert(Deviation::Artifact);
        }
        if let Some(compiled) = compiled {
            consumed.entries.extend(compiler_cache::save(&host, lease, &self.spec, record, compiled, screen));
        }
        if let Some(folder) = used_origin.as_ref().filter(|_| self.kept.is_none()) {
            let view =
                store_folder(lease, folder, "origin".as_ref(), FolderKind::Timeless, screen.clone(), &())?;
            let event = self.cell.workflow.trigger.refs(&self.source.revision);
            consumed.left_out.extend(view.left_out);
            consumed.origin = Some([view.tree, self.source.store_origin_objects(&event)?]);
        }
        consumed.untracked.clone_from(&self.source.revision.edits.untracked);
        // A try or a job among kept files has not seen whether its setup restored a cache.
        if !host.network.uses_host_network && self.spec.start.is_none() && self.kept.is_none() {
            consumed.quiet_steps =
                seen_quiet(&self.spec, &consumed.environment, record, consumed, installing);
        }
        if let Some(released) = released {
            self.pin_steps(record, &consumed.met, released)?;
        }
        save_inputs(&host, lease, &self.spec, record, report)
    }

    /// Enters what the steps have `met` in the lock, unless they did not follow it or it must stay as it is.
    pub(crate) fn pin_steps(
        &self,
        record: &RunRecord,
        met: &StepPins,
        released: &BTreeSet<PinName>,
    ) -> Result<()> {
        let host = self.runner.host();
        if host.pins.policy.locked || !matches!(self.spec.pins, PinMode::Following(_)) {
            return Ok(());
        }
        let mut coverage = Coverage::default();
        for (position, step) in self.spec.steps().iter().enumerate() {
            match record.steps.get(position).map(|ran| ran.outcome) {
                Some(Outcome::Success) => continue,
                Some(Outcome::Failure | Outcome::Cancelled) => coverage.failed.insert(name_in_lock(step)),
                Some(Outcome::Skipped) | None => coverage.skipped.insert(name_in_lock(step)),
            };
        }
        if let Some(warning) = host.pins.record_steps(&record.cell, met, released, &coverage)? {
            host.warn(&warning);
        }
        Ok(())
    }
}
