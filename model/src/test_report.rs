//! The results of single tests, as a step read them from a test runner's report.

use serde::{Deserialize, Serialize};

use crate::Outcome;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct TestReport {
    pub passed: u64,
    pub failed: u64,
    pub skipped: u64,
    /// The failed tests come first. The counts also cover the tests that did not fit.
    pub cases: Vec<TestResult>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TestResult {
    /// The test's class, or else its suite.
    pub suite: String,
    pub name: String,
    pub outcome: Outcome,
    pub duration_ms: u64,
    /// Why the test failed or was skipped.
    pub message: Option<String>,
}

impl TestResult {
    /// The most bytes that are kept of each text.
    pub const MAX_TEXT_BYTES: usize = 1000;

    /// Joins the test's suite, its name and the first line of its message.
    pub fn heading(&self) -> String {
        let message = self.message.as_deref().and_then(|message| message.lines().next());
        let parts = [Some(self.suite.as_str()), Some(self.name.as_str()), message];
        parts.into_iter().flatten().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": ")
    }

    fn size(&self) -> usize {
        serde_json::to_string(self).map_or(0, |json| json.len() + 1)
    }
}

impl TestReport {
    /// The most bytes of JSON that the tests of one run take in its record.
    pub const MAX_BYTES: usize = 4 << 20;
    /// A report is trimmed when it has more tests than this. It is twice as many as could fit in
    /// [`Self::MAX_BYTES`], so that trimming is rare.
    const MAX_UNTRIMMED: usize = 120_000;

    pub fn add(&mut self, test: TestResult) {
        match test.outcome {
            Outcome::Success => self.passed += 1,
            Outcome::Skipped => self.skipped += 1,
            Outcome::Failure | Outcome::Cancelled => self.failed += 1,
        }
        self.cases.push(test);
        if self.cases.len() > Self::MAX_UNTRIMMED {
            self.trim(Self::MAX_BYTES);
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.passed += other.passed;
        self.failed += other.failed;
        self.skipped += other.skipped;
        self.cases.extend(other.cases);
    }

    /// Keeps the tests that fit in so many bytes, the failed ones before the others.
    pub fn trim(&mut self, bytes: usize) {
        self.cases.sort_by_key(|test| test.outcome != Outcome::Failure);
        let mut used = 0;
        self.cases.retain(|test| {
            used += test.size();
            used <= bytes
        });
    }

    /// Returns how many bytes the report's tests take in a record.
    pub fn size(&self) -> usize {
        self.cases.iter().map(TestResult::size).sum()
    }

    /// Returns the counts as text, such as `3 passed, 1 failed, 0 skipped`.
    pub fn totals(&self) -> String {
        format!("{} passed, {} failed, {} skipped", self.passed, self.failed, self.skipped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn trimming_keeps_the_counts_and_the_failures() {
        let mut report = TestReport::default();
        for number in 0..100 {
            let outcome = if number == 99 { Outcome::Failure } else { Outcome::Success };
            report.add(TestResult {
                suite: "s".into(),
                name: number.to_string(),
                outcome,
                duration_ms: 0,
                message: None,
            });
        }
        report.trim(200);
        assert_eq!(report.totals(), "99 passed, 1 failed, 0 skipped");
        assert_eq!(report.cases.iter().map(TestResult::heading).collect::<Vec<_>>(), ["s: 99", "s: 0"]);
        assert!(report.size() <= 200);
    }
}
