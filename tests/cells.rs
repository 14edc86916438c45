//! `repro cells`, and how workflows are found and read.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Project, WORKFLOW, shared, workflow};

#[test]
fn the_founding_workflows_have_their_45_cells() {
    let Some(folder) = shared::folder("workflows") else { return };
    let expected: Value = serde_json::from_slice(&fs::read(folder.join("cells.json")).unwrap()).unwrap();
    let project = Project::empty();
    let mut all = Vec::new();
    for (name, cells) in expected.as_object().unwrap() {
        project.write(&format!(".github/workflows/{name}"), fs::read(folder.join(name)).unwrap());
        all.extend(cells.as_array().unwrap().iter().map(|cell| (name.clone(), cell.clone())));
    }
    all.sort_by_key(|(name, _)| name.clone());
    let listed =
        project.repro("cells --json").code(0).says("read as a title").says("marian-ubuntu.yml:1:1").json();
    let brief = |cell: &Value| {
        let fields =
            ["job", "name", "runs_on", "runnable"].map(|field| (field.to_owned(), cell[field].clone()));
        let name = cell["workflow"].as_str().unwrap().trim_start_matches(".github/workflows/");
        (name.to_owned(), Value::Object(fields.into_iter().collect()))
    };
    assert_eq!(listed.as_array().unwrap().iter().map(brief).collect::<Vec<_>>(), all);
    assert_eq!(all.len(), 45);
}

const MATRIX: &str = "\
on: push
jobs:
  test:
    runs-on: ${{ matrix.os }}
    strategy:
      matrix:
        python: [3.11]
        os: [self-hosted, macos-14, windows-2022, linux-s390x]
    steps:
      - run: true
";

#[test]
fn cells_say_why_they_cannot_run_here() {
    let project = Project::new(MATRIX);
    let cells = project.repro("cells --json").code(0).json();
    let first = json!({
        "id": "ci/test/3.11-self-hosted", "workflow": WORKFLOW, "job": "test", "name": "test (3.11, self-hosted)",
        "matrix": {"python": 3.11, "os": "self-hosted"}, "runs_on": ["self-hosted"], "runnable": true, "reason": null,
    });
    assert_eq!(cells[0], first);
    assert_eq!([&cells[1]["runnable"], &cells[1]["reason"]], [&json!(false), &json!("needs macOS")]);
    project
        .repro("cells")
        .code(0)
        .says("cannot run here: needs Windows")
        .says("needs another processor: s390x");
    project.repro("build --cell os=macos-14").code(2).says("ci/test/3.11-macos-14 needs macOS");
}

#[test]
fn an_error_points_at_its_line() {
    let project = Project::new(&MATRIX.replace("[3.11]", "[3.9, 3.10]"));
    let expected = "\
error: no cell matches `python=3.10`
 --> .github/workflows/ci.yml:7:23
  |
7 |         python: [3.9, 3.10]
  |                       ^^^^ YAML reads this as the number 3.1
hint: write \"3.10\" in quotes
";
    assert_eq!(project.repro("build --cell python=3.10").code(2).stderr, expected);
}

#[test]
fn a_broken_workflow_is_reported_and_blocks_no_other() {
    let project = Project::with_steps("- run: echo '> fine'");
    project
        .write(".github/workflows/bad.yml", "jobs: [")
        .write(".github/workflows/utf16.YAML", b"\xff\xfeo\0n\0");
    project.repro("cells").code(0).says("ci/test").says("bad.yml:1:").says("is not UTF-8");
    project.build("").code(0).says("bad.yml has errors").marks(&["fine"]);
    project.repro("cells -W bad.yml").code(2).says("invalid YAML").never_says("ci/test");
    project.repro("build -W .github/workflows/bad.yml --all").code(2).says("invalid YAML");
    project.repro("cells -W absent.yml").code(2).says("absent.yml");
}

#[test]
fn a_local_reusable_workflow_is_checked_against_its_caller() {
    let project =
        Project::new("on: push\njobs:\n  call:\n    uses: ./.github/workflows/lib.yml\n    with: {nme: x}\n");
    project.write(
        ".github/workflows/lib.yml",
        MATRIX.replace("push", "{workflow_call: {inputs: {name: {type: string}}}}"),
    );
    project.repro("cells -W ci.yml").code(2).says("has no input `nme`").says("did you mean `name`?");
}

#[test]
fn the_project_is_found_from_below_and_through_dash_c() {
    let project = Project::new(MATRIX);
    project.write("src/deep/file", "").write("other/.github/workflows/own.yml", workflow("steps: [run: x]"));
    project.repro("-C src/deep cells").code(0).says("ci/test/3.11-self-hosted");
    project.repro("cells -C other").code(0).says("own/test").never_says("ci/test");
    project.repro("cells -C absent").code(2).says("-C absent");
    Project::empty().repro("cells").code(2).says("there are no workflows");
}
