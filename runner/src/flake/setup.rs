//! Runs the steps that all tries share, and keeps the state that they leave.

use repro_cache::Lease;
use repro_core::{CellResult, Error, Event, Result};
use repro_job::{Checkpoint, Job, Loss};
use repro_model::{Deviation, Outcome, RunId, StepRecord};
use repro_plan::{JobSpec, StartingPoint, display_name};

use super::subject::{Setup, Subject};
use crate::boundary;
use crate::record::record_run;
use crate::recorded::Recorded;

pub enum SetupOutcome {
    /// The tries start where the job does.
    Empty,
    Done(Box<Setup>),
    Failed(Box<CellResult>),
}

/// Returns the position of the job's first step that is yet to run.
pub fn first_step(spec: &JobSpec) -> usize {
    spec.start.as_ref().map_or(0, |start| start.earlier_steps.len())
}

pub fn name_of_step(spec: &JobSpec, position: usize) -> String {
    spec.steps().get(position).map(|step| display_name(step, &spec.context)).unwrap_or_default()
}

/// Runs the steps before `from`. `lease` holds their state afterwards.
pub fn run(subject: &dyn Subject, lease: &Lease, from: Option<&str>) -> Result<SetupOutcome> {
    let spec = subject.spec();
    let host = subject.host();
    let first = first_step(spec);
    let mut end = match from {
        Some(name) => spec.position_of(name)?,
        None => boundary::guess(spec).min(subject.failed_step().unwrap_or(usize::MAX)).max(first),
    };
    if end < first {
        return Err(Error::input(format!(
            "the run began at step {}, and has no state before that",
            first + 1
        )));
    }
    while end > first {
        let id = lease.begin_run()?;
        let (result, checkpoint) = run_until(subject, lease, id.clone(), end)?;
        if result.result == Outcome::Failure || result.record.as_ref().is_some_and(|it| it.has_timed_out()) {
            host.report(Event::CellFinished(&result));
            return Ok(SetupOutcome::Failed(result.into()));
        }
        let Some((record, checkpoint)) = result.record.zip(checkpoint) else {
            lease.remove_run(&id)?;
            return Err(Error::Interrupted);
        };
        if let Some((position, loss)) = checkpoint.loss {
            let cause =
                format!("step {} ({}) {}", position + 1, name_of_step(spec, position), loss.describe());
            // The user may know that the tries can do without, as with a compiler's daemon.
            if from.is_none() || loss == Loss::BackgroundStep {
                host.note(&format!("{cause}, so it must run in each try: the setup ends before it"));
                lease.remove_run(&id)?;
                end = position;
                continue;
            }
            host.warn(&format!(
                "{cause}, which the tries will lack: to have it, pass --from {}",
                position + 1
            ));
        }
        return Ok(SetupOutcome::Done(finished(Recorded::load(lease, record)?, checkpoint).into()));
    }
    Ok(SetupOutcome::Empty)
}

/// A setup that fails goes on to its end, and so leaves the record of an ordinary failure.
fn run_until(
    subject: &dyn Subject,
    lease: &Lease,
    id: RunId,
    end: usize,
) -> Result<(CellResult, Option<Checkpoint>)> {
    let mut record = subject.setup_record(id)?;
    record.deviations.get_or_insert_default().insert(Deviation::Flake);
    let mut checkpoint = None;
    let result = record_run(&subject.host(), lease, subject.spec(), record, |record| {
        let mut outcome = Outcome::Success;
        let mut work = |job: &mut Job| {
            checkpoint = job.run_to_checkpoint(end)?;
            if checkpoint.is_none() {
                outcome = job.run_to_end()?;
            }
            Ok(())
        };
        let (ended, report) = subject.start_setup(lease, record, &mut work)?;
        let kept = subject.keep_setup(lease, record, report);
        ended.and(kept).map(|()| outcome)
    })?;
    Ok((result, checkpoint))
}

fn finished(run: Recorded, Checkpoint { snapshot, origin, .. }: Checkpoint) -> Setup {
    let earlier = run.record.steps.iter().map(|step| StepRecord {
        duration_ms: 0,
        saved_ms: None,
        annotations: Vec::new(),
        reason: (step.outcome != Outcome::Skipped)
            .then(|| "ran once, in the setup".into())
            .or(step.reason.clone()),
        ..step.clone()
    });
    let start = StartingPoint {
        snapshot,
        earlier_steps: earlier.collect(),
        sources: run.inputs.sources.clone(),
        checkout: run.inputs.checkout.clone(),
        unedited: None,
    };
    Setup { run, start, origin }
}
