//! A cell's runs over a ref's latest commits, and the figures that follow from them.

use serde::Deserialize;

use super::chart::Sample;
use super::widgets::duration;
use crate::facts::Verdict;
use crate::history::{CommitRuns, RunRow};

/// How many of a ref's newest commits the trends may cover.
const SPANS: [usize; 4] = [30, 100, 500, 2000];

#[derive(Deserialize)]
#[serde(default)]
pub struct Choice {
    #[serde(rename = "ref")]
    pub git_ref: String,
    /// A part of the names of the cells to list.
    pub cell: String,
    /// The one cell to show.
    pub id: String,
    commits: usize,
    pub page: usize,
}

impl Default for Choice {
    fn default() -> Self {
        Self { git_ref: String::new(), cell: String::new(), id: String::new(), commits: SPANS[1], page: 1 }
    }
}

impl Choice {
    /// Lists the spans to choose from, each with whether it is the chosen one.
    pub fn spans(&self) -> [(usize, bool); 4] {
        SPANS.map(|span| (span, span == self.commits))
    }

    pub fn span(&self) -> usize {
        self.commits.clamp(1, SPANS[SPANS.len() - 1])
    }
}

/// The counted runs of one cell that passed or failed, in the order of their commits from the oldest on.
#[derive(Clone, Default)]
pub struct Series<'a>(pub Vec<(&'a CommitRuns, &'a RunRow)>);

pub fn median(mut values: Vec<u64>) -> Option<u64> {
    let middle = values.len().checked_sub(1)? / 2;
    Some(*values.select_nth_unstable(middle).1)
}

impl<'a> Series<'a> {
    /// Returns a series for each cell, which is empty unless the cell is `wanted`. `commits` has the newest first.
    pub fn of_cells(commits: &[&'a CommitRuns], wanted: &[bool]) -> Vec<Self> {
        let mut all = vec![Self::default(); wanted.len()];
        for at in commits.iter().rev() {
            for run in at.counted() {
                if wanted[run.cell] && run.verdict.is_decisive() {
                    let series = &mut all[run.cell].0;
                    let later = series
                        .iter()
                        .rev()
                        .take_while(|it| std::ptr::eq(it.0, *at) && it.1.started > run.started);
                    series.insert(series.len() - later.count(), (at, run));
                }
            }
        }
        all
    }

    pub fn failures(&self) -> usize {
        self.0.iter().filter(|(_, run)| run.verdict.has_failed()).count()
    }

    /// Returns the share of failed runs, in percent.
    pub fn failure_rate(&self) -> f64 {
        100.0 * self.failures() as f64 / self.0.len().max(1) as f64
    }

    pub fn describe_failures(&self) -> String {
        let rate = self.failure_rate();
        let digits = usize::from(rate > 0.0 && rate < 1.0);
        format!("{rate:.digits$}% ({} of {})", self.failures(), self.0.len())
    }

    /// Returns the median time of the runs that passed, since one that fails stops early.
    pub fn usual_time(&self) -> Option<u64> {
        median(
            self.0
                .iter()
                .filter(|(_, run)| run.verdict == Verdict::Passed)
                .map(|(_, run)| run.duration_ms)
                .collect(),
        )
    }

    pub fn describe_time(&self) -> String {
        self.usual_time().map_or("never passed".into(), duration)
    }

    /// Cuts the series into at most `count` parts of equal length.
    pub fn parts(&self, count: usize) -> impl Iterator<Item = Series<'a>> {
        self.0.chunks(self.0.len().div_ceil(count).max(1)).map(|part| Series(part.into()))
    }

    /// Returns at most `count` times to plot. Where several runs share a point, it is their median, and it is marked
    /// if any of them failed.
    pub fn times(&self, count: usize, title: impl Fn(&Series, u64) -> String) -> Vec<Sample> {
        let sample = |part: Series| {
            let time = part.usual_time().unwrap_or(part.0[0].1.duration_ms);
            Sample { value: time as f64, title: title(&part, time), has_failed: part.failures() > 0 }
        };
        self.parts(count).map(sample).collect()
    }
}
