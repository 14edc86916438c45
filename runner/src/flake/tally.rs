//! Counts how often each step and each test has failed.

use std::collections::BTreeMap;

use repro_model::{Outcome, RunId, RunRecord, TestResult};
use serde::Serialize;

pub struct Try {
    pub seed: u32,
    pub cores: usize,
    /// The store has it only if the try failed.
    pub record: RunRecord,
    /// The name by which a user can refer to the first step that failed.
    pub failed_step: Option<String>,
}

impl Try {
    pub fn has_failed(&self) -> bool {
        self.record.result != Some(Outcome::Success)
    }

    pub fn kept_run(&self) -> Option<&RunId> {
        self.has_failed().then_some(&self.record.id)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Rate {
    /// The number of tries that ran it, and did not skip it.
    pub tries: usize,
    pub failed: usize,
    /// A run in which it failed. A failure under `continue-on-error` may leave none.
    pub run: Option<RunId>,
}

impl Rate {
    fn count(&mut self, outcome: Outcome, kept: Option<&RunId>) {
        self.tries += usize::from(outcome != Outcome::Skipped);
        if matches!(outcome, Outcome::Failure | Outcome::Cancelled) {
            self.failed += 1;
            self.run = self.run.take().or(kept.cloned());
        }
    }
}

#[derive(Serialize)]
pub struct StepRate {
    /// It counts from 1.
    pub number: usize,
    pub name: String,
    #[serde(flatten)]
    pub rate: Rate,
}

#[derive(Serialize)]
pub struct TestRate {
    pub suite: String,
    pub name: String,
    #[serde(flatten)]
    pub rate: Rate,
    /// That of its first failure.
    pub message: Option<String>,
}

#[derive(Default)]
struct TestCount {
    rate: Rate,
    message: Option<String>,
    /// How many of the trimmed tries list it.
    in_trimmed: usize,
}

#[derive(Default)]
pub struct Tally {
    /// The position of the step with which each try began.
    pub first_step: usize,
    /// Their records list only the tests that failed.
    pub tries: Vec<Try>,
    steps: BTreeMap<usize, StepRate>,
    tests: BTreeMap<(String, String), TestCount>,
    /// How many tries had too many tests for their record to list all that passed.
    trimmed: usize,
}

impl Tally {
    pub fn new(first_step: usize) -> Self {
        Self { first_step, ..Self::default() }
    }

    pub fn add(&mut self, mut ended: Try) {
        let kept = ended.kept_run().cloned();
        let mut cases = Vec::new();
        let mut is_trimmed = false;
        for (position, step) in ended.record.steps.iter_mut().enumerate().skip(self.first_step) {
            let new = || StepRate { number: position + 1, name: step.name.clone(), rate: Rate::default() };
            self.steps.entry(position).or_insert_with(new).rate.count(step.outcome, kept.as_ref());
            if let Some(report) = &mut step.tests {
                is_trimmed |= (report.cases.len() as u64) < report.passed + report.failed + report.skipped;
                cases.extend(report.cases.iter().cloned());
                report.cases.retain(|test| test.outcome == Outcome::Failure);
            }
        }
        self.add_tests(cases, is_trimmed, kept.as_ref());
        self.tries.push(ended);
    }

    /// A test counts once in a try, although both the step that ran it and a reporter may list it.
    fn add_tests(&mut self, mut cases: Vec<TestResult>, is_trimmed: bool, kept: Option<&RunId>) {
        let rank = |test: &TestResult| (test.outcome != Outcome::Failure, test.outcome == Outcome::Skipped);
        cases.sort_by(|a, b| (&a.suite, &a.name, rank(a)).cmp(&(&b.suite, &b.name, rank(b))));
        cases.dedup_by(|later, first| (&later.suite, &later.name) == (&first.suite, &first.name));
        self.trimmed += usize::from(is_trimmed);
        for TestResult { suite, name, outcome, message, .. } in cases {
            let count = self.tests.entry((suite, name)).or_default();
            count.rate.count(outcome, kept);
            count.in_trimmed += usize::from(is_trimmed);
            count.message = count.message.take().or(message.filter(|_| outcome == Outcome::Failure));
        }
    }

    pub fn failed(&self) -> usize {
        self.tries.iter().filter(|ended| ended.has_failed()).count()
    }

    pub fn steps(&self) -> Vec<&StepRate> {
        self.steps.values().collect()
    }

    /// Lists the tests, those that failed most often first.
    pub fn tests(&self) -> Vec<TestRate> {
        let rate_of = |((suite, name), count): (&(String, String), &TestCount)| TestRate {
            suite: suite.clone(),
            name: name.clone(),
            // A record drops the tests that passed first.
            rate: Rate { tries: count.rate.tries + self.trimmed - count.in_trimmed, ..count.rate.clone() },
            message: count.message.clone(),
        };
        let mut all: Vec<TestRate> = self.tests.iter().map(rate_of).collect();
        all.sort_by_key(|test| std::cmp::Reverse(test.rate.failed));
        all
    }
}

#[cfg(test)]
mod tests {
    use Outcome::{Failure, Skipped, Success};

    use super::*;

    fn rates(tries: &[(&[(&str, Outcome)], bool)]) -> Vec<String> {
        let mut tally = Tally::new(0);
        for (cases, is_trimmed) in tries {
            let case = |&(name, outcome): &(&str, Outcome)| TestResult {
                suite: String::new(),
                name: name.into(),
                outcome,
                duration_ms: 0,
                message: None,
            };
            tally.add_tests(cases.iter().map(case).collect(), *is_trimmed, None);
        }
        tally.tests().iter().map(|it| format!("{} {}/{}", it.name, it.rate.failed, it.rate.tries)).collect()
    }

    #[test]
    fn a_test_counts_once_in_each_try_that_ran_it() {
        let first = [("a", Success), ("b", Success), ("b", Failure), ("b", Failure)];
        assert_eq!(rates(&[(&first, false), (&[("a", Skipped), ("b", Success)], false)]), ["b 1/2", "a 0/1"]);
    }

    #[test]
    fn a_test_that_a_trimmed_record_lacks_has_passed() {
        assert_eq!(rates(&[(&[("z", Failure)], true), (&[("a", Success)], true)]), ["z 1/2", "a 0/2"]);
    }
}
