//! What `repro build` takes from the CI system that runs it, and tells that system.

use std::process::Command;

use crate::support::{Finished, Project, Run};

/// Returns a `repro` command with the variables that GitHub's runner gives a step.
fn as_step(project: &Project, arguments: &str) -> Command {
    let folder = project.folder.path();
    project.write("../event.json", r#"{"pull_request": {"number": 7, "title": "Mend it"}}"#);
    let mut build = project.command(arguments);
    build.envs([
        ("GITHUB_ACTIONS", "true"),
        ("GITHUB_EVENT_NAME", "pull_request"),
        ("GITHUB_REF", "refs/pull/7/merge"),
        ("GITHUB_REPOSITORY", "team/real"),
        ("GITHUB_RUN_ID", "4242"),
    ]);
    let files = [("EVENT_PATH", "event.json"), ("OUTPUT", "output"), ("STEP_SUMMARY", "summary")];
    build.envs(files.map(|(name, file)| (format!("GITHUB_{name}"), folder.join(file))));
    build
}

fn on_github(project: &Project, arguments: &str) -> Finished {
    as_step(project, arguments).finish()
}

#[test]
fn on_github_the_real_event_comes_down_and_commands_go_up() {
    let project = Project::with_job(
        r#"
        outputs: {text: "${{ steps.say.outputs.text }}"}
        steps:
        - name: Say
          id: say
          run: |
            echo "> ${{ github.event_name }} $GITHUB_REF ${{ github.repository }} ${{ github.run_id }} ${{ github.event.pull_request.title }}"
            echo "::add-mask::hunter22"; echo "::group::Inner"; echo hunter22; echo "::endgroup::"
            echo "::warning file=a.c,line=2::one%0Atwo"
            printf 'text<<END\na\nb\nEND\n' >> $GITHUB_OUTPUT; echo '# Own' >> $GITHUB_STEP_SUMMARY
            echo ::stop-commands::off; echo ::add-path::/planted; echo '##[add-path]/planted'; echo ::off::
        - {name: "Fail <b>", run: exit 3}"#,
    );
    let built = on_github(&project, "build --cell test").code(1).never_says("##[");
    let built = built.marks(&["pull_request refs/pull/7/merge team/real 4242 Mend it"]);
    let commands: Vec<&str> = built.stdout.lines().filter(|line| line.starts_with("::")).collect();
    let expected = [
        "::group::Say",
        "::add-mask::hunter22",
        "::endgroup::",
        "::group::Inner",
        "::endgroup::",
        "::group::Say (continued)",
        "::endgroup::",
        "::warning file=a.c,line=2::one%0Atwo",
        "::group::Fail <b>",
        "::endgroup::",
        "::error title=ci/test::`Fail <b>` failed: exit code 3",
    ];
    assert_eq!(commands, expected);
    assert_eq!(built.stdout.matches("hunter22").count(), 1);
    let output = project.read("../output");
    let summary = project.read("../summary");
    assert!(output.starts_with("text<<") && output.contains("\na\nb\n"), "{output}");
    assert!(
        summary.contains(r"Step 2, **Fail \<b\>**, failed: exit code 3") && summary.ends_with("# Own\n\n\n"),
        "{summary}"
    );

    on_github(&project, "build --cell none").code(2).says("::error title=repro::no cell matches");
    let pushed = on_github(&project, "build --cell test --event push --json").code(1);
    assert_eq!(pushed.json()["cells"][0]["ref"], "refs/heads/main");
}

#[test]
fn junit_has_a_suite_for_each_cell_and_a_case_for_each_step() {
    let project = Project::with_jobs(
        r#"
        test:
          LINUX
          steps:
          - {name: "a <&> \"b\"", run: 'true'}
          - {name: Red, run: 'printf "\033[31m]]> <x>\001\377 ${{ secrets.KEY }}\n"; exit 4'}
          - {name: Later, run: x}
        after: {LINUX, needs: test, steps: [run: x]}"#,
    );
    // A second project reads the report with Python's XML parser.
    let reader = Project::with_script(
        r#"
        python -c 'import xml.etree.ElementTree as xml
        for suite in xml.parse("report.xml").getroot():
            for case in suite.iter("testcase"):
                print(">", suite.get("name"), "|", case.get("name"), *(f"{part.tag} {ascii(part.text)}" for part in case))'"#,
    );
    let report = format!("--junit {:?}", reader.root.join("report.xml"));
    project.repro(&format!("build --all --secret KEY=hunter22 {report}")).code(1);
    reader.build("").code(0).marks(&[
        r#"test | 1. a <&> "b""#,
        r"test | 2. Red failure ']]> <x> ***\n'",
        "test | 3. Later skipped None",
        "after | after skipped None",
    ]);
    project.repro(&format!("build --cell none {report}")).code(2);
    assert!(reader.read("report.xml").contains("no cell matches"));
    project.build("--junit .").code(2).says("--junit: ");
}

#[test]
fn a_runners_checkout_of_a_pull_request_serves_its_merge_its_head_and_its_base() {
    let origin = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - run: echo ">" $(ls) $(git log --format=%s)
        - {uses: actions/checkout@v4, with: {ref: "${{ vars.REF }}", fetch-depth: 0}, if: vars.REF}
        - {run: 'echo ">" $(ls) $(git fetch -q origin main; git diff --name-only origin/main...)', if: vars.REF}"#,
    );
    origin.git("checkout -qb topic");
    let head = origin.write("topic", "").commit("topic");
    origin.git("checkout -q main");
    origin.write("base", "").commit("base");
    origin.git("checkout -q --detach");
    origin.git("merge -q -m merged topic");
    origin.git("update-ref refs/pull/7/merge HEAD");

    let runner = Project::empty();
    let merge = "+refs/pull/7/merge:refs/remotes/pull/7/merge";
    runner.git("remote add origin https://git.test/team/real");
    runner.git(&format!("fetch -q --depth 1 file://{} {merge}", origin.root.display()));
    runner.git("checkout -q refs/remotes/pull/7/merge");
    on_github(&runner, "build --cell test").code(0).marks(&["base topic merged"]);
    runner.git(&format!(
        "fetch -q --unshallow file://{} {merge} +refs/heads/*:refs/remotes/origin/*",
        origin.root.display()
    ));
    for name in ["topic", &head] {
        on_github(&runner, &format!("build --cell test --var REF={name}"))
            .code(0)
            .marks(&["base topic merged", "topic topic"]);
    }
}

#[test]
fn a_driven_cell_of_a_called_workflow_keeps_a_run_with_secrets_to_itself() {
    let project =
        Project::with_jobs("call: {uses: ./.github/workflows/part.yml, with: {word: odd}, secrets: inherit}");
    let part = r#"
        on: {workflow_call: {inputs: {word: {type: string}}}}
        jobs:
          test:
            runs-on: ubuntu-latest
            strategy: {matrix: {n: [1]}}
            steps: [run: 'echo "> ${{ inputs.word }} ${{ secrets.KEY }}"; exit 1']"#;
    project.yaml(".github/workflows/part.yml", part);
    let folder = project.folder.path().join("uploads");
    let run = |matrix: &str| {
        let variables = [
            ("REPRO_WORKFLOW", ".github/workflows/part.yml"),
            ("REPRO_JOB", "test"),
            ("REPRO_INPUTS", r#"{"word": "odd"}"#),
            ("REPRO_SECRET_KEY", "hunter22"),
            ("REPRO_MATRIX", matrix),
        ];
        as_step(&project, "ci run").envs(variables).env("REPRO_FOLDER", &folder).finish()
    };
    run(r#"{"n": 1}"#).code(1).marks(&["odd ***"]).says("(ci/call/test/1, run ");
    assert!(folder.join("repro-cell/result.json").exists() && !folder.join("repro-bundle").exists());
    assert!(project.read("../summary").contains("was given the secrets KEY"));
    run(r#"{"n": 2}"#).code(2).says("the driver is out of date");
}
