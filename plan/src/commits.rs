//! Works out the commit to test at each event, once for all the workflows that have that event.

use std::cell::OnceCell;
use std::sync::Arc;

use repro_core::Result;
use repro_git::{Base, Push, Revision, Tested};
use serde_json::Value as Json;

use crate::event::EventOptions;

pub const PULL_REQUEST_TARGET: &str = "pull_request_target";

/// Whether GitHub tests a pull request's merge at this event.
pub fn tests_merge(event: &str) -> bool {
    ["pull_request", "pull_request_review", "pull_request_review_comment"].contains(&event)
}

pub struct Commits<'a> {
    pub options: &'a EventOptions,
    pub revision: &'a Revision,
    head: Arc<Tested>,
    merge: OnceCell<Arc<Tested>>,
    target: OnceCell<Arc<Tested>>,
    push: OnceCell<Push>,
}

impl<'a> Commits<'a> {
    pub fn new(options: &'a EventOptions, revision: &'a Revision) -> Self {
        Self {
            options,
            revision,
            head: Tested::head_of(revision).into(),
            merge: OnceCell::new(),
            target: OnceCell::new(),
            push: OnceCell::new(),
        }
    }

    pub fn tested_at(&self, event: &str) -> Result<Arc<Tested>> {
        // On GitHub, the runner has already checked out the event's commit.
        if self.options.real.is_some() || !tests_merge(event) && event != PULL_REQUEST_TARGET {
            return Ok(self.head.clone());
        }
        let merge = self.merge.get_or_init(|| Tested::merge_of(self.revision, self.base()).into());
        if tests_merge(event) {
            return Ok(merge.clone());
        }
        once(&self.target, || Ok(Tested::target_of(self.revision, merge)?.into())).cloned()
    }

    /// Returns what pushing to `git_ref` would do. The first answer is reused, since all workflows have the same ref.
    pub fn push(&self, git_ref: &str) -> Result<&Push> {
        once(&self.push, || Push::to(git_ref, self.revision))
    }

    fn base(&self) -> Base<'a> {
        let given =
            |field: &str| self.options.payload.get("pull_request")?["base"].get(field).and_then(Json::as_str);
        Base { branch: given("ref").unwrap_or(&self.revision.default_branch), sha: given("sha") }
    }
}

/// Stands in for `OnceCell::get_or_try_init`, which is not stable yet.
fn once<T>(cell: &OnceCell<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
}
