//! Tries a cell of the project as it is now.

use repro_cache::Lease;
use repro_core::{CellResult, Error, Host, Result};
use repro_git::Source;
use repro_job::{Job, JobOutputs, JobReport};
use repro_model::{RunId, RunRecord};
use repro_plan::{JobSpec, PlannedCell, check_seed};
use repro_workflow::expr::Status;

use super::subject::{FlakeOptions, FlakeOutcome, Setup, Subject, TryRunner};
use super::tries;
use crate::inputs::AfterSetup;
use crate::planned::PlannedJob;
use crate::record::{new_record, record_run};
use crate::recorded::carry_over;
use crate::runner::Runner;
use crate::{clean, commit};

impl Runner<'_> {
    /// The jobs that the cell needs run first, once, as in a build.
    pub fn flake(&self, cell: &PlannedCell, options: &FlakeOptions) -> Result<FlakeOutcome> {
        check_seed(&self.host())?;
        self.vet(&[cell])?;
        let lease = self.store.lease()?;
        let source = Source::new(self.plan.revision.clone(), &self.plan.project.id, &lease)?;
        let context = match self.options.no_needs {
            true => self.context_without_needs(cell),
            false => self.run_needs(&source, cell)?,
        };
        if self.interrupt.is_cancelled() {
            return Err(Error::Interrupted);
        } else if context.status == Status::Failure {
            let message = format!("a job that {} needs has failed", cell.cell.id);
            return Err(Error::with_hint(message, "try that job instead, or pass --no-needs"));
        }
        let mut planned = PlannedJob::new(*self, &source, cell.clone(), &context)?;
        planned.spec.check_runnable()?;
        planned.spec.gpus = planned.granted_gpus()?;
        let (build, number) =
            cell.workflow.begin_build(self.store, &planned.spec.project, repro_cache::random_run_id)?;
        planned.spec.build = (build.number(), number);
        tries::flake(&planned, options)
    }
}

impl PlannedJob<'_> {
    fn flake_record(&self, id: RunId) -> Result<RunRecord> {
        let mut deviations = clean::deviations(&self.runner, &self.cell, &self.spec);
        deviations.extend(self.spec.conditions.deviations());
        let commit = commit::summary(&self.source.revision, &self.spec)?;
        Ok(RunRecord { deviations: Some(deviations), commit, ..new_record(&self.spec, id) })
    }

    fn run_try(&self, setup: Option<&Setup>) -> Result<CellResult> {
        let host = self.runner.host();
        let lease = host.store.lease()?;
        // Each try is a build of its own, so that all can upload an artifact of the same name.
        let record = self.flake_record(lease.begin_run()?)?;
        record_run(&host, &lease, &self.spec, record, |record| {
            let mut inputs = self.inputs(&lease);
            inputs.earlier_build = Some(self.unsaved_record().build);
            inputs.after_setup = setup.map(|it| AfterSetup {
                base: &it.run.record.base,
                environment: &it.run.inputs.environment,
                origin: it.origin,
            });
            let outputs = JobOutputs { record: true, pushes: true, ..JobOutputs::default() };
            let (ended, mut report) = self.start(&lease, &inputs, outputs, record, |job| job.run_to_end())?;
            if let Some(setup) = setup {
                carry_over(&setup.run.inputs, &self.spec, &mut report);
            }
            let kept = self.keep(&lease, record, JobReport { released: None, ..report });
            ended.and_then(|outcome| kept.map(|()| outcome))
        })
    }
}

impl Subject for PlannedJob<'_> {
    fn host(&self) -> Host<'_> {
        self.runner.host()
    }

    fn spec(&self) -> &JobSpec {
        &self.spec
    }

    fn failed_step(&self) -> Option<usize> {
        None
    }

    fn setup_record(&self, id: RunId) -> Result<RunRecord> {
        Ok(RunRecord { build: self.unsaved_record().build, ..self.flake_record(id)? })
    }

    fn start_setup(
        &self,
        lease: &Lease,
        record: &mut RunRecord,
        work: &mut dyn FnMut(&mut Job) -> Result<()>,
    ) -> Result<(Result<()>, JobReport)> {
        let outputs = JobOutputs { record: true, ..self.basic_outputs() };
        self.start(lease, &self.inputs(lease), outputs, record, work)
    }

    fn keep_setup(&self, lease: &Lease, record: &mut RunRecord, report: JobReport) -> Result<()> {
        self.keep(lease, record, JobReport { released: None, ..report })
    }

    fn try_runner(&self) -> Box<TryRunner<'_>> {
        let Self { runner, source, cell, spec, .. } = self;
        let needs = spec.context.values.get("needs").cloned().unwrap_or_default();
        Box::new(move |host, plan| {
            let runner = Runner { reporter: host.reporter, interrupt: host.interrupt, ..*runner };
            let context = runner.plan.context(&cell.workflow).with("needs", needs.clone());
            let mut job = PlannedJob::new(runner, source, cell.clone(), &context)?;
            job.spec.gpus = job.granted_gpus()?;
            plan.apply(&mut job.spec);
            job.run_try(plan.setup)
        })
    }
}
