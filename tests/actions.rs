//! Composite and JavaScript actions, local and remote.

use crate::support::server::publisher;
use crate::support::{Project, Run};

const CHECKOUT: &str = "- uses: actions/checkout@v4\n";

fn with_checkout(steps: &str) -> Project {
    Project::with_steps(&(CHECKOUT.to_owned() + &crate::support::indented(steps, 0)))
}

#[test]
fn composite_actions_nest_and_have_their_own_scopes() {
    let project = with_checkout(
        r#"
        - {id: a, run: echo "v=job" >> $GITHUB_OUTPUT}
        - {id: outer, uses: ./outer, with: {who: world}, env: {GIVEN: yes}}
        - run: echo "> ${{ steps.outer.outputs.all }} ${{ steps.a.outputs.v }} [${{ steps.b.outcome }}] $SET [$GIVEN]"
        - {uses: ./inner, with: {code: 3}, continue-on-error: true}
        - {uses: ./inner, if: always()}"#,
    );
    let outer = r#"
        inputs: {who: {}, greeting: {default: "hi ${{ github.job }}"}}
        outputs: {all: {value: "${{ inputs.greeting }} ${{ inputs.who }} ${{ steps.b.outputs.v }}"}}
        runs:
          using: composite
          steps:
          - {shell: bash, run: 'echo "> [${{ steps.a.outputs.v }}] $GIVEN ${GITHUB_ACTION_PATH#$PWD}"; echo SET=set >> $GITHUB_ENV'}
          - {id: b, uses: ./inner}
          - {uses: codecov/codecov-action@v5}
          - {uses: actions/upload-artifact@v4, with: {name: kept, path: outer}}"#;
    let inner = r#"
        inputs: {code: {default: "0"}}
        outputs: {v: {value: "${{ steps.a.outputs.v }}"}}
        runs:
          using: composite
          steps:
          - {id: a, shell: bash, run: 'echo "v=inner[${{ inputs.who }}]" >> $GITHUB_OUTPUT; exit ${{ inputs.code }}'}
          - {shell: bash, run: 'echo "> fine"'}
          - {shell: bash, if: failure(), run: 'echo "> failed in a job with ${{ job.status }}"'}"#;
    project.yaml("outer/action.yml", outer).yaml("inner/action.yaml", inner);
    let marks = [
        "[] yes /outer",
        "fine",
        "hi test world inner[] job [] set []",
        "failed in a job with success",
        "fine",
    ];
    let built = project
        .build("--json")
        .code(0)
        .marks(&marks)
        .outcomes("success success success success failure/success success");
    assert_eq!(built.json()["cells"][0]["steps"][4]["exit_code"], 3);
    project.repro("artifacts last").says("kept");
    project.repro("replay last").code(0).marks(&marks).says("not run locally: it sends a report");
}

#[test]
fn a_local_action_is_read_when_its_step_is_reached() {
    let write = r#"mkdir made; echo '{runs: {using: composite, steps: [{shell: sh, run: echo "> made"}]}}' > made/action.yml"#;
    Project::with_steps(&format!("- run: |\n    {write}\n- uses: ./made")).build("").code(0).marks(&["made"]);
    Project::with_steps("- uses: ./absent")
        .build("")
        .code(1)
        .says("must check the project out")
        .says("ci.yml:6:");
}

#[test]
fn faults_of_actions_are_shown_at_their_lines() {
    let project = with_checkout("- {uses: ./a, with: {nmae: x}}");
    let start = "inputs: {name: {required: true}}\nruns:\n  using: composite\n  steps:\n";
    project
        .write("a/action.yml", format!("{start}  - uses: ./b"))
        .write("b/action.yml", format!("{start}\n  - uses: ./b/../a"));
    let built = project.build("").code(1).says("the action ./b/../a uses itself").says("b/action.yml:6:11");
    built.says("./a requires the input `name`").says("ci.yml:7:").says("did you mean `name`?");
    project.build("--dry-run").code(0).says("uses itself");
    project
        .write("a/action.yml", format!("{start}  - run: x"))
        .build("")
        .code(1)
        .says("a/action.yml:5:")
        .says("shell");
    project
        .write("a/action.yml", "runs: {using: docker, image: Dockerfile}")
        .build("")
        .code(1)
        .says("there is no a/Dockerfile");
}

#[test]
fn lock_and_shell_apply_the_setup_within_a_composite_action() {
    let project = with_checkout("- uses: ./setup\n- run: python -V");
    let steps =
        "[{uses: actions/setup-python@v5, with: {python-version: '3.12'}}, {shell: sh, run: exit $FAIL}]";
    project.write("setup/action.yml", format!("runs: {{using: composite, steps: {steps}}}"));
    project.repro("lock").code(0);
    project.build("--locked --offline").code(0).says("Python 3.12");
    project.repro("shell --cell test -- python -V").code(0).says("Python 3.12");
}

const STAGED: &str = "
    inputs: {my word: {default: usual}, status: {default: '${{ job.status }}'}}
    runs: {using: node20, pre: stage.js, main: stage.js, post: stage.js, post-if: env.KEEP != 'no'}";

fn stage(release: &str) -> String {
    format!(
        r#"const {{STATE_count: count = 0, INPUT_MY_WORD: word, INPUT_STATUS: status, GITHUB_STATE, GITHUB_ACTION_REF}} = process.env;
        console.log(`> {release} ${{count}} ${{word}} ${{status}} ${{GITHUB_ACTION_REF}} ${{parseInt(process.versions.node)}}`);
        require("fs").appendFileSync(GITHUB_STATE, `count=${{+count + 1}}\n`);"#
    )
}

#[test]
fn a_remote_action_stays_pinned_when_its_tag_moves_and_runs_offline() {
    let mut project = Project::with_steps(
        "- run: echo '> first'\n- {uses: team/tools/js@v1, with: {my word: a}}\n- uses: team/tools@v1\n- run: exit 1",
    );
    let (tools, server) = publisher(&mut project);
    tools.write("action.yml", "runs: {using: composite, steps: [uses: $/js]}").yaml("js/action.yml", STAGED);
    let commit = tools.write("js/stage.js", stage("old")).commit("one");
    tools.git("tag v1");
    let marks = [
        "old 0 a success v1 20",
        "old 0 usual success v1 20",
        "first",
        "old 1 a success v1 20",
        "old 1 usual success v1 20",
        "old 2 usual failure v1 20",
        "old 2 a failure v1 20",
    ];
    project.build("--locked").code(3).says("has no pins for");
    project.repro("lock").code(0);
    assert!(project.read("repro.lock").contains(&commit));
    project
        .build("--locked --json")
        .code(1)
        .marks(&marks)
        .outcomes("success success success failure success success");

    tools.write("js/stage.js", stage("new")).commit("two");
    tools.git("tag -f v1");
    let red = project.build("--json").code(1).marks(&marks).run();
    project.repro("lock --update team/tools").code(0);
    drop(server);
    project.build("--offline").code(1).says("> new 2 a failure").never_says("> old");
    project.build("--dry-run").says("JavaScript on Node 20, pinned at");
    project.repro(&format!("replay {red}")).code(1).marks(&marks);
}

#[test]
fn a_pinned_commit_is_fetched_again_into_an_empty_store_and_checked() {
    let mut project =
        Project::with_jobs("test: {uses: team/tools/.github/workflows/mac.yml@main}").with_own_store();
    let (tools, _server) = publisher(&mut project);
    let workflow =
        |job| format!("on: workflow_call\njobs: {{{job}: {{runs-on: macos-14, steps: [run: x]}}}}");
    tools.write(".github/workflows/mac.yml", workflow("old")).commit("one");
    project.repro("lock").code(0);
    tools.write(".github/workflows/mac.yml", workflow("new")).commit("two");
    let anew = |project: &Project| {
        std::fs::remove_dir_all(&project.home).unwrap();
        project.build("")
    };
    anew(&project).says("ci/test/old needs macOS");
    let lock = project.read("repro.lock");
    let digest = lock.split("sha256:").nth(1).unwrap()[..64].to_owned();
    anew(project.write("repro.lock", lock.replace(&digest, &"0".repeat(64))))
        .code(3)
        .says("has changed since it was pinned");
}

#[test]
fn repro_toml_replaces_or_skips_any_action() {
    let project = Project::with_steps(
        "- uses: team/notify@v1\n- {uses: actions/cache@v4, with: {key: k}}\n- uses: pypa/gh-action-pypi-publish@release/v1",
    );
    project.write("repro.toml", "[actions]\n'team/notify' = 'skip'\n'actions/cache' = 'own'");
    let own = "inputs: {key: {}}\nruns: {using: composite, steps: [{shell: sh, run: 'echo \"> ${{ inputs.key }}\"'}]}";
    project.write("own/action.yml", own).commit("own");
    for command in ["build --cell test --json", "build --cell test --rev HEAD --json", "replay last --json"] {
        let ran = project.repro(command).code(0).marks(&["k"]).outcomes("skipped success skipped");
        ran.says("skipped by repro.toml").says("not run locally: it publishes");
    }
}

#[test]
fn an_action_that_fails_without_a_token_says_how_to_give_one() {
    let project = with_checkout("- uses: ./js");
    project.write(
        "js/action.yml",
        "inputs: {token: {default: '${{ github.token }}'}}\nruns: {using: node20, main: a.js}",
    );
    project.write("js/a.js", "process.exit(process.env.INPUT_TOKEN ? 0 : 1)");
    project.build("--dry-run").says("empty: pass --secret GITHUB_TOKEN");
    project.build("").code(1).says("empty without --secret GITHUB_TOKEN");
    project.build("--secret GITHUB_TOKEN=hunter2").code(0);
}

#[test]
fn a_post_script_runs_after_its_pre_even_if_its_step_does_not() {
    let project = Project::with_steps("- run: exit 1\n- uses: $/js");
    project.yaml("js/action.yml", STAGED).write("js/stage.js", stage("own"));
    project
        .build("--json")
        .code(1)
        .marks(&["own 0 usual success  20", "own 1 usual failure  20"])
        .outcomes("failure skipped success");
}

#[test]
fn the_lock_has_and_keeps_what_other_outputs_and_events_lead_to() {
    let mut project = Project::with_jobs(
        r#"
        plan: {LINUX, outputs: {go: "true", json: "{}"}, steps: [run: 'true']}
        other: {LINUX, needs: plan, env: {A: "${{ fromJSON(needs.plan.outputs.json).a }}"}, steps: [run: 'true']}
        test:
          LINUX
          needs: plan
          steps:
          - {uses: actions/setup-python@v5, with: {python-version: "3.12"}, if: needs.plan.outputs.go}
          - {uses: team/tools@main, if: needs.plan.outputs.go}
          - {uses: team/tools@v1, if: github.ref_name == 'topic'}
          - {uses: actions/setup-node@v4, if: github.ref_name == 'topic'}"#,
    );
    let (tools, _server) = publisher(&mut project);
    tools.write("action.yml", "runs: {using: node20, main: a.js}").write("a.js", "").commit("one");
    tools.git("tag v1");
    project.repro("lock").code(0).says("only a build can pin ci/other");
    project.build("--locked").code(0);
    project.build("--ref topic").code(0);
    let whole = project.read("repro.lock");
    project.repro("lock").code(0);
    assert_eq!(project.read("repro.lock"), whole);
    let without = project.read(crate::support::WORKFLOW).replace("team/tools@v1", "team/tools@main");
    project.write(crate::support::WORKFLOW, without).repro("lock").code(0);
    assert!(!project.read("repro.lock").contains("tools@v1"));
}

#[test]
fn a_resumed_run_takes_the_edits_to_the_projects_own_actions() {
    let project = Project::with_steps("- uses: $/own");
    project.write("own/action.yml", "runs: {using: composite, steps: [uses: $/js]}");
    project
        .write("js/action.yml", "runs: {using: node20, main: a.js}")
        .write("js/a.js", "process.exit(1)")
        .build("")
        .code(1);
    project.write("js/a.js", "console.log('>', require('path').basename(process.env.GITHUB_ACTION_PATH))");
    project.repro("resume last").code(0).marks(&["own"]);
}

#[test]
fn an_interrupt_stops_the_steps_within_an_action_by_their_own_conditions() {
    let project = Project::with_steps("- {uses: $/own, if: always()}");
    let steps = r#"[{shell: sh, run: 'echo "> begun"; sleep 1000'}, {shell: sh, run: 'echo "> plain"'}, {shell: sh, run: 'echo "> tidy"', if: always()}]"#;
    project.write("own/action.yml", format!("runs: {{using: composite, steps: {steps}}}"));
    let running = project.command("build --cell test").start();
    running.wait_for("\n> begun").signal(rustix::process::Signal::INT);
    running.finish().code(130).marks(&["begun", "tidy"]);
}
