//! Says what a thin bundle still carries, for a user who wonders why it is large.

use std::collections::{BTreeMap, HashMap, HashSet};

use repro_cache::{Store, Tree};
use repro_model::{Digest, Taken};
use serde::Serialize;
use url::Url;

use super::wheels::Object;
use crate::Recorded;

/// Something in a bundle, and its size before compression.
#[derive(Debug, Serialize)]
pub struct Part {
    pub name: String,
    pub bytes: u64,
}

impl Recorded {
    /// Divides the `carried` files among the trees that have them, and adds the logs. The largest part comes first.
    pub(super) fn parts(
        &self,
        store: &Store,
        trees: &BTreeMap<Digest, Tree>,
        mut carried: HashSet<Object>,
    ) -> Vec<Part> {
        let mut sizes = BTreeMap::<String, u64>::new();
        let mut count = |name: &str, object: Object| {
            if carried.remove(&object) {
                *sizes.entry(name.into()).or_default() += object.1;
            }
        };
        for (url, body) in self.inputs.exchanges.iter().filter_map(|known| Some((&known.url, known.body?))) {
            let host =
                Url::parse(url).ok().and_then(|url| url.host_str().map(String::from)).unwrap_or_default();
            count(&format!("the responses of {host}"), body);
        }
        let names = self.names_of_trees();
        // A snapshot repeats the files of much else, so it gets only what nothing else has.
        let (named, others): (Vec<_>, Vec<_>) =
            trees.iter().partition(|(digest, _)| names.contains_key(digest));
        for (digest, tree) in named.into_iter().chain(others) {
            let name = names.get(digest).map_or("the files that steps left", String::as_str);
            tree.objects().for_each(|object| count(name, object));
        }
        let logs = (0..self.record.steps.len())
            .filter_map(|step| store.log_path(&self.record.id, step).metadata().ok());
        sizes.insert("the logs".into(), logs.map(|log| log.len()).sum());
        let mut parts: Vec<Part> = sizes.into_iter().map(|(name, bytes)| Part { name, bytes }).collect();
        parts.sort_by_key(|part| std::cmp::Reverse(part.bytes));
        parts
    }

    fn names_of_trees(&self) -> HashMap<Digest, String> {
        let inputs = &self.inputs;
        let mut names = HashMap::new();
        let mut name = |tree: Digest, name: String| drop(names.insert(tree, name));
        for layer in &inputs.environment.layers {
            name(layer.id.0, format!("the {} layer", layer.role));
        }
        for (image_name, image) in &inputs.images.named {
            image.layers.iter().for_each(|layer| name(layer.0, format!("the image {image_name}")));
        }
        for tree in inputs.images.reused.values().flatten().flatten() {
            name(*tree, "the cached layers of image builds".into());
        }
        for lists in inputs.environment.lists.iter().chain(inputs.images.lists.values()) {
            name(lists.0, "apt's lists".into());
        }
        for (action_name, action) in &inputs.actions {
            name(action.digest, format!("the action {action_name}"));
        }
        for tree in inputs.reused.values().flat_map(|step| step.trees()) {
            name(tree, "the results of stored steps".into());
        }
        for found in inputs.lookups.values().flatten().flatten() {
            name(found.tree, format!("the cache or artifact `{}`", found.name));
        }
        for taken in inputs.taken.values().flatten() {
            match taken {
                Taken::Checkout { tree, .. } => name(*tree, "the checkout".into()),
                Taken::Cache { found: Some((key, tree)) } => {
                    name(*tree, format!("the restored cache `{key}`"))
                }
                Taken::Cache { found: None } => {}
                Taken::Artifact { name: artifact, tree, .. } => {
                    name(*tree, format!("the artifact `{artifact}`"))
                }
            }
        }
        for tree in inputs.sources.iter().map(|(tree, _)| tree).chain(inputs.origin.iter().flatten()) {
            name(*tree, "the checkout".into());
        }
        for (artifact, tree) in &self.record.artifacts {
            name(*tree, format!("the artifact `{artifact}`"));
        }
        names
    }
}
