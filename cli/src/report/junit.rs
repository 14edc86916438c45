//! JUnit XML: a suite for each cell, and a case for each step.

use std::io;
use std::path::Path;
use std::time::Duration;

use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};
use repro_cache::{NewFile, Store};
use repro_core::{CellResult, Error, Result};
use repro_model::{Outcome, RunRecord};

use crate::output_file::would_lose;

/// How many bytes from the end of a failed step's log go into its test case.
const LOG_BYTES: u64 = 64 << 10;

/// Writes the report. Each result comes with its run's address, if it was pushed.
pub fn write<'a>(
    path: &Path,
    store: &Store,
    results: impl Iterator<Item = (&'a CellResult, Option<&'a str>)>,
) -> Result<()> {
    let mut report = Report::new("repro");
    report.add_test_suites(results.map(|(result, url)| suite(store, result, url)));
    save(path, &report)
}

/// Finds out before the build whether the file can be written, and deletes an earlier report, which must not pass for
/// this build's. Nothing is written yet, since a new file in the project would count as an edit.
pub fn prepare(path: &Path) -> Result<()> {
    let is_report = |start: &[u8]| String::from_utf8_lossy(start).contains("<testsuite");
    if would_lose(path, is_report).map_err(fault)? {
        let message = format!("--junit: {} is there already, and is no JUnit report", path.display());
        return Err(Error::with_hint(message, "move it away, or choose another name"));
    }
    match path.metadata() {
        Ok(found) if found.is_dir() => {
            Err(fault(io::Error::other(format!("{} is a folder", path.display()))))
        }
        Ok(found) if !found.is_file() => Ok(()),
        Ok(_) if path.is_symlink() => fs_err::write(path, "").map_err(fault),
        Ok(_) => fs_err::remove_file(path).map_err(fault),
        Err(_) => make_folder(path).and_then(|()| NewFile::beside(path, 0o644)).map(drop).map_err(fault),
    }
}

fn fault(cause: io::Error) -> Error {
    Error::input(format!("--junit: {cause}"))
}

fn make_folder(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs_err::create_dir_all)
}

/// Reports an error that ended the build before it had results.
pub fn write_fault(path: &Path, message: &str) -> Result<()> {
    let mut report = Report::new("repro");
    let mut suite = TestSuite::new("repro");
    suite.add_test_case(case("repro", "build", TestCaseStatus::non_success(NonSuccessKind::Error), message));
    report.add_test_suite(suite);
    save(path, &report)
}

fn save(path: &Path, report: &Report) -> Result<()> {
    let text = report.to_string().map_err(|cause| Error::Machine(cause.to_string()))?;
    make_folder(path).and_then(|()| NewFile::write(path, text.as_bytes())).map_err(fault)
}

fn case(cell: &str, name: &str, mut status: TestCaseStatus, message: &str) -> TestCase {
    if !message.is_empty() {
        status.set_message(message);
    }
    let mut case = TestCase::new(name, status);
    case.set_classname(cell);
    case
}

fn suite(store: &Store, result: &CellResult, url: Option<&str>) -> TestSuite {
    let id = result.cell.id.as_str();
    let mut suite = TestSuite::new(&result.cell.name);
    let record = result.record.as_ref();
    if let Some(record) = record {
        suite.set_time(Duration::from_millis(record.duration_ms));
        suite.add_property(("run", record.id.as_str())).add_properties(url.map(|url| ("url", url)));
        suite.add_test_cases((0..record.steps.len()).map(|position| step(store, record, position, url)));
    }
    // What no step accounts for is a case of its own.
    let status = match result.result {
        Outcome::Skipped => TestCaseStatus::skipped(),
        Outcome::Cancelled if record.is_none() => TestCaseStatus::skipped(),
        Outcome::Success => return suite,
        _ if record.is_some_and(|record| record.first_failure().is_some() && record.error.is_none()) => {
            return suite;
        }
        _ => TestCaseStatus::non_success(NonSuccessKind::Error),
    };
    let cause = record.and_then(|record| record.error.as_deref()).or(result.reason.as_deref());
    suite.add_test_case(case(id, &result.cell.name, status, cause.unwrap_or(result.result.as_str())));
    suite
}

fn step(store: &Store, record: &RunRecord, position: usize, url: Option<&str>) -> TestCase {
    let step = &record.steps[position];
    let (status, message) = match step.conclusion {
        Outcome::Success => (TestCaseStatus::success(), String::new()),
        Outcome::Skipped => (TestCaseStatus::skipped(), step.reason.clone().unwrap_or_default()),
        Outcome::Cancelled => (TestCaseStatus::skipped(), "cancelled".into()),
        Outcome::Failure => {
            let mut status = TestCaseStatus::non_success(NonSuccessKind::Failure);
            let replay = url.map(|url| format!("\nrepro replay {url}\n")).unwrap_or_default();
            status.set_description(super::end_of_log(store, record, position, LOG_BYTES) + &replay);
            (status, step.failure())
        }
    };
    // Readers tell cases apart by their names, and steps may share one.
    let mut case = case(&record.cell, &format!("{}. {}", position + 1, step.name), status, &message);
    case.set_time(Duration::from_millis(step.duration_ms));
    case
}
