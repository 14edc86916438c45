//! Container images, as stacks of stored layers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Digest, LayerId};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Image {
    /// From the bottom up.
    pub layers: Vec<LayerId>,
    pub config: ImageConfig,
    pub author: Option<String>,
    /// The base that its first layer is, such as `debian:12`.
    pub base: Option<String>,
    /// That of the manifest or index that it was read from.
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

/// The format writes a set as a map to these.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Member {}

impl ImageConfig {
    /// What an image has that names no `PATH`.
    pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

    pub fn variables(&self) -> impl Iterator<Item = (String, String)> {
        let pairs = self.env.iter().flatten().filter_map(|entry| entry.split_once('='));
        pairs.map(|(name, value)| (name.into(), value.into()))
    }

    /// A variable that is set again keeps its place.
    pub fn set_variable(&mut self, name: &str, value: &str) {
        let (all, entry) = (self.env.get_or_insert_default(), format!("{name}={value}"));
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
    /// Of the manifest or index that the name led to.
    pub digest: Digest,
    /// For each architecture, the tree that describes the [`Image`], by which a team's server finds it.
    #[serde(default)]
    pub unpacked: BTreeMap<String, Digest>,
}

/// The images that a run used, and what its builds took from earlier ones.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ImageInputs {
    /// By the names that the workflow gave.
    pub named: BTreeMap<String, Image>,
    /// By the names that the lock has.
    pub pins: BTreeMap<String, LockedImage>,
    /// apt's lists and pins for each system.
    pub lists: BTreeMap<String, LayerId>,
    /// For each instruction and cache mount, each time that it was met: the tree that the store had for it.
    pub reused: BTreeMap<String, Vec<Option<Digest>>>,
    /// The digest of each image that a registry took, by its name.
    pub pushed: BTreeMap<String, Digest>,
}

impl ImageInputs {
    pub(crate) fn trees(&self) -> impl Iterator<Item = Digest> {
        let layers = self.named.values().flat_map(|image| &image.layers).chain(self.lists.values());
        let others = self.pins.values().flat_map(|pin| pin.unpacked.values());
        layers.map(|layer| layer.0).chain(others.chain(self.reused.values().flatten().flatten()).copied())
    }
}
