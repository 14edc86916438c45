//! Runs a cell once with given pins, on the sources of a record or of a commit.

use std::io;
use std::path::Path;

use repro_builtins::WithheldFiles;
use repro_cache::{Lease, LegacyRunExaminer};
use repro_core::{Error, Host, Result, grant};
use repro_git::{Project, Revision};
use repro_job::{JobOutputs, JobRun, PoolAccess};
use repro_model::{Deviation, Outcome, RunRecord};
use repro_plan::{CONFIG_FILE, Config, Plan, fetch};

use crate::executor::Local;
use crate::inputs::{LiveInputs, Reach, RecordedInputs};
use crate::record::{new_record, record_run, save_inputs};
use crate::recorded::Recorded;
use crate::runner::Runner;
use crate::trial::Trial;

#[derive(Clone, Copy)]
pub enum Subject<'s> {
    /// The workflow, the event, the checkout and the artifacts of this run.
    Recorded(&'s Recorded),
    /// The cell with this id, after the jobs that it needs.
    Planned(&'s Plan, &'s str),
}

impl Subject<'_> {
    pub fn identity(&self) -> String {
        match self {
            Self::Recorded(recorded) => recorded.record.id.to_string(),
            Self::Planned(plan, cell) => format!("{} {cell}", plan.revision.head),
        }
    }
}

/// Whether the run is of this project. One without an origin is known by its path, which differs between machines.
pub fn is_of(project: &Project, record: &RunRecord) -> bool {
    record.project == project.id
        || record.project.starts_with('/') && project.root.join(&record.workflow).exists()
}

/// Returns the run that decides the cell's result: its own, or that of a needed job which failed.
pub fn run_planned(runner: Runner, cell: &str) -> Result<RunRecord> {
    let lacking = || Error::input(format!("there is no cell {cell}"));
    let planned = runner.plan.cells.iter().find(|planned| planned.covers(cell)).ok_or_else(lacking)?;
    let results = runner.build(&[planned], &Local)?;
    let own = || {
        results.iter().filter(|result| {
            repro_plan::is_below(result.cell.id.as_str(), cell) || result.cell.id.as_str() == cell
        })
    };
    let is_red =
        |result: &&repro_core::CellResult| result.record.is_some() && result.result != Outcome::Success;
    let deciding =
        own().find(is_red).or(own().find(|result| result.record.is_some())).or(results.iter().find(is_red));
    deciding
        .and_then(|result| result.record.clone())
        .ok_or_else(|| Error::input(format!("{cell} was skipped")))
}

/// Reads the project's files as a run had them. A record has its layers, but not the `repro.toml` that asked for them.
type ReadFile<'r> = Box<dyn Fn(&Path) -> io::Result<Vec<u8>> + 'r>;

fn files_of<'r>(lease: &'r Lease, of: &Recorded, project: &'r Project) -> Result<ReadFile<'r>> {
    let Recorded { record, inputs } = of;
    let store = lease.store();
    let tree =
        inputs.sources.as_ref().map(|(tree, _)| store.read_tree(*tree)).transpose()?.unwrap_or_default();
    let has_config = tree.object_at(CONFIG_FILE).is_some();
    // A stranger's `repro.toml` could name files of this machine.
    if has_config && !record.is_foreign || !has_config && !is_of(project, record) {
        return Ok(Box::new(move |path| {
            let content =
                fetch::file_in(store, &tree, "", &path.to_string_lossy()).map_err(io::Error::other)?;
            content.ok_or(io::ErrorKind::NotFound.into())
        }));
    } else if !is_of(project, record) {
        let message =
            format!("run {} has a {CONFIG_FILE}, which is only read from your own clone", record.id);
        return Err(Error::with_hint(message, format!("run this in a clone of {}", record.project)));
    }
    let has_edits = store.deviations(record, &LegacyRunExaminer::default()).contains(&Deviation::Edits);
    let committed = Revision::of(project, Some(&record.sha)).ok().filter(|_| !has_edits).unwrap_or_default();
    Ok(Box::new(move |path| project.file(path, &committed)))
}

pub struct RecordedTrial<'t> {
    pub of: &'t Recorded,
    pub project: &'t Project,
    pub trial: &'t Trial,
    pub pool: PoolAccess<'t>,
}

impl RecordedTrial<'_> {
    pub fn run(&self, host: Host) -> Result<RunRecord> {
        let Self { of, project, trial, pool } = *self;
        let lease = &host.store.lease()?;
        let read = &files_of(lease, of, project)?;
        let config = Config::read_with(read)?;
        let mut spec = of.spec(&host)?;
        spec.declared = config.declared(&spec.cell, &spec.context, read)?;
        spec.declared.spec.latest = host.pins.latest_ubuntu(spec.id());
        spec.configure(&config, read);
        trial.apply(&mut spec, host.pins)?;
        spec.gpus = grant(host.gpus, (!of.inputs.host.gpus.is_empty()).then_some(spec.id()))?;
        if of.record.is_foreign {
            // What a stranger's steps leave must never be taken for a result of the project that they name.
            spec.cache.scopes = vec![format!("trials of {}", of.record.id)];
        }
        let spec = &spec;

        let root = is_of(project, &of.record).then_some(project.root.as_path());
        let mut live = LiveInputs::new(host, lease, spec, None);
        live.reads_caches = false;
        live.root = root;
        live.stand_ins = &config.images;
        live.pool = Some(pool);
        // A bundle may name any project and ref, so a run that came in one must not use their stored steps.
        let reach = if of.record.is_foreign { Reach::Network } else { Reach::NetworkAndStore };
        let inputs = &RecordedInputs {
            record: &of.record,
            inputs: &of.inputs,
            reach,
            live,
            edited_files: None,
            root,
            takes_new_pins: true,
        };
        let is_own = !of.record.is_foreign;
        let outputs = JobOutputs { record: true, steps: true, image_layers: is_own, ..JobOutputs::default() };
        let mut deviations = host.store.deviations(&of.record, &LegacyRunExaminer::default());
        deviations.insert(Deviation::Trial);
        let record = RunRecord {
            is_foreign: of.record.is_foreign,
            deviations: Some(deviations),
            commit: of.record.commit.clone(),
            ..new_record(spec, lease.begin_run()?)
        };
        let result = record_run(&host, lease, spec, record, |record| {
            let job = JobRun {
                spec,
                inputs,
                outputs,
                host: &host,
                lease,
                withheld: &WithheldFiles::default(),
                kept: None,
            };
            let (ended, mut report) = job.start(record, |job| job.run_to_end())?;
            report.consumed.origin = of.inputs.origin;
            report.consumed.untracked.clone_from(&of.inputs.untracked);
            let kept = save_inputs(&host, lease, spec, record, report);
            ended.and_then(|outcome| kept.map(|()| outcome))
        })?;
        Ok(result.record.expect("a job that has run has a record"))
    }
}
