//! A commit's page: all of its runs on one ref.

use std::cmp::Reverse;

use askama::Template;
use axum::extract::{Path, Query};
use axum::http::Uri;
use axum::response::Html;
use serde::Deserialize;

use super::frame::{Frame, render};
use super::refs::{self, VisibleRef};
use super::widgets::{Badge, CommitLabel, Pager, RunLabel};
use crate::history::{CommitRuns, RunRow, Standing};
use crate::http::Caller;
use crate::{Error, Result};

const RUNS: usize = 300;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Choice {
    #[serde(rename = "ref")]
    git_ref: String,
    page: usize,
}

#[derive(Template)]
#[template(path = "commit.html")]
struct Page<'a> {
    frame: &'a Frame,
    label: CommitLabel,
    sha: &'a str,
    ref_name: &'a str,
    ref_href: String,
    badges: Vec<Badge>,
    /// Each heading, with its runs and the addresses of their cells' trends.
    sections: Vec<(&'static str, Vec<(RunLabel, String)>)>,
    pager: Pager,
}

const HEADINGS: [&str; 3] = ["Results", "Other attempts", "Runs that do not speak for this commit"];

pub async fn page(
    caller: Caller,
    uri: Uri,
    Path((_, sha)): Path<(String, String)>,
    Query(choice): Query<Choice>,
) -> Result<Html<String>> {
    let page = move |caller: Caller| {
        let frame = &Frame::of(&caller, &uri, "status")?;
        let history = caller.project.history();
        let all = refs::visible(&history, &caller.token);
        let searched = match choice.git_ref.as_str() {
            "" => &all[..],
            given => std::slice::from_ref(refs::require(&all, given)?),
        };
        let found = searched.iter().find_map(|git_ref| Some((git_ref, find(git_ref, &sha)?)));
        let (git_ref, at) =
            found.ok_or_else(|| Error::NotFound(format!("no one commit `{sha}` has runs here")))?;

        let results = at.results();
        let heading = |run: &RunRow| match results.binary_search_by_key(&run.cell, |result| result.cell) {
            _ if run.standing != Standing::Counts => 2,
            Ok(position) if results[position].root == run.root => 0,
            _ => 1,
        };
        let cell = |run: &RunRow| &git_ref.history.cells[run.cell].id;
        let mut runs: Vec<&RunRow> = at.runs.iter().collect();
        runs.sort_by_key(|run| (heading(run), !run.verdict.has_failed(), cell(run), Reverse(run.started)));
        let link = |page: &str| format!("{}&page={page}", frame.commit(&at.sha, &git_ref.id));
        let (runs, pager) = Pager::of(&runs, "Runs", RUNS, choice.page, link);
        let row =
            |run: &&RunRow| (RunLabel::of(frame, git_ref.history, run), frame.cell(cell(run), &git_ref.id));
        let sections = runs.chunk_by(|one, other| heading(one) == heading(other));
        render(&Page {
            frame,
            label: CommitLabel::of(frame, at, &git_ref.id),
            sha: &at.sha,
            ref_name: &git_ref.name,
            ref_href: frame.link("", &[("ref", &git_ref.id)]),
            badges: Badge::counts(results.iter().map(|run| run.verdict)),
            sections: sections
                .map(|runs| (HEADINGS[heading(runs[0])], runs.iter().map(row).collect()))
                .collect(),
            pager,
        })
    };
    caller.synced(page).await
}

/// Finds a commit by its hash, or by a start of it that no other has.
fn find<'a>(git_ref: &VisibleRef<'a>, sha: &str) -> Option<&'a CommitRuns> {
    let mut alike = git_ref.history.commits().filter(|at| at.sha.starts_with(sha));
    git_ref.history.commit(sha).or_else(|| alike.next().filter(|_| alike.next().is_none()))
}
