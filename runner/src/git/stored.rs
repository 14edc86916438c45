//! Checks a working tree out by way of the store. Only what has changed since the last time is read or written.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use fs_err as fs;
use rayon::prelude::*;
use repro_cache::{Choice, Content, Entry, Meter, Node, Stamps, Tree};
use repro_model::Digest;
use repro_sandbox::Files;

use super::clone::Config;
use super::edits::Tracked;
use super::upstream::Wanted;
use super::{Address, Cloner, Edits, ORIGIN_MOUNT, Submodules, Upstream, index};
use crate::Result;
use crate::caching::new_place;

const INDEX: &str = ".git/index";

impl Cloner<'_> {
    /// Returns a new folder with the checkout, and its tree. `None` leaves it to [`Cloner::clone`].
    pub fn through_store(
        &self,
        upstream: &Upstream,
        wanted: &Wanted,
        address: &Address,
        edits: &Edits,
        meter: &dyn Meter,
    ) -> Result<Option<(PathBuf, Digest)>> {
        let (Some(source), Some(known)) = (upstream.work_tree_for(wanted), &edits.tracked) else {
            return Ok(None);
        };
        let (store, history) = (self.lease.store(), self.git_folder(upstream, wanted, address)?);
        let bytes = history
            .object_at(INDEX)
            .map(|(digest, _)| store.read_object(digest))
            .transpose()?
            .unwrap_or_default();
        let is_plain = |all: &Vec<index::Entry>| {
            self.submodules == Submodules::None || !all.iter().any(|entry| entry.is_submodule)
        };
        let Some(tracked) = index::entries(&bytes).filter(is_plain) else { return Ok(None) };

        let usage = format!("checkout {}", source.display());
        let spare = self.lease.take_spare(&usage, None)?;
        let old = spare.as_ref().and_then(|spare| store.read_tree(spare.tree).ok());
        let (digest, tree, recent) =
            self.capture(source, (&usage, old.as_ref()), (&tracked, known), history, meter)?;
        let each = || tracked.par_iter().with_min_len(256);
        let nodes: Vec<Option<&Node>> =
            each().map(|entry| Some(&tree.get(entry.path.as_ref())?.node)).collect();
        // A sparse checkout lacks files that are not deleted.
        if tracked
            .iter()
            .zip(&nodes)
            .any(|(entry, node)| node.is_none() && !known.edited.contains(entry.path))
        {
            return Ok(None);
        }
        let size_if_same = |entry: &index::Entry, node: &Node| {
            let (size, id) = match node {
                Node::File { size, .. }
                    if !known.edited.contains(entry.path) && !recent.contains(Path::new(entry.path)) =>
                {
                    return Some(*size);
                }
                Node::File { size, digest, .. } => {
                    (*size, index::object_id(*size, store.open_object(*digest).ok()?))
                }
                Node::Link(target) => {
                    let text = target.as_os_str().as_encoded_bytes();
                    (text.len() as u64, index::object_id(text.len() as u64, text))
                }
                _ => return None,
            };
            id.is_ok_and(|id| id == entry.object).then_some(size)
        };
        let same: Vec<_> = each()
            .zip(nodes)
            .filter_map(|(entry, node)| Some((entry, size_if_same(entry, node?)?)))
            .collect();
        self.lease.wish_spare(&usage, digest, tree.totals())?;
        let folder = self.lease.lay_out(&tree, spare.zip(old), self.mtime, meter)?;
        // It has the same length. Cutting it first would have some filesystems write it out at once.
        let file = fs::OpenOptions::new().write(true).open(folder.join(INDEX))?;
        std::io::Write::write_all(&mut &file, &index::dated(&bytes, self.mtime.seconds as u32, &same))?;
        Ok(Some((folder, digest)))
    }

    /// A tree with only `.git`.
    fn git_folder(&self, upstream: &Upstream, wanted: &Wanted, address: &Address) -> Result<Tree> {
        let (history, batch) =
            (self.lease.store().read_tree(self.stored_history(upstream, wanted)?)?, self.lease.batch()?);
        let (digest, size) = batch.add(Config::new(address, Some(ORIGIN_MOUNT), wanted).text().as_bytes())?;
        batch.commit(Content::Object(digest))?;
        let config = Entry {
            path: "config".into(),
            mtime: None,
            node: Node::File { mode: 0o644, size, digest, crc: None },
        };
        Ok(history.overlaid(Tree::new(vec![config])?)?.moved_into(".git".as_ref())?)
    }

    /// Stores the working tree with `history`. Also returns the paths that `git status` may not have seen as they are.
    fn capture(
        &self,
        source: &Path,
        (usage, of_spare): (&str, Option<&Tree>),
        (tracked, known): (&[index::Entry], &Tracked),
        history: Tree,
        meter: &dyn Meter,
    ) -> Result<(Digest, Tree, HashSet<PathBuf>)> {
        let untracked = known.untracked.iter().map(|path| (path.as_os_str(), false));
        let is_folder: HashMap<&OsStr, bool> =
            tracked.iter().map(|entry| (entry.path, entry.is_submodule)).chain(untracked).collect();
        let mut above = HashSet::new();
        for path in is_folder.keys() {
            Path::new(path).ancestors().skip(1).take_while(|folder| above.insert(folder.as_os_str())).count();
        }
        let stamps = self.lease.kept_directory("stamps", usage)?.join("stamps");
        let mut capture = self.lease.capture(Stamps::load(&stamps), meter)?;
        capture.sound = of_spare;
        capture.add(
            &new_place(&Files::under(source)?, "".as_ref(), true)?,
            "".as_ref(),
            &|path, is_directory| {
                let descend = is_directory && above.contains(path.as_os_str());
                Choice { keep: descend || is_folder.get(path.as_os_str()) == Some(&is_directory), descend }
            },
        )?;
        let mut recent = HashSet::new();
        for entry in capture.entries() {
            recent.extend(
                entry.mtime.take().filter(|mtime| mtime.seconds >= known.since).map(|_| entry.path.clone()),
            );
            match &mut entry.node {
                Node::File { mode, .. } if *mode & 0o100 == 0 => *mode = 0o644,
                Node::File { mode, .. } | Node::Directory { mode, .. } => *mode = 0o755,
                _ => {}
            }
        }
        capture.entries().extend_from_slice(history.entries());
        let (captured, tree) = capture.finish_with_tree()?;
        (captured.hashed.files > 0).then(|| captured.stamps.keep(&stamps));
        Ok((captured.tree, tree, recent))
    }
}
