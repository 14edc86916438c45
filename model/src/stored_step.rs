//! What a step did, kept so that it need not run again.

use indexmap::IndexMap;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Annotation, Digest, Exchange, Facts, StepPins};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredStep {
    /// All that the result depends on but for its pins, each part as a digest under its name in a message.
    pub key: Facts,
    /// The sources that it opened, and the runner's variables that a file it opened names. `key` covers both.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub opened: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub variables: Vec<String>,
    /// What it installed and downloaded.
    pub met: StepPins,
    pub duration_ms: u64,
    /// It holds an index, which is too old from then on.
    pub expires: Option<Timestamp>,
    /// The trees of what it wrote: a layer of the root filesystem, and files of the home folder and of `/tmp`.
    pub root: Digest,
    pub folders: [Digest; 2],
    /// What it deleted in those two folders.
    pub deleted: [Vec<String>; 2],
    /// Its files in those folders are to look as if they had just been made.
    pub is_renewed: bool,
    pub env: IndexMap<String, String>,
    pub path: Vec<String>,
    pub outputs: IndexMap<String, String>,
    pub annotations: Vec<Annotation>,
    pub summary: Option<String>,
    /// Its recording, and the tree of those bodies.
    pub exchanges: Vec<Exchange>,
    pub bodies: Option<Digest>,
}

impl StoredStep {
    /// It is part of the names that these are stored under, so one of another format is never found.
    pub const FORMAT: u32 = 2;

    pub fn trees(&self) -> impl Iterator<Item = Digest> {
        [self.root].into_iter().chain(self.folders).chain(self.bodies)
    }
}
