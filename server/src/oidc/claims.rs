//! Decides what a job may write, from the signed claims of its ID token.

use jiff::Timestamp;
use repro_cache::remote::wire::Access;
use serde::Deserialize;

use super::trust::{Provider, Trust};
use crate::Token;

/// At these events GitHub runs the code of the ref that the token names. At the others, such as `pull_request_target`,
/// `workflow_run` and `issue_comment`, the ref is the default branch's while the job may run a fork's code.
const GITHUB_EVENTS: [&str; 6] =
    ["push", "merge_group", "schedule", "workflow_dispatch", "release", "create"];
/// These name a pull request's own ref, except that a merged one has its base's.
const PULL_REQUEST_EVENTS: [&str; 3] = ["pull_request", "pull_request_review", "pull_request_review_comment"];
/// A merge request's pipeline names its source branch, but may run a merge with other code, or a fork's branch of that
/// name. A child pipeline may belong to such a one.
const GITLAB_SOURCES: [&str; 4] = ["push", "schedule", "web", "api"];

#[derive(Deserialize)]
pub struct Claims {
    #[serde(rename = "ref")]
    git_ref: Option<String>,
    // GitHub has the next three.
    repository_id: Option<String>,
    event_name: Option<String>,
    run_id: Option<String>,
    // GitLab has the rest.
    project_id: Option<String>,
    /// The project in which the job runs. For a fork's merge request, `project_id` is the fork.
    job_project_id: Option<String>,
    pipeline_source: Option<String>,
    pipeline_id: Option<String>,
    ref_type: Option<String>,
}

impl Claims {
    /// Names can be taken over after a rename, so only the repository's id is compared.
    pub fn is_of(&self, trust: &Trust) -> bool {
        let wanted = Some(&trust.repository_id);
        match trust.provider {
            Provider::GitHub => self.repository_id.as_ref() == wanted,
            Provider::GitLab => {
                self.project_id.as_ref() == wanted && self.job_project_id.as_ref().or(wanted) == wanted
            }
        }
    }

    /// Returns the job's rights, or `None` if a claim is missing. An event that is not known to run its ref's own code
    /// gets no ref, so that what it writes is private to its workflow run or pipeline.
    pub fn token(&self, trust: &Trust) -> Option<Token> {
        let name = self.git_ref.as_deref()?;
        let (run, git_ref) = match trust.provider {
            Provider::GitHub => {
                let event = self.event_name.as_deref()?;
                let is_own = GITHUB_EVENTS.contains(&event)
                    || PULL_REQUEST_EVENTS.contains(&event) && name.starts_with("refs/pull/");
                (self.run_id.as_ref()?, is_own.then(|| name.to_owned()))
            }
            Provider::GitLab => {
                let folder = match self.ref_type.as_deref()? {
                    "branch" => "heads",
                    "tag" => "tags",
                    _ => return None,
                };
                let is_own = GITLAB_SOURCES.contains(&self.pipeline_source.as_deref()?);
                (self.pipeline_id.as_ref()?, is_own.then(|| format!("refs/{folder}/{name}")))
            }
        };
        Some(Token {
            id: format!("{}-{run}", trust.id),
            name: None,
            scope: Access::Write,
            project: Some(trust.project.clone()),
            refs: Vec::from_iter(git_ref),
            has_literal_refs: true,
            created: Timestamp::now(),
            expires: None,
        })
    }
}
