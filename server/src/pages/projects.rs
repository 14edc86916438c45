//! The list of projects.

use std::sync::Arc;

use askama::Template;
use axum::Extension;
use axum::extract::State;
use axum::http::Uri;
use axum::response::Html;
use repro_cache::size;

use super::frame::{Frame, render};
use super::refs;
use super::status::summary;
use super::widgets::Badge;
use crate::http::blocking;
use crate::{Result, Server, Token};

#[derive(Template)]
#[template(path = "projects.html")]
struct Page {
    frame: Frame,
    projects: Vec<Row>,
}

struct Row {
    name: String,
    key: String,
    size: String,
    /// The default branch, and how its cells stand.
    branch: String,
    badges: Vec<Badge>,
}

pub async fn page(
    State(server): State<Arc<Server>>,
    Extension(token): Extension<Arc<Token>>,
    uri: Uri,
) -> Result<Html<String>> {
    let page = move || {
        let mut projects = Vec::new();
        for project in server.all_projects()?.iter().filter(|project| token.covers(&project.key)) {
            project.sync()?;
            let Some(name) = project.name()? else { continue };
            let size = size(project.bytes());
            let mut row =
                Row { name, key: project.key.clone(), size, branch: String::new(), badges: Vec::new() };
            // Until the old runs are read, the history may lack the very ones that are red.
            if project.read_old_runs()? == 0
                && let Some(default) = refs::visible(&project.history(), &token).first()
            {
                let history = default.history;
                row.badges =
                    summary(&history.status(&history.newest_first(), &vec![true; history.cells.len()]));
                row.branch.clone_from(&default.name);
            }
            projects.push(row);
        }
        projects.sort_by(|one, other| one.name.cmp(&other.name));
        render(&Page { frame: Frame::outside(&uri), projects })
    };
    blocking(page).await
}
