//! The actions that read JUnit reports.

use serde_json::json;

use crate::support::Project;

const FAILED: &str = r#"<?xml version="1.0" encoding="utf-8"?>
<testsuites><testsuite name="pytest" errors="0" failures="1" skipped="1" tests="3" time="0.75">
<testcase classname="t" name="adds" time="0.25"/>
<testcase classname="t" name="logs_in" time="0.5"><failure message="refused: hunter2&amp;hunter2">trace</failure></testcase>
<testcase classname="t" name="later"><skipped/></testcase>
</testsuite></testsuites>"#;
const PASSED: &str = r#"<testsuite name="s"><testcase name="fine"/></testsuite>"#;

/// Creates a project with sample reports and these steps. Each may fail without failing the job, so one run shows how
/// all of them end.
fn with_reports(steps: &[(&str, &str)]) -> Project {
    let step = |(action, with): &(&str, &str)| {
        format!("- {{uses: {action}, continue-on-error: true, with: {{{with}}}}}\n")
    };
    let project = Project::with_steps(&format!(
        "- uses: actions/checkout@v4\n{}",
        steps.iter().map(step).collect::<String>()
    ));
    project
        .write("out/failed.xml", FAILED)
        .write("out/passed.xml", PASSED)
        .write("bad/cut.xml", &FAILED[..200]);
    project.write("other/nunit.xml", "<test-run failed='1'/>");
    project
}

const DORNY: &str = "dorny/test-reporter@v2";
const MIKEPENZ: &str = "mikepenz/action-junit-report@v5";
const ENRICO: &str = "EnricoMi/publish-unit-test-result-action@v2";

#[test]
fn each_reporter_fails_when_the_real_one_would() {
    let cases = [
        (DORNY, "name: n, reporter: java-junit, path: 'out/*.xml'", true),
        (DORNY, "name: n, reporter: java-junit, path: '**/passed.xml'", false),
        (DORNY, "name: n, reporter: java-junit, path: 'out/*.xml', fail-on-error: false", false),
        (DORNY, "name: n, reporter: java-junit, path: none.xml", true),
        (DORNY, "name: n, reporter: java-junit, path: none.xml, fail-on-empty: false", false),
        (DORNY, "name: n, reporter: java-junit, path: bad/cut.xml, fail-on-error: false", true),
        (DORNY, "name: n, reporter: dotnet-trx, path: out/passed.xml", true),
        ("actions/upload-artifact@v4", "name: results-1, path: out", false),
        (DORNY, "name: n, reporter: java-junit, artifact: '/results-(.*)/', path: 'p*.xml'", false),
        (DORNY, "name: n, reporter: java-junit, artifact: results-1, path: '*.xml'", true),
        (MIKEPENZ, "report_paths: 'out/*.xml'", false),
        (MIKEPENZ, "report_paths: 'out/*.xml', fail_on_failure: true", true),
        ("mikepenz/action-junit-report@v6", "report_paths: '{out,no}/*.xml', fail_on_failure: true", true),
        (MIKEPENZ, "fail_on_failure: true", false),
        (MIKEPENZ, "require_tests: true", true),
        (MIKEPENZ, "report_paths: bad/cut.xml, fail_on_failure: true", false),
        (MIKEPENZ, "report_paths: bad/cut.xml, fail_on_parse_error: true", true),
        (ENRICO, "files: 'out/*.xml'", false),
        (ENRICO, "files: 'out/*.xml', action_fail: true", true),
        (ENRICO, "files: 'out/*.xml', action_fail: true, fail_on: errors", false),
        (ENRICO, r#"files: "!out/f*\nout/**", action_fail: true"#, false),
        (ENRICO, "files: bad/cut.xml, action_fail: true", true),
        (ENRICO, "files: none.xml, action_fail: true", false),
        (ENRICO, "files: none.xml, action_fail_on_inconclusive: true", true),
        ("EnricoMi/publish-unit-test-result-action/linux@v2", "files: other/nunit.xml", true),
    ];
    let project = with_reports(&cases.map(|(action, with, _)| (action, with)));
    for command in ["build --cell test --json", "replay last --json"] {
        let ran = project.repro(command).code(0).says("`\"dorny/test-reporter\" = \"skip\"` under [actions]");
        let steps = ran.json()["cells"][0]["steps"].clone();
        for (position, (action, with, fails)) in cases.iter().enumerate() {
            let step = &steps[position + 1];
            assert_eq!(
                step["outcome"],
                if *fails { "failure" } else { "success" },
                "{action} {with}: {step}"
            );
        }
    }
}

#[test]
fn a_failed_test_turns_the_job_red_and_is_in_the_record_masked() {
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - {run: 'test -z "${{ secrets.WORD }}"', continue-on-error: true}
        - {id: a, uses: dorny/test-reporter@v2, with: {name: n, reporter: python-xunit, path: report.xml}}
        - {id: b, if: always(), uses: mikepenz/action-junit-report@v5, with: {report_paths: report.xml}}
        - {id: c, if: always(), uses: EnricoMi/publish-unit-test-result-action@v2}
        - if: always()
          run: >-
            echo "> ${{ steps.a.outputs.conclusion }} ${{ steps.a.outputs.time }} ${{ steps.b.outputs.total }}
            ${{ fromJSON(steps.c.outputs.json).stats.tests_fail }}"
        "#,
    );
    project.write("report.xml", FAILED);
    project
        .build("--secret 'WORD=hunter2&hunter2'")
        .code(1)
        .marks(&["failure 750 3 1"])
        .never_says("hunter2");
    let shown = project.repro("show last").code(0).never_says("hunter2");
    shown.says("Tests: 1 passed, 1 failed, 1 skipped").says("failure  t: logs_in: refused: ***");
    let tests = project.repro("show last --json").json()["cells"][0]["steps"][2]["tests"].clone();
    let failed = json!({"suite": "t", "name": "logs_in", "outcome": "failure", "duration_ms": 500, "message": "refused: ***"});
    assert_eq!((&tests["cases"][0], &tests["cases"][1]["name"]), (&failed, &json!("adds")));
}
