//! All that a run consumed, and the filesystem that its first failure left. With the content that it names,
//! this is enough to repeat the run. It holds no secret, and has the format of its [`crate::RunRecord`].

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::{
    Digest, Exchange, Image, ImageInputs, LayerId, LockedAction, Package, StepPins, StepRecord, StoredStep,
};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RunInputs {
    /// The workflow's text.
    pub workflow: String,
    /// The prefix of the ids of the workflow's cells.
    pub short_name: String,
    /// The contexts `github`, `inputs`, `vars`, `needs`, `matrix` and `strategy`.
    pub context: serde_json::Map<String, serde_json::Value>,
    /// The values of `github.run_id` and `github.run_number`.
    pub build: (u32, u64),
    pub commit_time: i64,
    /// `repro.toml`'s variables.
    pub variables: Vec<(String, String)>,
    /// The numbers of the steps that were left out.
    pub skipped: Vec<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub substitute: Option<Substitute>,
    /// The names of the secrets that were given.
    pub secrets: Vec<String>,
    pub host: Host,
    pub environment: RecordedEnvironment,
    /// The checkouts, caches and artifacts that built-in actions fetched, by the position of their step.
    pub taken: BTreeMap<usize, Vec<Taken>>,
    /// The trees of `origin` and of its objects, if a step fetched from it.
    pub origin: Option<[Digest; 2]>,
    /// The tree of the project's files as the steps got them, and its path within the home folder.
    pub sources: Option<(Digest, String)>,
    /// How `sources` was checked out. A run of format 1 does not record this.
    #[serde(default)]
    pub checkout: Option<crate::SourceCheckout>,
    pub exchanges: Vec<Exchange>,
    /// The tree of the responses' bodies.
    pub bodies: Option<Digest>,
    /// What the steps installed and downloaded.
    pub met: StepPins,
    pub resumed: Option<Resumed>,
    pub failure: Option<Snapshot>,
    /// The files and responses that held a secret, or could not be read.
    pub left_out: Vec<String>,
    /// The project's files that git did not track.
    pub untracked: Vec<String>,
    /// The identities of the cache entries that the run restored or saved.
    pub entries: BTreeSet<Digest>,
    /// The repositories of the run's actions, by their names in the lock. An action in a folder of the project has
    /// an empty commit.
    pub actions: BTreeMap<String, LockedAction>,
    /// The `[actions]` table of `repro.toml`.
    pub replacements: Vec<(String, String)>,
    /// The `replace` setting of `repro.toml`.
    pub replaced_packages: Vec<(String, String)>,
    /// What JavaScript actions asked about caches and artifacts, and what they were told each time.
    pub lookups: BTreeMap<String, Vec<Vec<Found>>>,
    /// Maps each secret of a called workflow to the name of the caller's secret that fills it. It is `None` unless
    /// the run is of a called workflow that does not inherit secrets.
    pub passed_secrets: Option<BTreeMap<String, String>>,
    pub cache_mode: Option<String>,
    pub images: ImageInputs,
    #[serde(default, skip_serializing_if = "crate::Thinned::is_empty")]
    pub thinned: crate::Thinned,
    /// The stored results that the run reused instead of running their steps. Their recordings are among
    /// `exchanges`.
    pub reused: BTreeMap<String, StoredStep>,
    /// Short digests of the steps that had nothing to pin.
    #[serde(default)]
    pub quiet_steps: BTreeSet<String>,
}

/// A script of the user's that runs in the place of a step.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Substitute {
    /// The step's position.
    pub step: usize,
    pub script: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Host {
    pub architecture: String,
    pub kernel: String,
    pub processor: String,
    pub features: BTreeSet<String>,
    /// The number of cores that steps could use.
    pub cores: usize,
    /// The limit that `--memory` set, in bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<u64>,
    /// A run of format 1 does not record this. It had one id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub users: Option<crate::Mapping>,
    /// The version of NVIDIA's driver and the cards, if any were granted.
    pub driver: String,
    pub gpus: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RecordedEnvironment {
    /// The layers, from the bottom up.
    pub layers: Vec<RecordedLayer>,
    /// How many of the first layers were there before any step ran.
    pub prepared: usize,
    /// How many of the first layers make up the operating system.
    pub system: usize,
    /// The trees of apt's lists.
    pub lists: Vec<LayerId>,
    pub path: Vec<String>,
    pub variables: Vec<(String, String)>,
    /// The declared conda environment.
    pub declared: Option<String>,
    pub cuda: Option<String>,
    pub channels: Option<Vec<String>>,
    /// The image that the first layers come from. It is `None` if they come from a base.
    pub image: Option<Image>,
    /// The bases that images were built or run on, which are no part of the stack.
    pub aside: Vec<RecordedLayer>,
    /// The settings that led pip, uv and npm to the user's indexes, by client. They name only aliases.
    #[serde(default)]
    pub clients: BTreeMap<String, String>,
    /// The day after which releases were hidden.
    #[serde(default)]
    pub as_of: Option<jiff::civil::Date>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RecordedLayer {
    pub role: String,
    /// The layer's key in the lock.
    pub key: String,
    pub id: LayerId,
    /// The digest of the layer's request, its packages and the layers below it.
    pub inputs: Digest,
    pub request: Vec<String>,
    pub recipe: u32,
    pub packages: Vec<Package>,
    /// It is `None` if building the layer again is not expected to give its digest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parameters: Option<crate::RecipeParameters>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Taken {
    Checkout {
        tree: Digest,
        #[serde(rename = "ref")]
        git_ref: String,
        commit: String,
    },
    /// A lookup, with the key and the tree that it found.
    Cache {
        found: Option<(String, Digest)>,
    },
    Artifact {
        id: Option<i64>,
        name: String,
        tree: Digest,
    },
}

impl Taken {
    pub fn tree(&self) -> Option<Digest> {
        match self {
            Self::Checkout { tree, .. } | Self::Artifact { tree, .. } => Some(*tree),
            Self::Cache { found } => found.as_ref().map(|(_, tree)| *tree),
        }
    }
}

/// An artifact or a cache entry that a lookup found. A cache entry's name is its key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Found {
    pub id: i64,
    pub name: String,
    pub tree: Digest,
}

/// The state of a job between two steps.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    /// The position of the step that failed.
    pub step: usize,
    /// How many of the environment's layers had been added.
    pub layers: usize,
    /// The root filesystem, from the bottom up: the layers, and between them the changes that steps made.
    pub stack: Vec<Slice>,
    /// The trees of the home folder and of `/tmp`.
    pub folders: Vec<Digest>,
    /// The variables that the earlier steps passed on.
    pub env: IndexMap<String, String>,
    pub path: Vec<String>,
    pub of_layers: IndexMap<String, String>,
    pub steps: serde_json::Value,
    /// The images that the earlier steps built, by tag.
    pub tags: BTreeMap<String, Image>,
    /// The system services that were running.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<String>,
    /// The files of the containers of the job's `services`, by their names.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub service_files: BTreeMap<String, ContainerFiles>,
}

/// What a container has written.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ContainerFiles {
    /// The changes to its image.
    pub changes: Digest,
    /// Its volumes, by where it has them.
    pub volumes: BTreeMap<String, VolumeFiles>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct VolumeFiles {
    pub tree: Digest,
    /// The uid and gid, and the mode, of the volume's own folder.
    pub owner: (u32, u32),
    pub mode: u16,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Slice {
    Layer(LayerId),
    Changes(Digest),
}

/// Where a resumed run began.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Resumed {
    pub snapshot: Snapshot,
    /// The steps that the resumed run does not run again.
    pub earlier: Vec<StepRecord>,
    /// The project's files before the edits. [`RunInputs::sources`] has them after.
    pub unedited: Option<Digest>,
}

impl RunInputs {
    /// Returns every tree that these inputs refer to.
    pub fn trees(&self) -> BTreeSet<Digest> {
        let RecordedEnvironment { layers, lists, image, .. } = &self.environment;
        let mut trees: BTreeSet<Digest> =
            layers.iter().map(|layer| &layer.id).chain(lists).map(|id| id.0).collect();
        trees.extend(image.iter().flat_map(|image| &image.layers).map(|layer| layer.0));
        trees.extend(self.reused.values().flat_map(StoredStep::trees));
        trees.extend(self.taken.values().flatten().filter_map(Taken::tree));
        trees.extend(
            self.origin.iter().flatten().chain(&self.bodies).chain(self.sources.iter().map(|(tree, _)| tree)),
        );
        trees.extend(self.actions.values().map(|action| action.digest).chain(self.images.trees()));
        trees.extend(self.lookups.values().flatten().flatten().map(|found| found.tree));
        trees.extend(self.resumed.iter().filter_map(|resumed| resumed.unedited));
        for snapshot in self.failure.iter().chain(self.resumed.iter().map(|resumed| &resumed.snapshot)) {
            trees.extend(
                snapshot.stack.iter().map(|(Slice::Layer(LayerId(tree)) | Slice::Changes(tree))| tree),
            );
            trees.extend(&snapshot.folders);
            for ContainerFiles { changes, volumes } in snapshot.service_files.values() {
                trees.extend(volumes.values().map(|volume| volume.tree).chain([*changes]));
            }
            trees.extend(snapshot.tags.values().flat_map(|image| &image.layers).map(|layer| layer.0));
        }
        trees
    }
}
