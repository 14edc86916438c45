//! The web pages. Templates escape all text, and the pages load nothing and run no script.

mod chart;
mod downloads;
mod grid;
mod run;

use askama::Template;
use axum::response::Html;
use axum::routing::get;

use crate::Result;
use crate::http::Routes;

pub fn routes() -> Routes {
    Routes::new()
        .route("/", get(grid::projects))
        .route("/projects/{key}", get(grid::project))
        .route("/projects/{key}/runs/{id}", get(run::page))
        .route("/projects/{key}/runs/{id}/logs/{step}", get(downloads::log))
        .route("/projects/{key}/runs/{id}/artifacts/{name}", get(downloads::artifact))
}

fn render(page: &impl Template) -> Result<Html<String>> {
    Ok(Html(page.render().map_err(std::io::Error::other)?))
}

fn format_time(time: jiff::Timestamp) -> String {
    time.strftime("%Y-%m-%d %H:%M UTC").to_string()
}

fn short_sha(sha: &str) -> String {
    sha.chars().take(7).collect()
}
