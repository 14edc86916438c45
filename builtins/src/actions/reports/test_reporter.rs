//! `dorny/test-reporter`.

use std::path::{Path, PathBuf};

use fancy_regex::Regex;
use globset::{GlobBuilder, GlobSetBuilder};
use repro_core::{StepError, StepResult, TEMP};
use repro_model::Outcome;

use super::junit::{Case, Report, Suite};
use super::{find, is_true, read, shown};
use crate::find::Dialect;
use crate::{Action, ActionContext, Post, Role};

const FORMATS: [&str; 6] =
    ["java-junit", "jest-junit", "phpunit-junit", "python-xunit", "swift-xunit", "tester-junit"];

pub struct TestReporter;

/// The reports that have been read so far.
#[derive(Default)]
struct Totals {
    files: usize,
    seconds: f64,
}

impl Action for TestReporter {
    fn inputs(&self) -> &'static [&'static str] {
        &[
            "artifact",
            "fail-on-empty",
            "fail-on-error",
            "max-annotations",
            "name",
            "path",
            "path-replace-backslashes",
            "reporter",
            "working-directory",
            // These shape the report on GitHub.
            "badge-title",
            "collapsed",
            "list-files",
            "list-suites",
            "list-tests",
            "only-summary",
            "report-title",
            "token",
            "use-actions-summary",
        ]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn acts_on_github(&self) -> bool {
        true
    }

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        check_inputs(step)?;
        let mut patterns = step.input("path").to_owned();
        if is_true(step, "path-replace-backslashes", false) {
            patterns = patterns.replace('\\', "/");
        }
        // As in the action, a space after a comma is part of the next pattern.
        let patterns: Vec<&str> = patterns.split(',').collect();
        let mut totals = Totals::default();
        match step.input("artifact") {
            "" => read_files(step, &patterns, &mut totals)?,
            name => read_artifacts(step, name, &patterns, &mut totals)?,
        }

        let tests = step.job.close_tests()?;
        let summary = format!("{TEMP}/test-reporter-summary-{}.md", step.job.github("action"));
        step.files().write(summary.as_ref(), format!("{}\n", tests.totals()).as_bytes())?;
        step.set_output("summary_file", &summary)?;
        step.set_output("conclusion", if tests.failed > 0 { "failure" } else { "success" })?;
        step.set_output("passed", &tests.passed.to_string())?;
        step.set_output("failed", &tests.failed.to_string())?;
        step.set_output("skipped", &tests.skipped.to_string())?;
        step.set_output("time", &(totals.seconds * 1000.0).round().to_string())?;
        if tests.failed > 0 && is_true(step, "fail-on-error", true) {
            return Err(StepError::failed(format!("the reports have failed tests: {}", tests.totals())));
        }
        if totals.files == 0 {
            let message = format!("no report matches `{}`", step.input("path"));
            if is_true(step, "fail-on-empty", true) || step.is_before((1, 7)) {
                return Err(StepError::failed(message));
            }
            step.warn(&message)?;
        }
        Ok(None)
    }
}

fn check_inputs(step: &ActionContext) -> StepResult {
    if let Some(name) = ["name", "path", "reporter"].iter().find(|name| step.input(name).is_empty()) {
        return Err(StepError::failed(format!("the input `{name}` is required")));
    }
    for name in ["list-suites", "list-tests", "list-files"] {
        if !["all", "failed", "none"].contains(&step.input_or(name, "all")) {
            return Err(StepError::failed(format!("`{name}` must be all, failed or none")));
        }
    }
    if !step.input_or("max-annotations", "10").parse().is_ok_and(|count: u32| count <= 50) {
        return Err(StepError::failed("`max-annotations` must be a number from 0 to 50"));
    }
    match step.input("reporter") {
        format if FORMATS.contains(&format) => Ok(()),
        format => Err(step.unsupported(&format!("repro reads {}, and not `{format}`", FORMATS.join(", ")))),
    }
}

fn read_files(step: &mut ActionContext, patterns: &[&str], totals: &mut Totals) -> StepResult {
    let folder: PathBuf = step.workspace().join(step.input("working-directory"));
    // The action asks git for the files to annotate, so it fails in a job without a checkout.
    let list = if step.input("max-annotations") == "0" { ":" } else { "git ls-files > /dev/null" };
    step.run_by("sh", &format!("cd \"$1\"; {list}"), &[&folder.to_string_lossy()])?;
    // Each pattern is searched alone, so one that excludes has no effect.
    for pattern in patterns.iter().filter(|pattern| !pattern.starts_with('!')) {
        for path in find(step, Dialect::FAST_GLOB, &folder, pattern)? {
            if step.files().metadata(&path)?.is_file() {
                let report = read(step, &path, step.files().open(&path)?)?;
                count(step, &path, &report.map_err(StepError::Failed)?, totals)?;
            }
        }
    }
    Ok(())
}

/// Reads the reports in artifacts. `name` is an artifact's name, or a regular expression between slashes.
fn read_artifacts(
    step: &mut ActionContext,
    name: &str,
    patterns: &[&str],
    totals: &mut Totals,
) -> StepResult {
    if step.job.github("event_name") == "workflow_run" {
        return Err(step.unsupported("it reads the artifacts of another workflow's run on GitHub"));
    }
    let invalid =
        |cause: &dyn std::fmt::Display| StepError::failed(format!("invalid `artifact` or `path`: {cause}"));
    let expression = match name.strip_prefix('/').and_then(|rest| rest.rsplit_once('/')) {
        Some((expression, flags)) if flags.contains('i') => format!("(?i){expression}"),
        Some((expression, _)) => expression.to_owned(),
        None => format!("^{}$", fancy_regex::escape(name)),
    };
    let names = Regex::new(&expression).map_err(|cause| invalid(&cause))?;
    let mut paths = GlobSetBuilder::new();
    for pattern in patterns {
        if pattern.starts_with('!') || pattern.contains('(') {
            return Err(step.unsupported(&format!("repro cannot match `{pattern}` within an artifact")));
        }
        let glob = GlobBuilder::new(pattern.trim_start_matches("./")).literal_separator(true).build();
        paths.add(glob.map_err(|cause| invalid(&cause))?);
    }
    let paths = paths.build().map_err(|cause| invalid(&cause))?;
    for artifact in step.job.artifacts(None)? {
        if !names.is_match(&artifact.name).map_err(|cause| invalid(&cause))? {
            continue;
        }
        let (tree, withheld) = step.job.open_artifact(&artifact)?;
        // A report that quotes a secret is not in the store, and counts all the same.
        for (path, content) in withheld.files.into_iter().filter(|(path, _)| paths.is_match(path)) {
            let report = read(step, &path, content)?;
            count(step, &path, &report.map_err(StepError::Failed)?, totals)?;
        }
        for entry in tree.entries() {
            if let Some((digest, _)) = entry.node.object().filter(|_| paths.is_match(&entry.path)) {
                let report = read(step, &entry.path, step.lease.store().open_checked(digest)?)?;
                count(step, &entry.path, &report.map_err(StepError::Failed)?, totals)?;
            }
        }
    }
    Ok(())
}

fn count(step: &mut ActionContext, path: &Path, report: &Report, totals: &mut Totals) -> StepResult {
    let format = step.input("reporter");
    let suites = counted_suites(report, format).map_err(|cause| {
        StepError::failed(format!("{} is no {format} report: {cause}", shown(step, path)))
    })?;
    let ignores_errors = format == "jest-junit" && step.is_before((2, 7));
    totals.files += 1;
    let of_suites = || suites.iter().filter_map(|suite| suite.seconds).sum();
    totals.seconds += report.suites.first().and_then(|root| root.seconds).unwrap_or_else(of_suites);
    for suite in &suites {
        for case in &suite.cases {
            step.job.add_test(case.result(suite, outcome(case, ignores_errors)));
        }
    }
    Ok(())
}

/// Returns the suites that the action's parser for this format reads, or the reason why that parser would fail.
fn counted_suites<'r>(report: &'r Report, format: &str) -> Result<Vec<&'r Suite>, &'static str> {
    if !report.is_junit() || format == "jest-junit" && report.root != "testsuites" {
        return Err("its root element is not `testsuites`");
    }
    let depth = if format == "phpunit-junit" { usize::MAX } else { 1 };
    let suites: Vec<&Suite> = report.outer_suites().flat_map(|nested| nested.iter().take(depth)).collect();
    let lacks_name =
        |suite: &&Suite| suite.name.is_none() || suite.cases.iter().any(|case| case.name.is_none());
    if format != "tester-junit" && suites.iter().any(lacks_name) {
        return Err("a suite or a test has no name");
    }
    Ok(suites)
}

fn outcome(case: &Case, ignores_errors: bool) -> Outcome {
    if case.failures > 0 || case.errors > 0 && !ignores_errors {
        Outcome::Failure
    } else if case.skips > 0 {
        Outcome::Skipped
    } else {
        Outcome::Success
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_format_looks_at_its_own_suites() {
        let nested = "<testsuite name='a'><testsuite name='b'><testcase name='c'/></testsuite></testsuite>";
        for (text, format, expected) in [
            (nested, "java-junit", Some(1)),
            (nested, "phpunit-junit", Some(2)),
            (nested, "jest-junit", None),
            ("<testsuites/>", "jest-junit", Some(0)),
            ("<testsuite/>", "java-junit", None),
            ("<coverage/>", "java-junit", None),
            ("", "java-junit", None),
        ] {
            let report = Report::read(text.as_bytes()).unwrap();
            assert_eq!(
                counted_suites(&report, format).ok().map(|suites| suites.len()),
                expected,
                "{format} {text}"
            );
        }
    }
}
