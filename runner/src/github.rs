//! The `github` and `runner` contexts, and the variables that mirror them.

use repro_envs::defaults;
use repro_workflow::{Arch, Object, Value};
use serde_json::json;

use crate::trigger::Trigger;

pub const ACTOR: &str = "repro";
pub const HOME: &str = "/home/runner";
/// In a container. It leads to [`HOME`].
pub const CONTAINER_HOME: &str = "/github/home";
pub const TEMP: &str = "/home/runner/work/_temp";
pub const EVENT_PATH: &str = "/home/runner/work/_temp/_github_workflow/event.json";

/// The branch, tag or `N/merge` of a full ref.
pub fn short_ref(git_ref: &str) -> &str {
    git_ref.splitn(3, '/').nth(2).unwrap_or(git_ref)
}

/// The part of the `github` context that all of a workflow's jobs share.
pub fn context(
    trigger: &Trigger,
    repository: &str,
    sha: &str,
    workflow_path: &str,
    workflow_name: &str,
) -> Object {
    let (owner, name) = repository.split_once('/').unwrap_or_default();
    let git_ref = trigger.git_ref.as_str();
    let texts = [
        ("actor", ACTOR),
        ("api_url", defaults::GITHUB_API),
        ("base_ref", trigger.pull_request("base/ref")),
        ("event_name", &trigger.name),
        ("event_path", EVENT_PATH),
        ("graphql_url", &format!("{}/graphql", defaults::GITHUB_API)),
        ("head_ref", trigger.pull_request("head/ref")),
        ("ref", git_ref),
        ("ref_name", short_ref(git_ref)),
        ("ref_type", if git_ref.starts_with("refs/tags/") { "tag" } else { "branch" }),
        ("repository", repository),
        ("repository_owner", owner),
        ("retention_days", "90"),
        ("run_attempt", "1"),
        ("server_url", defaults::GITHUB),
        ("sha", sha),
        ("triggering_actor", ACTOR),
        ("workflow", workflow_name),
        ("workflow_ref", &format!("{repository}/{workflow_path}@{git_ref}")),
        ("workflow_sha", sha),
        ("workspace", &format!("{HOME}/work/{name}/{name}")),
    ];
    let others = [("event", trigger.payload.clone().into()), ("ref_protected", false.into())];
    texts.into_iter().map(|(name, text)| (name, Value::from(text))).chain(others).collect()
}

pub fn runner_context(debug: bool) -> Value {
    let mut runner = json!({
        "arch": Arch::HOST.name(), "environment": "github-hosted", "name": "repro", "os": "Linux", "temp": TEMP,
        "tool_cache": "/opt/hostedtoolcache",
    });
    if debug {
        runner["debug"] = json!("1");
    }
    runner.into()
}

/// `PREFIX_NAME` for each scalar property of a context, but for the token.
pub fn variables(prefix: &str, context: &Value) -> Vec<(String, String)> {
    let Value::Object(properties) = context else { return Vec::new() };
    let exported = properties.iter().filter(|(name, value)| value.is_scalar() && *name != "token");
    exported.map(|(name, value)| (format!("{prefix}_{}", name.to_uppercase()), value.text().into())).collect()
}
