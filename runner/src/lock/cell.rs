//! Pins one cell's environment, running as little of its job as that takes.

use std::collections::{BTreeSet, HashSet};

use repro_builtins::ActionLocation;
use repro_cache::Lease;
use repro_core::{Error, Result};
use repro_job::{Job, JobOutputs, Selection};
use repro_model::{ACTION, Outcome};
use repro_plan::analysis::{Outlook, Walk, role_of};
use repro_plan::fetch::name_of;
use repro_plan::{JobSpec, Planner};
use repro_workflow::Step;

use crate::planned::PlannedJob;
use crate::quiet::{fingerprint, known_quiet, seen_quiet};
use crate::set_up::{SetUp, end_of};

pub fn pin(mut planned: PlannedJob) -> Result<()> {
    let planner = planned.runner.planner();
    let host = planner.host;
    // The lock is for the workflow's other events too, so a nightly event makes no difference.
    planned.spec.pins = planner.pin_mode(&planned.spec, false);
    let spec = &planned.spec;
    let lease = host.store.lease()?;
    let mut inputs = planned.inputs(&lease);
    if let Some(fault) = inputs.take_first_fault() {
        return Err(fault);
    }
    // Nothing is restored, so the steps that a miss leads to are pinned.
    inputs.reads_caches = false;
    let outputs = JobOutputs { pushes: false, ..planned.basic_outputs() };
    let set_up = SetUp { planner, spec, restores_caches: false };
    let mut record = planned.unsaved_record();
    let (ended, report) =
        planned.start(&lease, &inputs, outputs, &mut record, |job| run_installs(&set_up, &lease, job))?;
    ended?;
    if let Some(released) = &report.released {
        planned.pin_steps(&record, &report.consumed.met, released)?;
        if spec.pins.is_newest()
            && !host.pins.policy.locked
            && let Some(warning) = host.pins.drop_steps(spec.id())?
        {
            host.warn(&warning);
        }
    }
    keep_pins_of_other_runs(&planner, spec);
    if host.interrupt.is_cancelled() {
        return Err(Error::Interrupted);
    }
    let Some(failed) = record.first_failure().map(|position| &record.steps[position]) else { return Ok(()) };
    let cell = spec.id();
    let cause =
        failed.reason.clone().unwrap_or_else(|| format!("`repro build --cell {cell}` shows its output"));
    Err(Error::Machine(format!(
        "{cell} cannot be pinned, because its step `{}` failed: {cause}",
        failed.name
    )))
}

/// Runs the actions that add layers, and the scripts up to the last one that is not known to install nothing.
fn run_installs(set_up: &SetUp, lease: &Lease, job: &mut Job) -> Result<()> {
    let spec = set_up.spec;
    let host = set_up.planner.host;
    let steps = spec.steps();
    let outlooks: Vec<Outlook> = steps.iter().map(|step| set_up.outlook(step)).collect();
    let environment = &job.environment().record();
    let quiet = known_quiet(spec, environment, lease, host.pins)?;
    let is_unpinned = spec.pins.is_newest();
    let may_install = |index: usize| {
        outlooks[index].needs_image
            || outlooks[index].runs_code
                && !is_unpinned
                && !quiet.contains(&fingerprint(spec, environment, &steps[index]))
    };
    // The scripts before this position may decide which layers a later action adds.
    let needed_end = end_of(steps.len(), |index| outlooks[index].reads_earlier_steps);
    let layers_end = end_of(steps.len(), |index| outlooks[index].adds_layers);
    let mut pins_steps = !host.network.uses_host_network;
    let mut scripts_end =
        if pins_steps { needed_end.max(end_of(steps.len(), may_install)) } else { needed_end };
    let moving = host.pins.moving_in_steps_of(spec.id());
    for version in outlooks.iter().flat_map(|outlook| &outlook.nodes) {
        job.add_node(*version)?;
    }
    for (index, step) in steps.iter().enumerate() {
        // An update drops a pin only once every step has had its turn without asking for it.
        if pins_steps && !is_unpinned && index == scripts_end {
            let met = job.met().versions();
            scripts_end += usize::from(moving.iter().any(|name| !met.contains_key(name)));
        }
        if index >= scripts_end.max(layers_end) {
            break;
        }
        job.run_next(&|step| select(set_up, step, index < scripts_end))?;
        // The layers after such a step can be pinned even if it fails.
        let is_optional =
            index >= needed_end && !outlooks[index].adds_layers && role_of(spec, step).is_none();
        if let Some(failed) =
            job.record().steps.last().filter(|last| is_optional && last.conclusion == Outcome::Failure)
        {
            let cell = spec.id();
            host.warn(&format!(
                "the step `{}` of {cell} failed, so what later scripts install is not pinned: `repro build --cell {cell}` shows why",
                failed.name
            ));
            job.forgive_last_step();
            scripts_end = 0;
            pins_steps = false;
        }
    }
    job.wait_for_background()?;
    note_quiet_steps(set_up, job, quiet, &outlooks)
}

/// The lock has no outputs of other jobs, so it takes a step that adds layers if those could let it run.
fn select(set_up: &SetUp, step: &Step, with_scripts: bool) -> Selection {
    let is_forced = || step.condition.never_holds(&set_up.spec.context) && set_up.outlook(step).adds_layers;
    match set_up.select(step, with_scripts) {
        Selection::IfDue if is_forced() => Selection::Forced,
        usual => usual,
    }
}

/// Notes in the lock which of the last steps need not run the next time.
fn note_quiet_steps(
    set_up: &SetUp,
    job: &Job,
    mut quiet: BTreeSet<String>,
    outlooks: &[Outlook],
) -> Result<()> {
    let spec = set_up.spec;
    let host = set_up.planner.host;
    if host.pins.policy.locked {
        return Ok(());
    }
    let environment = &job.environment().record();
    if !host.network.uses_host_network {
        quiet.extend(seen_quiet(spec, environment, job.record(), job.consumed(), job.installing()));
    }
    let from_last = spec.steps().iter().enumerate().rev();
    let last = from_last
        .filter(|(index, _)| outlooks[*index].runs_code)
        .take_while(|(index, _)| !job.installing().contains(index))
        .map(|(_, step)| fingerprint(spec, environment, step))
        .take_while(|fingerprint| quiet.contains(fingerprint));
    if let Some(warning) = host.pins.record_quiet_steps(spec.id(), &last.collect())? {
        host.warn(&warning);
    }
    Ok(())
}

/// What a walk through a job's steps has come upon.
#[derive(Default)]
struct Survey {
    actions: HashSet<String>,
    /// The job uses an action of the workspace that only a run can read.
    has_unread: bool,
    steps: usize,
}

/// `open` has the contexts that count as unknown.
fn survey(planner: &Planner, spec: &JobSpec, open: &[&str]) -> Survey {
    let mut found = Survey::default();
    let read = &mut |location: &ActionLocation| {
        if let ActionLocation::Remote { repository, git_ref, .. } = location {
            found.actions.insert(name_of(repository, git_ref));
        }
        let definition = planner.peek(location).ok().flatten();
        found.has_unread |= definition.is_none() && matches!(location, ActionLocation::Workspace(_));
        definition
    };
    Walk { spec, open, read, visit: &mut |_, _, _| found.steps += 1 }.over(spec.steps());
    found
}

/// A build under another event, or with other inputs, may have pinned more. So may an action that only a run finds.
fn keep_pins_of_other_runs(planner: &Planner, spec: &JobSpec) {
    let any_run = survey(planner, spec, &["needs", "github", "inputs", "vars"]);
    let has_other_steps = any_run.steps > survey(planner, spec, &["needs"]).steps;
    let stays = |role: &str, key: &str| {
        any_run.has_unread || if key == ACTION { any_run.actions.contains(role) } else { has_other_steps }
    };
    planner.host.pins.keep(spec.id(), stays);
}
