//! Keeps the project's [`History`] in step with its runs.

use std::sync::MutexGuard;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use repro_cache::Tree;
use repro_model::{CommitSummary, RunInputs, RunRecord};

use super::Project;
use crate::facts::{Id, Kind, Root, RunDetails};
use crate::history::History;
use crate::{Error, Result, locked};

/// How long one request may spend on reading the records of old runs.
const READING_TIME: Duration = Duration::from_secs(1);

impl Project {
    pub fn history(&self) -> MutexGuard<'_, History> {
        locked(&self.history)
    }

    pub(super) fn add_to_history(&self, id: Id, root: &Root) {
        match &root.kind {
            Kind::DescribedRun { run, details } => {
                self.history().add(id, &root.scope, &root.name, run, details)
            }
            Kind::UnjudgedRun(_) | Kind::Run { .. } => _ = locked(&self.unread_runs).insert(id),
            _ => {}
        }
    }

    pub(super) fn remove_from_history(&self, id: Id, root: &Root) {
        if let Some(run) = root.kind.run() {
            let mut unread = locked(&self.unread_runs);
            unread.remove(&id);
            self.history().remove(id, &root.scope, &run.sha);
        }
    }

    /// Adds to the history, the newest first, some of the runs whose facts do not describe them. Returns how many are
    /// still missing from it.
    pub fn read_old_runs(&self) -> Result<usize> {
        let start = Instant::now();
        while start.elapsed() < READING_TIME {
            let Some(id) = locked(&self.unread_runs).last().copied() else { break };
            let root = self.root(id)?;
            let details = match root.as_ref().map(|root| self.details(root)).transpose() {
                // A run that cannot be read must not keep the others from the pages.
                Err(Error::NotFound(_) | Error::Invalid(_) | Error::TooLarge(_)) => None,
                details => details?,
            };
            // The run may have been dropped, or added by another request, while its record was read.
            let mut unread = locked(&self.unread_runs);
            if unread.remove(&id)
                && let Some((root, details)) = root.zip(details)
                && let Some(run) = root.kind.run()
            {
                self.history().add(id, &root.scope, &root.name, run, &details);
            }
        }
        Ok(locked(&self.unread_runs).len())
    }

    pub fn details(&self, root: &Root) -> Result<RunDetails> {
        if let Kind::DescribedRun { details, .. } = &root.kind {
            return Ok(RunDetails::clone(details));
        }
        let papers = self.tree(root.tree)?;
        self.describe(&self.record(&papers)?.0, &papers)
    }

    /// Works out what the pages list of a run.
    pub fn describe(&self, record: &RunRecord, papers: &Tree) -> Result<RunDetails> {
        let is_clean = self.deviations(record, papers)?.is_empty();
        Ok(RunDetails::of(record, self.commit_of(record, papers)?.as_ref(), is_clean))
    }

    /// Returns what a run says of its commit. A record of format 1 says nothing, but its inputs say a part.
    pub fn commit_of(&self, record: &RunRecord, papers: &Tree) -> Result<Option<CommitSummary>> {
        if record.commit.is_some() {
            return Ok(record.commit.clone());
        }
        match self.inputs(papers) {
            Err(Error::NotFound(_) | Error::Invalid(_) | Error::TooLarge(_)) => Ok(None),
            inputs => Ok(Some(commit_in(&inputs?, &record.sha))),
        }
    }
}

fn commit_in(inputs: &RunInputs, sha: &str) -> CommitSummary {
    let event =
        inputs.context.get("github").map(|github| &github["event"]).filter(|event| event["after"] == sha);
    let text = |pointer| event.and_then(|event| event.pointer(pointer)?.as_str()).unwrap_or_default();
    CommitSummary {
        subject: text("/head_commit/message").into(),
        author: text("/head_commit/author/name").into(),
        time: Timestamp::from_second(inputs.commit_time).unwrap_or_default(),
        ..CommitSummary::default()
    }
}
