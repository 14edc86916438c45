//! Decides what a thin bundle leaves out, and writes it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;

use repro_cache::{Content, Lease, Meter, ThinParts, Tree};
use repro_core::{Error, Host, Result};
use repro_envs::releases::default_python_index;
use repro_envs::trim_lists;
use repro_model::{Digest, Omissions, RemoteFile};
use repro_recorder::tree_of_bodies;

use super::layers::rebuildable;
use super::mentions::Mentions;
use super::parts::Part;
use super::published::Published;
use super::tape::ThinTape;
use super::wheels::{self, Object};
use crate::Recorded;

pub struct ThinBundle {
    /// The size of the file.
    pub bytes: u64,
    /// What it carries, the largest first.
    pub parts: Vec<Part>,
}

impl Recorded {
    /// Writes the run's thin bundle. The only requests are those that ask whether its actions and images are public.
    pub fn write_thin_bundle(
        &self,
        host: &Host,
        lease: &Lease,
        path: &Path,
        meter: &dyn Meter,
    ) -> Result<ThinBundle> {
        let store = lease.store();
        let mentions = &Mentions::of(self, store)?;
        let tape = ThinTape::of(self, lease, mentions)?;
        let mut thin = self.without_what_steps_make(&tape);
        let lists = thin.inputs.environment.lists.iter().chain(thin.inputs.images.lists.values());
        let installed: HashSet<&str> =
            self.inputs.met.apt.iter().map(|package| package.name.as_str()).collect();
        for lists in lists.copied().collect::<HashSet<_>>() {
            let trimmed = trim_lists(lease, lists, &|name| installed.contains(name) || mentions.has(name))?;
            thin.replace_tree(lists.0, trimmed.0)?;
        }

        // The tree of the bodies is not stored, since it may name packages that the store has never had.
        let bodies = tree_of_bodies(tape.exchanges.iter().filter_map(|exchange| exchange.body))?;
        let of_bodies = Digest::of(bodies.encode());
        thin.inputs.bodies = Some(of_bodies);
        thin.inputs.exchanges.clone_from(&tape.exchanges);
        // Commands that only read a run need these, so they come whole.
        let sources = thin.inputs.sources.iter().map(|(tree, _)| *tree);
        let whole: BTreeSet<Digest> = sources.chain(thin.record.artifacts.values().copied()).collect();
        let mut omitted = rebuildable(&thin.inputs.environment);
        omitted.extend(self.public_trees(host, lease)?);
        let mut trees = BTreeMap::from([(of_bodies, bodies)]);
        for digest in thin.needed_trees() {
            if digest != of_bodies && (whole.contains(&digest) || !omitted.contains(&digest)) {
                trees.insert(digest, store.read_tree(digest)?);
            }
        }

        let mut carried: HashSet<Object> = trees.values().flat_map(Tree::objects).collect();
        let of_whole: HashSet<Object> = whole.iter().flat_map(|digest| trees[digest].objects()).collect();
        let files = take_fetchable(lease, &tape, &mut carried, &of_whole)?;
        let parts = thin.parts(store, &trees, carried.clone());
        let is_whole = |(digest, tree): &(Digest, Tree)| {
            *digest != of_bodies && tree.objects().all(|object| carried.contains(&object))
        };
        let (whole, listings): (Vec<_>, Vec<_>) = trees.into_iter().partition(is_whole);
        let listings: Vec<Tree> = listings.into_iter().map(|(_, tree)| tree).collect();
        // One more tree keeps the files that the listings still have.
        let rest = tree_of_bodies(
            listings.iter().flat_map(Tree::objects).filter(|object| carried.contains(object)),
        )?;
        let trees = whole.into_iter().map(|(digest, _)| digest).chain([lease.add_tree(&rest)?]);
        thin.record.trees = BTreeSet::from_iter(trees).into_iter().collect();

        let omissions = Omissions {
            files,
            python_index: default_python_index(lease.store(), &self.inputs.environment.layers)?
                .map(String::from),
        };
        let rest = &ThinParts { omissions, listings };
        let bytes = lease.write_thin_bundle(&thin.record, &thin.inputs, rest, path, meter)?;
        Ok(ThinBundle { bytes, parts })
    }

    /// Returns the run without the results that a replay makes again.
    fn without_what_steps_make(&self, tape: &ThinTape) -> Self {
        let mut thin = self.clone();
        if !self.record.is_replayable {
            return thin;
        }
        let inputs = &mut thin.inputs;
        // Without a secret or a response that the run had, a replay may not get as far as the failure.
        let has_all_responses = inputs.exchanges.iter().all(|exchange| exchange.body.is_some());
        if has_all_responses && !self.had_own_secrets() && inputs.failure.take().is_some() {
            inputs.thinned.lacks_failure = true;
        }
        if has_all_responses && tape.serves_reused_steps {
            inputs.reused.clear();
        }
        thin
    }

    /// Lists the trees of the actions and images that their servers give to anyone.
    fn public_trees(&self, host: &Host, lease: &Lease) -> Result<Vec<Digest>> {
        let mut trees = Vec::new();
        for published in Published::all_of(&self.inputs) {
            match published.fetch(host, lease) {
                Ok(fetched) if published.trees.iter().all(|tree| fetched.contains(tree)) => {
                    trees.extend(fetched)
                }
                Ok(_) => {}
                Err(Error::Interrupted) => return Err(Error::Interrupted),
                Err(cause) => host.note(&format!(
                    "{} stays in the bundle, since it is not to be had without a login: {cause}",
                    published.name
                )),
            }
        }
        Ok(trees)
    }
}

/// Takes out of `carried` the files that can be fetched again, or unpacked from a wheel that can. Returns what to fetch.
fn take_fetchable(
    lease: &Lease,
    tape: &ThinTape,
    carried: &mut HashSet<Object>,
    staying: &HashSet<Object>,
) -> Result<Vec<RemoteFile>> {
    carried.retain(|object| !staying.contains(object));
    let remote = |(digest, size): Object| {
        let (name, location) = tape.locations.get(&digest)?.clone();
        Some(RemoteFile { name, digest, size, location })
    };
    let mut files: Vec<RemoteFile> =
        carried.extract_if(|(digest, _)| tape.locations.contains_key(digest)).filter_map(remote).collect();
    files.sort_by_key(|file| file.digest);
    for wheel in files.iter().filter(|file| wheels::is_wheel(&file.location)) {
        if lease.hold(Content::Object(wheel.digest))? {
            for member in wheels::members(lease, wheel.digest, carried, false)? {
                carried.remove(&member);
            }
        }
    }
    carried.extend(staying);
    Ok(files)
}
