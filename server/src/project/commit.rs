//! Adds a root, without losing the race against a collector that condemns its packs.

use repro_cache::remote::wire::Digests;
use repro_model::Digest;

use super::content::Survey;
use super::{Namespace, Project};
use crate::facts::{Fact, Id, Kind, Root, Tally};
use crate::{Error, Result};

impl Project {
    /// Adds a root that keeps `trees`, if all their content is there. Returns whether the root won its name.
    pub fn commit(&self, mut root: Root, trees: Vec<Digest>) -> Result<bool> {
        self.sync()?;
        if let Some((rival, _)) = self.winner(Namespace::of(&root), &root.name)? {
            self.count(Tally::default(), Some(rival));
            return Ok(false);
        }
        let Survey { missing, mut packs, mut totals } =
            self.survey(&Digests { trees, ..Digests::default() })?;
        if !missing.is_empty() {
            return Err(Error::Incomplete);
        }
        if let Kind::DescribedEntry { origin, .. } = root.kind {
            // The origin is surveyed apart, since its file is none of the entry's.
            let survey = self.survey(&Digests { trees: vec![origin], ..Digests::default() })?;
            if !survey.missing.is_empty() {
                return Err(Error::Incomplete);
            }
            packs.extend(survey.packs);
        }
        if let Kind::Entry { totals: own, .. } | Kind::DescribedEntry { totals: own, .. } = &mut root.kind {
            // The survey skips a tree that is also a layer, and so has not counted its files.
            if totals.files == 0 {
                totals = self.tree(root.tree)?.totals();
            }
            *own = totals;
        }
        let id = Id::new();
        root.packs = Vec::from_iter(packs);
        self.append(id, Fact::Root(root.clone().into()))?;
        // Check the packs only after the root is written: either this sees a condemnation, or the collector sees
        // the root.
        self.sync()?;
        if !self.are_usable(&root.packs) {
            self.append_about(Fact::Dropped, vec![id])?;
            return Err(Error::Incomplete);
        }
        self.is_winner(id, &root)
    }
}
