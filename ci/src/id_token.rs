//! Decides which jobs of a driver may ask GitHub for an ID token, by which they sign in to the team's server.
//!
//! The permission belongs to a whole job, and lets any of its steps get a token for any service. So a job that keeps
//! its own steps must neither be given it, nor inherit it from a caller.

use std::sync::Arc;

use repro_core::SourceFile;
use repro_workflow::{Job, JobBody, Workflow};
use serde_json::{Map, Value as Json, json};

use super::{IdToken, JobMode, Original, Others};

/// What `read-all` grants.
const READABLE: [&str; 11] = [
    "actions",
    "attestations",
    "checks",
    "contents",
    "deployments",
    "discussions",
    "issues",
    "packages",
    "pages",
    "pull-requests",
    "statuses",
];

fn is_reusable(model: &Workflow) -> bool {
    model.trigger("workflow_call").is_some()
}

impl Original<'_> {
    /// Whether the job's own `repro ci run` signs in with an ID token.
    pub(super) fn signs_in(&self, way: &JobMode, others: &Others) -> bool {
        self.is_allowed(way) && (!is_reusable(self.model) || self.may_be_granted(others))
    }

    fn is_allowed(&self, way: &JobMode) -> bool {
        match way {
            JobMode::Sandboxed => self.settings.id_token != IdToken::None,
            JobMode::Mixed => self.settings.id_token == IdToken::Mixed,
            JobMode::Native(_) | JobMode::Call(_) => false,
        }
    }

    /// Whether the callers of this reusable workflow grant it the permission. Its driver and theirs must agree on that,
    /// since GitHub refuses a called job that asks for more than its caller has.
    fn may_be_granted(&self, others: &Others) -> bool {
        let calls_this = |job: &Job| matches!(&job.body, JobBody::Call(call) if call.uses.value.ends_with(&self.file.path));
        let mut all = self.survey.all.iter().filter_map(|file| file.workflow.as_ref());
        let is_nested = all.any(|other| is_reusable(other) && other.jobs.iter().any(calls_this));
        let allowed =
            self.model.jobs.iter().map(|job| (job, self.is_allowed(&self.way_of(job, others.has_driver))));
        let (signing, other): (Vec<_>, Vec<_>) = allowed.partition(|(_, is_allowed)| *is_allowed);
        let inherits = |job: &Job| job.permissions.is_none() && self.model.permissions.is_none();
        !is_nested && !signing.is_empty() && !other.iter().any(|(job, _)| inherits(job))
    }

    /// Whether the driver of the workflow at `path` needs the permission from this caller.
    fn grants_to(&self, path: &str, others: &Others) -> bool {
        let needs_it = |file: &Arc<SourceFile>| {
            let settings = (others.settings_of)(path)?;
            let called =
                Original { survey: self.survey, file, model: file.workflow.as_ref()?, settings: &settings };
            Some(called.may_be_granted(others))
        };
        self.survey.all.iter().find(|file| file.path == path).and_then(needs_it) == Some(true)
    }

    /// Adds the permission to a job that needs it. `of_workflow` is the workflow's own `permissions`.
    pub(super) fn permit(
        &self,
        keys: &mut Map<String, Json>,
        of_workflow: Option<&Json>,
        way: &JobMode,
        others: &Others,
    ) {
        let is_needed = match way {
            JobMode::Call(path) => self.grants_to(path, others),
            _ => self.signs_in(way, others),
        };
        if !is_needed {
            return;
        }
        // A job's `permissions` replace all others, so those that it had are written out beside the new one.
        let mut permissions = match keys.get("permissions").or(of_workflow) {
            Some(Json::Object(own)) => Json::Object(own.clone()),
            Some(all) if all == "read-all" => READABLE.into_iter().map(|name| (name, "read")).collect(),
            // `write-all` includes it.
            Some(_) => return,
            // A workflow that is only ever called has its caller's.
            None if is_reusable(self.model) && self.model.triggers.len() == 1 => return,
            None if is_reusable(self.model) => json!({"contents": "read"}),
            // These are the defaults of a new repository.
            None => json!({"contents": "read", "packages": "read"}),
        };
        permissions["id-token"] = json!("write");
        match keys.get_mut("permissions") {
            Some(own) => *own = permissions,
            None => _ = keys.shift_insert(keys.len().min(1), "permissions".into(), permissions),
        }
    }
}
