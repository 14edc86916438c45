//! GitHub's own test cases, read from a `shared/conformance` folder beside the repository.

#![allow(clippy::unwrap_used)]

#[path = "../../tests/support/shared.rs"]
mod shared;

use std::fs;
use std::path::{Path, PathBuf};

use repro_workflow::expr::{self, Context, EvalError, SyntaxErrorKind};
use repro_workflow::{Diagnostic, JobBody, Object, Value, check_calls, parse};
use serde_json::Value as Json;

fn files(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

#[test]
fn every_expression_case_passes() {
    let Some(folder) = shared::folder("conformance/expressions") else { return };
    let mut count = 0;
    let mut failures = Vec::new();
    for file in files(&folder) {
        let groups: Json = serde_json::from_str(&fs::read_to_string(file).unwrap()).unwrap();
        for case in groups.as_object().unwrap().values().flat_map(|cases| cases.as_array().unwrap()) {
            count += 1;
            failures.extend(check_expression(case).err().map(|fault| format!("{}: {fault}", case["expr"])));
        }
    }
    assert_eq!(failures, [""; 0]);
    assert_eq!(count, 1020);
}

fn check_expression(case: &Json) -> Result<(), String> {
    let values: Object = case["contexts"].as_object().cloned().unwrap_or_default().into_iter().collect();
    let scope: Vec<&str> = values.iter().map(|(name, _)| name).collect();
    // The cases assume 1 MiB of UTF-16, the budget of GitHub's bare evaluator. Workflows get more.
    let context = Context { max_bytes: 1 << 19, ..Context::new(values.clone()) };
    let source = case["expr"].as_str().unwrap();
    let outcome = match expr::parse(source, &scope) {
        // A blank condition is no fault, and has no value. `schema` sees to that before it parses.
        Err(_) if source.trim().is_empty() => Ok(Value::Null),
        Err(error) => Err(github_syntax_wording(&error.kind)),
        Ok(expr) => expr.evaluate(&context).map_err(|error| vec![github_eval_wording(&error).into()]),
    };
    match (outcome, case["err"]["value"].as_str()) {
        (Ok(value), None) if value == Value::from(case["result"]["value"].clone()) => Ok(()),
        (Err(wordings), Some(expected)) if wordings.iter().any(|wording| expected.contains(wording)) => {
            Ok(())
        }
        (outcome, _) => Err(format!("got {outcome:?}, expected {} {}", case["result"], case["err"])),
    }
}

/// What GitHub's message holds for the same fault.
fn github_syntax_wording(kind: &SyntaxErrorKind) -> Vec<String> {
    match kind {
        SyntaxErrorKind::Unexpected(token) => vec![format!("Unexpected symbol: '{token}'")],
        SyntaxErrorKind::UnexpectedEnd => vec!["Unexpected end of expression".into()],
        SyntaxErrorKind::UnknownContext(name) => vec![format!("Unrecognized named-value: '{name}'")],
        SyntaxErrorKind::UnknownFunction(name) => vec![format!("Unrecognized function: '{name}'")],
        SyntaxErrorKind::Arguments { .. } => vec!["parameters supplied".into()],
        SyntaxErrorKind::TooDeep => vec!["max expression depth".into()],
        SyntaxErrorKind::TooLong => vec!["max expression length".into()],
    }
}

fn github_eval_wording(error: &EvalError) -> &'static str {
    match error {
        EvalError::Format(_) => "format string is invalid",
        EvalError::FormatArguments(_) => "references more arguments",
        EvalError::Json(_) => "JSON",
        EvalError::CasePredicate => "case predicate",
        EvalError::HashFiles(_) => "hashFiles",
        EvalError::TooLarge(_) => "maximum allowed memory",
    }
}

const LOWERED_LIMIT: &str = "the case lowers a limit through an option of GitHub's test harness";
const REPOSITORY_SETTING: &str = "the default permissions are a repository setting, which no file shows";

/// Cases that GitHub calls invalid and that pass here without a word, each with the reason.
const DECIDED_AGAINST: &[(&str, &str)] = &[
    ("errors-anchor-tag", "GitHub has since added anchors"),
    ("errors-max-depth", LOWERED_LIMIT),
    ("errors-max-file-size", LOWERED_LIMIT),
    ("errors-max-job-limit-with-reusable-workflow", LOWERED_LIMIT),
    ("errors-max-result-size", LOWERED_LIMIT),
    ("errors-reusable-workflow-job-nested-depth-exceeded", LOWERED_LIMIT),
    ("errors-reusable-workflow-max-result-size", LOWERED_LIMIT),
    ("errors-reusable-workflow-permissions-not-allowed-job-level-from-caller-default", REPOSITORY_SETTING),
    (
        "errors-reusable-workflow-permissions-not-allowed-workflow-level-from-caller-default",
        REPOSITORY_SETTING,
    ),
];

#[test]
fn valid_workflows_parse_and_invalid_ones_are_reported() {
    let Some(folder) = shared::folder("conformance/workflows") else { return };
    let files = files(&folder);
    let mut failures = Vec::new();
    for file in &files {
        let name = file.file_stem().unwrap().to_str().unwrap();
        let text = fs::read_to_string(file).unwrap().replace("\r\n", "\n");
        let documents: Vec<&str> = text.split("\n---\n").collect();
        let excused = DECIDED_AGAINST.iter().any(|(case, _)| *case == name);
        failures.extend(check_workflow(&documents, excused).err().map(|fault| format!("{name}: {fault}")));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert_eq!(files.len(), 195);
}

/// The documents are options, the workflow, pairs of a name and a called workflow, and the result.
fn check_workflow(documents: &[&str], excused: bool) -> Result<(), String> {
    let [_, source, called @ .., expected] = documents else { return Err("too few documents".into()) };
    let expected: Json = serde_json::from_str(expected).unwrap();
    let parsed = parse(source);
    let mut diagnostics = parsed.diagnostics;
    if let Some(workflow) = &parsed.workflow {
        let mut load = |name: &str| parse(called.chunks(2).find(|pair| pair[0].trim() == name)?[1]).workflow;
        diagnostics.extend(check_calls(workflow, &mut load));
    }
    if expected.get("errors").is_some() {
        return if diagnostics.is_empty() == excused {
            Ok(())
        } else {
            Err(format!("invalid, got {diagnostics:?}"))
        };
    }
    if diagnostics.iter().any(Diagnostic::is_error) {
        return Err(format!("valid, got {diagnostics:?}"));
    }
    let steps = |body: &JobBody| if let JobBody::Steps(job) = body { job.steps.len() } else { 0 };
    let jobs: Vec<_> =
        parsed.workflow.unwrap().jobs.into_iter().map(|job| (job.id.value, steps(&job.body))).collect();
    let expected_jobs: Vec<_> = (expected["jobs"].as_array().unwrap().iter())
        .map(|job| {
            let id = job["id"].as_str().or(job["id"]["lit"].as_str()).unwrap();
            (id.to_owned(), job["steps"].as_array().map_or(0, Vec::len))
        })
        .collect();
    if jobs == expected_jobs {
        Ok(())
    } else {
        Err(format!("jobs and steps {jobs:?}, expected {expected_jobs:?}"))
    }
}
