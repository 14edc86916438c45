//! Makes the record of a run, whichever command it is for.

use std::collections::BTreeSet;
use std::time::Instant;

use jiff::Timestamp;
use repro_cache::Lease;
use repro_core::{CellResult, Error, Event, Host, Result, hardware, listed};
use repro_job::{JobReport, mask_json};
use repro_model::{Outcome, RunId, RunInputs, RunRecord, Substitute};
use repro_plan::JobSpec;
use serde_json::json;

/// The record before the first step, of a run that is a build of its own.
pub fn new_record(spec: &JobSpec, id: RunId) -> RunRecord {
    let cell = &spec.cell;
    RunRecord {
        format: spec.format,
        build: id.clone(),
        id,
        project: spec.project.clone(),
        workflow: spec.file.path.clone(),
        job: cell.job.clone(),
        cell: cell.id.to_string(),
        name: cell.name.clone(),
        matrix: json!(cell.matrix),
        event: spec.event.clone(),
        git_ref: spec.git_ref.clone(),
        sha: spec.sha.clone(),
        started: Timestamp::now(),
        duration_ms: 0,
        result: None,
        error: None,
        base: spec.base_name(),
        layers: Vec::new(),
        rootfs: None,
        outputs: Default::default(),
        artifacts: Default::default(),
        steps: Vec::new(),
        trees: Vec::new(),
        is_replayable: false,
        repeats: None,
        imported: None,
        is_foreign: false,
        deviations: None,
        commit: None,
        is_tolerated: false,
        conditions: spec.conditions,
        compiler_cache: None,
    }
}

/// The record of a job that leaves none in the store.
pub fn unsaved_record(spec: &JobSpec) -> RunRecord {
    new_record(spec, RunId::new(0))
}

/// Lets `run` fill the record in, and saves it however that ends.
pub fn record_run(
    host: &Host,
    lease: &Lease,
    spec: &JobSpec,
    mut record: RunRecord,
    run: impl FnOnce(&mut RunRecord) -> Result<Outcome>,
) -> Result<CellResult> {
    let tolerated = spec.is_tolerated()?;
    record.is_tolerated = tolerated;
    let clock = Instant::now();
    host.report(Event::CellStarted(&record));
    let ended = run(&mut record);
    let result = match &ended {
        Ok(result) => *result,
        Err(Error::Interrupted) => Outcome::Cancelled,
        Err(error) => {
            record.error = Some(spec.masker()?.mask(&error.to_string()));
            Outcome::Failure
        }
    };
    record.result = Some(result);
    record.duration_ms = clock.elapsed().as_millis() as u64;
    let saved = lease.save_run(&record);
    match ended {
        Ok(_) | Err(Error::Interrupted) => saved?,
        Err(error) => return Err(error),
    }
    let failed_step =
        record.first_failure().and_then(|position| spec.handle(position, &record.steps[position]));
    Ok(CellResult { tolerated, record: Some(record), failed_step, ..CellResult::new(&spec.cell, result) })
}

/// Completes what the job took in with all that its spec told it, and saves that as the run's inputs.
pub fn save_inputs(
    host: &Host,
    lease: &Lease,
    spec: &JobSpec,
    record: &mut RunRecord,
    report: JobReport,
) -> Result<()> {
    let JobReport { consumed, screen, .. } = report;
    // A later run works the `runner` context out anew.
    let contexts = spec.context.values.iter().filter(|(name, _)| *name != "runner");
    let numbered_steps = (1..).zip(spec.steps());
    let mut inputs = RunInputs {
        workflow: screen.mask(&spec.file.source),
        short_name: spec.short_name.clone(),
        context: contexts.map(|(name, value)| (name.into(), mask_json(json!(value), &screen))).collect(),
        build: spec.build,
        commit_time: spec.commit_time,
        variables: spec
            .declared
            .vars
            .iter()
            .map(|(name, value)| (name.clone(), screen.mask(value)))
            .collect(),
        skipped: numbered_steps
            .filter(|(_, step)| spec.is_left_out(step))
            .map(|(number, _)| number)
            .collect(),
        substitute: spec
            .substitute
            .as_ref()
            .map(|own| Substitute { script: screen.mask(&own.script), ..*own }),
        secrets: spec.given_secrets.names(),
        passed_secrets: spec.passed_secrets.as_ref().map(|passed| passed.names_in(&spec.given_secrets)),
        replacements: spec.replacements.clone(),
        replaced_packages: spec.declared.replace.clone(),
        cache_mode: spec.cache.mode.clone(),
        host: hardware::describe(spec.gpus.as_ref(), spec.resources),
        untracked: consumed.untracked.iter().map(|path| screen.mask(path)).collect(),
        ..consumed
    };
    inputs.left_out.sort();
    inputs.left_out.dedup();
    if !inputs.left_out.is_empty() {
        host.note(&format!(
            "the record leaves out what holds a secret, or cannot be read: {}",
            listed(&inputs.left_out)
        ));
    }
    let trees: BTreeSet<_> = inputs.trees().into_iter().chain(record.artifacts.values().copied()).collect();
    record.trees = trees.into_iter().collect();
    Ok(lease.save_inputs(&record.id, &inputs)?)
}
