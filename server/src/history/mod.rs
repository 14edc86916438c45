//! A project's runs, arranged by ref, commit and cell. It does no I/O.
//!
//! The server has no repository. What it knows of a ref's commits comes from the runs on that ref alone, so a token
//! for one ref cannot change how another's history reads.

mod green;
mod order;
mod status;

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;

pub use self::green::Relation;
pub use self::status::Status;
use crate::facts::{Commit, Id, Run, RunDetails, Scope, Verdict};

#[derive(Default)]
pub struct History {
    pub refs: BTreeMap<Scope, RefHistory>,
}

#[derive(Default)]
pub struct RefHistory {
    pub cells: Vec<Cell>,
    /// Maps a cell's id to its position in `cells`.
    positions: HashMap<String, usize>,
    commits: HashMap<String, CommitRuns>,
    pub last_started: Timestamp,
}

pub struct Cell {
    pub id: String,
    pub title: String,
}

pub struct CommitRuns {
    pub sha: String,
    /// It is `None` if no run of the commit describes it.
    pub commit: Option<Commit>,
    pub runs: Vec<RunRow>,
}

#[derive(Clone)]
pub struct RunRow {
    pub root: Id,
    /// The run's id in routes.
    pub name: String,
    /// The cell's position in [`RefHistory::cells`].
    pub cell: usize,
    pub verdict: Verdict,
    pub standing: Standing,
    pub started: Timestamp,
    pub duration_ms: u64,
}

/// Says whether a run speaks for its commit, or why not.
#[derive(Clone, Copy, PartialEq)]
pub enum Standing {
    Counts,
    NotClean,
    Repeat,
}

impl History {
    pub fn add(&mut self, root: Id, scope: &Scope, name: &str, run: &Run, details: &RunDetails) {
        let history = self.refs.entry(scope.clone()).or_default();
        let cell = history.position_of(&run.cell).unwrap_or_else(|| {
            history.positions.insert(run.cell.clone(), history.cells.len());
            history.cells.push(Cell { id: run.cell.clone(), title: run.title.clone() });
            history.cells.len() - 1
        });
        let standing = match (run.is_repeat, details.is_clean) {
            (true, _) => Standing::Repeat,
            (false, false) => Standing::NotClean,
            (false, true) => Standing::Counts,
        };
        if standing == Standing::Counts && run.started >= history.last_started {
            history.cells[cell].title.clone_from(&run.title);
        }
        history.last_started = history.last_started.max(run.started);
        let empty = || CommitRuns { sha: run.sha.clone(), commit: None, runs: Vec::new() };
        let at = history.commits.entry(run.sha.clone()).or_insert_with(empty);
        // A full clone knows more ancestors than a shallow one.
        let ancestors = |commit: &Option<Commit>| commit.as_ref().map(|commit| commit.ancestors.len());
        if ancestors(&details.commit) > ancestors(&at.commit) {
            at.commit.clone_from(&details.commit);
        }
        let RunDetails { verdict, duration_ms, .. } = *details;
        at.runs.push(RunRow {
            root,
            name: name.into(),
            cell,
            verdict,
            standing,
            started: run.started,
            duration_ms,
        });
    }

    /// Drops the ancestors that lie beyond the nearest one which the scope has, since that one's runs tell them. Every
    /// run's fact holds its commit, so this keeps the log small.
    pub fn trim_ancestors(&self, scope: &Scope, commit: &mut Commit) {
        let is_known = |sha: &String| {
            let at = self.refs.get(scope).and_then(|history| history.commit(sha));
            at.is_some_and(|at| at.counted().next().is_some() && !at.ancestors().is_empty())
        };
        if let Some(nearest) = commit.ancestors.iter().position(is_known) {
            commit.ancestors.truncate(nearest + 1);
        }
    }

    pub fn remove(&mut self, root: Id, scope: &Scope, sha: &str) {
        let Some(history) = self.refs.get_mut(scope) else { return };
        let Some(at) = history.commits.get_mut(sha) else { return };
        at.runs.retain(|run| run.root != root);
        if at.runs.is_empty() {
            history.commits.remove(sha);
        }
        if history.commits.is_empty() {
            self.refs.remove(scope);
        }
    }
}

impl RefHistory {
    pub fn position_of(&self, cell: &str) -> Option<usize> {
        self.positions.get(cell).copied()
    }

    pub fn commit(&self, sha: &str) -> Option<&CommitRuns> {
        self.commits.get(sha)
    }

    /// Returns every commit that has a run, in no order.
    pub fn commits(&self) -> impl Iterator<Item = &CommitRuns> {
        self.commits.values()
    }
}

impl CommitRuns {
    /// Returns the committer's date, or for want of it the time of the commit's first run.
    pub fn time(&self) -> Timestamp {
        self.commit.as_ref().map_or_else(|| self.first_started(), |commit| commit.time)
    }

    fn first_started(&self) -> Timestamp {
        self.runs.iter().map(|run| run.started).min().unwrap_or_default()
    }

    fn ancestors(&self) -> &[String] {
        self.commit.as_ref().map_or(&[], |commit| &commit.ancestors)
    }

    pub fn counted(&self) -> impl Iterator<Item = &RunRow> {
        self.runs.iter().filter(|run| run.standing == Standing::Counts)
    }

    /// Returns the run that speaks for this cell here.
    pub fn result_of(&self, cell: usize) -> Option<&RunRow> {
        self.runs
            .iter()
            .filter(|run| run.cell == cell && run.standing == Standing::Counts)
            .max_by_key(|run| run.weight())
    }

    /// Returns the run that speaks for each cell here, in the order of the cells' positions.
    pub fn results(&self) -> Vec<&RunRow> {
        let mut runs: Vec<&RunRow> = self.counted().collect();
        runs.sort_unstable_by_key(|run| (run.cell, std::cmp::Reverse(run.weight())));
        runs.dedup_by_key(|run| run.cell);
        runs
    }

    /// Returns the failures that a later run of the same cell on this commit did not repeat.
    pub fn flakes(&self) -> impl Iterator<Item = &RunRow> {
        self.counted().filter(|red| red.verdict.has_failed()).filter(|red| {
            self.counted().any(|run| {
                run.cell == red.cell && run.verdict == Verdict::Passed && run.started > red.started
            })
        })
    }
}

impl RunRow {
    /// Of one cell's runs on a commit the latest speaks, but a cancelled one does not hide a result.
    fn weight(&self) -> (bool, Timestamp, Id) {
        (self.verdict.is_decisive(), self.started, self.root)
    }
}

#[cfg(test)]
mod tests;
