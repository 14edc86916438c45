//! A run's page.

use askama::Template;
use axum::extract::Path;
use axum::http::HeaderMap;
use axum::response::Html;
use repro_cache::Tree;
use repro_model::{Deviation, Difference, Outcome, RunRecord, Side, StepRecord, differences};

use super::{format_time, render, short_sha};
use crate::facts::{Root, Run, Tally};
use crate::http::Caller;
use crate::project::{Namespace, SEARCHED_RUNS};
use crate::{Error, Result};

/// The page shows at most this much of the end of each log.
const LOG_BYTES: usize = 64 << 10;
/// The logs share this limit equally, but the first failed step always gets [`LOG_BYTES`].
const ALL_LOG_BYTES: usize = 4 << 20;
const DIFFERENCES: usize = 50;

#[derive(Template)]
#[template(path = "run.html")]
struct Page<'a> {
    project: &'a str,
    key: &'a str,
    path: String,
    url: String,
    run: &'a RunRecord,
    result: &'static str,
    started: String,
    commit: String,
    why_unclean: Option<String>,
    steps: Vec<Step<'a>>,
    /// The last green run's id, and what differs from it.
    changes: Option<(String, Vec<String>)>,
}

struct Step<'a> {
    record: &'a StepRecord,
    seconds: f64,
    /// The end of the step's log, and whether that is the whole log.
    log: Option<(String, bool)>,
}

pub async fn page(
    caller: Caller,
    Path((_, id)): Path<(String, String)>,
    headers: HeaderMap,
) -> Result<Html<String>> {
    let page = move |caller: Caller| {
        caller.project.sync()?;
        let (root_id, root) = caller.run(&id)?;
        caller.project.count(Tally::default(), Some(root_id));
        let papers = caller.project.tree(root.tree)?;
        let (run, _) = caller.project.record(&papers)?;
        let mut steps = Vec::new();
        for (position, record) in run.steps.iter().enumerate() {
            let count = if Some(position) == run.first_failure() {
                LOG_BYTES
            } else {
                LOG_BYTES.min(ALL_LOG_BYTES / run.steps.len())
            };
            let end = |(digest, size)| {
                Result::<_>::Ok((plain_text(&caller.project.tail(digest, count)?), size <= count as u64))
            };
            let log = papers.object_at(&format!("logs/{position}")).map(end).transpose()?;
            steps.push(Step { record, seconds: record.duration_ms as f64 / 1000.0, log });
        }
        let failure_log =
            run.first_failure().and_then(|step| steps[step].log.as_ref()).map_or("", |(end, _)| end);
        let changes = since_green(&caller, &root, &run, &papers, failure_log)?;

        let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
        let is_secure = caller.server.tls.is_some() || header("x-forwarded-proto") == Some("https");
        let path = format!("/projects/{}/runs/{id}", caller.project.key);
        let url = format!(
            "http{}://{}{path}",
            if is_secure { "s" } else { "" },
            header("host").unwrap_or_default()
        );
        render(&Page {
            project: &root.project,
            key: &caller.project.key,
            path,
            url,
            run: &run,
            result: run.result.map_or("", Outcome::as_str),
            started: format_time(run.started),
            commit: short_sha(&run.sha),
            why_unclean: Deviation::describe_all(&caller.project.deviations(&run, &papers)?),
            steps,
            changes,
        })
    };
    caller.heavy(page).await
}

/// Returns a log's text without terminal escapes.
fn plain_text(log: &[u8]) -> String {
    strip_ansi_escapes::strip_str(String::from_utf8_lossy(log).replace('\t', "    "))
}

/// Compares a failed run with the cell's last clean, green run on its own ref, or else on the main branch.
/// Returns the green run's id, and the differences.
fn since_green(
    caller: &Caller,
    root: &Root,
    run: &RunRecord,
    papers: &Tree,
    failure_log: &str,
) -> Result<Option<(String, Vec<String>)>> {
    if run.result == Some(Outcome::Success) {
        return Ok(None);
    }
    let mains =
        ["refs/heads/main", "refs/heads/master"].into_iter().flat_map(|name| caller.token.scopes_of(name));
    let by_scope = [root.scope.clone()]
        .into_iter()
        .chain(mains)
        .map(|scope| caller.project.in_namespace(Namespace::of_runs(&scope, &run.cell), SEARCHED_RUNS));
    let is_green = |other: &Run| other.result == Outcome::Success && other.started < run.started;
    let others = by_scope.collect::<Result<Vec<_>>>()?.into_iter().flatten().map(|(_, other)| other);
    let mut greens = others.filter(|other| other.kind.run().is_some_and(is_green));
    let if_clean =
        |other: Root| caller.project.speaks_for_commit(&other).map(|speaks| speaks.then_some(other));
    let Some(green) = greens.find_map(|other| if_clean(other).transpose()).transpose()? else {
        return Ok(None);
    };

    let inputs = |papers: &Tree| {
        let inputs = caller.project.inputs(papers)?;
        let sources = inputs.sources.as_ref().map(|(tree, _)| caller.project.tree(*tree)).transpose()?;
        Result::<_>::Ok((inputs, sources.unwrap_or_default().source_facts()))
    };
    let compare = || {
        let earlier = caller.project.tree(green.tree)?;
        let (record, _) = caller.project.record(&earlier)?;
        let (old, old_files) = inputs(&earlier)?;
        let (new, new_files) = inputs(papers)?;
        let before = Side { record: &record, inputs: &old, files: old_files };
        let after = Side { record: run, inputs: &new, files: new_files };
        Result::<_>::Ok(differences(&before, &after, failure_log))
    };
    let lines = match compare() {
        Ok(all) => {
            let more = all.len().checked_sub(DIFFERENCES + 1).map(|more| format!("and {} more", more + 1));
            all.iter().take(DIFFERENCES).map(Difference::to_string).chain(more).collect()
        }
        Err(error @ (Error::TooLarge(_) | Error::Invalid(_))) => {
            vec![format!("Use `repro diff` for these runs: {error}")]
        }
        Err(error) => return Err(error),
    };
    Ok(Some((green.name, lines)))
}
