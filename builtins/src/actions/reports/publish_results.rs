//! `EnricoMi/publish-unit-test-result-action`.

use std::collections::{BTreeSet, HashMap};
use std::io::Read;
use std::path::{Path, PathBuf};

use repro_core::{StepError, StepResult};
use repro_model::{Digest, Outcome};
use serde_json::{Value, json};

use super::junit::{Case, Report, Suite};
use super::{find, read, shown, warn_of_check};
use crate::find::Dialect;
use crate::{Action, ActionContext, Post, Role};

/// The root elements of NUnit, xUnit and TRX reports, which the action reads too.
const OTHER_ROOTS: [&str; 6] =
    ["test-results", "test-run", "test-suite", "assemblies", "assembly", "TestRun"];

pub struct PublishResults;

/// A test's state. If a test ran several times, the state that comes last in this order counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    Skipped,
    Success,
    Failure,
    Error,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
struct Counts {
    all: u64,
    skipped: u64,
    failures: u64,
    errors: u64,
}

#[derive(Default)]
struct Totals {
    files: usize,
    unreadable: usize,
    suites: usize,
    seconds: f64,
    /// The totals that the suites claim. The verdict follows these, and not the individual tests.
    runs: Counts,
    /// The state of each distinct test, by a digest of its names.
    tests: HashMap<Digest, State>,
}

impl Action for PublishResults {
    fn inputs(&self) -> &'static [&'static str] {
        &[
            "action_fail",
            "action_fail_on_inconclusive",
            "check_run",
            "deduplicate_classes_by_file_name",
            "fail_on",
            "files",
            "json_file",
            "junit_files",
            "time_unit",
            // These shape the report on GitHub, and the requests that send it.
            "check_name",
            "check_run_annotations",
            "check_run_annotations_branch",
            "comment_mode",
            "comment_on_pr",
            "comment_title",
            "commit",
            "compare_to_earlier_commit",
            "event_file",
            "event_name",
            "github_retries",
            "github_token",
            "github_token_actor",
            "hide_comments",
            "ignore_runs",
            "job_summary",
            "json_thousands_separator",
            "large_files",
            "pull_request_build",
            "report_individual_runs",
            "report_suite_logs",
            "search_pull_requests",
            "secondary_rate_limit_wait_seconds",
            "seconds_between_github_reads",
            "seconds_between_github_writes",
            "ssl_verify",
            "test_changes_limit",
            "test_file_prefix",
        ]
    }

    fn unsupported_inputs(&self) -> &'static [&'static str] {
        &["nunit_files", "trx_files", "xunit_files", "json_suite_details", "json_test_case_results"]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn acts_on_github(&self) -> bool {
        true
    }

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        let fail_on = step.input_or("fail_on", "test failures");
        if !["nothing", "errors", "test failures"].contains(&fail_on) {
            return Err(StepError::failed("`fail_on` must be `test failures`, `errors` or `nothing`"));
        }
        let fails = step.flag("action_fail", false)?;
        let needs_files = step.flag("action_fail_on_inconclusive", false)?;
        let files = step.input_or("files", if step.input("junit_files").is_empty() { "*.xml" } else { "" });
        let mut totals = Totals::default();
        for patterns in [files, step.input("junit_files")] {
            for path in paths(step, patterns)? {
                totals.files += 1;
                match read_junit(step, &path)? {
                    Ok(report) => count(step, &report, &mut totals)?,
                    Err(fault) => {
                        totals.unreadable += 1;
                        step.warn(&fault)?;
                    }
                }
            }
        }
        step.job.close_tests()?;

        let conclusion = totals.conclusion(fail_on);
        let document = totals.document(conclusion).to_string();
        step.set_output("json", &document)?;
        if !step.input("json_file").is_empty() {
            step.files().write(&step.workspace().join(step.input("json_file")), document.as_bytes())?;
        }
        let no_files = || format!("no report matches `{}`", step.input_or("junit_files", files));
        match conclusion {
            "failure" if fails => {
                return Err(StepError::failed(format!(
                    "the reports count failures: {}, errors: {}, unreadable files: {}",
                    totals.runs.failures, totals.runs.errors, totals.unreadable
                )));
            }
            "failure" if step.flag("check_run", true)? => warn_of_check(step, "action_fail")?,
            "neutral" if needs_files => return Err(StepError::failed(no_files())),
            "neutral" => step.warn(&no_files())?,
            _ => {}
        }
        Ok(None)
    }
}

/// Finds the files that the patterns match. A line that starts with `!` excludes files, wherever it stands.
fn paths(step: &ActionContext, patterns: &str) -> StepResult<Vec<PathBuf>> {
    let mut included = BTreeSet::new();
    let mut excluded = BTreeSet::new();
    for line in patterns.lines() {
        let set = if line.starts_with('!') { &mut excluded } else { &mut included };
        // The real action runs in a container, where the workspace is /github/workspace.
        let pattern = line.trim_start_matches('!').trim_start_matches("/github/workspace/");
        set.extend(find(step, Dialect::PYTHON, step.workspace(), pattern)?);
    }
    Ok(included.difference(&excluded).cloned().collect())
}

/// Reads a report. The inner error says why the real action could not read it either.
fn read_junit(step: &ActionContext, path: &Path) -> StepResult<Result<Report, String>> {
    let name = shown(step, path);
    let Ok(file) = step.files().open(path) else {
        return Ok(Err(format!("{name} is no file that can be read")));
    };
    let mut start = Vec::new();
    (&file).take(256).read_to_end(&mut start)?;
    let is_json =
        start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&start).trim_ascii_start().starts_with(b"{");
    let is_utf16 = start.starts_with(&[0xff, 0xfe]) || start.starts_with(&[0xfe, 0xff]);
    let report = read(step, path, start.as_slice().chain(file))?;
    if is_json || is_utf16 || report.as_ref().is_ok_and(|report| OTHER_ROOTS.contains(&report.root.as_str()))
    {
        return Err(
            step.unsupported(&format!("repro reads only JUnit XML in UTF-8, and {name} is something else"))
        );
    }
    Ok(report.and_then(|report| match report {
        _ if !report.is_junit() => Err(format!("{name} is no test report")),
        _ if report.has_control_characters => {
            Err(format!("{name} has a control character, which XML forbids"))
        }
        report => Ok(report),
    }))
}

fn count(step: &mut ActionContext, report: &Report, totals: &mut Totals) -> StepResult {
    let unit = match step.input_or("time_unit", "seconds").to_lowercase().as_str() {
        "seconds" => 1.0,
        "milliseconds" => 0.001,
        _ => return Err(StepError::failed("`time_unit` must be seconds or milliseconds")),
    };
    let tells_files_apart = step.flag("deduplicate_classes_by_file_name", false)?;
    for nested in report.outer_suites() {
        let Counts { all, skipped, failures, errors } = claimed(nested);
        totals.runs.all += all;
        totals.runs.skipped += skipped;
        totals.runs.failures += failures;
        totals.runs.errors += errors;
        let of_cases = || nested.iter().flat_map(|suite| &suite.cases).filter_map(|case| case.seconds).sum();
        totals.seconds += nested[0].seconds.unwrap_or_else(of_cases) * unit;
        totals.suites += nested.iter().filter(|suite| !suite.cases.is_empty()).count().max(1);
        for (suite, case) in nested.iter().flat_map(|suite| suite.cases.iter().map(move |case| (suite, case)))
        {
            let state = state(case);
            let names = (case.file.as_ref().filter(|_| tells_files_apart), &case.class, &case.name);
            let worst = totals.tests.entry(Digest::of(format!("{names:?}"))).or_insert(state);
            *worst = state.max(*worst);
            let outcome = match state {
                State::Skipped => Outcome::Skipped,
                State::Success => Outcome::Success,
                State::Failure | State::Error => Outcome::Failure,
            };
            let mut result = case.result(suite, outcome);
            result.duration_ms = (result.duration_ms as f64 * unit) as u64;
            step.job.add_test(result);
        }
    }
    Ok(())
}

fn state(case: &Case) -> State {
    match case {
        Case { errors: 1.., .. } => State::Error,
        Case { failures: 1.., .. } => State::Failure,
        _ if case.skips > 0 || case.status.as_deref() == Some("disabled") => State::Skipped,
        _ => State::Success,
    }
}

/// Returns the totals of an outermost suite. The action reads the attributes in this order. Once one is missing, it
/// counts the suite's tests for that total and all later ones.
fn claimed(nested: &[Suite]) -> Counts {
    let suite = &nested[0];
    let mut is_whole = true;
    let mut read = |attribute: Option<u32>, of_case: fn(&Case) -> u32| {
        is_whole &= attribute.is_some();
        let counted =
            || nested.iter().flat_map(|suite| &suite.cases).map(|case| u64::from(of_case(case))).sum();
        attribute.filter(|_| is_whole).map_or_else(counted, u64::from)
    };
    let all = read(suite.tests, |_| 1);
    let skipped = read(suite.skipped, |case| case.skips);
    Counts {
        all,
        skipped: if skipped > 0 { skipped + u64::from(suite.disabled.unwrap_or(0)) } else { 0 },
        failures: read(suite.failures, |case| case.failures),
        errors: read(suite.errors, |case| case.errors),
    }
}

impl Totals {
    fn conclusion(&self, fail_on: &str) -> &'static str {
        let has_errors = self.unreadable > 0 || self.runs.errors > 0;
        match fail_on {
            _ if self.files == 0 => "neutral",
            "test failures" if has_errors || self.runs.failures > 0 => "failure",
            "errors" if has_errors => "failure",
            _ => "success",
        }
    }

    /// Builds the output `json`, without the parts that compare with other commits or describe the check on GitHub.
    fn document(&self, conclusion: &str) -> Value {
        let tests = |wanted| self.tests.values().filter(|state| **state == wanted).count();
        let Counts { all, skipped, failures, errors } = self.runs;
        let stats = json!({
            "files": self.files, "errors": self.unreadable, "suites": self.suites, "duration": self.seconds as u64,
            "tests": self.tests.len(), "tests_succ": tests(State::Success), "tests_skip": tests(State::Skipped),
            "tests_fail": tests(State::Failure), "tests_error": tests(State::Error),
            "runs": all, "runs_succ": all.saturating_sub(skipped + failures + errors), "runs_skip": skipped,
            "runs_fail": failures, "runs_error": errors,
        });
        let numbers = stats.as_object().into_iter().flatten();
        let formatted: Value = numbers.map(|(name, number)| (name.clone(), number.to_string())).collect();
        json!({"conclusion": conclusion, "stats": stats, "formatted": {"stats": formatted}})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suites_own_totals_count_unless_one_is_missing() {
        for (attributes, failures, errors) in [
            ("tests='1' skipped='0' failures='0' errors='3'", 0, 3),
            ("tests='1' skipped='0' failures='2'", 2, 0),
            ("tests='1' failures='0' errors='3'", 1, 0),
        ] {
            let text =
                format!("<testsuite {attributes}><testcase name='a'><failure/></testcase></testsuite>");
            let report = Report::read(text.as_bytes()).unwrap();
            assert_eq!(
                claimed(&report.suites),
                Counts { all: 1, skipped: 0, failures, errors },
                "{attributes}"
            );
        }
    }

    #[test]
    fn fail_on_chooses_what_fails() {
        let failed =
            Totals { files: 1, runs: Counts { failures: 1, ..Counts::default() }, ..Totals::default() };
        let unreadable = Totals { files: 1, unreadable: 1, ..Totals::default() };
        let conclusions =
            |totals: &Totals| ["test failures", "errors", "nothing"].map(|it| totals.conclusion(it));
        assert_eq!(conclusions(&failed), ["failure", "success", "success"]);
        assert_eq!(conclusions(&unreadable), ["failure", "failure", "success"]);
        assert_eq!(conclusions(&Totals::default()), ["neutral"; 3]);
    }
}
