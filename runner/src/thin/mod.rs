//! Thin bundles, which leave out what can be fetched again by its digest, or made again by running the steps.
//!
//! `write` decides what a bundle leaves out, with `tape` for the responses and their indexes. `complete` gets all that
//! back, and turns the run into an ordinary one. `failure` makes the snapshot of the failed step again.
//!
//! A thin bundle may come from anyone, and knowing a digest must not give access to content. So `complete` takes
//! nothing from the store by its digest alone: only what came with the bundle, or from where the bundle says it is.

mod complete;
mod failure;
mod fetch;
mod layers;
mod mentions;
mod parts;
mod published;
mod tape;
mod wheels;
mod write;

use repro_core::Result;
use repro_model::{Digest, RunInputs};

pub use self::parts::Part;
pub use self::write::ThinBundle;
use crate::Recorded;

impl Recorded {
    /// Makes the run refer to the tree `new` wherever it refers to `old`.
    fn replace_tree(&mut self, old: Digest, new: Digest) -> Result<()> {
        // Trees are named in a dozen places, and the text of a digest can mean nothing else.
        let text = serde_json::json!(self.inputs).to_string().replace(&old.to_string(), &new.to_string());
        self.inputs = serde_json::from_str::<RunInputs>(&text).map_err(std::io::Error::from)?;
        self.record.layers.iter_mut().filter(|layer| layer.0 == old).for_each(|layer| layer.0 = new);
        Ok(())
    }

    /// Lists every tree that the run needs.
    fn needed_trees(&self) -> std::collections::BTreeSet<Digest> {
        let of_record =
            self.record.layers.iter().map(|layer| layer.0).chain(self.record.artifacts.values().copied());
        self.inputs.trees().into_iter().chain(of_record).collect()
    }

    /// Whether the run had a secret that whoever gets its bundle cannot be expected to have.
    fn had_own_secrets(&self) -> bool {
        self.inputs.secrets.iter().any(|name| name != "GITHUB_TOKEN")
    }
}
