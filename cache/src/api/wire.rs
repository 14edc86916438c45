//! What a client and the server say to each other. `docs/api.md` has the routes.

use jiff::Timestamp;
use repro_model::{Digest, Outcome};
use serde::{Deserialize, Serialize};

use crate::Totals;
pub use crate::documents::{INPUTS, RECORD};

pub const API: &str = "api/v1";
/// The limit on a request's body, and on what a batch of chunks unpacks to.
pub const MAX_BODY_BYTES: usize = 16 << 20;
/// The limit on the chunks of one batch.
pub const MAX_BATCH_CHUNKS: usize = 4096;
/// The limit on the digests of one question or answer, and so on the chunks of one object.
pub const MAX_DIGESTS: usize = 200_000;
pub const MAX_TREE_BYTES: u64 = 128 << 20;

/// Returns the key that identifies a project in routes.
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

/// The project and the access that the server grants to a token.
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
    /// When a client asks what is missing, each of these trees stands for itself and all its files.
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

/// Asks the server to keep a tree, which is a layer or a set of package files.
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
    /// Whether only the token that wrote the entry may read it.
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
    /// Whether the run replays or resumes another, or was pushed by someone who had pulled it.
    pub repeat: bool,
    /// Whether the run was what CI makes of its commit. It is false if the server is too old to say.
    #[serde(default)]
    pub clean: bool,
    pub papers: Digest,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RunSearch {
    /// Selects the runs whose ids start with this text.
    pub id: String,
    /// Together with `ref`, this selects the runs of one cell.
    pub cell: String,
    #[serde(rename = "ref")]
    pub git_ref: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Committed {
    /// This is false if the server already had one of that name.
    pub created: bool,
    /// The id that identifies a run in routes.
    pub id: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ErrorBody {
    pub error: String,
}
