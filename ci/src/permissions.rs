//! Adds the permissions that a driver's own steps need: to check out, and to ask GitHub for an ID token, by which they
//! sign in to the team's server.
//!
//! The second belongs to a whole job, and lets any of its steps get a token for any service. So a job that keeps
//! its own steps must neither be given it, nor inherit it from a caller.

use repro_core::SourceFile;
use repro_workflow::{Job, JobBody, Workflow, read_document};
use serde_json::{Map, Value as Json, json};

use super::native::FoundStep;
use super::settings::CHECKOUT;
use super::{IdToken, JobMode, Original, Others};

/// What `read-all` and `write-all` cover.
const SCOPES: [&str; 11] = [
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

/// Returns a value of `permissions` as a mapping.
fn spelt_out(permissions: &Json) -> Json {
    match permissions.as_str().and_then(|all| all.strip_suffix("-all")) {
        Some(level) => SCOPES.into_iter().map(|name| (name, level)).collect(),
        None => permissions.as_object().cloned().unwrap_or_default().into(),
    }
}

/// Returns the permissions that a new repository gives a job that names none. If the job calls a workflow, they are
/// widened to what that one asks for, which the repository's defaults must have allowed.
fn defaults(called: Option<&SourceFile>) -> Json {
    let mut permissions = json!({"contents": "read", "packages": "read"});
    let document = called.and_then(|file| read_document(&file.source).ok()).unwrap_or_default();
    for part in document["jobs"].as_object().into_iter().flat_map(Map::values).chain([&document]) {
        for (name, level) in spelt_out(&part["permissions"]).as_object().into_iter().flatten() {
            if level == "write" || permissions[name].is_null() {
                permissions[name] = level.clone();
            }
        }
    }
    permissions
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

    /// Returns the workflow at `path`, if its driver needs the permission from this caller.
    fn called_with_grant(&self, path: &str, others: &Others) -> Option<&SourceFile> {
        let file = self.survey.all.iter().find(|file| file.path == path)?;
        let settings = (others.settings_of)(path)?;
        let called =
            Original { survey: self.survey, file, model: file.workflow.as_ref()?, settings: &settings };
        called.may_be_granted(others).then_some(file)
    }

    /// Adds the permission to a job that needs it. `of_workflow` is the workflow's own `permissions`.
    pub(super) fn permit(
        &self,
        keys: &mut Map<String, Json>,
        of_workflow: Option<&Json>,
        way: &JobMode,
        others: &Others,
    ) {
        let called = if let JobMode::Call(path) = way { self.called_with_grant(path, others) } else { None };
        if called.is_none() && !self.signs_in(way, others) {
            return;
        }
        // A job's `permissions` replace all others, so those that it had are written out beside the new one.
        let mut permissions = match keys.get("permissions").or(of_workflow) {
            Some(own) => spelt_out(own),
            // A workflow that is only ever called has its caller's.
            None if is_reusable(self.model) && self.model.triggers.len() == 1 => return,
            None if is_reusable(self.model) => json!({"contents": "read"}),
            None => defaults(called),
        };
        permissions["id-token"] = json!("write");
        set_permissions(keys, permissions);
    }

    /// Lets the driver's checkout read a private repository. A caller needs that too, since it can only pass on what it has.
    pub(super) fn permit_checkout(
        &self,
        job: &Job,
        keys: &mut Map<String, Json>,
        of_workflow: Option<&Json>,
        way: &JobMode,
    ) {
        let Some(mut permissions) = keys.get("permissions").or(of_workflow).map(spelt_out) else { return };
        // A job that always checks out with GitHub's token would fail without the permission, and still must.
        let checks_out = |found: &FoundStep| {
            found.action() == CHECKOUT
                && !found.is_nested
                && found.step.condition.written().is_none()
                && ["repository", "token", "ssh-key"].iter().all(|name| found.input(name).is_none())
        };
        let is_needed = match &job.body {
            _ if matches!(way, JobMode::Native(_)) => false,
            JobBody::Steps(body) => !self.steps_in(body).iter().any(checks_out),
            JobBody::Call(_) => true,
        };
        if is_needed && permissions.get("contents").is_none_or(|level| level == "none") {
            permissions["contents"] = json!("read");
            set_permissions(keys, permissions);
        }
    }
}

fn set_permissions(keys: &mut Map<String, Json>, permissions: Json) {
    match keys.get_mut("permissions") {
        Some(own) => *own = permissions,
        None => _ = keys.shift_insert(keys.len().min(1), "permissions".into(), permissions),
    }
}
