//! A project's page: what is red on each ref, and one ref's commits.

use std::cmp::Reverse;

use askama::Template;
use axum::extract::Query;
use axum::http::Uri;
use axum::response::Html;
use serde::Deserialize;

use super::frame::{Frame, render};
use super::refs::{self, VisibleRef};
use super::status::RefStatus;
use super::widgets::{Badge, CommitLabel, Pager, RunLabel, passes};
use crate::Result;
use crate::history::{CommitRuns, RefHistory, RunRow, Standing};
use crate::http::Caller;

const REFS: usize = 10;
/// While several refs are shown, each lists this many failing cells.
const CELLS_OF_REF: usize = 8;
const COMMITS: usize = 30;
/// A commit's row names this many failed cells.
const CELLS_OF_COMMIT: usize = 4;
const RUNS_APART: usize = 10;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filters {
    #[serde(rename = "ref")]
    git_ref: String,
    cell: String,
    /// A part of a commit's subject, author or hash.
    q: String,
    /// If it is not empty, only red commits are listed.
    red: String,
    /// The page of commits, of refs, and of the runs that stand apart.
    page: usize,
    refs: usize,
    apart: usize,
}

#[derive(Template)]
#[template(path = "project.html")]
struct Page<'a> {
    frame: &'a Frame,
    filters: &'a Filters,
    suggestions: Vec<String>,
    statuses: Vec<RefStatus>,
    refs_pager: Pager,
    listing: Option<Listing>,
}

/// The commits of one ref, and its runs that speak for none.
struct Listing {
    name: String,
    commits: Vec<CommitRow>,
    pager: Pager,
    apart: Vec<(RunLabel, CommitLabel)>,
    apart_pager: Pager,
}

struct CommitRow {
    label: CommitLabel,
    badges: Vec<Badge>,
    failed: Vec<RunLabel>,
    more_failed: usize,
}

impl Filters {
    /// Returns the address of this page with the same filters, and one more parameter.
    fn link(&self, frame: &Frame, name: &str, value: &str) -> String {
        let own = [("ref", &*self.git_ref), ("cell", &self.cell), ("q", &self.q), ("red", &self.red)];
        let kept = own.into_iter().filter(|(own, _)| *own != name);
        frame.link("", &Vec::from_iter(kept.chain([(name, value)])))
    }

    fn wanted_cells(&self, history: &RefHistory) -> Vec<bool> {
        history.cells.iter().map(|cell| passes(&self.cell, &[&cell.id, &cell.title])).collect()
    }

    fn wants_commit(&self, at: &CommitRuns) -> bool {
        let described =
            at.commit.as_ref().is_some_and(|commit| passes(&self.q, &[&commit.subject, &commit.author]));
        described || at.sha.starts_with(&self.q.trim().to_lowercase())
    }
}

pub async fn page(caller: Caller, uri: Uri, Query(filters): Query<Filters>) -> Result<Html<String>> {
    let page = move |caller: Caller| {
        let frame = &Frame::of(&caller, &uri, "status")?;
        let history = caller.project.history();
        let all = refs::visible(&history, &caller.token);
        let chosen = refs::choose(&all, &filters.git_ref)?;
        let commits = chosen.map(|chosen| chosen.history.newest_first()).unwrap_or_default();

        let is_narrowed = !filters.git_ref.trim().is_empty();
        let mut statuses = Vec::new();
        for git_ref in &all {
            let is_chosen = chosen.is_some_and(|chosen| chosen.id == git_ref.id);
            if is_narrowed && !is_chosen {
                continue;
            }
            let own = if is_chosen { commits.clone() } else { git_ref.history.newest_first() };
            let status = git_ref.history.status(&own, &filters.wanted_cells(git_ref.history));
            let is_red = status.failing.iter().any(|line| line.run.verdict.is_red());
            statuses.push(((!is_chosen, !is_red), git_ref, own.first().copied(), status));
        }
        statuses.sort_by_key(|(rank, ..)| *rank);
        let (statuses, refs_pager) =
            Pager::of(&statuses, "Refs", REFS, filters.refs, |page| filters.link(frame, "refs", page));
        let limit = if is_narrowed { usize::MAX } else { CELLS_OF_REF };
        let statuses = statuses.iter().map(|(_, git_ref, newest, status)| {
            RefStatus::of(frame, git_ref, *newest, status, limit, filters.link(frame, "ref", &git_ref.id))
        });
        render(&Page {
            frame,
            filters: &filters,
            suggestions: refs::suggestions(&all),
            statuses: statuses.collect(),
            refs_pager,
            listing: chosen.map(|chosen| listing(frame, &filters, chosen, commits)),
        })
    };
    caller.synced(page).await
}

fn listing(frame: &Frame, filters: &Filters, git_ref: &VisibleRef, mut commits: Vec<&CommitRuns>) -> Listing {
    let history = git_ref.history;
    let wanted = filters.wanted_cells(history);
    let is_listed = |at: &CommitRuns, run: &RunRow| {
        let is_red = || run.verdict.is_red() && at.result_of(run.cell).is_some_and(|it| it.root == run.root);
        wanted[run.cell] && (filters.red.is_empty() || is_red())
    };
    commits.retain(|at| filters.wants_commit(at) && at.counted().any(|run| is_listed(at, run)));
    let link = |page: &str| filters.link(frame, "page", page) + "#commits";
    let (commits, pager) = Pager::of(&commits, "Commits", COMMITS, filters.page, link);
    let row = |at: &&CommitRuns| {
        let mut results = at.results();
        results.retain(|run| wanted[run.cell]);
        let badges = Badge::counts(results.iter().map(|run| run.verdict));
        results.retain(|run| run.verdict.is_red());
        results.sort_by_key(|run| &history.cells[run.cell].id);
        CommitRow {
            label: CommitLabel::of(frame, at, &git_ref.id),
            badges,
            failed: results
                .iter()
                .take(CELLS_OF_COMMIT)
                .map(|run| RunLabel::of(frame, history, run))
                .collect(),
            more_failed: results.len().saturating_sub(CELLS_OF_COMMIT),
        }
    };

    let mut apart = Vec::new();
    for at in history.commits() {
        for run in &at.runs {
            if run.standing != Standing::Counts && wanted[run.cell] && filters.wants_commit(at) {
                apart.push((run, at));
            }
        }
    }
    apart.sort_by_key(|(run, _)| Reverse((run.started, run.root)));
    let link = |page: &str| filters.link(frame, "apart", page) + "#apart";
    let (apart, apart_pager) = Pager::of(&apart, "Runs", RUNS_APART, filters.apart, link);
    let apart = apart
        .iter()
        .map(|(run, at)| (RunLabel::of(frame, history, run), CommitLabel::of(frame, at, &git_ref.id)));
    Listing {
        name: git_ref.name.clone(),
        commits: commits.iter().map(row).collect(),
        pager,
        apart: apart.collect(),
        apart_pager,
    }
}
