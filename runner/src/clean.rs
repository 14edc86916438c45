//! Works out how a run differs from the one that CI makes of its commit.

use std::path::{Component, Path};

use repro_cache::{LegacyRunExaminer, Store};
use repro_core::Result;
use repro_envs::LOCK_FILE;
use repro_model::{Deviation, Deviations, Digest, Lock, RunInputs, RunRecord, Taken};
use repro_plan::{JobSpec, PlannedCell};

use crate::inputs::ABOUT_ARTIFACTS;
use crate::runner::Runner;

/// The deviations that are known before any step.
pub fn deviations(runner: &Runner, cell: &PlannedCell, spec: &JobSpec) -> Deviations {
    let is_skipped = |step| spec.why_skipped(step).as_deref() == Some("--skip");
    let found = [
        (Deviation::Edits, runner.plan.revision.edits.is_any || has_outside_workflow(cell)),
        (Deviation::Skip, spec.steps().iter().any(is_skipped)),
        (Deviation::AsOf, has_own_day(runner)),
        (Deviation::Trial, runner.options.trial.is_some()),
    ];
    let own = found.into_iter().filter_map(|(deviation, holds)| holds.then_some(deviation));
    own.chain(cell.inherited()).collect()
}

/// `-W` may name a file that no commit of the project has.
fn has_outside_workflow(cell: &PlannedCell) -> bool {
    let path = Path::new(&cell.root().file.path);
    path.components().any(|part| matches!(part, Component::RootDir | Component::ParentDir))
}

/// An edit to the lock is no deviation, but a day that `repro lock --as-of` left there is, until it is committed.
fn has_own_day(Runner { plan, options, .. }: &Runner) -> bool {
    let committed = || {
        let bytes = plan.project.repository.as_ref()?.file_at(&plan.revision.sha, LOCK_FILE).ok()?;
        Lock::parse(&String::from_utf8_lossy(&bytes)).ok()?.as_of
    };
    options.pins.policy.as_of.is_some() || options.pins.as_of().is_some_and(|day| committed() != Some(day))
}

/// Whether the run took an artifact of a run that was not clean.
pub fn took_unclean_artifact(store: &Store, record: &RunRecord, consumed: &RunInputs) -> Result<bool> {
    let built_in = consumed.taken.values().flatten().filter_map(|taken| match taken {
        Taken::Artifact { name, tree, .. } => Some((name, *tree)),
        _ => None,
    });
    let asked = consumed.lookups.iter().filter(|(question, _)| question.starts_with(ABOUT_ARTIFACTS));
    let of_toolkit = asked.flat_map(|(_, found)| found).flatten().map(|found| (&found.name, found.tree));
    for (name, tree) in built_in.chain(of_toolkit) {
        if !is_clean_artifact(store, record, name, tree)? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn is_clean_artifact(store: &Store, record: &RunRecord, name: &str, tree: Digest) -> Result<bool> {
    let examiner = LegacyRunExaminer::default();
    let is_clean = |run: &RunRecord| run.id == record.id || store.deviations(run, &examiner).is_empty();
    let uploaders = store.uploaders(&record.project, name)?;
    // Several cells of the build may have added to it.
    let mut of_build = uploaders.iter().filter(|run| run.build == record.build).peekable();
    if of_build.peek().is_some() {
        return Ok(of_build.all(is_clean));
    }
    // One that no run here made was handed over by a driver or a cluster, which pass on how `needs` went.
    let mut makers = uploaders.iter().filter(|run| run.artifacts.get(name) == Some(&tree)).peekable();
    Ok(makers.peek().is_none() || makers.any(is_clean))
}
