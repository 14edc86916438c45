//! What the log keeps of a run, so that pages can list runs without reading their records.

use jiff::Timestamp;
use repro_model::{CommitSummary, Digest, Outcome, RunRecord};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// How many of a run's steps are kept for the trends.
const SLOWEST_STEPS: usize = 10;
/// The length of a commit's id under SHA-256.
const MAX_SHA_BYTES: usize = 64;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Run {
    pub cell: String,
    pub title: String,
    pub sha: String,
    pub result: Outcome,
    pub started: Timestamp,
    /// The run replays or resumes another, or was imported.
    pub is_repeat: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RunDetails {
    pub is_clean: bool,
    pub verdict: Verdict,
    pub duration_ms: u64,
    /// The names and the milliseconds of the steps that took longest.
    pub slowest_steps: Vec<(String, u64)>,
    pub commit: Option<Commit>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Commit {
    pub subject: String,
    pub author: String,
    pub time: Timestamp,
    /// The first parents, the nearest first.
    pub ancestors: Vec<String>,
}

/// How a run or a step ended, as a person would say it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    Passed,
    Failed,
    TimedOut,
    /// It failed, and has `continue-on-error`.
    Tolerated,
    Cancelled,
    Skipped,
}

impl Run {
    pub fn of(record: &RunRecord) -> Result<Self> {
        if [&record.cell, &record.name, &record.sha, &record.git_ref].iter().any(|text| text.len() > 1024) {
            return Err(Error::TooLarge("a run's names have at most 1024 bytes".into()));
        }
        Ok(Self {
            cell: record.cell.clone(),
            title: record.name.clone(),
            sha: record.sha.clone(),
            result: record.result.ok_or_else(|| Error::invalid("the run has not ended"))?,
            started: record.started,
            is_repeat: record.repeats.is_some() || record.is_foreign,
        })
    }

    /// Returns the id that a run has in routes. `digest` is that of its record.
    pub fn name_of(record: &RunRecord, digest: Digest) -> String {
        format!("{}-{}", record.id, &digest.hex()[..16])
    }
}

impl RunDetails {
    pub fn of(record: &RunRecord, commit: Option<&CommitSummary>, is_clean: bool) -> Self {
        let mut steps: Vec<_> = record.steps.iter().filter(|step| step.duration_ms > 0).collect();
        steps.sort_by_key(|step| std::cmp::Reverse(step.duration_ms));
        let slowest = steps.iter().take(SLOWEST_STEPS);
        Self {
            is_clean,
            verdict: Verdict::of_run(record),
            duration_ms: record.duration_ms,
            slowest_steps: slowest
                .map(|step| (CommitSummary::first_line(&step.name), step.duration_ms))
                .collect(),
            commit: commit.map(Commit::of),
        }
    }
}

impl Commit {
    /// Takes no more than a client may send, whatever this one has sent.
    pub fn of(summary: &CommitSummary) -> Self {
        let ancestors = summary.ancestors.iter().filter(|sha| sha.len() <= MAX_SHA_BYTES);
        Self {
            subject: CommitSummary::first_line(&summary.subject),
            author: CommitSummary::first_line(&summary.author),
            time: summary.time,
            ancestors: ancestors.take(CommitSummary::MAX_ANCESTORS).cloned().collect(),
        }
    }
}

impl Verdict {
    pub fn of_run(record: &RunRecord) -> Self {
        let has_timed_out = record.has_timed_out()
            || record.first_failure().is_some_and(|step| record.steps[step].has_timed_out());
        match record.result {
            Some(Outcome::Success) => Self::Passed,
            Some(Outcome::Skipped) => Self::Skipped,
            Some(Outcome::Failure) if record.is_tolerated => Self::Tolerated,
            _ if has_timed_out => Self::TimedOut,
            Some(Outcome::Failure) => Self::Failed,
            Some(Outcome::Cancelled) | None => Self::Cancelled,
        }
    }

    pub fn of_step(record: &RunRecord, position: usize) -> Self {
        let step = &record.steps[position];
        match step.outcome {
            Outcome::Success => Self::Passed,
            Outcome::Skipped => Self::Skipped,
            Outcome::Failure if step.conclusion == Outcome::Success => Self::Tolerated,
            Outcome::Failure if step.has_timed_out() => Self::TimedOut,
            Outcome::Failure => Self::Failed,
            Outcome::Cancelled if record.has_timed_out() => Self::TimedOut,
            Outcome::Cancelled => Self::Cancelled,
        }
    }

    pub fn is_red(self) -> bool {
        matches!(self, Self::Failed | Self::TimedOut)
    }

    pub fn has_failed(self) -> bool {
        self.is_red() || self == Self::Tolerated
    }

    /// Whether the run says anything about its commit.
    pub fn is_decisive(self) -> bool {
        self == Self::Passed || self.has_failed()
    }
}
