//! Which cells and steps a build takes.

use crate::support::Project;

#[test]
fn a_selector_must_match_one_cell_unless_all_is_given() {
    let project = Project::with_jobs(
        "test:
  LINUX
  strategy: {matrix: {n: [1, 2], cc: [gcc]}}
  steps: [run: 'echo \"> ${{ matrix.n }} of ${{ strategy.job-total }}\"']
mac: {runs-on: macos-14, steps: [run: x]}",
    );
    project.build("").code(2).says("matches 2 cells").says("ci/test/2-gcc  test (2, gcc)");
    project.repro("build --cell tets").code(2).says("did you mean `test`?");
    project.repro("build --cell 'test (2, gcc)' --cell test:n=1").code(0).marks(&["1 of 2", "2 of 2"]);
    let all = project.repro("build --all --json").code(0).marks(&["1 of 2", "2 of 2"]).json();
    assert_eq!([&all["cells"][2]["result"], &all["cells"][2]["reason"]], ["skipped", "ci/mac needs macOS"]);
    project.repro("build --all --cell mac").code(2).says("needs macOS");
}

#[test]
fn a_false_job_condition_is_bad_input_unless_forced() {
    let project = Project::with_job("if: github.ref == 'refs/heads/release'\nsteps: [run: echo '> ran']");
    let refused =
        project.build("--json").code(2).says("does not run on `push` at refs/heads/main").says("--force");
    assert_eq!(refused.json()["error"]["exit_code"], 2);
    project.build("--force").code(0).marks(&["ran"]);
    project.build("--ref release").code(0).marks(&["ran"]);
}

#[test]
fn skip_leaves_out_steps_by_id_or_name() {
    let project =
        Project::with_steps("- {id: one, run: exit 1}\n- {name: 'Two ${{ 1 }}', run: exit 1}\n- run: 'true'");
    project.build("--json --skip one --skip 'Two 1'").code(0).outcomes("skipped skipped success");
    project.build("--skip onr").code(2).says("did you mean `one`?");
}

#[test]
fn needed_jobs_run_first_and_pass_on_results() {
    let project = Project::with_jobs(
        r#"
        test:
          LINUX
          needs: plan
          strategy: {matrix: {n: "${{ fromJSON(needs.plan.outputs.list || '[0]') }}"}}
          steps: [run: 'echo "> ${{ matrix.n }} ${{ needs.plan.result }}"']
        plan:
          LINUX
          outputs: {list: "${{ steps.make.outputs.list }}"}
          steps: [{id: make, run: 'echo "list=[1,2]" >> $GITHUB_OUTPUT; exit ${{ vars.code || 0 }}'}]
        report:
          LINUX
          needs: test
          if: failure()
          steps: [run: 'echo "> ${{ needs.test.result }}"']
        "#,
    );
    project.build("").code(0).marks(&["1 success", "2 success"]);
    project.build("--no-needs").code(0).marks(&["0 success"]);
    project.build("--var code=1").code(1).marks(&[]).says("a job before it ended as failure");
    project.repro("build --cell report --var code=1").code(1).marks(&["skipped"]);
}

#[test]
fn a_job_with_continue_on_error_does_not_fail_the_run() {
    let result =
        Project::with_job("continue-on-error: true\nsteps: [run: exit 1]").build("--json").code(0).json();
    assert_eq!(result["cells"][0]["result"], "failure");
}

#[test]
fn jobs_that_are_not_supported_are_refused_by_name() {
    let project = Project::with_jobs(
        "served: {LINUX, services: {db: {image: postgres, options: --dns x}}, steps: [run: x]}
after: {LINUX, needs: served, steps: [run: x]}
test: {LINUX, container: '${{ matrix.image }}', steps: [run: 'true']}",
    );
    project.repro("build --cell served").code(2).says("the option `--dns` is not supported");
    project.build("").code(0);
    project.repro("build --cell after").code(2).says("a job before it ended as skipped");
}

#[test]
fn an_action_that_cannot_run_is_named_first_and_fails_only_if_reached() {
    for (action, warning, code) in [
        ("docker/bake-action@v5", "needs BuildKit or emulation", 1),
        ("team/deploy@v2", "will fail if it is reached", 3),
    ] {
        let project = Project::with_steps(&format!(
            "- run: echo first\n- {{uses: '{action}', if: hashFiles('no') || vars.deploy}}"
        ));
        let unreached = project.build("--json").code(0).outcomes("success skipped");
        let position = |text| unreached.stderr.find(text).unwrap();
        assert!(position(warning) < position("==> Run echo first"));
        project.build("--var deploy=1").code(code).says("first");
    }
}

#[test]
fn all_leaves_out_a_workflow_that_needs_an_input() {
    let project = Project::with_steps("- run: echo '> ran'");
    let release = "on: {workflow_dispatch: {inputs: {tag: {required: true}}}}\njobs: {ship: {runs-on: ubuntu-latest, steps: [run: 'true']}}";
    project.write(".github/workflows/release.yml", release);
    project
        .repro("build --all")
        .code(0)
        .says("release.yml is skipped, because it needs an --input")
        .says("> ran");
    project.repro("build --all --cell ship").code(2).says("tag");
}

#[test]
fn the_start_of_an_id_selects_and_what_github_would_not_start_runs_with_a_warning() {
    let project = Project::with_jobs(
        "t: {runs-on: ubuntu-lastest, steps: [run: echo '> ran' | tee a, {uses: actions/upload-artifact@v3, with: {path: a}}]}",
    );
    project.repro("build --cell ci").code(0).marks(&["ran"]).says("did you mean `ubuntu-latest`?");
    for command in ["build --cell ci/t", "build --cell ci/t --dry-run"] {
        let built =
            project.repro(command).code(0).says("GitHub has no runner with the label `ubuntu-lastest`");
        built.says("GitHub has retired actions/upload-artifact@v3");
    }
}
