//! The web pages. Templates escape all text, and the pages load nothing and run no script.
//!
//! A page may not read the storage while it holds the project's history, since a read may apply new facts.

mod caches;
mod cell;
mod changes;
mod chart;
mod commit;
mod downloads;
mod frame;
mod log;
mod log_lines;
mod markdown;
mod overview;
mod projects;
mod refs;
mod run;
mod series;
mod status;
mod trends;
mod widgets;

use askama::Template;
use axum::http::{StatusCode, Uri};
use axum::routing::get;

use self::frame::Frame;
use crate::http::Routes;

pub fn routes() -> Routes {
    Routes::new()
        .route("/", get(projects::page))
        .route("/projects/{key}", get(overview::page))
        .route("/projects/{key}/commits/{sha}", get(commit::page))
        .route("/projects/{key}/trends", get(trends::page))
        .route("/projects/{key}/cell", get(cell::page))
        .route("/projects/{key}/caches", get(caches::page))
        .route("/projects/{key}/caches/misses/{id}", get(caches::miss))
        .route("/projects/{key}/runs/{id}", get(run::page))
        .route("/projects/{key}/runs/{id}/steps/{step}", get(log::page))
        .route("/projects/{key}/runs/{id}/logs/{step}", get(downloads::log))
        .route("/projects/{key}/runs/{id}/artifacts/{name}", get(downloads::artifact))
}

#[derive(Template)]
#[template(path = "refusal.html")]
struct Refusal<'a> {
    frame: Frame,
    status: StatusCode,
    message: &'a str,
}

pub fn refusal(status: StatusCode, message: &str, uri: &Uri) -> String {
    Refusal { frame: Frame::outside(uri), status, message }.render().unwrap_or_default()
}
