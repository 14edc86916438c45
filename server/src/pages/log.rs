//! The page of a step's log. It shows a window of lines, and searches all of them.

use askama::Template;
use axum::extract::{Path, Query};
use axum::http::Uri;
use axum::response::Html;
use repro_cache::size;
use repro_model::{RunRecord, StepRecord};
use serde::Deserialize;

use super::frame::{Frame, render};
use super::log_lines::Lines;
use super::widgets::Badge;
use crate::facts::Verdict;
use crate::http::Caller;
use crate::project::StepLog;
use crate::step_log::Hit;
use crate::{Error, Result};

const WINDOW: u64 = 1000;
/// How many lines are shown before the one that a link names.
const LINES_BEFORE: u64 = 200;
const HITS: usize = 200;
const MAX_SEARCH_BYTES: usize = 200;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Position {
    /// The line to open at. It is text, since a form may send it empty.
    line: String,
    /// The line at which the window, or the search, starts.
    from: Option<u64>,
    q: String,
}

#[derive(Template)]
#[template(path = "log.html")]
struct Page<'a> {
    frame: &'a Frame,
    run: &'a RunRecord,
    run_href: String,
    step: &'a StepRecord,
    badge: Badge,
    /// The addresses of this page, and of the log's bytes.
    href: String,
    raw: String,
    wanted: &'a str,
    total: u64,
    size: String,
    view: View,
}

#[derive(Default)]
struct View {
    /// Says which part of the log is shown.
    caption: String,
    /// The words and the query of each link to another part.
    moves: Vec<(&'static str, String)>,
    lines: Option<Lines>,
    hits: Vec<Hit>,
}

pub async fn page(
    caller: Caller,
    uri: Uri,
    Path((_, id, position)): Path<(String, String, usize)>,
    Query(asked): Query<Position>,
) -> Result<Html<String>> {
    if asked.q.len() > MAX_SEARCH_BYTES {
        return Err(Error::invalid(format!("a search has at most {MAX_SEARCH_BYTES} bytes")));
    }
    let page = move |caller: Caller| {
        caller.project.sync()?;
        let frame = &Frame::of(&caller, &uri, "status")?;
        let (_, root) = caller.run(&id)?;
        let papers = caller.project.tree(root.tree)?;
        let (run, _) = caller.project.record(&papers)?;
        let step =
            run.steps.get(position).ok_or_else(|| Error::NotFound("the run has no such step".into()))?;
        let verdict = Verdict::of_step(&run, position);
        let run_href = frame.run(&root.name);
        let href = format!("{run_href}/steps/{position}");
        let log = caller.project.step_log(&papers, position)?.filter(|log| log.outline.lines > 0);
        let view = match &log {
            None => View { caption: "The step printed nothing.".into(), ..View::default() },
            Some(log) if asked.q.is_empty() => window(log, &asked, step, verdict, &href)?,
            Some(log) => search(log, &asked)?,
        };
        render(&Page {
            frame,
            run: &run,
            step,
            badge: Badge::of(verdict),
            raw: format!("{run_href}/logs/{position}"),
            run_href,
            href,
            wanted: &asked.q,
            total: log.as_ref().map_or(0, |log| log.outline.lines),
            size: size(log.as_ref().map_or(0, |log| log.bytes)),
            view,
        })
    };
    caller.heavy(page).await
}

fn window(log: &StepLog, asked: &Position, step: &StepRecord, verdict: Verdict, href: &str) -> Result<View> {
    let total = log.outline.lines;
    let errors = &log.outline.errors;
    let named = Some(asked.line.trim()).filter(|line| !line.is_empty()).map(str::parse::<u64>).transpose();
    let named = named.map_err(|_| Error::invalid("`line` is not a number"))?;
    // Unless a link says otherwise, a step that did not pass opens at its first error, or else at its end.
    let usual = (verdict != Verdict::Passed && asked.from.is_none())
        .then(|| errors.first().copied().unwrap_or(total));
    let focus = named.or(usual).map(|line| line.clamp(1, total));
    let around = |line: u64| if total <= WINDOW { 1 } else { line.saturating_sub(LINES_BEFORE) };
    let first = focus.map(around).or(asked.from).unwrap_or(1).clamp(1, total);
    let lines = log.lines(first..=first + WINDOW - 1)?;
    // Very long lines may fill the window before it reaches the line that it is for.
    let (first, lines) = match focus {
        Some(focus) if lines.last().is_some_and(|last| last.number < focus) => {
            (focus, log.lines(focus..=focus + WINDOW - 1)?)
        }
        _ => (first, lines),
    };
    let last = lines.last().map_or(first, |line| line.number);

    let at = |line: &u64| format!("?line={line}#L{line}");
    let from = |line: u64| format!("?from={line}");
    let moves = [
        ("Start", (first > 1).then(|| from(1))),
        ("Earlier", (first > 1).then(|| from(first.saturating_sub(WINDOW).max(1)))),
        ("Later", (last < total).then(|| from(last + 1))),
        ("End", (last < total).then(|| at(&total))),
        ("First error", errors.first().map(at)),
        ("Next error", errors.iter().skip(1).find(|line| **line > focus.unwrap_or(first)).map(at)),
    ];
    let lines = Lines::of(href.into(), lines, &step.groups, errors, focus.unwrap_or(0));
    Ok(View {
        caption: format!("Lines {first}–{last} of {total}"),
        moves: moves.into_iter().filter_map(|(words, query)| Some((words, query?))).collect(),
        lines: Some(lines.scrolling()),
        hits: Vec::new(),
    })
}

fn search(log: &StepLog, asked: &Position) -> Result<View> {
    let from = asked.from.unwrap_or(1);
    let mut hits = log.search(from, &asked.q, HITS + 1)?;
    let next = hits.get(HITS).map(|hit| {
        let mut query = url::form_urlencoded::Serializer::new(String::new());
        format!("?{}", query.append_pair("q", &asked.q).append_pair("from", &hit.line.to_string()).finish())
    });
    hits.truncate(HITS);
    let start = if from > 1 { format!(" from line {from} on") } else { String::new() };
    let caption = match (hits.len(), &next) {
        (0, _) => format!("No line matches{start}"),
        (1, _) => format!("1 line matches{start}"),
        (count, None) => format!("{count} lines match{start}"),
        (count, Some(_)) => format!("The first {count} lines that match{start}"),
    };
    let moves =
        next.map(|query| ("More matches", query)).into_iter().chain([("Back to the log", String::new())]);
    Ok(View { caption, moves: moves.collect(), lines: None, hits })
}
