//! Guesses where a job's setup ends and its tests begin.

use repro_builtins::Served;
use repro_plan::JobSpec;
use repro_workflow::{Step, StepBody};

const TESTING: [&str; 16] = [
    "check", "ctest", "e2e", "jest", "mocha", "nextest", "nox", "phpunit", "pytest", "rspec", "runtests",
    "test", "tests", "tox", "unittest", "vitest",
];
const INSTALLING: [&str; 5] = ["apt", "dependencies", "install", "setup", "sync"];

#[derive(Debug, PartialEq)]
enum Purpose {
    SetsUp,
    Tests,
    Unknown,
}

/// Returns the position of the first step that looks like a test, else of the last script, else the number of steps.
pub fn first_test(spec: &JobSpec) -> usize {
    let steps = spec.steps();
    let is_script = |step: &Step| matches!(step.body, StepBody::Run { .. }) && is_due(spec, step);
    let test = steps.iter().position(|step| purpose_of(spec, step) == Purpose::Tests);
    test.or(steps.iter().rposition(is_script)).unwrap_or(steps.len())
}

/// Returns the position of the first step that looks like a test, else of the first that does more than set up. In doubt
/// the setup ends early, since a step of the setup is never seen to be flaky.
pub fn guess(spec: &JobSpec) -> usize {
    let purposes: Vec<Purpose> = spec.steps().iter().map(|step| purpose_of(spec, step)).collect();
    let first = |wanted| purposes.iter().position(|purpose| *purpose == wanted);
    first(Purpose::Tests).or(first(Purpose::Unknown)).unwrap_or(0)
}

fn is_due(spec: &JobSpec, step: &Step) -> bool {
    spec.why_skipped(step).is_none() && !step.condition.never_holds(&spec.context)
}

fn purpose_of(spec: &JobSpec, step: &Step) -> Purpose {
    if !is_due(spec, step) {
        return Purpose::SetsUp;
    }
    let name = if step.name.is_some() { step.written_name.as_str() } else { "" };
    let label = format!("{name} {}", step.id.as_deref().unwrap_or_default());
    match (&step.body, spec.served(step)) {
        (StepBody::Run { script, .. }, _) => {
            classify(&label, spec.file.source.get(script.span.start..script.span.end).unwrap_or_default())
        }
        (_, Some(Served::BuiltIn(_))) | (StepBody::Wait(_) | StepBody::Cancel(_), _) => Purpose::SetsUp,
        (StepBody::Uses { action, .. }, _) => classify(&label, &action.value.to_string()),
    }
}

fn classify(label: &str, script: &str) -> Purpose {
    let has = |text: &str, wanted: &[&str]| {
        // A definition such as `-DBUILD_TESTS=ON` runs no test.
        let terms = text.split_whitespace().filter(|term| !term.starts_with("-d") || !term.contains('='));
        let mut words = terms.flat_map(|term| term.split(|letter: char| !letter.is_ascii_alphanumeric()));
        words.any(|word| wanted.iter().any(|it| word.eq_ignore_ascii_case(it)))
    };
    // `python setup.py test` installs nothing, and neither does checking out.
    let plain = |text: &str| text.to_lowercase().replace("setup.py", "").replace("check out", "");
    let label = plain(label);
    let script = plain(script).replace("\\\r\n", " ").replace("\\\n", " ");
    let commands = script.split(['\n', ';', '&', '|']).map(str::trim);
    let commands: Vec<&str> =
        commands.filter(|it| it.contains(char::is_alphabetic) && !it.starts_with('#')).collect();
    let installs = |text: &str| has(text, &INSTALLING) || text == "npm ci";
    if commands.iter().chain([&label.as_str()]).any(|text| has(text, &TESTING) && !installs(text)) {
        Purpose::Tests
    } else if installs(&label) || commands.iter().all(|command| installs(command)) {
        Purpose::SetsUp
    } else {
        Purpose::Unknown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_that_installs_a_test_runner_is_no_test() {
        let cases = [
            ("", "pip install pytest", Purpose::SetsUp),
            ("", "|\n  sudo apt-get update\n  # for the tests\n  pip install \\\n  tox", Purpose::SetsUp),
            ("Install test dependencies", "./fetch.sh", Purpose::SetsUp),
            ("", "npm ci", Purpose::SetsUp),
            ("Install", "pip install . && python -m pytest", Purpose::Tests),
            ("Unit Tests", "./run.sh", Purpose::Tests),
            ("", "python setup.py test", Purpose::Tests),
            ("", "make check", Purpose::Tests),
            ("", "cmake -B build -DFMT_TEST=ON", Purpose::Unknown),
            ("Build", "cmake --build latest", Purpose::Unknown),
        ];
        for (label, script, expected) in cases {
            assert_eq!(classify(label, script), expected, "{label}: {script}");
        }
    }
}
