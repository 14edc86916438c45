//! Nothing that is skipped or ignored turns a red job green.

use crate::support::Project;

#[test]
fn an_action_that_runs_commands_or_gives_a_verdict_fails_until_repro_toml_skips_it() {
    let project = Project::with_steps(
        r#"
        - {uses: github/codeql-action/init@v3}
        - {uses: CodSpeedHQ/action@v4, with: {run: exit 1}}
        - {uses: github/codeql-action/autobuild@v3, if: always()}
        - {uses: benchmark-action/github-action-benchmark@v1, if: always(), with: {fail-on-alert: "${{ 1 == 1 }}"}}
        - {uses: benchmark-action/github-action-benchmark@v1, if: always(), with: {fail-on-alert: "${{ 1 == 2 }}"}}
        - {uses: actions/dependency-review-action@v4, if: "always() && github.event_name == 'pull_request'"}
        "#,
    );
    for command in ["build --cell test --json", "replay last --json"] {
        let ran = project.repro(command).code(1).outcomes("skipped failure failure failure skipped skipped");
        ran.says("put `\"CodSpeedHQ/action\" = \"skip\"` under [actions] in repro.toml");
    }
    project.build("--dry-run").says("`\"github/codeql-action/autobuild\" = \"skip\"`");
    project.write(
        "repro.toml",
        "[actions]\n'CodSpeedHQ/action' = 'skip'\n'github/codeql-action/autobuild' = 'skip'",
    );
    project.build("--skip 4").code(0);
    project.repro("replay last").code(0);
}

#[test]
fn later_steps_see_a_skipped_action_succeed_and_cannot_take_its_outputs_for_empty() {
    let project = Project::with_job(
        r#"
        outputs: {released: "${{ steps.commit.outputs.commit_hash }}"}
        steps:
        - {id: commit, uses: stefanzweifel/git-auto-commit-action@v5}
        - {id: pages, uses: actions/configure-pages@v5}
        - {id: never, uses: actions/deploy-pages@v4, if: github.event_name == 'release'}
        - if: steps.commit.outcome == 'success'
          run: echo "> [${{ steps.pages.outputs.base_url }}] ${{ steps.never.outcome }} [${{ steps.never.outputs.x }}]"
        - {if: "github.event_name == 'release' && steps.commit.outputs.changes_detected", run: exit 1}
        - {if: steps.commit.outputs.changes_detected == 'true', run: exit 1, continue-on-error: true}
        - {run: 'test "${{ steps.commit.outputs.changes_detected }}" != true', continue-on-error: true}
        "#,
    );
    let built = project.build("--json").code(1).marks(&["[] skipped []"]);
    let built = built.outcomes("skipped skipped skipped success skipped failure/success failure/success");
    built.says("needs its output `changes_detected`").says("needs its output `commit_hash`");
    project.write("repro.toml", "[actions]\n'stefanzweifel/git-auto-commit-action' = 'skip'");
    project.build("").code(0);
}

#[test]
fn a_deleted_artifact_is_gone_for_later_steps() {
    let project = Project::with_steps(
        "- run: touch a
- {uses: actions/upload-artifact@v4, with: {name: part-1, path: a}}
- {uses: geekyeggo/delete-artifact@v5, with: {name: part-*}}
- {uses: actions/download-artifact@v4, with: {name: part-1}}",
    );
    project.build("--json").code(1).outcomes("success success success failure");
}

#[test]
fn an_input_or_an_option_that_may_change_the_result_is_refused() {
    let project = Project::with_jobs(
        "test: {LINUX, steps: [{uses: astral-sh/setup-uv@v6, with: {resolution-strategy: lowest}}]}
boxed: {LINUX, container: {image: box, options: --cpus 2 --read-only}, steps: [run: touch /a]}",
    );
    project.build("").code(1).says("the input `resolution-strategy: lowest` cannot be honoured");
    project.repro("build --cell boxed").code(2).says("the option `--read-only` is not supported");
}
