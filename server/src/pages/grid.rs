//! The list of projects, and a project's cells against its commits.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use askama::Template;
use axum::Extension;
use axum::extract::{Query, State};
use axum::response::Html;
use repro_cache::size;
use serde::Deserialize;

use super::chart::Chart;
use super::{format_time, render, short_sha};
use crate::facts::{Root, Run};
use crate::http::{Caller, blocking};
use crate::{Error, Result, Server, Token};

/// The grid is built from this many of the latest runs.
const RUNS: u32 = 3000;
/// The grid shows this many commits.
const COMMITS: usize = 12;

#[derive(Template)]
#[template(path = "projects.html")]
struct Projects {
    /// Holds each project's name, key and size.
    projects: Vec<[String; 3]>,
}

pub async fn projects(
    State(server): State<Arc<Server>>,
    Extension(token): Extension<Arc<Token>>,
) -> Result<Html<String>> {
    let page = move || {
        let mut projects = Vec::new();
        for project in server.all_projects()?.iter().filter(|project| token.covers(&project.key)) {
            project.sync()?;
            projects.extend(project.name()?.map(|name| [name, project.key.clone(), size(project.bytes())]));
        }
        projects.sort();
        render(&Projects { projects })
    };
    blocking(page).await
}

#[derive(Template)]
#[template(path = "project.html")]
struct Grid {
    name: String,
    refs: Vec<String>,
    chosen: String,
    /// Holds each commit's short hash, and the time of its latest run.
    commits: Vec<[String; 2]>,
    rows: Vec<Row>,
    chart: Chart,
    key: String,
}

struct Row {
    cell: String,
    title: String,
    /// Holds, for each commit, the id and result of the latest clean run.
    runs: Vec<Option<(String, &'static str)>>,
}

#[derive(Deserialize)]
pub struct Choice {
    #[serde(rename = "ref")]
    git_ref: Option<String>,
}

pub async fn project(caller: Caller, Query(choice): Query<Choice>) -> Result<Html<String>> {
    let page = |Caller { token, project, .. }| {
        let name = project
            .name()?
            .ok_or_else(|| Error::NotFound("nothing has been pushed to this project".into()))?;
        let mut by_ref = BTreeMap::<String, Vec<(Run, Root)>>::new();
        for (_, root) in project.latest_runs(RUNS)?.into_iter().filter(|(_, root)| token.reads(&root.scope)) {
            if let Some(run) = root.kind.run().filter(|run| !run.is_repeat).cloned() {
                let label = format!(
                    "{}{}",
                    root.scope.git_ref,
                    if root.scope.owner.is_some() { " (own)" } else { "" }
                );
                by_ref.entry(label).or_default().push((run, root));
            }
        }
        let usual =
            ["refs/heads/main", "refs/heads/master"].into_iter().find(|name| by_ref.contains_key(*name));
        let chosen =
            choice.git_ref.or(usual.map(String::from)).or(by_ref.keys().next().cloned()).unwrap_or_default();
        let refs = by_ref.keys().cloned().collect();
        let mut runs = by_ref.remove(&chosen).unwrap_or_default();
        runs.sort_by_key(|(run, _)| std::cmp::Reverse(run.started));

        let mut columns = HashMap::new();
        let mut commits = Vec::new();
        let mut rows = BTreeMap::new();
        for (Run { cell, title, sha, result, started, .. }, root) in runs {
            let has_room = commits.len() < COMMITS || columns.contains_key(&sha);
            if !has_room || !project.speaks_for_commit(&root)? {
                continue;
            }
            let column = *columns.entry(sha.clone()).or_insert_with(|| {
                commits.push([short_sha(&sha), format_time(started)]);
                commits.len() - 1
            });
            let row = rows.entry(cell.clone()).or_insert(Row { cell, title, runs: vec![None; COMMITS] });
            row.runs[column].get_or_insert((root.name, result.as_str()));
        }
        for row in rows.values_mut() {
            row.runs.truncate(commits.len());
        }
        let rows = rows.into_values().collect();
        let chart = Chart::of(&project.days());
        render(&Grid { name, refs, chosen, commits, rows, chart, key: project.key.clone() })
    };
    caller.synced(page).await
}
