//! `repro build --dry-run`

use serde_json::{Value, json};

use crate::support::{Project, WORKFLOW, shared};

/// Joins the `would` fields of the cells whose ids begin with `start`.
fn would(plan: &Value, start: &str) -> String {
    let cells = plan["cells"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|cell| cell["id"].as_str().unwrap().starts_with(start));
    cells.map(|cell| cell["would"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

#[test]
fn the_founding_workflows_are_planned_under_their_conditions() {
    let Some(folder) = shared::folder("workflows") else { return };
    let project = Project::empty().with_own_store();
    for name in ["lightning-conda", "lightning-docker", "marian-ubuntu", "megengine-ci", "oneflow-simple"] {
        project.write(
            &format!(".github/workflows/{name}.yml"),
            std::fs::read(folder.join(name).with_extension("yml")).unwrap(),
        );
    }
    let plan =
        |options: &str| project.repro(&format!("build --all --dry-run --json {options}")).code(0).json();
    let master = plan("--ref refs/heads/master");
    let cells = master["cells"].as_array().unwrap();
    assert_eq!(cells.len(), 45);
    assert!(cells.iter().all(|cell| cell["would"] == "run" || cell["reason"].is_string()));
    assert_eq!(would(&master, "megengine-ci/send-dingding"), "skip");

    let import = plan("--ref try-import");
    assert_eq!(would(&import, "megengine-ci/send-dingding"), "depend");

    assert_eq!(would(&master, "oneflow-simple/static"), "run");
    for (draft, label, expected) in
        [(false, "need-simple-ci", "run"), (true, "need-simple-ci", "skip"), (false, "other", "skip")]
    {
        let request = json!({"draft": draft, "requested_reviewers": [{"login": "oneflow-ci-bot"}], "labels": [{"name": label}]});
        project.write("event.json", json!({"pull_request": request}).to_string());
        let found = plan("--event pull_request --payload event.json");
        assert_eq!(would(&found, "oneflow-simple/static"), expected);
        assert_eq!(would(&found, "oneflow-simple/hosted").contains("run"), expected == "run");
    }
    assert!(!project.root.join("repro.lock").exists());
}

#[test]
fn megengines_last_job_runs_only_on_its_branch_after_a_failure() {
    let Some(folder) = shared::folder("workflows") else { return };
    let project = Project::new(&std::fs::read_to_string(folder.join("megengine-ci.yml")).unwrap());
    for (branch, result, code) in
        [("try-import", "failure", 0), ("try-import", "success", 2), ("master", "failure", 2)]
    {
        project.write(
            "needs.json",
            json!({"cpu-test": {"result": result}, "gpu-test": {"result": "success"}}).to_string(),
        );
        let built = project
            .repro(&format!("build --cell send-dingding --needs needs.json --ref {branch}"))
            .code(code);
        built.says(if code == 0 { "not run locally: it notifies people" } else { "does not run" });
    }
}

#[test]
fn the_plan_gives_each_cause_and_how_all_is_served() {
    let project = Project::empty().with_own_store();
    let workflow = r#"
        on: {push: {branches: [main], paths: ["src/**"]}}
        jobs:
          test:
            runs-on: ubuntu-latest
            steps:
            - {id: a, uses: actions/checkout@v4, with: {token: "${{ secrets.PAT }}"}}
            - {uses: team/tools@v1, if: steps.a.outputs.ref}
            - {run: x, if: github.event_name == 'push' && vars.deploy == 'yes'}
            - {uses: actions/deploy-pages@v4}
            - {run: x, if: failure()}
          boxed: {runs-on: ubuntu-latest, container: "debian:12", services: {db: {image: postgres, options: --dns x}}, steps: [run: x]}
          after: {runs-on: ubuntu-latest, needs: boxed, steps: [run: x]}"#;
    project.yaml(WORKFLOW, workflow).commit("first");
    let plan = project.repro("build --all --dry-run --json").code(0).json();
    let steps = plan["cells"][0]["steps"].as_array().unwrap();
    assert_eq!(
        steps.iter().map(|step| &step["would"]).collect::<Vec<_>>(),
        ["run", "depend", "skip", "skip", "recover"]
    );
    assert_eq!(steps[2]["reason"], "`vars.deploy == 'yes'` is false");
    assert_eq!(plan["cells"][2]["reason"], "it needs `boxed`, which would not run");
    let actions = json!({
        "actions/checkout@v4": "built in", "team/tools@v1": "fetched, and then pinned", "actions/deploy-pages@v4": "not run locally: it publishes",
    });
    assert_eq!(
        [&plan["actions"], &plan["images"]],
        [
            &actions,
            &json!({"debian:12": "pulled, and then pinned", "postgres:latest": "pulled, and then pinned"})
        ]
    );
    assert_eq!(plan["secrets"]["PAT"], "empty: pass --secret PAT");

    project.build("--dry-run --ref topic").code(0).says("`topic` is not among its branches");
    project.write("README", "").commit("second");
    project.build("--dry-run").code(0).says("none of its paths has changed").says("1 would run");
    project.write("src/a.c", "").build("--dry-run").code(0).never_says("warning");
}

#[test]
fn an_input_that_cannot_be_told_yet_decides_no_inner_step() {
    let project =
        Project::with_steps(r#"- {uses: ./inner, with: {key: "${{ hashFiles('a') }}", cuda: 'true'}}"#);
    let steps = "[{if: inputs.cuda == 'true', shell: bash, run: x}]";
    let action = format!(
        "inputs: {{key: {{}}, cuda: {{default: 'false'}}}}\nruns: {{using: composite, steps: {steps}}}"
    );
    let plan = project.write("inner/action.yml", action).build("--dry-run --json").code(0).json();
    assert_eq!(plan["cells"][0]["steps"][0]["steps"][0]["would"], "depend", "{plan}");
}
