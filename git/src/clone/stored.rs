//! Checks a commit out by way of the store. Only the files that differ from the last checkout are written.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::io::Write;
use std::path::{Path, PathBuf};

use fs_err as fs;
use rayon::prelude::*;
use repro_cache::{Batch, Content, Entry, Meter, Node, Tree};
use repro_core::Result;
use repro_model::{Digest, Submodules};

use super::Config;
use crate::command::{Git, nul_separated};
use crate::upstream::Wanted;
use crate::{Address, Cloner, ORIGIN_MOUNT, Upstream, index};

/// An earlier checkout of the project, from which the next one starts.
struct Earlier {
    digest: Digest,
    tree: Tree,
    /// Its objects that the store no longer has.
    lost: HashSet<Digest>,
}

impl Cloner<'_> {
    /// Returns a new folder with the checkout, and its tree. For LFS, a sparse checkout or submodules it returns
    /// `None`, and the caller must use [`Cloner::clone`].
    pub fn through_store(
        &self,
        upstream: &Upstream,
        wanted: &Wanted,
        address: &Address,
        project: &Path,
        meter: &dyn Meter,
    ) -> Result<Option<(PathBuf, Digest)>> {
        if self.options.lfs || !self.options.sparse.is_empty() {
            return Ok(None);
        }
        let history = self.stored_history(upstream, wanted)?;
        let config = Config::new(address, Some(ORIGIN_MOUNT), wanted, self.options);
        let usage = format!("commit of {}", project.display());
        let spare = self.lease.take_spare(&usage, None)?;
        let name = format!("git/last/{}", Digest::of(&usage).hex());
        let last = self.lease.find(&name)?.map(|named| named.content.digest());
        let earlier = self.earlier(spare.as_ref().map(|spare| spare.tree), last)?;

        // These decide every byte of the checkout, so git need not make the same one again.
        let inputs = format!("{history} {config:?} {wanted:?} {:?} {:?}", upstream.edited(), self.options);
        let note_of = |tree: Digest| Digest::of(format!("{inputs} {tree}")).hex();
        let note = self.lease.kept_directory("checkout", &usage)?.join("inputs");
        let is_same = |earlier: &&Earlier| {
            earlier.lost.is_empty()
                && fs::read_to_string(&note).is_ok_and(|text| text == note_of(earlier.digest))
        };
        let made;
        let (tree, digest) = match earlier.as_ref().filter(is_same) {
            Some(same) => (&same.tree, same.digest),
            None => {
                let Some(new) = self.make(upstream, wanted, history, &config, earlier.as_ref())? else {
                    return Ok(None);
                };
                made = new;
                // Replacing a file's content would make some filesystems flush it at once.
                fs::remove_file(&note).ok();
                fs::write(&note, note_of(made.1))?;
                (&made.0, made.1)
            }
        };
        if last != Some(digest) {
            self.lease.set_name(&name, Content::Tree(digest))?;
        }

        let bytes = self.index_of(tree)?;
        let Some(tracked) = index::entries(&bytes) else { return Ok(None) };
        self.lease.request_spare(&usage, digest, tree.totals())?;
        let spare = spare.zip(earlier.as_ref()).filter(|(spare, earlier)| spare.tree == earlier.digest);
        let spare = spare.map(|(spare, earlier)| (spare, &earlier.tree));
        let folder = self.lease.lay_out(tree, spare, self.mtime, meter)?;
        let mtime = self.mtime;
        let stat = |entry: &index::Entry| index::Stat::of(&tree.get(entry.path.as_ref())?.node, mtime);
        let stats: Vec<_> = tracked.par_iter().with_min_len(256).map(stat).collect();
        // The new index has the old one's length. Truncating first would make some filesystems flush it at once.
        let mut file = fs::OpenOptions::new().write(true).open(folder.join(index::PATH))?;
        file.write_all(&index::dated(&bytes, tracked.iter().zip(stats)))?;
        Ok(Some((folder, digest)))
    }

    /// Reads the tree of the spare if there is one, or else that of the last checkout.
    fn earlier(&self, spare: Option<Digest>, last: Option<Digest>) -> Result<Option<Earlier>> {
        let store = self.lease.store();
        let read = |digest: Digest| Some((digest, store.read_tree(digest).ok()?));
        if let Some((digest, tree)) = spare.and_then(read) {
            // A spare's objects were checked as they were copied.
            return Ok(Some(Earlier { digest, tree, lost: HashSet::new() }));
        }
        let Some((digest, tree)) = last.and_then(read) else { return Ok(None) };
        let lost = store.lacking(tree.objects().collect())?;
        Ok(Some(Earlier { digest, tree, lost }))
    }

    /// Stores the checkout, and returns its tree, or `None` if it needs submodules.
    fn make(
        &self,
        upstream: &Upstream,
        wanted: &Wanted,
        history: Digest,
        config: &Config,
        earlier: Option<&Earlier>,
    ) -> Result<Option<(Tree, Digest)>> {
        let history = self.lease.store().read_tree(history)?;
        let fresh = self.lease.directory("checkout")?;
        let git_dir = fresh.join(".git");
        fs::create_dir(&git_dir)?;
        self.write_edits(upstream, wanted, &history, &git_dir)?;
        config.write(&git_dir)?;
        let history = history.moved_into(".git".as_ref())?;
        let bytes = fs::read(fresh.join(index::PATH)).or_else(|_| self.index_of(&history))?;
        let is_plain = |all: &Vec<index::Entry>| {
            self.options.submodules == Submodules::None || !all.iter().any(index::Entry::is_submodule)
        };
        let Some(tracked) = index::entries(&bytes).filter(is_plain) else { return Ok(None) };

        let mut entries = Vec::new();
        if let Some(Earlier { tree, lost, .. }) = earlier {
            entries = self.unchanged(tree, &tracked);
            entries.retain(|entry| entry.node.object().is_none_or(|(digest, _)| !lost.contains(&digest)));
        }
        let unchanged: HashSet<&OsStr> = entries.iter().map(|entry| entry.path.as_os_str()).collect();
        let changed = tracked.iter().map(|entry| entry.path).filter(|path| !unchanged.contains(path));
        self.extract(upstream, &bytes, nul_separated(changed), &fresh)?;

        let batch = self.lease.packing_batch()?;
        let new = absorb(&batch, &fresh)?;
        let replaced: HashSet<&Path> = new.iter().map(|entry| &*entry.path).collect();
        entries.extend(history.entries().iter().filter(|entry| !replaced.contains(&*entry.path)).cloned());
        entries.extend(new);
        let tree = Tree::with_parents(entries)?;
        let digest = batch.add_tree(&tree)?;
        batch.commit(Content::Tree(digest))?;
        Ok(Some((tree, digest)))
    }

    fn index_of(&self, checkout: &Tree) -> Result<Vec<u8>> {
        let object = checkout.object_at(index::PATH);
        Ok(object.map(|(digest, _)| self.lease.store().read_object(digest)).transpose()?.unwrap_or_default())
    }

    /// Returns the files of an earlier checkout that git would write again with the same content for `tracked`.
    fn unchanged(&self, old: &Tree, tracked: &[index::Entry]) -> Vec<Entry> {
        let bytes = self.index_of(old).unwrap_or_default();
        let before = index::entries(&bytes).unwrap_or_default();
        // Attributes decide on line ends and encodings, so a change to them may touch any file.
        let has_attributes = |entry: &&index::Entry| Path::new(entry.path).ends_with(".gitattributes");
        let attributes = before.iter().filter(has_attributes).map(index::Entry::identity);
        if !attributes.eq(tracked.iter().filter(has_attributes).map(index::Entry::identity)) {
            return Vec::new();
        }
        let now: HashMap<&OsStr, _> = tracked.iter().map(|entry| (entry.path, entry.identity())).collect();
        let same = before.iter().filter(|entry| now.get(entry.path) == Some(&entry.identity()));
        let same: HashSet<&OsStr> = same.map(|entry| entry.path).collect();
        old.entries().iter().filter(|entry| same.contains(entry.path.as_os_str())).cloned().collect()
    }

    /// Has git write these paths of the index into `folder`.
    fn extract(&self, upstream: &Upstream, index: &[u8], paths: Vec<u8>, folder: &Path) -> Result<()> {
        if !paths.is_empty() {
            let view = upstream.view(self.lease)?;
            fs::write(view.join("index"), index)?;
            let git = Git::isolated(&view, Some(folder), "checkout-index").until(self.should_stop);
            git.args(["-z", "--stdin"]).input(paths).run()?;
        }
        Ok(())
    }
}

/// Moves the folder's files into the batch. Directories lose the set-group-id bit that they may inherit from a store.
fn absorb(batch: &Batch, folder: &Path) -> Result<Vec<Entry>> {
    let mut entries = batch.absorb(folder)?;
    for entry in &mut entries {
        if let Node::Directory { mode, .. } = &mut entry.node {
            *mode = 0o755;
        }
    }
    repro_cache::remove_all(folder)?;
    Ok(entries)
}
