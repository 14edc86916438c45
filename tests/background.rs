//! `background`, `wait`, `cancel`, `parallel` and `cache-mode`.

use crate::support::Project;

#[test]
fn steps_run_side_by_side_and_their_results_count_from_the_wait() {
    let project = Project::with_steps(
        r#"
        - {id: server, background: true, run: touch up; exec sleep 1000}
        - {id: work, background: true, run: 'until test -e go; do sleep 0.01; done; echo "::set-output name=v::done"; echo A=a >> $GITHUB_ENV'}
        - run: until test -e up; do sleep 0.01; done; touch go; echo "> [${{ steps.work.outputs.v }}]"
        - wait: work
        - cancel: server
        - parallel:
          - run: touch one; until test -e two; do sleep 0.01; done
          - run: touch two; until test -e one; do sleep 0.01; done
        - run: echo "> ${{ steps.work.outputs.v }} $A ${{ steps.server.outcome }}""#,
    );
    let outcomes = "cancelled success success success success success success success success";
    project.build("--json").code(0).marks(&["[]", "done a cancelled"]).outcomes(outcomes);
}

#[test]
fn a_failure_in_the_background_fails_the_wait_or_the_job() {
    let project = Project::with_steps(
        "- {background: true, run: test -e $GITHUB_WORKSPACE/fixed, name: Work}\n- {wait-all: , if: vars.wait}\n- run: echo '> next'",
    );
    project
        .build("--json --var wait=1")
        .code(1)
        .says("`Work` failed: exit code 1")
        .outcomes("failure failure skipped");
    project.repro("resume last").code(1).says("==> Work");
    project.build("--json").code(1).outcomes("failure skipped success");
    let timed = Project::with_steps(
        "- {background: true, run: sleep 1000, timeout-minutes: 0.002, continue-on-error: true}\n- wait-all:",
    );
    timed.build("--json").code(0).says("timed out").outcomes("failure/success success");
}

#[test]
fn cache_mode_limits_what_a_job_restores_and_saves() {
    let project = Project::empty();
    let steps =
        "[{uses: actions/cache@v4, with: {key: k, path: f}}, run: 'echo \"> $(cat f)\"; echo $MODE > f']";
    for (mode, found) in [
        ("read", ""),
        ("none", ""),
        ("write-only", ""),
        ("none", ""),
        ("read", "write-only"),
        ("write", "write-only"),
    ] {
        let job = format!("cache-mode: {mode}\nenv: {{MODE: {mode}}}\nsteps: {steps}");
        project
            .write(crate::support::WORKFLOW, crate::support::workflow(&job))
            .build("")
            .code(0)
            .marks(&[found]);
    }
}
