//! The part of a project's page that says how one ref stands.

use super::frame::Frame;
use super::refs::VisibleRef;
use super::widgets::{Badge, CommitLabel, RunLabel, counted, short_sha};
use crate::facts::Verdict;
use crate::history::{CommitRuns, Status};

pub struct RefStatus {
    pub name: String,
    pub href: String,
    pub is_red: bool,
    pub badges: Vec<Badge>,
    pub newest: Option<CommitLabel>,
    pub failing: Vec<FailingCell>,
    /// How many failing cells are not listed.
    pub more: usize,
    pub flaky: Vec<FlakyCell>,
}

pub struct FailingCell {
    pub run: RunLabel,
    pub since: CommitLabel,
    pub note: String,
}

pub struct FlakyCell {
    pub run: RunLabel,
    pub trend: String,
    pub commits: String,
    pub latest: CommitLabel,
}

/// Counts a ref's cells by their latest results.
pub fn summary(status: &Status) -> Vec<Badge> {
    let passing = std::iter::repeat_n(Verdict::Passed, status.passing);
    Badge::counts(status.failing.iter().map(|line| line.run.verdict).chain(passing))
}

impl RefStatus {
    /// Lists at most `limit` failing cells, and as many flaky ones. `href` leads to the page that lists all.
    pub fn of(
        frame: &Frame,
        git_ref: &VisibleRef,
        newest: Option<&CommitRuns>,
        status: &Status,
        limit: usize,
        href: String,
    ) -> Self {
        let label = |at| CommitLabel::of(frame, at, &git_ref.id);
        let failing = status.failing.iter().take(limit).map(|line| {
            let mut note = counted(line.commits, "commit");
            if !line.was_green {
                note += ", and no earlier pass is known";
            }
            if newest.is_some_and(|newest| newest.sha != line.at.sha) {
                note += &format!(". No result since {}", short_sha(&line.at.sha));
            }
            FailingCell {
                run: RunLabel::of(frame, git_ref.history, line.run),
                since: label(line.since),
                note,
            }
        });
        let flaky = status.flaky.iter().take(limit).map(|flaky| FlakyCell {
            run: RunLabel::of(frame, git_ref.history, flaky.run),
            trend: frame.cell(&flaky.cell.id, &git_ref.id),
            commits: counted(flaky.commits, "commit"),
            latest: label(flaky.at),
        });
        Self {
            name: git_ref.name.clone(),
            href,
            is_red: status.failing.iter().any(|line| line.run.verdict.is_red()),
            badges: summary(status),
            newest: newest.map(label),
            failing: failing.collect(),
            more: status.failing.len().saturating_sub(limit) + status.flaky.len().saturating_sub(limit),
            flaky: flaky.collect(),
        }
    }
}
