//! The actions that read JUnit reports. Each step ends as the real action's would, and the tests' results go
//! into the record instead of to GitHub.

mod junit;
mod junit_report;
mod publish_results;
mod test_reporter;

use std::collections::BTreeSet;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use self::junit::{ReadError, Report};
pub use self::junit_report::JunitReport;
pub use self::publish_results::PublishResults;
pub use self::test_reporter::TestReporter;
use super::find::{Dialect, FindError};
use crate::job::{ActionStep, StepResult};

fn find(step: &ActionStep, dialect: Dialect, folder: &Path, pattern: &str) -> StepResult<BTreeSet<PathBuf>> {
    dialect.find(step.files(), folder, pattern).map_err(|error| match error {
        FindError::Io(cause) => cause.into(),
        unsupported => step.unsupported(&unsupported.to_string()),
    })
}

/// The report, or why it is malformed. What that means for the step differs from action to action.
fn read(step: &ActionStep, path: &Path, file: impl Read) -> StepResult<Result<Report, String>> {
    let fault = |cause: ReadError| format!("cannot read {}: {cause}", shown(step, path));
    match Report::read(BufReader::new(file)) {
        Ok(report) => Ok(Ok(report)),
        Err(malformed @ ReadError::Malformed { .. }) => Ok(Err(fault(malformed))),
        Err(other) => Err(step.unsupported(&fault(other))),
    }
}

fn shown(step: &ActionStep, path: &Path) -> String {
    path.strip_prefix(step.workspace()).unwrap_or(path).display().to_string()
}

/// The JavaScript actions take only this spelling for true, and their default only if the input is not given.
fn is_true(step: &ActionStep, name: &str, default: bool) -> bool {
    step.given(name).map_or(default, |given| given == "true")
}

/// Says that a step which passes would still turn the commit red.
fn warn_of_check(step: &mut ActionStep, input: &str) -> StepResult {
    step.warn(&format!("on GitHub the action's own check fails, but without `{input}: true` its step passes"))
}
