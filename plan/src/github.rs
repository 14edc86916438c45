//! The `github`, `job` and `runner` contexts, and the variables that mirror them.

use repro_builtins::repository_of;
use repro_core::{EVENT_PATH, HOME, TEMP};
use repro_envs::{Pins, defaults};
use repro_git::short_ref;
use repro_workflow::expr::Context;
use repro_workflow::{ActionRef, Arch, Object, Step, StepBody, Value};
use serde_json::json;

use crate::trigger::{ACTOR, Trigger};
use crate::{PlannedCell, fetch};

/// The value of every numeric id of a user or a repository, since the real ones are not known offline.
const ID: &str = "1";
/// The properties of the `github` context that no variable mirrors.
const NOT_EXPORTED: [&str; 4] = ["action_status", "repositoryUrl", "secret_source", "token"];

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
        ("actor_id", ID),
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
        ("repository_id", ID),
        ("repository_owner", owner),
        ("repository_owner_id", ID),
        ("repositoryUrl", &format!("{}/{repository}.git", defaults::GITHUB.replace("https:", "git:"))),
        ("retention_days", "90"),
        ("run_attempt", "1"),
        ("secret_source", "Actions"),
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

fn property(context: &Context, name: &str) -> String {
    context.values.get("github").map(|github| github.get(name).text().into()).unwrap_or_default()
}

/// The `runner` context of a run whose record has format 1.
pub fn runner_context_of_format_1() -> Object {
    Object::from_iter([
        ("arch", Arch::HOST.name()),
        ("environment", "github-hosted"),
        ("name", "repro"),
        ("os", "Linux"),
        ("temp", TEMP),
        ("tool_cache", "/opt/hostedtoolcache"),
    ])
}

/// The `runner` context of a cell with this `github` context and these `runs-on` labels.
pub fn runner_context(context: &Context, labels: &[String]) -> Object {
    let mut runner = runner_context_of_format_1();
    runner.set("workspace", property(context, "workspace").rsplit_once('/').unwrap_or_default().0);
    if labels.iter().any(|label| label.eq_ignore_ascii_case("self-hosted")) {
        runner.set("environment", "self-hosted");
    }
    runner
}

/// The part of the `job` context that names the job's own file. In a called workflow, `github` names the caller's.
pub fn job_context(pins: &Pins, cell: &PlannedCell, context: &Context) -> Value {
    let path = cell.file().path.as_str();
    let Some((repository, git_ref)) = cell.workflow.home() else {
        let repository = property(context, "repository");
        return json!({
            "workflow_ref": format!("{repository}/{path}@{}", property(context, "ref")),
            "workflow_sha": property(context, "workflow_sha"),
            "workflow_repository": repository,
            "workflow_file_path": path,
        })
        .into();
    };
    let pin = pins.action(&fetch::name_of(repository, git_ref));
    let file = path
        .strip_prefix(&format!("{repository}/"))
        .and_then(|rest| rest.strip_suffix(&format!("@{git_ref}")));
    json!({
        "workflow_ref": path,
        "workflow_sha": pin.map(|pin| pin.commit),
        "workflow_repository": repository,
        "workflow_file_path": file,
    })
    .into()
}

/// `github.action` for each of a job's steps: its id, or a name such as `__run_2` or `__actions_checkout`.
pub fn action_names(steps: &[Step]) -> Vec<String> {
    let mut names: Vec<String> = Vec::new();
    for step in steps {
        let source = match &step.body {
            StepBody::Uses { action, .. } => match &action.value {
                ActionRef::Remote { name, .. } => repository_of(name),
                ActionRef::Docker(image) => image.clone(),
                ActionRef::Local(_) => "self".into(),
            },
            _ => "run".into(),
        };
        let stem = format!("__{}", source.replace(|it: char| !it.is_ascii_alphanumeric() && it != '-', "_"));
        let numbered = (2..).map(|count| format!("{stem}_{count}"));
        let unused = || std::iter::once(stem.clone()).chain(numbered).find(|name| !names.contains(name));
        let name = step.id.clone().or_else(unused).unwrap_or_default();
        names.push(name);
    }
    names
}

/// Returns a variable `PREFIX_NAME` for each scalar property of a context that GitHub exports.
pub fn variables(prefix: &str, context: &Value) -> Vec<(String, String)> {
    let Value::Object(properties) = context else { return Vec::new() };
    let exported =
        properties.iter().filter(|(name, value)| value.is_scalar() && !NOT_EXPORTED.contains(name));
    exported.map(|(name, value)| (format!("{prefix}_{}", name.to_uppercase()), value.text().into())).collect()
}
