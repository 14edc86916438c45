//! What a run of one cell leaves behind.

use std::fmt;

use indexmap::IndexMap;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    CommitSummary, CompilerCacheUse, Conditions, Deviation, Deviations, Digest, LayerId, Outcome, RootfsId,
    TestReport, Usage,
};

/// Identifies a run by eight hexadecimal digits.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct RunId(String);

impl TryFrom<String> for RunId {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u32::from_str_radix(&text, 16).map(Self::new)
    }
}

impl RunId {
    pub fn new(number: u32) -> Self {
        Self(format!("{number:08x}"))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the id as a number, which workflows expect in `github.run_id`.
    pub fn number(&self) -> u32 {
        u32::from_str_radix(&self.0, 16).unwrap_or_default()
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(&self.0)
    }
}

/// Describes one run of one cell. Secrets are masked in all of its text.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RunRecord {
    /// [`RunRecord::FORMAT`] for a new run. A replayed or resumed run keeps the format of its original.
    pub format: u32,
    pub id: RunId,
    /// The first run of this workflow in the same `repro build`. Such runs share their artifacts.
    pub build: RunId,
    /// The project's normalised `origin` URL, else its path.
    pub project: String,
    /// The workflow's path within the project.
    pub workflow: String,
    pub job: String,
    pub cell: String,
    pub name: String,
    pub matrix: serde_json::Value,
    pub event: String,
    #[serde(rename = "ref")]
    pub git_ref: String,
    pub sha: String,
    pub started: Timestamp,
    pub duration_ms: u64,
    /// The result is `None` until the run ends.
    pub result: Option<Outcome>,
    /// What went wrong outside any step.
    pub error: Option<String>,
    /// The base system, such as `debian:12`.
    pub base: String,
    pub layers: Vec<LayerId>,
    pub rootfs: Option<RootfsId>,
    pub outputs: IndexMap<String, String>,
    /// What this cell uploaded under each name, before any merge with other cells' files.
    pub artifacts: IndexMap<String, Digest>,
    /// The steps in the order in which they ran, post steps included. A step's position names its log.
    pub steps: Vec<StepRecord>,
    /// The trees that the run's inputs and artifacts refer to. The store keeps them as long as it keeps the run.
    pub trees: Vec<Digest>,
    /// Whether the run ended and the recorder saw all that it fetched.
    pub is_replayable: bool,
    pub repeats: Option<Repeats>,
    /// For an imported run, the digest of its bundle or of its record on a server.
    pub imported: Option<Digest>,
    /// Whether the run came from another machine, or repeats one that did. Nothing in such a record is trusted.
    pub is_foreign: bool,
    /// How the run differs from CI's run of its commit. It is `None` in format 1, and in a run that has only just
    /// begun.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deviations: Option<Deviations>,
    /// The commit `sha`. It is `None` in format 1, and for a project without a repository.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commit: Option<CommitSummary>,
    /// Whether the job has `continue-on-error`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_tolerated: bool,
    #[serde(default, skip_serializing_if = "Conditions::are_ordinary")]
    pub conditions: Conditions,
    /// It is `None` unless the run had a compiler cache.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compiler_cache: Option<CompilerCacheUse>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Repeats {
    Flake(RunId),
    Replay(RunId),
    Resume(RunId),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StepRecord {
    pub id: Option<String>,
    pub name: String,
    /// The result before `continue-on-error`.
    pub outcome: Outcome,
    pub conclusion: Outcome,
    pub exit_code: Option<i32>,
    pub duration_ms: u64,
    /// Why the step was skipped or failed, where its exit code does not say.
    pub reason: Option<String>,
    pub annotations: Vec<Annotation>,
    /// What the step wrote to `GITHUB_STEP_SUMMARY`.
    pub summary: Option<String>,
    /// If the step's stored result was reused, how long the step took when it made that result.
    pub saved_ms: Option<u64>,
    /// What the step read from a test runner's reports.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tests: Option<TestReport>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<LogGroup>,
    /// It is `None` if the step started no process, and in format 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
}

/// The lines of a step's log from a `::group::` to its end. Lines count from 1, and the first is the title's.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LogGroup {
    pub title: String,
    pub first: u64,
    pub last: u64,
}

impl StepRecord {
    pub fn skipped(id: Option<String>, name: String) -> Self {
        Self {
            id,
            name,
            outcome: Outcome::Skipped,
            conclusion: Outcome::Skipped,
            exit_code: None,
            duration_ms: 0,
            reason: None,
            annotations: Vec::new(),
            summary: None,
            saved_ms: None,
            tests: None,
            groups: Vec::new(),
            usage: None,
        }
    }

    pub fn ended_as(&self, outcome: Outcome) -> Self {
        Self { outcome, conclusion: outcome, ..self.clone() }
    }

    /// Whether the step's own `timeout-minutes` ended it. Every format says so only in the reason.
    pub fn has_timed_out(&self) -> bool {
        self.reason.as_ref().is_some_and(|reason| reason.starts_with("timed out after "))
    }

    /// Says that the step failed, and what is known of why.
    pub fn failure(&self) -> String {
        let cause = self.reason.clone().or(self.exit_code.map(|code| format!("exit code {code}")));
        format!("`{}` failed{}", self.name, cause.map(|cause| format!(": {cause}")).unwrap_or_default())
    }
}

/// A message that a step gave with `::error`, `::warning` or `::notice`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Annotation {
    pub level: Level,
    pub message: String,
    pub title: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
}

impl Annotation {
    /// Returns the text that precedes the message in a log, such as `error: src/a.c:3: `.
    pub fn heading(&self) -> String {
        let level = match self.level {
            Level::Notice => "notice",
            Level::Warning => "warning",
            Level::Error => "error",
        };
        let place =
            self.file.as_ref().map(|file| self.line.map_or(file.clone(), |line| format!("{file}:{line}")));
        [Some(level), place.as_deref(), self.title.as_deref()]
            .into_iter()
            .flatten()
            .flat_map(|part| [part, ": "])
            .collect()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Notice,
    Warning,
    Error,
}

#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    #[error("the run record has format {0}, and this repro reads up to format {max}", max = RunRecord::FORMAT)]
    Newer(u32),
    #[error("the run record is damaged: {0}")]
    Damaged(#[from] serde_json::Error),
}

impl RunRecord {
    pub const FORMAT: u32 = 2;

    pub fn from_json(json: &str) -> Result<Self, RecordError> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        // The format is read alone first, since the rest of a newer record may not parse.
        match serde_json::from_str::<Versioned>(json)?.format {
            format if format > Self::FORMAT => Err(RecordError::Newer(format)),
            _ => Ok(serde_json::from_str(json)?),
        }
    }

    /// Whether the record says that the run was what CI makes of its commit.
    pub fn is_clean(&self) -> bool {
        self.deviations.as_ref().is_some_and(Deviations::is_empty)
    }

    /// Whether a search made the run, rather than the user.
    pub fn is_trial(&self) -> bool {
        self.repeats.is_none() && self.deviations.as_ref().is_some_and(|all| all.contains(&Deviation::Trial))
    }

    /// Whether the run was made among a cell's kept files.
    pub fn is_kept(&self) -> bool {
        self.deviations.as_ref().is_some_and(|all| all.contains(&Deviation::Kept))
    }

    /// Whether `repro build` made the run on this machine, from fresh files, rather than a search, a repeat or a try.
    pub fn is_own_build(&self) -> bool {
        let is_try = self.deviations.as_ref().is_some_and(|all| all.contains(&Deviation::Flake));
        self.repeats.is_none() && !self.is_foreign && !self.is_trial() && !is_try && !self.is_kept()
    }

    /// Whether the job's `timeout-minutes` ended it. Every format says so only in the error.
    pub fn has_timed_out(&self) -> bool {
        self.error.as_ref().is_some_and(|error| error.starts_with("the job timed out after "))
    }

    /// The position of the first step that failed the job.
    pub fn first_failure(&self) -> Option<usize> {
        self.steps.iter().position(|step| step.conclusion == Outcome::Failure)
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a record has only text keys")
    }
}
