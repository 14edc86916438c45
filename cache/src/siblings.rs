//! Finds the checkouts with which a new one can share files.
//!
//! A stack shows only the topmost file of each path. So layers may share an inode at the same path, and no step sees a
//! hard link that its trees lack.

use std::cmp::Reverse;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use repro_model::Digest;

use crate::{Entry, LINKED, Node, Store, Tree};

/// How many of a tree's files are looked for in every checkout, to find those that are most like it.
const SAMPLES: usize = 32;
const MAX_SIBLINGS: usize = 4;

/// Some checkouts, each with its tree.
pub struct Siblings(Vec<(PathBuf, Tree)>);

impl Siblings {
    pub fn of(store: &Store, tree: &Tree) -> Self {
        // A tree with a list of hard links shares nothing, since its inodes lie at several paths.
        if !tree.hard_links().is_empty() {
            return Self(Vec::new());
        }
        let inode = |path: PathBuf| path.symlink_metadata().ok().map(|found| found.ino());
        let sample = |entry: &Entry| {
            let object = store.object_path(entry.node.object()?.0).metadata().ok()?;
            (object.nlink() > 1).then(|| (entry.path.clone(), object.ino()))
        };
        let step = tree.entries().len().div_ceil(SAMPLES).max(1);
        let samples: Vec<(PathBuf, u64)> = tree.entries().iter().step_by(step).filter_map(sample).collect();
        let rate = |folder: PathBuf| {
            let shared = samples.iter().filter(|(path, wanted)| inode(folder.join(path)) == Some(*wanted));
            Some((Reverse(shared.count()), folder)).filter(|(count, _)| count.0 > 0)
        };
        let checkouts = store.root().join("layers").read_dir().into_iter().flatten().flatten();
        let mut rated = Vec::from_iter(checkouts.filter_map(|checkout| rate(checkout.path())));
        rated.sort_unstable();
        let with_tree = |(_, folder): (_, PathBuf)| {
            let tree = store.read_tree(Digest::from_hex(folder.file_name()?.to_str()?).ok()?).ok()?;
            tree.hard_links().is_empty().then_some((folder, tree))
        };
        Self(rated.into_iter().filter_map(with_tree).take(MAX_SIBLINGS).collect())
    }

    /// Whether the object's inode lies at this entry's path in a sibling, with the same mode and time and no other name.
    pub fn have(&self, entry: &Entry, object: &Metadata) -> bool {
        let is_single = matches!(entry.node, Node::File { mode, .. } if mode & LINKED == 0);
        let has = |(folder, tree): &(PathBuf, Tree)| {
            tree.get(&entry.path)
                .is_some_and(|theirs| (&theirs.node, theirs.mtime) == (&entry.node, entry.mtime))
                && folder.join(&entry.path).symlink_metadata().is_ok_and(|found| found.ino() == object.ino())
        };
        is_single && self.0.iter().any(has)
    }
}
