//! A run that has been, and how it compares with others.

use indexmap::IndexSet;
use repro_cache::{Lease, Store};
use repro_core::{Host, Result, grant, hardware};
use repro_model::{Difference, Outcome, RunInputs, RunRecord, Side, StepRecord};

/// How much of the end of a failed step's log is searched for the names of packages.
const COMPLAINT_BYTES: u64 = 16 << 10;

/// A run, whose content a lease holds.
#[derive(Clone)]
pub struct Recorded {
    pub record: RunRecord,
    pub inputs: RunInputs,
}

/// How a replay compares with its run.
#[derive(Default)]
pub struct Verdict {
    /// Steps that ended otherwise.
    pub steps: Vec<String>,
    /// Artifacts with other digests.
    pub artifacts: Vec<String>,
    pub host: Vec<Difference>,
}

impl Recorded {
    pub fn load(lease: &Lease, record: RunRecord) -> Result<Self> {
        Ok(Self { inputs: lease.inputs(&record)?, record })
    }

    /// What differs from an earlier run, the likeliest causes of a failure first.
    pub fn differences_from(&self, before: &Self, store: &Store) -> Result<Vec<Difference>> {
        self.differences_since(&before.side(store)?, store)
    }

    /// The same, for a run that the store may lack.
    pub fn differences_since(&self, before: &Side, store: &Store) -> Result<Vec<Difference>> {
        let end_of = |step| store.end_of_log(&self.record.id, step, COMPLAINT_BYTES);
        let complaint = self.record.first_failure().map(end_of).transpose()?.unwrap_or_default();
        Ok(repro_model::differences(before, &self.side(store)?, &String::from_utf8_lossy(&complaint)))
    }

    fn side(&self, store: &Store) -> Result<Side<'_>> {
        let tree = self
            .inputs
            .sources
            .as_ref()
            .map(|(tree, _)| store.read_tree(*tree))
            .transpose()?
            .unwrap_or_default();
        Ok(Side { record: &self.record, inputs: &self.inputs, files: tree.source_facts() })
    }

    pub fn verdict_on(&self, replay: &RunRecord, host: &Host) -> Verdict {
        let own = &self.record;
        let ended = |step: Option<&StepRecord>| match step {
            Some(StepRecord { outcome: Outcome::Failure, exit_code: Some(code), .. }) => {
                format!("exit code {code}")
            }
            step => step.map_or("absent", |step| step.outcome.as_str()).into(),
        };
        let step = |position: usize| {
            let [then, now] = [own, replay].map(|run| run.steps.get(position));
            (ended(then) != ended(now)).then(|| {
                format!(
                    "step `{}`: {} → {}",
                    then.or(now).map_or("", |step| &step.name),
                    ended(then),
                    ended(now)
                )
            })
        };
        let names: IndexSet<&String> = own.artifacts.keys().chain(replay.artifacts.keys()).collect();
        Verdict {
            steps: (0..own.steps.len().max(replay.steps.len())).filter_map(step).collect(),
            artifacts: names
                .into_iter()
                .filter(|name| own.artifacts.get(*name) != replay.artifacts.get(*name))
                .cloned()
                .collect(),
            host: self.inputs.host.differences(&hardware::describe(
                grant(host.gpus, None).ok().flatten().as_ref(),
                host.resources.like(&self.inputs.host),
            )),
        }
    }
}
