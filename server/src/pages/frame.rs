//! What surrounds every page, and the links between pages.

use askama::Template;
use axum::http::Uri;
use axum::response::Html;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::http::{Caller, root_from};
use crate::{Error, Result};

#[derive(Default)]
pub struct Frame {
    /// The relative address of the server's root, with a slash at its end.
    pub root: String,
    /// The project's name. It is empty on a page of no project.
    pub project: String,
    /// The relative address of the project's page.
    pub home: String,
    /// The tab that the page belongs to.
    pub tab: &'static str,
    /// How many old runs the history still lacks.
    pub unread_runs: usize,
}

impl Frame {
    pub fn outside(uri: &Uri) -> Self {
        Self { root: root_from(uri), ..Self::default() }
    }

    /// Call it after a sync.
    pub fn of(caller: &Caller, uri: &Uri, tab: &'static str) -> Result<Self> {
        let empty = || Error::NotFound("nothing has been pushed to this project".into());
        let root = root_from(uri);
        Ok(Self {
            project: caller.project.name()?.ok_or_else(empty)?,
            home: format!("{root}projects/{}", caller.project.key),
            root,
            tab,
            unread_runs: caller.project.read_old_runs()?,
        })
    }

    /// Returns the address of one of the project's pages. Parameters with empty values are left out.
    pub fn link(&self, path: &str, parameters: &[(&str, &str)]) -> String {
        let mut query = url::form_urlencoded::Serializer::new(String::new());
        let query = query.extend_pairs(parameters.iter().filter(|(_, value)| !value.is_empty())).finish();
        format!("{}{path}{}{query}", self.home, if query.is_empty() { "" } else { "?" })
    }

    pub fn run(&self, name: &str) -> String {
        format!("{}/runs/{name}", self.home)
    }

    pub fn commit(&self, sha: &str, git_ref: &str) -> String {
        self.link(&format!("/commits/{}", utf8_percent_encode(sha, NON_ALPHANUMERIC)), &[("ref", git_ref)])
    }

    pub fn cell(&self, cell: &str, git_ref: &str) -> String {
        self.link("/cell", &[("ref", git_ref), ("id", cell)])
    }
}

pub fn render(page: &impl Template) -> Result<Html<String>> {
    Ok(Html(page.render().map_err(std::io::Error::other)?))
}
