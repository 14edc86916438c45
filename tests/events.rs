//! The event options, and the contexts that they shape.

use crate::support::{Project, indented};

const SHOW: &str = r#"echo "> $GITHUB_EVENT_NAME $GITHUB_REF $GITHUB_REF_NAME $GITHUB_REF_TYPE [$GITHUB_HEAD_REF] [$GITHUB_BASE_REF]""#;

#[test]
fn the_default_is_a_push_of_the_current_branch() {
    let project = Project::with_script(&format!(
        r#"{SHOW}
echo "> $GITHUB_REPOSITORY $GITHUB_WORKSPACE ${{{{ github.event.head_commit.message }}}} $(git branch --show-current)"
test "$(jq -r .after $GITHUB_EVENT_PATH) $GITHUB_SHA" = "$(git rev-parse HEAD) ${{{{ github.sha }}}}""#
    ));
    project.git("remote add origin git@git.example:Team/tool.git");
    project.git("switch -q -c fix/one");
    (project.build("").code(0)).marks(&[
        "push refs/heads/fix/one fix/one branch [] []",
        "Team/tool /home/runner/work/tool/tool first fix/one",
    ]);
    project.build("--ref refs/tags/v1").code(0).says("> push refs/tags/v1 v1 tag");
    project.build("--ref 'a b'").code(2).says("not a valid name");
}

#[test]
fn a_pull_request_takes_its_payload() {
    let project = Project::with_steps(&format!(
        r#"
- uses: actions/checkout@v2
  with:
    ref: ${{{{ github.event.pull_request.head.sha }}}}
    repository: ${{{{ github.event.pull_request.head.repo.full_name }}}}
- run: |
    {SHOW}
    echo "> ${{{{ contains(github.event.pull_request.labels.*.name, 'ci') }}}} $(cat edited)""#
    ));
    project.git("switch -q -c topic");
    project.write("edited", "yes");
    project
        .build("--event pull_request")
        .code(0)
        .marks(&["pull_request refs/pull/1/merge 1/merge branch [topic] [main]", "false yes"]);
    let payload = r#"{"pull_request": {"number": 7, "labels": [{"name": "ci"}],
        "head": {"ref": "theirs", "sha": "1111111111111111111111111111111111111111", "repo": {"full_name": "fork/app"}}}}"#;
    project.write("../event.json", format!("\u{feff}{payload}"));
    (project.build("--event pull_request --payload ../event.json").code(0))
        .marks(&["pull_request refs/pull/7/merge 7/merge branch [theirs] [main]", "true yes"]);
    project.write("../event.json", "{\n,}");
    project.build("--payload ../event.json").code(2).says("is not a JSON object").says("line 2");
    project.build("--event schedule").code(2).says("does not start on `schedule`");
}

#[test]
fn inputs_are_typed_and_checked() {
    let project = Project::new(&indented(
        r#"
        on:
          workflow_dispatch:
            inputs:
              name: {required: true}
              fast: {type: boolean, default: true}
              level: {type: choice, options: [low, high]}
        jobs:
          test:
            runs-on: ubuntu-latest
            steps:
              - run: echo "> ${{ inputs.name }} ${{ inputs.fast == false }} ${{ github.event.inputs.level }} ${{ vars.V }}"
        "#,
        0,
    ));
    project.repro("cells").code(0);
    project.build("--input name=a=b --input fast=False --var V=1").code(0).marks(&["a=b true low 1"]);
    project.build("").code(2).says("the input `name` needs a value").says("ci.yml:4:7");
    project.build("--input name=a --input level=mid").code(2).says("needs one of low, high");
    project.build("--input name=a --input fats=1").code(2).says("did you mean `fast`?");
}
