//! What a bisection ends with.

use repro_model::RunId;
use serde::Serialize;

use super::changes::Kind;

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    Environment,
    Source,
}

#[derive(Debug, Serialize)]
pub struct Culprit {
    pub kind: Kind,
    /// A commit's name is its subject.
    pub name: String,
    /// A version, a tag, a commit or a digest. `None` means that the package was absent.
    pub last_good: Option<String>,
    pub first_bad: Option<String>,
    /// The day of `first_bad`, if an index or the commit says.
    pub released: Option<String>,
    pub author: Option<String>,
    /// What lies between those two and could not be tested. Any of it may be the first bad one.
    pub untested: Vec<String>,
    /// The line of a requirements file, an environment file, an apt command or a workflow that avoids the fault.
    pub pin: Option<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct Finding {
    pub culprits: Vec<Culprit>,
    /// The packages that had to move for the culprits to be installed.
    pub moved_along: Vec<String>,
    pub cause: Option<Cause>,
    /// Two runs that differ in only the culprits.
    pub green: Option<RunId>,
    pub red: Option<RunId>,
    /// How many runs the search made.
    pub runs: usize,
    /// Why there is no culprit, and what to try.
    pub reason: Option<String>,
    pub hint: Option<String>,
}

impl Finding {
    pub fn none(reason: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { reason: Some(reason.into()), hint: Some(hint.into()), ..Self::default() }
    }
}

/// Follows a verdict that a second look did not confirm.
pub const IF_FLAKY: &str = "if the cell is flaky, pass --repeat, or measure that with `repro flake`";
