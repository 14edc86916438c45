//! Container images, as stacks of stored layers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Digest, LayerId};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Image {
    /// The layers, from the bottom up.
    pub layers: Vec<LayerId>,
    pub config: ImageConfig,
    pub author: Option<String>,
    /// The name of the base system, such as `debian:12`, if the first layer is one.
    pub base: Option<String>,
    /// The digest of the manifest or index that the image was read from.
    pub digest: Option<Digest>,
}

/// The `config` of an OCI image, with the fields that Docker adds.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ImageConfig {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exposed_ports: Option<BTreeMap<String, Member>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub env: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entrypoint: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cmd: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volumes: Option<BTreeMap<String, Member>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub working_dir: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub labels: Option<BTreeMap<String, String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_signal: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shell: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_build: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub healthcheck: Option<serde_json::Value>,
}

/// The empty value in a map that stands for a set, which is how OCI writes sets.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Member {}

impl ImageConfig {
    /// The `PATH` of an image that does not set one.
    pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

    pub fn variables(&self) -> impl Iterator<Item = (String, String)> {
        let pairs = self.env.iter().flatten().filter_map(|entry| entry.split_once('='));
        pairs.map(|(name, value)| (name.into(), value.into()))
    }

    /// Sets a variable. One that is already set keeps its position in the list.
    pub fn set_variable(&mut self, name: &str, value: &str) {
        let all = self.env.get_or_insert_default();
        let entry = format!("{name}={value}");
        match all.iter_mut().find(|known| known.split('=').next() == Some(name)) {
            Some(known) => *known = entry,
            None => all.push(entry),
        }
    }

    pub fn directory(&self) -> &str {
        self.working_dir.as_deref().filter(|path| !path.is_empty()).unwrap_or("/")
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LockedImage {
    /// The digest of the manifest or index that the image's name resolved to.
    pub digest: Digest,
    /// Maps each architecture to the tree that describes the [`Image`]. A team's server finds the image by that
    /// tree.
    // An entry that a user writes into the lock may have only the digest.
    #[serde(default)]
    pub unpacked: BTreeMap<String, Digest>,
}

/// The images that a run used, and what its builds took from earlier ones.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ImageInputs {
    /// The images, by the names that the workflow gave them.
    pub named: BTreeMap<String, Image>,
    /// The pins of those images, by their names in the lock.
    pub pins: BTreeMap<String, LockedImage>,
    /// apt's lists and pins for each system.
    pub lists: BTreeMap<String, LayerId>,
    /// The results of build-cache lookups. Each instruction and cache mount has one item for each time that it was
    /// looked up: the stored tree, or `None` for a miss.
    pub reused: BTreeMap<String, Vec<Option<Digest>>>,
    /// The digest of each image that was pushed to a registry, by its name.
    pub pushed: BTreeMap<String, Digest>,
}

impl ImageInputs {
    pub(crate) fn trees(&self) -> impl Iterator<Item = Digest> {
        let layers = self.named.values().flat_map(|image| &image.layers).chain(self.lists.values());
        let others = self.pins.values().flat_map(|pin| pin.unpacked.values());
        layers.map(|layer| layer.0).chain(others.chain(self.reused.values().flatten().flatten()).copied())
    }
}
