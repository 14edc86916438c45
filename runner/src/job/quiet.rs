//! Learns from runs which steps install nothing. `repro lock` need not run those when they come last.

use std::collections::BTreeSet;

use repro_cache::RunQuery;
use repro_model::{Digest, Outcome, Taken};
use repro_workflow::{Step, StepBody};

use super::{Job, Purpose};
use crate::Result;

/// How far back in the project's runs one of the cell is looked for.
const RECENT_RUNS: u32 = 300;

impl Job<'_> {
    /// Changes when the step is edited. The event is part of it, since the step's condition may depend on that.
    pub(super) fn fingerprint(&self, step: &Step) -> String {
        let source = &self.request.cell.file().source;
        let body = match &step.body {
            StepBody::Run { script, .. } => source.get(script.span.start..script.span.end).unwrap_or(source),
            StepBody::Uses { action, .. } => &action.value.to_string(),
            StepBody::Wait(_) | StepBody::Cancel(_) => "",
        };
        // Line ends and indentation are no edit.
        let words: Vec<&str> = step.written_name.split_whitespace().chain(body.split_whitespace()).collect();
        Digest::of(format!("{} {}", self.record.event, words.join(" "))).hex()[..8].into()
    }

    /// The steps that this job has seen to have nothing to pin.
    pub(super) fn seen_quiet(&self) -> BTreeSet<String> {
        // What a cache brought would otherwise have been installed.
        let is_restored = |taken: &Taken| matches!(taken, Taken::Cache { found: Some(_) });
        let had_cache = self.inputs.taken.values().flatten().any(is_restored)
            || self.inputs.lookups.values().flatten().any(|found| !found.is_empty());
        if had_cache || self.recorder.is_none() || self.request.repeat.is_some() {
            return BTreeSet::new();
        }
        let steps = self.request.body().map_or(&[][..], |body| &body.steps);
        let ran = steps.iter().zip(&self.record.steps).enumerate();
        let until_failure =
            ran.take_while(|(_, (_, ran))| matches!(ran.outcome, Outcome::Success | Outcome::Skipped));
        // A step with a reason was left out by the user, and one with no name was never looked at.
        until_failure
            .filter(|(position, (_, ran))| {
                ran.reason.is_none() && !ran.name.is_empty() && !self.pinning.installing.contains(position)
            })
            .map(|(_, (step, _))| self.fingerprint(step))
            .collect()
    }

    /// The same by the cell's latest run on this machine, and by the lock.
    pub(super) fn known_quiet(&self) -> Result<BTreeSet<String>> {
        if self.purpose != Purpose::Pin {
            return Ok(BTreeSet::new());
        }
        let query = RunQuery { project: Some(&self.record.project), id_prefix: "", limit: RECENT_RUNS };
        let runs = self.lease.store().runs(query)?;
        let own = runs.iter().filter(|run| run.cell == self.record.cell && !run.is_foreign);
        let mut learnt = own.filter_map(|run| self.lease.inputs(run).ok()).map(|inputs| inputs.quiet_steps);
        let mut quiet = learnt.find(|quiet| !quiet.is_empty()).unwrap_or_default();
        quiet.extend(self.request.runner.options.pins.quiet_steps(&self.record.cell));

        // A build may have pinned something for a step since.
        let pins = self.request.runner.options.pins.lock().steps_of(&self.record.cell);
        for step in &self.request.body()?.steps {
            if pins.requests.iter().any(|request| request.step == super::step_pins::name_of(step)) {
                quiet.remove(&self.fingerprint(step));
            }
        }
        Ok(quiet)
    }
}
