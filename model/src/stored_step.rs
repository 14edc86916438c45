//! What a step did, kept so that it need not run again.

use indexmap::IndexMap;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Annotation, Digest, Exchange, Facts, LayerId, StepPins};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredStep {
    /// Everything that the result depends on, except its pins. Each part is a digest, under the name that messages
    /// give it.
    pub key: Facts,
    /// The source files that the step opened. `key` covers them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub opened: Vec<String>,
    /// The runner's variables that are named in a file which the step opened. `key` covers them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub variables: Vec<String>,
    /// What the step installed and downloaded.
    pub met: StepPins,
    pub duration_ms: u64,
    /// If the result holds a package index, the time at which that index becomes too old to reuse.
    pub expires: Option<Timestamp>,
    /// The tree of the step's changes to the root filesystem, which is used as a layer.
    pub root: Digest,
    /// The trees of the files that the step wrote in the home folder and in `/tmp`.
    pub folders: [Digest; 2],
    /// The paths that the step deleted in those two folders.
    pub deleted: [Vec<String>; 2],
    /// Whether the restored files in those folders get the current time, as if the step had just made them.
    pub is_renewed: bool,
    /// The system services that the step left running.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<String>,
    /// The layers of the runner's tools that the step could call. The result holds only where all of them are.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tools: Vec<LayerId>,
    pub env: IndexMap<String, String>,
    pub path: Vec<String>,
    pub outputs: IndexMap<String, String>,
    pub annotations: Vec<Annotation>,
    pub summary: Option<String>,
    /// The step's recorded requests.
    pub exchanges: Vec<Exchange>,
    /// The tree of the bodies of their responses.
    pub bodies: Option<Digest>,
}

impl StoredStep {
    /// The format is part of the name that a step is stored under, so a step of another format is never found.
    pub const FORMAT: u32 = 2;

    pub fn trees(&self) -> impl Iterator<Item = Digest> {
        [self.root].into_iter().chain(self.folders).chain(self.bodies)
    }
}
