//! GitHub's rules for steps, on a handler that has no sandbox.

mod fake;

use repro_model::Outcome::{self, Cancelled, Failure, Success};

use self::fake::{FakeJob, Ran};

/// Checks the job's result, the conclusion of each step, and what the scripts said.
#[track_caller]
fn check(job: &FakeJob, result: Outcome, conclusions: &str, said: &str) -> Ran {
    let ran = job.run();
    let found: Vec<&str> = ran.record.steps.iter().map(|step| step.conclusion.as_str()).collect();
    assert_eq!(
        (ran.result, &*found.join(" "), &*ran.said),
        (result, conclusions, said),
        "{:#?}",
        ran.record.steps
    );
    ran
}

const STATUS_STEPS: [&str; 4] = [
    "run: plain",
    "run: failure, if: failure()",
    "run: cancelled, if: cancelled()",
    "run: always, if: always()",
];

fn after(first: &str) -> FakeJob {
    FakeJob::with_steps(&[&[first][..], &STATUS_STEPS].concat())
}

#[test]
fn status_functions_follow_the_earlier_steps() {
    check(&after("run: first"), Success, "success success skipped skipped success", "first plain always");
    check(&after("run: exit"), Failure, "failure skipped success skipped success", "failure always");
    check(&after("run: cancel"), Cancelled, "success skipped skipped success success", "cancelled always");
}

#[test]
fn a_condition_without_a_status_function_needs_success() {
    let job = FakeJob::with_steps(&["run: exit", "run: a, if: 1 == 1", "run: b, if: '!cancelled()'"]);
    check(&job, Failure, "failure skipped success", "b");
}

#[test]
fn a_tolerated_failure_shows_only_in_the_outcome() {
    let job = FakeJob::with_steps(&[
        "id: it, run: exit, continue-on-error: true",
        "run: '${{ steps.it.outcome }} ${{ steps.it.conclusion }} ${{ job.status }}'",
    ]);
    check(&job, Success, "success success", "failure success success");
}

#[test]
fn the_nearest_variable_wins_and_only_later_steps_see_one_that_is_passed_on() {
    let job = FakeJob::new(
        "env: {LEVEL: job}, steps: [
            {run: '$LEVEL; env LEVEL=passed; $LEVEL'}, {run: $LEVEL}, {run: $LEVEL, env: {LEVEL: step}},
            {run: '${{ env.LEVEL }}; $GITHUB_WORKSPACE', env: {GITHUB_WORKSPACE: /mine}}]",
    );
    check(&job, Success, "success success success success", "job job passed step passed /work");
}

#[test]
fn the_latest_folder_leads_the_path_once() {
    let ran = FakeJob::with_steps(&["run: path /a; path /b", "run: path /a", "run: $PATH"]).run();
    assert!(ran.said.starts_with("/a:/b:/home/runner/.local/bin:"), "{}", ran.said);
}

#[test]
fn a_failed_step_still_passes_on_its_outputs() {
    let job = FakeJob::new(
        "outputs: {made: '${{ steps.it.outputs.made }}'}, steps: [{id: it, run: 'output made=1; exit'}]",
    );
    assert_eq!(check(&job, Failure, "failure", "").record.outputs["made"], "1");
}

#[test]
fn an_output_that_holds_a_secret_is_dropped() {
    let mut job = FakeJob::new("outputs: {open: a, hidden: 'is ${{ secrets.KEY }}'}, steps: [run: a]");
    job.spec.given_secrets.set("KEY", "open-sesame").unwrap();
    assert_eq!(Vec::from_iter(job.run().record.outputs.keys()), ["open"]);
}

#[test]
fn a_faulty_expression_fails_only_a_step_that_is_due() {
    let env = "env: {A: \"${{ fromJSON('{') }}\"}";
    let job = FakeJob::with_steps(&[&format!("run: a, if: false, {env}"), &format!("run: b, {env}")]);
    check(&job, Failure, "skipped failure", "");
}

#[test]
fn hash_files_tells_whether_a_file_exists() {
    let steps =
        ["run: there, if: \"hashFiles('*.txt') != ''\"", "run: absent, if: \"hashFiles('*.md') != ''\""];
    check(&FakeJob::with_steps(&steps).with_file("a.txt", ""), Success, "success skipped", "there");
}

#[test]
fn a_step_that_is_left_out_says_why_and_does_not_fail_the_job() {
    let mut job = FakeJob::with_steps(&["run: exit", "uses: actions/checkout@v4"]);
    job.spec.left_out.insert(0, "--skip".into());
    let ran = check(&job, Success, "skipped success", "built in");
    assert_eq!(ran.record.steps[0].reason.as_deref(), Some("--skip"));
}

fn with_hooks(job: FakeJob, name: &str, more: &str) -> FakeJob {
    let runs = format!(
        "using: node20, pre: 'pre-{name}', main: 'main-{name}; state KEPT={name}', post: 'post; $STATE_KEPT', {more}"
    );
    job.with_file(&format!("{name}/action.yml"), &format!("runs: {{{runs}}}"))
}

#[test]
fn every_pre_runs_first_and_posts_run_in_reverse_with_their_own_state() {
    let job = FakeJob::with_steps(&["run: first", "uses: own/repository/a@v1", "uses: own/repository/b@v1"]);
    let job = with_hooks(with_hooks(job, "a", ""), "b", "");
    check(
        &job,
        Success,
        "success success success success success",
        "pre-a pre-b first main-a main-b post b post a",
    );
}

#[test]
fn a_post_runs_after_a_failure_unless_its_condition_says_otherwise() {
    let job = FakeJob::with_steps(&["uses: ./a", "uses: ./b", "run: exit", "uses: ./c"]);
    let job = with_hooks(with_hooks(with_hooks(job, "a", ""), "b", "post-if: success()"), "c", "");
    // A local action has no `pre`, and one that never began has no `post`.
    check(&job, Failure, "success success failure skipped skipped success", "main-a main-b post a");
}

#[test]
fn a_failed_post_fails_the_job() {
    let job = FakeJob::with_steps(&["uses: ./a"])
        .with_file("a/action.yml", "runs: {using: node20, main: main, post: exit}");
    check(&job, Failure, "success failure", "main");
}

#[test]
fn a_composite_action_has_its_own_inputs_steps_and_status() {
    let action = "
        inputs: {word: {default: usual}}
        outputs: {made: {value: '${{ steps.it.outputs.made }}'}}
        runs:
          using: composite
          steps:
            - {id: it, shell: bash, run: '${{ inputs.word }}; output made=inner; env LEVEL=action; exit'}
            - {shell: bash, run: never}
            - {shell: bash, run: recovered, if: failure()}";
    let job = FakeJob::with_steps(&[
        "id: it, uses: ./a, continue-on-error: true",
        "run: '${{ steps.it.outcome }} ${{ steps.it.outputs.made }}; $LEVEL'",
    ]);
    check(
        &job.with_file("a/action.yml", action),
        Success,
        "success success",
        "usual recovered failure inner action",
    );
}

#[test]
fn an_action_that_uses_itself_fails() {
    let job = FakeJob::with_steps(&["uses: ./a"])
        .with_file("a/action.yml", "runs: {using: composite, steps: [uses: ./a]}");
    let ran = check(&job, Failure, "failure", "");
    assert!(ran.record.steps[0].reason.as_ref().unwrap().contains("uses itself"));
}

#[test]
fn a_background_step_counts_only_once_it_is_waited_for() {
    let start = "id: it, background: true, run: 'env LEVEL=late; exit'";
    let waits = FakeJob::with_steps(&[start, "run: $LEVEL", "wait: it", "run: $LEVEL, if: failure()"]);
    check(&waits, Failure, "failure success failure success", "workflow late");
    check(&FakeJob::with_steps(&[start, "run: $LEVEL"]), Failure, "failure success", "workflow");
    check(&FakeJob::with_steps(&[start, "cancel: it"]), Success, "success success", "");
}
