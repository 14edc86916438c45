//! What `repro ci init` writes.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};

use crate::support::server::Server;
use crate::support::{Project, Run, WORKFLOW, indented, shared, tools};

const DRIVER: &str = ".github/workflows/repro-ci.yml";
pub const PINNED: &str = "--actions team/repro@v1 --binary-url https://files.test/repro --binary-sha256 \
    0123456789012345678901234567890123456789012345678901234567890123";

const VARIED: &str = r#"
    name: CI
    on: {push: {branches: [main]}, pull_request: null, schedule: [cron: '0 3 * * *']}
    permissions: {contents: read}
    concurrency: {group: "ci-${{ github.ref }}", cancel-in-progress: true}
    env: {SHARED: "${{ secrets.SHARED }}"}
    jobs:
      plan:
        runs-on: ubuntu-latest
        outputs: {matrix: "${{ steps.plan.outputs.matrix }}"}
        steps: [{id: plan, run: 'echo "matrix={}" >> "$GITHUB_OUTPUT"'}]
      test:
        name: Test ${{ matrix.word }}
        runs-on: [self-hosted, linux]
        needs: plan
        if: github.event_name != 'schedule'
        permissions: {contents: read, packages: read}
        environment: staging
        concurrency: test-${{ matrix.word }}
        continue-on-error: true
        timeout-minutes: 10
        strategy: {fail-fast: false, max-parallel: 2, matrix: "${{ fromJSON(needs.plan.outputs.matrix) }}"}
        steps: [{run: 'echo "${{ matrix.word }} $KEY"', env: {KEY: "${{ secrets.KEY }}"}}]
      mixed:
        runs-on: ${{ matrix.os }}
        strategy: {matrix: {os: [ubuntu-latest, macos-latest, windows-latest], python: ['3.10']}}
        outputs: {version: "v${{ steps.own.outputs.version }}"}
        steps: [{id: own, run: make}, {if: failure(), run: make logs}]
      mac: {runs-on: macos-latest, steps: [run: make]}
      publish:
        runs-on: ubuntu-latest
        needs: [test, mixed]
        steps: [{run: twine upload dist/*, env: {TWINE_PASSWORD: "${{ secrets.PYPI }}"}}]
      image: {runs-on: ubuntu-latest, steps: [{uses: docker/build-push-action@v6, with: {push: true}}]}
      served: {runs-on: ubuntu-latest, services: {db: {image: postgres}}, steps: [run: docker compose up]}
      call: {uses: ./.github/workflows/part.yml, with: {word: one}}"#;

const PART: &str = r#"
    on: {workflow_call: {inputs: {word: {type: string}}}}
    jobs: {part: {runs-on: ubuntu-latest, steps: [run: 'echo "${{ inputs.word }}"']}}"#;

fn varied() -> Project {
    let project = Project::new(&indented(VARIED, 0));
    project.yaml(".github/workflows/part.yml", PART).commit("part");
    project
}

pub fn document(project: &Project, path: &str) -> Value {
    repro_workflow::read_document(&project.read(path)).unwrap()
}

/// Fails on anything that actionlint finds in the driver, and does not in its original.
pub fn lint(project: &Project, name: &str) {
    let findings = |name: &str| {
        let arguments = format!("-format '{{{{json .}}}}' .github/workflows/{name}");
        let found = project
            .command_of(&tools::from_conda("actionlint=1.7.12", "actionlint"), &arguments)
            .finish()
            .json();
        found.as_array().unwrap().iter().map(|one| one["message"].to_string()).collect::<BTreeSet<_>>()
    };
    assert_eq!(&findings(&format!("repro-{name}")) - &findings(name), BTreeSet::new(), "{name}");
}

#[test]
fn actionlint_finds_nothing_new_in_the_drivers_of_the_founding_workflows() {
    let Some(folder) = shared::folder("workflows") else { return };
    let names = ["lightning-conda", "lightning-docker", "marian-ubuntu", "megengine-ci", "oneflow-simple"];
    for name in names.map(|name| format!("{name}.yml")) {
        let project = Project::empty();
        let path = format!(".github/workflows/{name}");
        project.write(&path, fs::read(folder.join(&name)).unwrap());
        project.repro(&format!("ci init {PINNED}")).code(0).says("runs under repro");
        // Marian's file starts with a title, at which actionlint would stop.
        project.write(&path, project.read(&path).trim_start_matches("ubuntu.yml"));
        lint(&project, &name);
        // GitHub's required checks match cells by name, so the driver must keep the names.
        let names = |file: &str| {
            let cells = project.repro(&format!("cells --json -W {file}")).code(0).json();
            cells
                .as_array()
                .unwrap()
                .iter()
                .map(|cell| json!([cell["name"], cell["runs_on"]]))
                .collect::<Vec<_>>()
        };
        assert_eq!(names(&format!("repro-{name}")), names(&name));
    }
}

#[test]
fn a_driver_keeps_all_that_github_decides_by_and_the_original_is_unchanged() {
    let project = varied();
    let written = project.repro(&format!("ci init {PINNED}")).code(0).says("gh workflow disable ci.yml");
    written.never_says("disable part.yml").says("keeps its steps (it runs `twine upload`)");
    assert_eq!(
        project.git("status --porcelain"),
        format!("?? {DRIVER}\n?? .github/workflows/repro-part.yml")
    );
    for name in ["ci.yml", "part.yml"] {
        lint(&project, name);
    }

    let original = document(&project, WORKFLOW);
    let driver = document(&project, DRIVER);
    for key in ["name", "on", "permissions", "concurrency"] {
        assert_eq!(driver[key], original[key], "{key}");
    }
    let before = &original["jobs"];
    let after = &driver["jobs"];
    let kept =
        ["name", "runs-on", "needs", "if", "environment", "concurrency", "strategy", "continue-on-error"];
    for key in kept {
        assert_eq!(after["test"][key], before["test"][key], "{key}");
    }
    assert_eq!(
        after["test"]["permissions"],
        json!({"contents": "read", "packages": "read", "id-token": "write"})
    );
    assert!(after["served"]["services"].is_null() && after["served"].to_string().contains("repro ci run"));
    for job in ["mac", "publish", "image"] {
        assert_eq!(after[job], before[job]);
    }
    assert_eq!(after["call"]["uses"], "./.github/workflows/repro-part.yml");

    let steps = |job: &str| after[job]["steps"].as_array().unwrap();
    let scripts: Vec<&Value> = steps("test").iter().filter_map(|step| step.get("run")).collect();
    assert_eq!(scripts, ["exec repro ci run"]);
    let text = after["test"].to_string();
    let secrets: BTreeSet<&str> =
        text.split("secrets.").skip(1).filter_map(|rest| rest.split(' ').next()).collect();
    assert_eq!(secrets, ["KEY", "REPRO_TOKEN", "SHARED"].into());
    let linux =
        "runner.os == 'Linux' && runner.arch == 'X64'".replace("X64", repro_workflow::Arch::HOST.name());
    let linux = format!("{linux} && !contains(matrix.os, 'ubuntu-slim')");
    let condition = |script: &str| &steps("mixed").iter().find(|step| step["run"] == script).unwrap()["if"];
    assert_eq!(*condition("exec repro ci run"), format!("${{{{ {linux} }}}}"));
    assert_eq!(*condition("make logs"), format!("${{{{ !({linux}) && (failure()) }}}}"));
    project.repro("cells").code(0).never_says("repro-ci");
}

#[test]
fn check_fails_only_when_a_driver_is_out_of_date() {
    let project = varied();
    project.repro("ci init --check").code(1).says("repro-ci.yml is missing");
    assert_eq!(project.git("status --porcelain"), "");
    project.repro(&format!("ci init {PINNED} --native plan --remote https://repro.test")).code(0);
    let original = project.read(WORKFLOW);
    let driver = project.read(DRIVER);
    assert!(driver.contains("vars.REPRO_REMOTE || 'https://repro.test/'"), "{driver}");
    project.repro("ci init --check").code(0).says("up to date");
    project.repro("ci init --check --actions team/repro@v2").code(1);

    // Both files get a byte order mark and CRLF line ends, as on Windows.
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    project
        .write(WORKFLOW, windows(&original))
        .write(DRIVER, windows(&driver))
        .repro("ci init --check")
        .code(0);
    project
        .write(WORKFLOW, original.replace("echo \"${{ matrix", "printf \"${{ matrix"))
        .repro("ci init --check")
        .code(0);
    project.write(WORKFLOW, original.replace("secrets.KEY", "secrets.OTHER"));
    project.repro("ci init --check").code(1).says("repro-ci.yml is out of date");
    let mended = project.repro("ci init --json").code(0).json();
    assert_eq!(
        mended["drivers"][0]["jobs"][0],
        json!({"id": "plan", "runs": "native", "reason": "--native names it"})
    );
    assert_eq!(
        project.read(DRIVER),
        driver.replace("_KEY", "_OTHER").replace("secrets.KEY", "secrets.OTHER")
    );

    fs::remove_file(project.root.join(WORKFLOW)).unwrap();
    project.repro("ci init --check").code(1).says("has lost its original");
    project.repro("ci init").code(0).says("Removed .github/workflows/repro-ci.yml");
}

#[test]
fn bad_input_is_refused_by_name_and_writes_nothing() {
    let project = Project::with_steps("- run: make");
    let page = Server::start(|request| request.respond(tiny_http::Response::from_string("<html>")).unwrap());
    for (arguments, message) in [
        ("--actions repro", "expected OWNER/REPO@REF"),
        ("--binary-url file:///repro", "starts with https://"),
        ("--binary-sha256 12", "64 hexadecimal digits"),
        ("--uses actions/cache@v5", "expected ACTION@REF, for one of actions/checkout"),
        ("--native none", "no workflow has the job `none`"),
        (&format!("--binary-url {}/repro", page.url), "is not a Linux program"),
    ] {
        project.repro(&format!("ci init {arguments}")).code(2).says(message);
    }
    project.repro("ci run").code(2).says("REPRO_WORKFLOW is not set");
    assert_eq!(project.git("status --porcelain"), "");
    project
        .write(DRIVER, project.read(WORKFLOW))
        .repro(&format!("ci init {PINNED}"))
        .code(2)
        .says("is no driver");
    project.write(DRIVER, "# Written by `repro ci init`.\n#   format: 2\n");
    project.repro(&format!("ci init {PINNED}")).code(2).says("has format 2");
}

#[test]
fn a_job_keeps_its_steps_if_an_action_reports_to_github_or_restricts_the_runner() {
    let project = Project::with_jobs(
        "report: {LINUX, steps: [uses: mikepenz/action-junit-report@v5]}
guarded: {LINUX, steps: [{uses: step-security/harden-runner@v2, with: {disable-sudo: true}}, run: sudo true]}
audited: {LINUX, steps: [{uses: step-security/harden-runner@v2, with: {egress-policy: audit}}, run: sudo true]}",
    );
    let written = project.repro(&format!("ci init {PINNED}")).code(0);
    written
        .says("action-junit-report@v5: it acts on GitHub")
        .says("harden-runner@v2: it restricts later steps");
    assert_eq!(project.read(DRIVER).matches("exec repro ci run").count(), 1);
}

#[test]
fn the_drivers_checkout_may_read_a_private_repository() {
    let project = Project::with_jobs(
        "bare: {LINUX, permissions: {}, steps: [run: make]}
own: {LINUX, permissions: {}, steps: [uses: actions/checkout@v4]}
writer: {LINUX, permissions: {contents: write}, steps: [run: make]}
mac: {runs-on: macos-latest, permissions: {}, steps: [run: make]}",
    );
    project.repro(&format!("ci init {PINNED} --id-token none")).code(0);
    let driver = document(&project, DRIVER);
    // A job whose own checkout would be refused must not pass under the driver.
    assert_eq!(
        ["bare", "own", "writer", "mac"].map(|job| driver["jobs"][job]["permissions"].to_string()),
        [r#"{"contents":"read"}"#, "{}", r#"{"contents":"write"}"#, "{}"]
    );
}

#[test]
fn a_job_keeps_its_steps_on_ubuntu_slim_and_where_it_may_check_out_a_fork() {
    let project = Project::empty();
    let checkout = r#"{uses: actions/checkout@v4, with: {ref: "${{ github.event.workflow_run.head_sha }}"}}"#;
    let fork = format!("fork: {{runs-on: ubuntu-latest, steps: [{checkout}]}}");
    // A workflow gets a driver only if some job of it runs under repro.
    let fork = format!("{fork}, plain: {{runs-on: ubuntu-latest, steps: [run: make]}}");
    let original = format!(
        "on: {{workflow_run: {{workflows: [CI]}}}}
jobs: {{slim: {{runs-on: ubuntu-slim, steps: [run: make]}}, {fork}, call: {{uses: ./.github/workflows/part.yml}}}}"
    );
    project.write(WORKFLOW, original);
    project.write(".github/workflows/part.yml", format!("on: workflow_call\njobs: {{{fork}}}"));
    project.write(".github/workflows/push.yml", format!("on: push\njobs: {{{fork}}}"));
    let written = project.repro(&format!("ci init {PINNED} --json")).code(0).json();
    let reasons = |driver: &Value| {
        let jobs = driver["jobs"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|job| job["id"] == "slim" || job["id"] == "fork");
        jobs.map(|job| job["reason"].as_str().unwrap_or("sandboxed").to_owned()).collect::<Vec<_>>()
    };
    let found: Vec<String> = written["drivers"].as_array().unwrap().iter().flat_map(reasons).collect();
    let expected = ["ubuntu-slim, which cannot mount", "a fork's commit", "a fork's commit", "sandboxed"];
    assert_eq!(found.len(), expected.len(), "{found:?}");
    assert!(found.iter().zip(expected).all(|(reason, end)| reason.ends_with(end)), "{found:?}");
}

#[test]
fn a_pinned_action_of_githubs_is_remembered_until_it_is_unpinned() {
    let project = Project::with_steps("- run: make");
    let pinned = format!("actions/checkout@{}", "a1".repeat(20));
    let checkout = |arguments: &str| {
        project.repro(&format!("ci init {arguments}")).code(0);
        document(&project, DRIVER)["jobs"]["test"]["steps"][0]["uses"].clone()
    };
    assert_eq!(checkout(&format!("{PINNED} --uses {pinned}")), pinned);
    assert_eq!(checkout(""), pinned);
    assert_eq!(checkout("--uses actions/checkout@"), "actions/checkout@v7");
    assert!(project.read(DRIVER).contains("actions/upload-artifact@v7"));
}
