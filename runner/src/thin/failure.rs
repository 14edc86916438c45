//! Makes the snapshot of a failure again, which a thin bundle leaves out. A replay that fails in the same way has it.

use std::borrow::Cow;
use std::collections::HashSet;

use repro_cache::{Lease, RunQuery};
use repro_core::{Error, Event, Host, Reporter, Result};
use repro_envs::{Pins, Policy};
use repro_model::{Outcome, Repeats, RunRecord, StepRecord};

use crate::Recorded;

/// How many of the project's latest runs are searched for a replay.
const SEARCHED_RUNS: u32 = 1000;

/// Shows that work goes on, but not the steps, whose output would pass for that of the command.
struct WithoutSteps<'a>(&'a dyn Reporter);

impl Reporter for WithoutSteps<'_> {
    fn report(&self, event: Event) {
        if matches!(event, Event::Progress(_) | Event::TaskEnded | Event::Warning(_) | Event::Mask(_)) {
            self.0.report(event);
        }
    }
}

impl Recorded {
    /// Gives a run that lacks its failure's files those of an earlier replay, if the store has one. They stay with it.
    pub fn take_failure_of_replay(&mut self, lease: &Lease) -> Result<()> {
        if !self.inputs.thinned.lacks_failure {
            return Ok(());
        }
        let query = RunQuery { project: Some(&self.record.project), id_prefix: "", limit: SEARCHED_RUNS };
        let relation = Some(Repeats::Replay(self.record.id.clone()));
        // Another bundle could claim to be a replay of this one.
        let replays = lease
            .store()
            .runs(query)?
            .into_iter()
            .filter(|run| run.repeats == relation && run.imported.is_none());
        for replay in replays.filter_map(|replay| Self::load(lease, replay).ok()) {
            // Files that were made with a secret may leave only with consent, which this run would not ask for.
            let has_same_secrets =
                replay.inputs.secrets.iter().all(|name| self.inputs.secrets.contains(name));
            if let Some(whole) = self.with_failure_of(&replay).filter(|_| has_same_secrets) {
                lease.complete_run(&whole.record, &whole.inputs)?;
                *self = whole;
                break;
            }
        }
        Ok(())
    }

    /// Returns the run with the files that its failed step left. If it lacks those, it is replayed to make them. The
    /// store keeps them with that replay.
    pub fn with_failure(&self, host: Host) -> Result<Cow<'_, Self>> {
        if !self.inputs.thinned.lacks_failure {
            return Ok(Cow::Borrowed(self));
        }
        let id = &self.record.id;
        host.note(&format!(
            "run {id} came without the files that its failure left, so it is replayed to make them"
        ));
        let pins = &Pins::detached(None, Policy { offline: true, ..host.pins.policy.clone() })?;
        let replay = self.replay(Host { pins, reporter: &WithoutSteps(host.reporter), ..host })?.record;
        let replay = replay.filter(|_| !host.interrupt.is_cancelled()).ok_or(Error::Interrupted)?;
        let replay = Self::load(&host.store.lease()?, replay)?;
        self.with_failure_of(&replay).map(Cow::Owned).ok_or_else(|| {
            Error::Machine(format!(
                "the replay did not fail as run {id} did, so it cannot make that failure's files. `repro logs {}` \
                 shows how it went, and `repro shell {id} --before STEP` needs no such files",
                replay.record.id
            ))
        })
    }

    /// Returns `None` unless the replay got as far as this run, on the same layers, and failed as it did.
    fn with_failure_of(&self, replay: &Self) -> Option<Self> {
        let snapshot = replay.inputs.failure.as_ref()?;
        let count = self.record.first_failure().map_or(usize::MAX, |position| position + 1);
        // A built-in action that succeeds has an exit code only if it ran a command, which a replay may do otherwise.
        let end =
            |step: &StepRecord| (step.outcome, step.exit_code.filter(|_| step.outcome == Outcome::Failure));
        let ends = |run: &RunRecord| Vec::from_iter(run.steps.iter().take(count).map(end));
        let layers = |run: &Self| {
            let added = run.inputs.environment.layers.iter().take(snapshot.layers);
            added.map(|layer| layer.id).collect::<HashSet<_>>()
        };
        if ends(&self.record) != ends(&replay.record) || layers(self) != layers(replay) {
            return None;
        }
        let mut whole = self.clone();
        whole.inputs.failure = Some(snapshot.clone());
        whole.inputs.thinned.lacks_failure = false;
        whole.inputs.left_out.extend(replay.inputs.left_out.iter().cloned());
        whole.inputs.left_out.sort();
        whole.inputs.left_out.dedup();
        whole.record.trees = whole.needed_trees().into_iter().collect();
        Some(whole)
    }
}
