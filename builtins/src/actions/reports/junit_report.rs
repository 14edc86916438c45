//! `mikepenz/action-junit-report`.

use std::path::PathBuf;

use indexmap::IndexMap;
use repro_core::{Glob, HOME, StepError, StepResult};
use repro_model::Outcome;

use super::junit::{Case, Suite};
use super::{find, is_true, read, shown, warn_of_check};
use crate::find::Dialect;
use crate::{Action, ActionContext, Post, Role};

pub struct JunitReport;

#[derive(Default)]
struct Totals {
    retried: usize,
    seconds: f64,
}

impl Action for JunitReport {
    fn inputs(&self) -> &'static [&'static str] {
        &[
            "annotate_only",
            "annotations_limit",
            "check_retries",
            "fail_on_failure",
            "fail_on_parse_error",
            "follow_symlink",
            "include_passed",
            "report_paths",
            "require_passed_tests",
            "require_tests",
            // These shape the report on GitHub.
            "annotate_notice",
            "bread_crumb_delimiter",
            "check_annotations",
            "check_name",
            "check_title_template",
            "comment",
            "commit",
            "detailed_summary",
            "exclude_sources",
            "flaky_summary",
            "github_token",
            "group_reports",
            "group_suite",
            "include_empty_in_summary",
            "include_skipped",
            "include_time_in_summary",
            "job_name",
            "job_summary",
            "job_summary_text",
            "pr_id",
            "resolve_ignore_classname",
            "simplified_summary",
            "skip_annotations",
            "skip_comment_without_tests",
            "skip_success_summary",
            "suite_regex",
            "summary",
            "test_files_prefix",
            "token",
            "transformers",
            "truncate_stack_traces",
            "update_check",
            "updatecomment",
            "verbose_summary",
        ]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn acts_on_github(&self) -> bool {
        true
    }

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        let patterns = step.given("report_paths").unwrap_or("**/junit-reports/TEST-*.xml");
        let mut totals = Totals::default();
        for pattern in patterns.lines().map(str::trim).filter(|pattern| !pattern.is_empty()) {
            count(step, pattern, &mut totals)?;
        }

        let tests = step.job.close_tests()?;
        let total = tests.passed + tests.failed + tests.skipped;
        let counts = [
            ("total", total),
            ("passed", tests.passed),
            ("skipped", tests.skipped),
            ("failed", tests.failed),
        ];
        for (name, count) in counts {
            step.set_output(name, &count.to_string())?;
        }
        step.set_output("retried", &totals.retried.to_string())?;
        step.set_output("time", &totals.seconds.to_string())?;
        step.set_output("summary", &format!("<table><tr><td>{}</td></tr></table>", tests.totals()))?;
        if total == 0 && is_true(step, "require_tests", false) {
            return Err(StepError::failed(format!("no report that matches `{patterns}` has a test")));
        }
        if tests.passed == 0 && is_true(step, "require_passed_tests", false) {
            return Err(StepError::failed(format!(
                "no report that matches `{patterns}` has a test that passed"
            )));
        }
        if tests.failed > 0 && is_true(step, "fail_on_failure", false) {
            return Err(StepError::failed(format!("the reports have failed tests: {}", tests.totals())));
        }
        if tests.failed > 0 && !is_true(step, "annotate_only", false) {
            warn_of_check(step, "fail_on_failure")?;
        }
        Ok(None)
    }
}

fn paths(step: &ActionContext, pattern: &str) -> StepResult<Vec<PathBuf>> {
    let follows_links = step.flag("follow_symlink", false)?;
    if !step.is_before((6, 3)) {
        let found = find(step, Dialect { follows_links, ..Dialect::NODE }, step.workspace(), pattern)?;
        return Ok(found.into_iter().collect());
    }
    let mut found = Vec::new();
    let glob = Glob::new(pattern, step.workspace(), HOME.as_ref()).map_err(StepError::Failed)?;
    glob.walk(step.files(), follows_links, &mut |path, _| {
        found.push(path.to_owned());
        Ok(())
    })?;
    Ok(found)
}

/// Records the tests of the reports that one line of `report_paths` matches.
fn count(step: &mut ActionContext, pattern: &str, totals: &mut Totals) -> StepResult {
    let annotates_all = is_true(step, "include_passed", false);
    let mut annotations_left =
        step.input("annotations_limit").parse().ok().filter(|limit| *limit > 0).unwrap_or(u64::MAX);
    for path in paths(step, pattern)? {
        let file = step.files().open(&path);
        let file =
            file.map_err(|cause| StepError::failed(format!("cannot read {}: {cause}", shown(step, &path))))?;
        let report = match read(step, &path, file)? {
            Ok(report) => report,
            Err(fault) if is_true(step, "fail_on_parse_error", false) => {
                return Err(StepError::Failed(fault));
            }
            Err(fault) => {
                step.warn(&fault)?;
                continue;
            }
        };
        if !report.is_junit() {
            step.warn(&format!("{} has no test suite", shown(step, &path)))?;
        }
        for suite in &report.suites {
            let cases = match is_true(step, "check_retries", false) {
                true => without_retries(suite),
                false => suite.cases.iter().collect(),
            };
            totals.retried += suite.cases.len() - cases.len();
            for case in cases {
                // Before version 3, a test that is both skipped and failed counts as failed.
                let outcome = if step.is_before((3, 0)) && case.has_failed() {
                    Outcome::Failure
                } else {
                    outcome(case)
                };
                totals.seconds += case.seconds.unwrap_or(0.0);
                step.job.add_test(case.result(suite, outcome));
                annotations_left -= u64::from(annotates_all || outcome == Outcome::Failure);
                if annotations_left == 0 {
                    return step.warn("as on GitHub, the tests after `annotations_limit` are not read");
                }
            }
        }
    }
    Ok(())
}

/// Picks one attempt for each test of the suite: the last that did not fail, or else the first.
fn without_retries(suite: &Suite) -> Vec<&Case> {
    let mut chosen = IndexMap::new();
    for case in &suite.cases {
        let attempt = chosen.entry((&case.name, &case.class, &case.file)).or_insert(case);
        if !case.has_failed() {
            *attempt = case;
        }
    }
    chosen.into_values().collect()
}

fn outcome(case: &Case) -> Outcome {
    if case.skips > 0 || matches!(case.status.as_deref(), Some("disabled" | "ignored")) {
        Outcome::Skipped
    } else if case.has_failed() {
        Outcome::Failure
    } else {
        Outcome::Success
    }
}

#[cfg(test)]
mod tests {
    use super::super::junit::Report;
    use super::*;

    #[test]
    fn a_retry_that_passes_and_a_skip_both_outrank_a_failure() {
        let text = "<testsuite>
            <testcase name='flaky'><failure/></testcase><testcase name='flaky'/>
            <testcase name='flaky' classname='other'><error/></testcase>
            <testcase name='off' status='disabled'><failure/></testcase>
        </testsuite>";
        let report = Report::read(text.as_bytes()).unwrap();
        let outcomes: Vec<_> = without_retries(&report.suites[0]).into_iter().map(outcome).collect();
        assert_eq!(outcomes, [Outcome::Success, Outcome::Failure, Outcome::Skipped]);
    }
}
