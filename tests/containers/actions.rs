//! Docker actions, and `uses: docker://`.

use crate::support::Project;
use crate::support::images::has;

#[test]
fn an_image_runs_with_the_workspace_and_the_step_files() {
    if !has("busybox") {
        return;
    }
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - id: boxed
          uses: docker://box
          env: {OWN: "it's $(odd)"}
          with:
            entrypoint: sh
            args: -c 'echo "> $PWD $(id -u) $OWN"; echo found=$(cat file) >> $GITHUB_OUTPUT; echo written > $GITHUB_WORKSPACE/new'
        - run: echo "> ${{ steps.boxed.outputs.found }} $(cat new)"
        - {uses: "docker://box", with: {args: sh -c "exit 5"}}"#,
    )
    .boxed();
    let expected = ["/github/workspace 0 it's $(odd)", "content written"];
    let built = project.write("file", "content").build("--json").code(1).marks(&expected);
    assert_eq!(built.json()["cells"][0]["steps"][3]["exit_code"], 5);
    project.repro("replay last").code(1).marks(&expected).says("The outcome matched");
}

#[test]
fn an_action_is_built_from_its_dockerfile_and_has_its_stages() {
    if !has("busybox") {
        return;
    }
    let steps = "- uses: actions/checkout@v4\n- {uses: ./greet, with: {who: two words}}\n- {uses: ./bare, with: {args: bare}}";
    let project = Project::with_steps(steps).boxed();
    let action = r#"
        inputs: {who: {}, how: {default: hello}}
        runs:
          using: docker
          image: Dockerfile
          args: ["${{ inputs.who }}", last]
          env: {HOW: "${{ inputs.how }}"}
          post-entrypoint: /post"#;
    project
        .yaml("greet/action.yml", action)
        .write("bare/Dockerfile", "FROM box\nENTRYPOINT [\"echo\", \">\"]");
    project.write("greet/Dockerfile", "FROM box\nCOPY --chmod=755 main post /\nENTRYPOINT [\"/main\"]");
    project
        .write("greet/main", "#!/bin/sh\necho \"> $HOW $1 $# $INPUT_WHO\"; echo kept=state >> $GITHUB_STATE");
    project.write("greet/post", "#!/bin/sh\necho \"> post $STATE_kept\"");
    project.repro("lock").code(0);
    project
        .build("--locked")
        .code(0)
        .marks(&["hello two words 2 two words", "bare", "post state"])
        .never_says("warning");
}
