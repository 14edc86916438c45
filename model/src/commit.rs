//! What a run records of its commit, so that a server without the repository can order runs by history.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CommitSummary {
    pub subject: String,
    pub author: String,
    /// The committer's date.
    pub time: Timestamp,
    /// The commit's first parents, the nearest first. The list may skip commits that a shallow clone lacks.
    pub ancestors: Vec<String>,
    /// The branches whose runs may stand for those ancestors: a pull request's base, and the default branch.
    pub base_refs: Vec<String>,
}

impl CommitSummary {
    pub const MAX_ANCESTORS: usize = 100;
    /// The most bytes that are kept of the subject, and of the author's name.
    pub const MAX_TEXT_BYTES: usize = 200;

    /// Returns as much of the text's first line as a summary keeps.
    pub fn first_line(text: &str) -> String {
        let line = text.lines().next().unwrap_or_default();
        line[..line.floor_char_boundary(Self::MAX_TEXT_BYTES)].into()
    }
}
