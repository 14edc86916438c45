//! The job that follows a record: its spec, its inputs, and the record that it leaves in turn.

use std::path::Path;
use std::sync::Arc;

use repro_builtins::WithheldFiles;
use repro_cache::{Lease, LegacyRunExaminer};
use repro_containers::ImageSource;
use repro_core::{CellResult, Error, Event, Host, Result, SourceFile, grant};
use repro_job::{Job, JobOutputs, JobReport, JobRun, Shell};
use repro_model::{Deviation, Digest, Repeats, Resumed, RunId, RunInputs, RunRecord};
use repro_plan::{CachePolicy, Declared, JobSpec, StartingPoint, check_seed, github};
use repro_workflow::expr::Context;
use repro_workflow::{Cell, Object, Value, cells_of};

use super::run::Recorded;
use crate::announce::announce_gaps;
use crate::inputs::{LiveInputs, Reach, RecordedInputs};
use crate::record::{new_record, record_run, save_inputs, unsaved_record};
use crate::shell;

pub struct Repeat<'a> {
    pub host: Host<'a>,
    pub of: &'a Recorded,
    pub spec: JobSpec,
    pub reach: Reach,
    /// The project's files with their edits, for the actions among them.
    pub edited_files: Option<Digest>,
    /// The project's folder, if the user stands in it.
    pub root: Option<&'a Path>,
}

impl Recorded {
    /// The job as it ran, from its first step and held to no pins. The secrets are those that `host` has now.
    pub fn spec(&self, host: &Host) -> Result<JobSpec> {
        let Self { record, inputs } = self;
        record.conditions.seed.map(|_| check_seed(host)).transpose()?;
        let values = inputs.context.iter().map(|(name, value)| (name, Value::from(value.clone())));
        let context = Context::new(values.collect::<Object>());
        let file = Arc::new(SourceFile::parse(record.workflow.clone(), inputs.workflow.clone()));
        let unfit = || {
            Error::input(format!("the workflow in the record of run {} does not have its cell", record.id))
        };
        let job = file.workflow.as_ref().and_then(|workflow| workflow.job(&record.job)).ok_or_else(unfit)?;
        let cells = cells_of(&inputs.short_name, job, &context).map_err(|fault| file.error(fault))?;
        let mut cell = cells.into_iter().find(|cell| cell.id.as_str() == record.cell).ok_or_else(unfit)?;
        cell.name.clone_from(&record.name);
        if inputs.host.architecture != std::env::consts::ARCH {
            return Err(Error::input(format!(
                "run {} needs a processor of the kind {}",
                record.id, inputs.host.architecture
            )));
        }
        let runner = match record.format {
            1 => github::runner_context_of_format_1(),
            _ => github::runner_context(&context, &cell.runs_on),
        };
        let payload = inputs.context.get("github").map(|github| github["event"].clone()).unwrap_or_default();
        let given = host.secrets;
        let passed = |(name, original): (&String, &String)| {
            Some((name.clone(), given.get(original).or(given.get(name))?.into()))
        };
        let left_out = inputs.skipped.iter().filter_map(|number| number.checked_sub(1));
        let mut spec = JobSpec {
            // The format also says which rules the run followed, and a repeat follows those of its original.
            format: record.format,
            project: record.project.clone(),
            sha: record.sha.clone(),
            commit_time: inputs.commit_time,
            event: record.event.clone(),
            git_ref: record.git_ref.clone(),
            short_name: inputs.short_name.clone(),
            build: inputs.build,
            declared: self.declared(&cell, host)?,
            given_secrets: given.clone(),
            passed_secrets: inputs
                .passed_secrets
                .as_ref()
                .map(|names| given.passing(names.iter().filter_map(passed))),
            replacements: inputs.replacements.clone(),
            substitute: inputs.substitute.clone(),
            left_out: left_out.map(|position| (position, "left out of the recorded run".into())).collect(),
            cache: CachePolicy {
                mode: inputs.cache_mode.clone(),
                ..CachePolicy::new(&record.git_ref, &payload, &[], host.pins.policy.as_of)
            },
            is_foreign: record.is_foreign,
            resources: host.resources.like(&inputs.host),
            conditions: record.conditions,
            payload,
            ..JobSpec::new(file, cell, context.with("runner", runner))
        };
        spec.read_containers()?;
        Ok(spec)
    }

    fn declared(&self, cell: &Cell, host: &Host) -> Result<Declared> {
        let Self { record, inputs } = self;
        let mut declared = Declared {
            vars: inputs.variables.clone(),
            replace: inputs.replaced_packages.clone(),
            ..Declared::default()
        };
        declared.spec.channels.clone_from(&inputs.environment.channels);
        // In an image, the label still says which runner the job is on.
        declared.spec.labels.clone_from(&cell.runs_on);
        declared.spec.latest = host.pins.latest_ubuntu(&record.cell);
        let source = ImageSource::parse(&record.base);
        declared.start_from(source.map_err(|_| Error::input(format!("`{}` is no known base", record.base)))?);
        Ok(declared)
    }

    pub(super) fn starting_point(&self, Resumed { snapshot, earlier, unedited }: Resumed) -> StartingPoint {
        StartingPoint {
            snapshot,
            earlier_steps: earlier,
            unedited,
            sources: self.inputs.sources.clone(),
            checkout: self.inputs.checkout.clone(),
        }
    }
}

impl Repeat<'_> {
    /// A job that is repeated asks for GPUs if it had any.
    pub fn grant_gpus(&mut self) -> Result<()> {
        let asks = !self.of.inputs.host.gpus.is_empty();
        self.spec.gpus = grant(self.host.gpus, asks.then_some(self.spec.id()))?;
        Ok(())
    }

    pub fn start<T>(
        &self,
        lease: &Lease,
        record: &mut RunRecord,
        is_kept: bool,
        work: impl FnMut(&mut Job) -> Result<T>,
    ) -> Result<(Result<T>, JobReport)> {
        let Self { host, of, spec, reach, edited_files, root } = self;
        let live = LiveInputs::new(*host, lease, spec, None);
        let inputs = &RecordedInputs {
            record: &of.record,
            inputs: &of.inputs,
            reach: *reach,
            live,
            edited_files: *edited_files,
            root: *root,
            takes_new_pins: false,
        };
        let outputs = JobOutputs {
            record: is_kept,
            image_layers: *reach == Reach::NetworkAndStore,
            pushes: true,
            ..JobOutputs::default()
        };
        JobRun { spec, inputs, outputs, host, lease, withheld: &WithheldFiles::default(), kept: None }
            .start(record, work)
    }

    /// Returns the record with which this job begins.
    pub fn new_record(&self, id: RunId, relation: Repeats) -> RunRecord {
        let Self { host, of, spec, .. } = self;
        let mut deviations = host.store.deviations(&of.record, &LegacyRunExaminer::default());
        // A try starts from a snapshot too, which is that of its own setup.
        if matches!(relation, Repeats::Resume(_)) || spec.start.is_some() && spec.conditions.seed.is_none() {
            deviations.insert(Deviation::Resumed);
        }
        deviations.extend(spec.conditions.deviations());
        RunRecord {
            base: of.record.base.clone(),
            repeats: Some(relation),
            is_foreign: of.record.is_foreign,
            deviations: Some(deviations),
            commit: of.record.commit.clone(),
            ..new_record(spec, id)
        }
    }

    /// Runs the remaining steps, and leaves a record that has this `relation` to the first.
    pub fn run(mut self, relation: Repeats) -> Result<CellResult> {
        // A run that cannot begin would become `last`, in the place of one that is to be repeated.
        self.grant_gpus()?;
        let Self { host, of, spec, .. } = &self;
        let lease = host.store.lease()?;
        let record = self.new_record(lease.begin_run()?, relation);
        let result = record_run(host, &lease, spec, record, |record| {
            announce_gaps(host, spec, &[])?;
            let (ended, mut report) = self.start(&lease, record, true, |job| job.run_to_end())?;
            carry_over(&of.inputs, spec, &mut report);
            let kept = save_inputs(host, &lease, spec, record, report);
            ended.and_then(|outcome| kept.map(|()| outcome))
        })?;
        host.report(Event::CellFinished(&result));
        Ok(result)
    }

    /// Runs the steps before the one at `next`, and hands the sandbox to `session`.
    pub fn open_shell<T>(mut self, next: usize, mut session: impl FnMut(Shell) -> T) -> Result<T> {
        self.grant_gpus()?;
        let lease = self.host.store.lease()?;
        let work = |job: &mut Job| shell::open(&self.host, job, Some(next)).map(&mut session);
        self.start(&lease, &mut unsaved_record(&self.spec), false, work)?.0
    }
}

/// Adds what the first run took in and this one's files still have, so that this run can be repeated too.
pub fn carry_over(first: &RunInputs, spec: &JobSpec, JobReport { consumed, .. }: &mut JobReport) {
    let own = std::mem::replace(&mut consumed.met, first.met.clone());
    consumed.met.add(own);
    consumed.origin = first.origin;
    consumed.untracked.clone_from(&first.untracked);
    let images = &mut consumed.images;
    images.named = first.images.named.clone().into_iter().chain(std::mem::take(&mut images.named)).collect();
    images.lists = first.images.lists.clone().into_iter().chain(std::mem::take(&mut images.lists)).collect();
    images.pins = first.images.pins.clone().into_iter().chain(std::mem::take(&mut images.pins)).collect();
    let start = spec.start.clone();
    consumed.resumed = start.map(|start| Resumed {
        snapshot: start.snapshot,
        earlier: start.earlier_steps,
        unedited: start.unedited,
    });
}
