//! The actions that read JUnit reports. Each step ends as the real action's would, and the tests' results go
//! into the record instead of to GitHub.

mod junit;
mod junit_report;
mod publish_results;
mod test_reporter;

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use repro_core::StepResult;
use repro_model::{Outcome, TestResult};

use self::junit::{Case, ReadError, Report};
pub use self::junit_report::JunitReport;
pub use self::publish_results::PublishResults;
pub use self::test_reporter::TestReporter;
use crate::ActionContext;
use crate::find::{Dialect, FindError};

/// Returns the tests of a file that may be a JUnit report. Any other XML has none, and so has what is not XML at all.
pub fn read_tests(file: impl BufRead) -> Result<Vec<TestResult>, String> {
    let report = match Report::read(file) {
        Err(ReadError::Malformed { .. }) => Report::default(),
        read => read.map_err(|cause| cause.to_string())?,
    };
    let outcome = |case: &Case| match case.status.as_deref() {
        _ if case.has_failed() => Outcome::Failure,
        Some("notrun" | "disabled") => Outcome::Skipped,
        _ if case.skips > 0 => Outcome::Skipped,
        _ => Outcome::Success,
    };
    let cases = report.suites.iter().flat_map(|suite| suite.cases.iter().map(move |case| (suite, case)));
    Ok(cases.map(|(suite, case)| case.result(suite, outcome(case))).collect())
}

fn find(
    step: &ActionContext,
    dialect: Dialect,
    folder: &Path,
    pattern: &str,
) -> StepResult<BTreeSet<PathBuf>> {
    dialect.find(step.files(), folder, pattern).map_err(|error| match error {
        FindError::Io(cause) => cause.into(),
        unsupported => step.unsupported(&unsupported.to_string()),
    })
}

/// Reads a report. The inner error says why it is malformed, which each action treats in its own way.
fn read(step: &ActionContext, path: &Path, file: impl Read) -> StepResult<Result<Report, String>> {
    let fault = |cause: ReadError| format!("cannot read {}: {cause}", shown(step, path));
    match Report::read(BufReader::new(file)) {
        Ok(report) => Ok(Ok(report)),
        Err(malformed @ ReadError::Malformed { .. }) => Ok(Err(fault(malformed))),
        Err(other) => Err(step.unsupported(&fault(other))),
    }
}

fn shown(step: &ActionContext, path: &Path) -> String {
    path.strip_prefix(step.workspace()).unwrap_or(path).display().to_string()
}

/// Reads a flag as the JavaScript actions do: only `true` is true, and the default applies only if the input is not
/// given.
fn is_true(step: &ActionContext, name: &str, default: bool) -> bool {
    step.given(name).map_or(default, |given| given == "true")
}

/// Warns that the step passes, although the action's own check would fail the commit on GitHub.
fn warn_of_check(step: &mut ActionContext, input: &str) -> StepResult {
    step.warn(&format!("on GitHub the action's own check fails, but without `{input}: true` its step passes"))
}
