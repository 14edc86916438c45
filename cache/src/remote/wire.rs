//! What a client and the server say to each other. `docs/api.md` has the routes.

use jiff::Timestamp;
use repro_model::{Digest, Outcome};
use serde::{Deserialize, Serialize};

use crate::Totals;
pub use crate::runs::{INPUTS, RECORD};

pub const API: &str = "api/v1";
/// The limit on a request's body, and on what a batch of chunks unpacks to.
pub const MAX_BODY_BYTES: usize = 16 << 20;
/// The limit on the chunks of one batch.
pub const MAX_BATCH_CHUNKS: usize = 4096;
/// The limit on the digests of one question or answer, and so on the chunks of one object.
pub const MAX_DIGESTS: usize = 200_000;
pub const MAX_TREE_BYTES: u64 = 128 << 20;

/// What routes call a project.
pub fn project_key(name: &str) -> String {
    Digest::of(name).hex()[..32].into()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    Read,
    Write,
    Admin,
}

/// What the server makes of a token, and of the project that a client claims.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Session {
    pub project: String,
    pub key: String,
    pub scope: Access,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Digests {
    pub digests: Vec<Digest>,
    /// In the question of what is missing, these stand for themselves and their files.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub trees: Vec<Digest>,
}

/// An object of several chunks.
#[derive(Debug, Serialize, Deserialize)]
pub struct NewObject {
    pub digest: Digest,
    pub chunks: Vec<Digest>,
}

/// An object's chunks, with their sizes.
pub type Layout = Vec<(Digest, u32)>;

/// A layer, or package files.
#[derive(Debug, Serialize, Deserialize)]
pub struct NewTree {
    pub project: String,
    pub tree: Digest,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NewEntry {
    pub project: String,
    #[serde(rename = "ref")]
    pub git_ref: String,
    pub key: String,
    pub paths: Vec<String>,
    pub tree: Digest,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Search {
    pub refs: Vec<String>,
    pub key: String,
    #[serde(default)]
    pub restore_keys: Vec<String>,
    pub paths: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SharedEntry {
    #[serde(rename = "ref")]
    pub git_ref: String,
    /// Only the token that wrote it reads it.
    pub own: bool,
    pub key: String,
    pub paths: Vec<String>,
    pub tree: Digest,
    #[serde(flatten)]
    pub totals: Totals,
    pub created: Timestamp,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NewRun {
    pub project: String,
    /// A tree of [`RECORD`], [`INPUTS`], `logs/POSITION`, and below `names/` the indexes that the run read.
    pub papers: Digest,
    /// The trees that `names/` leads to.
    #[serde(default)]
    pub trees: Vec<Digest>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SharedRun {
    /// The run's own id, a dash, and the start of its record's digest.
    pub id: String,
    #[serde(rename = "ref")]
    pub git_ref: String,
    pub own: bool,
    pub cell: String,
    pub name: String,
    pub sha: String,
    pub result: Outcome,
    pub started: Timestamp,
    /// It replays or resumes another run, or was pushed by someone who had pulled it.
    pub repeat: bool,
    /// It was what CI makes of its commit. A server that does not say vouches for no run.
    #[serde(default)]
    pub clean: bool,
    pub papers: Digest,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RunSearch {
    /// The start of the id.
    pub id: String,
    /// With `ref`: that cell's runs.
    pub cell: String,
    #[serde(rename = "ref")]
    pub git_ref: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Committed {
    /// False if the server has one of that name already.
    pub created: bool,
    /// What routes call a run.
    pub id: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Complaint {
    pub error: String,
}
