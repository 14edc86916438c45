//! Which jobs of a driver may get an ID token.

use serde_json::{Value, json};

use super::init::{PINNED, document, lint};
use crate::support::Project;

const CALLER: &str = "
    on: push
    jobs:
      plain: {LINUX, steps: [run: make]}
      own: {LINUX, permissions: {issues: read}, steps: [run: make]}
      all: {LINUX, permissions: read-all, steps: [run: make]}
      mixed: {runs-on: '${{ matrix.os }}', strategy: {matrix: {os: [ubuntu-latest, macos-latest]}}, steps: [run: make]}
      mac: {runs-on: macos-latest, steps: [run: make]}
      safe: {uses: ./.github/workflows/safe.yml}
      leaky: {uses: ./.github/workflows/leaky.yml}";

/// Its job that keeps its steps has permissions of its own, and so inherits none.
const SAFE: &str = "
    on: workflow_call
    jobs:
      inherits: {LINUX, steps: [run: make]}
      own: {LINUX, permissions: {contents: read}, steps: [run: make]}
      mac: {runs-on: macos-latest, permissions: {contents: write}, steps: [run: make]}";

const LEAKY: &str = "
    on: workflow_call
    jobs:
      inner: {LINUX, permissions: {contents: read}, steps: [run: make]}
      mac: {runs-on: macos-latest, steps: [run: make]}";

fn project() -> Project {
    let project = Project::empty();
    for (name, text) in [("ci", CALLER), ("safe", SAFE), ("leaky", LEAKY)] {
        project
            .yaml(&format!(".github/workflows/{name}.yml"), &text.replace("LINUX", "runs-on: ubuntu-latest"));
    }
    project.git("remote add origin https://git.test/team/app");
    project
}

/// Returns the `permissions` of those jobs of a driver that have some.
fn permissions(project: &Project, name: &str) -> Value {
    let driver = document(project, &format!(".github/workflows/repro-{name}.yml"));
    let jobs = driver["jobs"].as_object().unwrap().iter();
    jobs.filter_map(|(id, job)| Some((id.clone(), job.get("permissions")?.clone()))).collect()
}

#[test]
fn only_jobs_whose_steps_all_run_under_repro_get_the_permission() {
    let project = project();
    let written = project.repro(&format!("ci init {PINNED} --remote https://repro.test")).code(0);
    written
        .says(
            "repro trust add --project git.test/team/app --repository-id ID --audience https://repro.test\n",
        )
        .says("could then get one too: mixed, inner.");
    let mut of_caller = permissions(&project, "ci");
    let all = of_caller.as_object_mut().unwrap().remove("all").unwrap();
    assert_eq!([&all["contents"], &all["issues"], &all["id-token"]], ["read", "read", "write"]);
    let expected = json!({
        "plain": {"contents": "read", "packages": "read", "id-token": "write"},
        "own": {"issues": "read", "id-token": "write", "contents": "read"},
        "safe": {"contents": "write", "packages": "read", "id-token": "write"},
    });
    assert_eq!(of_caller, expected);
    let expected = json!({"own": {"contents": "read", "id-token": "write"}, "mac": {"contents": "write"}});
    assert_eq!(permissions(&project, "safe"), expected);
    assert_eq!(permissions(&project, "leaky"), json!({"inner": {"contents": "read"}}));
    for name in ["ci.yml", "safe.yml"] {
        lint(&project, name);
        project.repro(&format!("ci init --check -W .github/workflows/{name}")).code(0);
    }

    project.repro("ci init --id-token mixed").code(0);
    assert_eq!(permissions(&project, "ci")["mixed"]["id-token"], "write");
    // The first release's drivers have neither the setting nor the permission, and do not gain them.
    project.repro("ci init --id-token none").code(0);
    assert!(!project.read(".github/workflows/repro-ci.yml").contains("id-token"));
    project.repro("ci init --check").code(0);
}
