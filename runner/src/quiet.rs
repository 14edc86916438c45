//! Learns from runs which steps install nothing. `repro lock` need not run those when they come last.

use std::collections::BTreeSet;

use repro_cache::{Lease, RunQuery};
use repro_core::Result;
use repro_envs::{Pins, RUNNER_ROLE, TOOL_ROLE};
use repro_job::name_in_lock;
use repro_model::{Digest, Outcome, RecordedEnvironment, RunInputs, RunRecord, Taken};
use repro_plan::JobSpec;
use repro_workflow::{Step, StepBody};

/// How far back in the project's runs one of the cell is looked for.
const RECENT_RUNS: u32 = 300;

/// Changes when the step is edited. The event is part of it, since the step's condition may depend on that.
/// So are the runner's tools that the cell has, since the step may be the one that called for them.
pub fn fingerprint(spec: &JobSpec, environment: &RecordedEnvironment, step: &Step) -> String {
    let source = &spec.file.source;
    let body = match &step.body {
        StepBody::Run { script, .. } => source.get(script.span.start..script.span.end).unwrap_or(source),
        StepBody::Uses { action, .. } => &action.value.to_string(),
        StepBody::Wait(_) | StepBody::Cancel(_) => "",
    };
    // Line ends and indentation are no edit.
    let words: Vec<&str> = step.written_name.split_whitespace().chain(body.split_whitespace()).collect();
    let roles = environment.layers.iter().map(|layer| layer.role.as_str());
    let tools: BTreeSet<&str> =
        roles.filter(|role| *role == RUNNER_ROLE || role.starts_with(TOOL_ROLE)).collect();
    Digest::of(format!("{} {}{}", spec.event, words.join(" "), String::from_iter(tools))).hex()[..8].into()
}

/// The fingerprints of the steps that a job has seen to have nothing to pin. It must have had a recorder.
pub fn seen_quiet(
    spec: &JobSpec,
    environment: &RecordedEnvironment,
    record: &RunRecord,
    consumed: &RunInputs,
    installing: &BTreeSet<usize>,
) -> BTreeSet<String> {
    // What a cache brought would otherwise have been installed.
    let is_restored = |taken: &Taken| matches!(taken, Taken::Cache { found: Some(_) });
    if consumed.taken.values().flatten().any(is_restored)
        || consumed.lookups.values().flatten().any(|found| !found.is_empty())
    {
        return BTreeSet::new();
    }
    let ran = spec.steps().iter().zip(&record.steps).enumerate();
    let until_failure =
        ran.take_while(|(_, (_, ran))| matches!(ran.outcome, Outcome::Success | Outcome::Skipped));
    // A step with a reason was left out by the user, and one with no name was never looked at.
    until_failure
        .filter(|(position, (_, ran))| {
            ran.reason.is_none() && !ran.name.is_empty() && !installing.contains(position)
        })
        .map(|(_, (step, _))| fingerprint(spec, environment, step))
        .collect()
}

/// The same by the cell's latest run on this machine, and by the lock.
pub fn known_quiet(
    spec: &JobSpec,
    environment: &RecordedEnvironment,
    lease: &Lease,
    pins: &Pins,
) -> Result<BTreeSet<String>> {
    let runs =
        lease.store().runs(RunQuery { project: Some(&spec.project), id_prefix: "", limit: RECENT_RUNS })?;
    let own = runs.iter().filter(|run| run.cell == spec.id() && !run.is_foreign);
    let mut learnt = own.filter_map(|run| lease.inputs(run).ok()).map(|inputs| inputs.quiet_steps);
    let mut quiet = learnt.find(|quiet| !quiet.is_empty()).unwrap_or_default();
    quiet.extend(pins.quiet_steps(spec.id()));
    // A build may have pinned something for a step since.
    let requests = pins.lock().steps_of(spec.id()).requests;
    for step in spec.steps() {
        if requests.iter().any(|request| request.step == name_in_lock(step)) {
            quiet.remove(&fingerprint(spec, environment, step));
        }
    }
    Ok(quiet)
}
