//! What is red on a ref now, since when, and what is flaky.

use super::{Cell, CommitRuns, RefHistory, RunRow};
use crate::facts::Verdict;

#[derive(Default)]
pub struct Status<'a> {
    /// The cells whose latest result is a failure, tolerated or not.
    pub failing: Vec<Failing<'a>>,
    pub passing: usize,
    pub flaky: Vec<Flaky<'a>>,
}

pub struct Failing<'a> {
    pub cell: &'a Cell,
    /// The cell's latest result, and its commit. That need not be the ref's newest.
    pub run: &'a RunRow,
    pub at: &'a CommitRuns,
    /// The first commit of the unbroken line of failures, and how many commits are in it.
    pub since: &'a CommitRuns,
    pub commits: usize,
    /// Whether the cell passed before that line. If not, it may have been red for longer than the server remembers.
    pub was_green: bool,
}

/// A cell that failed and then passed on one commit.
pub struct Flaky<'a> {
    pub cell: &'a Cell,
    /// On how many commits that happened.
    pub commits: usize,
    /// The failure on the newest of them.
    pub run: &'a RunRow,
    pub at: &'a CommitRuns,
}

impl Status<'_> {
    /// Flaky cells are looked for among this many of the newest commits.
    pub const FLAKY_COMMITS: usize = 200;
}

impl RefHistory {
    /// `commits` is [`Self::newest_first`], and `wanted` says for each cell whether to look at it.
    pub fn status<'a>(&'a self, commits: &[&'a CommitRuns], wanted: &[bool]) -> Status<'a> {
        let mut status = Status { flaky: self.flaky(commits, wanted), ..Status::default() };
        let mut failing: Vec<Option<Failing>> = self.cells.iter().map(|_| None).collect();
        // A cell is settled at its newest commit that passed.
        let mut unsettled = wanted.to_vec();
        for at in commits {
            if !unsettled.contains(&true) {
                break;
            }
            // A cell that no longer runs is never settled, so most commits must be passed over cheaply.
            if !at.runs.iter().any(|run| unsettled[run.cell]) {
                continue;
            }
            for run in at.results() {
                if !unsettled[run.cell] || !run.verdict.is_decisive() {
                    continue;
                }
                unsettled[run.cell] = run.verdict != Verdict::Passed;
                match (&mut failing[run.cell], run.verdict) {
                    (None, Verdict::Passed) => status.passing += 1,
                    (Some(line), Verdict::Passed) => line.was_green = true,
                    (Some(line), _) => {
                        line.since = at;
                        line.commits += 1;
                    }
                    (line @ None, _) => {
                        let cell = &self.cells[run.cell];
                        *line = Some(Failing { cell, run, at, since: at, commits: 1, was_green: false });
                    }
                }
            }
        }
        status.failing = failing.into_iter().flatten().collect();
        status.failing.sort_by_key(|line| (!line.run.verdict.is_red(), &line.cell.id));
        status
    }

    fn flaky<'a>(&'a self, commits: &[&'a CommitRuns], wanted: &[bool]) -> Vec<Flaky<'a>> {
        let mut found: Vec<Flaky> = Vec::new();
        for at in commits.iter().take(Status::FLAKY_COMMITS) {
            let mut flakes: Vec<&RunRow> = at.flakes().filter(|run| wanted[run.cell]).collect();
            flakes.sort_by_key(|run| (run.cell, run.started));
            flakes.dedup_by_key(|run| run.cell);
            for run in flakes {
                match found.iter_mut().find(|known| known.run.cell == run.cell) {
                    Some(known) => known.commits += 1,
                    None => found.push(Flaky { cell: &self.cells[run.cell], commits: 1, run, at }),
                }
            }
        }
        found.sort_by_key(|flaky| (std::cmp::Reverse(flaky.commits), &flaky.cell.id));
        found
    }
}
