//! What a client and the server say to each other. `docs/api.md` has the routes.

use jiff::Timestamp;
use repro_model::{CommitSummary, Digest, Outcome};
use serde::{Deserialize, Serialize};

pub use crate::chunking::Layout;
pub use crate::documents::{INPUTS, RECORD};
use crate::{KeyOrigin, Totals};

pub const API: &str = "api/v1";
/// The limit on a request's body, and on what a batch of chunks unpacks to.
pub const MAX_BODY_BYTES: usize = 16 << 20;
/// The limit on the chunks of one batch.
pub const MAX_BATCH_CHUNKS: usize = 4096;
/// The limit on the digests of one question or answer, and so on the chunks of one object.
pub const MAX_DIGESTS: usize = 200_000;
pub const MAX_TREE_BYTES: u64 = 128 << 20;
/// The one file in the tree of an entry's origin. It holds a [`KeyOrigin`].
pub const ORIGIN: &str = "origin.json";
pub const MAX_ORIGIN_BYTES: u64 = 8 << 20;
/// The limit on the report of a miss.
pub const MAX_MISS_BYTES: usize = 32 << 10;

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
    /// A tree with the file [`ORIGIN`], which says what the key was made of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Digest>,
}

/// The body that names a tree, an entry or a run.
#[derive(Debug, Serialize, Deserialize)]
pub struct Naming<T> {
    #[serde(flatten)]
    pub named: T,
    /// The size of the content that the server had before this push began, and that was not sent again.
    #[serde(default)]
    pub reused_bytes: u64,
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

/// Asks for the entries that may explain why a search did not find its exact key.
#[derive(Debug, Serialize, Deserialize)]
pub struct NearSearch {
    #[serde(flatten)]
    pub search: Search,
    /// The pieces of the key that are no hash of files. An entry whose key has more of them is nearer.
    #[serde(default)]
    pub pieces: Vec<String>,
    /// The key that the search fell back to.
    #[serde(default)]
    pub matched: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct NearMisses {
    pub entries: Vec<NearEntry>,
    /// The entries that the search's keys match and that the server has dropped, the latest first.
    pub lost: Vec<LostEntry>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NearEntry {
    pub entry: SharedEntry,
    pub origin: Option<KeyOrigin>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LostEntry {
    pub key: String,
    /// This is false if someone removed the entry.
    pub evicted: bool,
    pub at: Timestamp,
}

/// Tells the server's pages why a lookup missed.
#[derive(Debug, Serialize, Deserialize)]
pub struct MissReport {
    #[serde(rename = "ref")]
    pub git_ref: String,
    pub key: String,
    pub paths: Vec<String>,
    pub matched: Option<String>,
    /// The causes, as `repro cache restore --json` prints them.
    pub causes: serde_json::Value,
}

/// Asks for the green run to compare a run of this cell and commit with.
#[derive(Debug, Serialize, Deserialize)]
pub struct GreenSearch {
    pub cell: String,
    pub refs: Vec<String>,
    pub sha: String,
    #[serde(default)]
    pub commit: Option<CommitSummary>,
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
