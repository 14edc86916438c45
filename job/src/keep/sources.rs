//! Brings a kept checkout up to date, and touches no file that is right already.

use std::collections::{BTreeSet, HashSet};
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use rayon::prelude::*;
use repro_cache::{Entry, Lease, Node, Tree, remove_all, wait_for_clock_tick};
use repro_core::{Result, listed, write_tree};
use repro_model::Digest;
use repro_sandbox::{Files, Kind};
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use crate::edits::{is_in_git, is_same, lay_commit};

/// A checkout as it was when repro last wrote to it.
#[derive(Clone, Serialize, Deserialize)]
pub struct KeptCheckout {
    pub tree: Digest,
    /// Each of the tree's sources has one, in their order.
    stamps: Vec<Option<Stamp>>,
}

/// A file's inode and the time of its last change, which no step can set back.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Stamp(u64, i64, i64);

/// What an update has done. The paths are relative to the checkout.
#[derive(Default)]
pub struct Update {
    /// The files that the user has changed, added or deleted.
    pub edited: BTreeSet<PathBuf>,
    /// Those of them that were added or deleted, and the links among them.
    pub renamed: BTreeSet<PathBuf>,
    /// The files that only a step or a shell had changed, and that are as they should be again.
    pub restored: BTreeSet<PathBuf>,
    /// The files of the repository that have changed.
    pub in_git: BTreeSet<PathBuf>,
    /// All files and folders that were written.
    pub written: Vec<PathBuf>,
}

impl Update {
    /// Words it for the step's log.
    pub fn describe(&self) -> String {
        let named = |paths: &BTreeSet<PathBuf>| {
            listed(&paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>())
        };
        let mut text = match self.edited.is_empty() {
            true => "The kept files have all your edits already".into(),
            false => format!("Updated among the kept files: {}", named(&self.edited)),
        };
        if !self.restored.is_empty() {
            text +=
                &format!("\nPut back, since a step or a shell had changed them: {}", named(&self.restored));
        }
        text
    }
}

/// The checkout at `place` in the home folder.
#[derive(Clone, Copy)]
pub struct Sources<'a> {
    pub lease: &'a Lease<'a>,
    pub home: &'a Files,
    pub place: &'a Path,
}

impl Sources<'_> {
    /// Notes that the checkout has just been given this tree's files.
    pub fn stamp(&self, digest: Digest) -> Result<KeptCheckout> {
        let tree = self.lease.store().read_tree(digest)?;
        let stamp = |entry: &&Entry| self.metadata(&entry.path).as_ref().map(Stamp::of);
        let stamps = sources_of(&tree).par_iter().with_min_len(256).map(stamp).collect();
        // A change within the same tick of the clock would leave a stamp as it is.
        wait_for_clock_tick();
        Ok(KeptCheckout { tree: digest, stamps })
    }

    /// Lists the entries of `tree`, which is that of `kept`, whose place holds something else by now.
    pub fn altered<'t>(&self, kept: &KeptCheckout, tree: &'t Tree) -> Vec<&'t Entry> {
        let sources = sources_of(tree);
        let stamped = sources.par_iter().zip(&kept.stamps).with_min_len(256);
        let intact: Vec<bool> = stamped.map(|(entry, stamp)| self.is_intact(entry, *stamp)).collect();
        let mut altered = Vec::new();
        let mut lost_folder: Option<&Path> = None;
        for (entry, is_intact) in sources.into_iter().zip(intact) {
            // A link in a folder's place may lead to files that look right.
            if lost_folder.is_some_and(|folder| entry.path.starts_with(folder)) {
                altered.push(entry);
            } else if !is_intact {
                lost_folder = Some(&entry.path);
                altered.push(entry);
            }
        }
        altered
    }

    /// Makes the sources those of the tree `wanted`. What it writes gets the current time, and what steps have added stays.
    pub fn update(&self, kept: &KeptCheckout, wanted: Digest) -> Result<Update> {
        let before = self.lease.store().read_tree(kept.tree)?;
        let after = self.lease.store().read_tree(wanted)?;
        let altered = self.altered(kept, &before);
        // Nothing may be deleted or written through a link that a step has put in a folder's place.
        for folder in altered.iter().filter(|entry| entry.node.is_directory()) {
            self.remove(&folder.path)?;
        }
        let mut update = Update::default();
        let is_gone = |old: &&Entry| {
            after.get(&old.path).is_none_or(|new| new.node.is_directory() != old.node.is_directory())
        };
        for old in sources_of(&before).into_iter().rev().filter(is_gone) {
            if old.node.is_directory() {
                self.remove_if_empty(&old.path);
            } else {
                self.remove(&old.path)?;
                update.renamed.insert(old.path.clone());
            }
        }

        let now = Timestamp::now().into();
        let altered: HashSet<&Path> = altered.iter().map(|entry| &*entry.path).collect();
        let mut written = Vec::new();
        for new in sources_of(&after) {
            let old = before.get(&new.path);
            let is_edited = old.is_none_or(|old| !is_same(&old.node, &new.node));
            if !is_edited && !altered.contains(&*new.path) {
                continue;
            }
            let is_folder = new.node.is_directory();
            if !is_folder || !self.metadata(&new.path).is_some_and(|found| found.is_dir()) {
                self.remove(&new.path)?;
            }
            written.push(Entry { mtime: (!is_folder).then_some(now), ..new.clone() });
            let list = match old {
                _ if is_folder => continue,
                // Whoever opens a link is seen to open only its target.
                Some(old) if is_edited && old.node.object().and(new.node.object()).is_some() => {
                    &mut update.edited
                }
                _ if is_edited => &mut update.renamed,
                _ => &mut update.restored,
            };
            list.insert(new.path.clone());
        }
        update.edited.extend(update.renamed.iter().cloned());
        update.written = written.iter().map(|entry| entry.path.clone()).collect();
        write_tree(self.lease, &Tree::with_parents(written)?, self.home, self.place, &())?;

        let in_git = after.beyond(&before).filter(|new| is_in_git(&new.path));
        update.in_git = in_git.map(|new| new.path.clone()).collect();
        if !update.in_git.is_empty() {
            lay_commit(self.lease, self.home, &before, &after, self.place, now)?;
        }
        Ok(update)
    }

    /// Reads what lies at a path as a tree would have it, unless that is neither a file nor a link.
    pub fn node_at(&self, path: &Path) -> Option<Node> {
        let found = self.metadata(path)?;
        let path = self.place.join(path);
        if found.is_symlink() {
            return self.home.read_link(&path).ok().map(Node::Link);
        }
        let (digest, size) = Digest::of_reader(self.home.open(&path).ok()?).ok()?;
        Some(Node::File { mode: found.mode() as u16 & 0o777, size, digest, crc: None })
    }

    fn is_intact(&self, entry: &Entry, stamp: Option<Stamp>) -> bool {
        let Some(found) = self.metadata(&entry.path) else { return false };
        if entry.node.is_directory() {
            return found.is_dir();
        }
        stamp == Some(Stamp::of(&found))
            || self.node_at(&entry.path).is_some_and(|node| is_same(&node, &entry.node))
    }

    /// It does not follow a link at the path's end.
    fn metadata(&self, path: &Path) -> Option<Metadata> {
        let found = self.home.resolve(&self.place.join(path), OFlags::PATH | OFlags::NOFOLLOW).ok()?;
        File::from(found).metadata().ok()
    }

    /// Deletes whatever is at the path, and Python's bytecode for it.
    fn remove(&self, path: &Path) -> io::Result<()> {
        let Some((folder, name)) = path.parent().zip(path.file_name()) else { return Ok(()) };
        let Ok(on_host) = self.home.host_path(&self.place.join(path)) else { return Ok(()) };
        remove_all(&on_host)?;
        // Python tells an edit by the size and the whole seconds alone, so it could miss a quick one.
        let Some(stem) = name.as_bytes().strip_suffix(b".py") else { return Ok(()) };
        let cache = folder.join("__pycache__");
        let prefix = [stem, b"."].concat();
        for (name, kind) in self.home.list(&self.place.join(&cache)).unwrap_or_default() {
            if kind == Kind::File
                && name.as_bytes().starts_with(&prefix)
                && name.as_bytes().ends_with(b".pyc")
            {
                self.remove(&cache.join(name))?;
            }
        }
        self.remove_if_empty(&cache);
        Ok(())
    }

    fn remove_if_empty(&self, path: &Path) {
        self.home.host_path(&self.place.join(path)).and_then(|folder| std::fs::remove_dir(&*folder)).ok();
    }
}

impl Stamp {
    fn of(found: &Metadata) -> Self {
        Self(found.ino(), found.ctime(), found.ctime_nsec())
    }
}

fn sources_of(tree: &Tree) -> Vec<&Entry> {
    tree.entries().iter().filter(|entry| !is_in_git(&entry.path)).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::fs;
    use std::os::unix::fs::{PermissionsExt, symlink};

    use repro_cache::Store;
    use repro_core::{FolderKind, store_folder};

    use super::*;

    /// Few names, so that files, folders and links often take each other's places.
    fn random_path(random: &mut fastrand::Rng) -> PathBuf {
        (0..random.usize(1..=3)).map(|_| ["a", "b", "c.py"][random.usize(..3)]).collect()
    }

    /// Does what a user or a step might. A change that the folder's state does not allow is left out.
    fn change(root: &Path, random: &mut fastrand::Rng) {
        let relative = random_path(random);
        if relative.ancestors().skip(1).any(|above| root.join(above).is_symlink()) {
            return;
        }
        let path = root.join(relative);
        fs::create_dir_all(path.parent().unwrap()).ok();
        match random.u8(..8) {
            0 => remove_all(&path),
            1 => fs::rename(&path, root.join(["a", "b", "c.py"][random.usize(..3)])),
            2 => symlink(["a", "b"][random.usize(..2)], &path),
            3 if path.is_file() => fs::set_permissions(&path, PermissionsExt::from_mode(0o755)),
            _ if path.is_symlink() => fs::remove_file(&path),
            _ => fs::write(&path, [random.u8(b'0'..=b'2')]),
        }
        .ok();
    }

    #[test]
    fn after_any_edits_and_any_damage_the_sources_are_the_trees_and_the_rest_is_untouched() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&folder.path().join("store")).unwrap();
        let lease = &store.lease().unwrap();
        let tree_of = |root: &Path| {
            store_folder(lease, root, root, FolderKind::Timeless, Default::default(), &()).unwrap().tree
        };
        for seed in 0..12 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let work = lease.directory("work").unwrap();
            let home = lease.directory("home").unwrap();
            let checkout = home.join("app");
            fs::create_dir_all(checkout.join("build")).unwrap();
            fs::write(checkout.join("build/a.o"), "object").unwrap();
            let sources = Sources { lease, home: &Files::under(&home).unwrap(), place: "app".as_ref() };
            let mut kept = sources.stamp(tree_of(&work)).unwrap();
            let mut branches = vec![kept.tree];
            for _ in 0..15 {
                (0..random.usize(..5)).for_each(|_| change(&work, random));
                let is_damaged = random.bool();
                (0..if is_damaged { 3 } else { 0 }).for_each(|_| change(&checkout, random));
                branches.push(tree_of(&work));
                let wanted = branches
                    [if random.u8(..4) == 0 { random.usize(..branches.len()) } else { branches.len() - 1 }];
                let before = store.read_tree(kept.tree).unwrap();
                let after = store.read_tree(wanted).unwrap();
                let stamps = || -> BTreeMap<_, _> {
                    let stamp = |path: &Path| sources.metadata(path).as_ref().map(Stamp::of);
                    after.entries().iter().map(|entry| (&entry.path, stamp(&entry.path))).collect()
                };
                let earlier = stamps();

                let update = sources.update(&kept, wanted).unwrap();
                kept = sources.stamp(wanted).unwrap();
                let later = stamps();
                for entry in after.entries() {
                    let path = &entry.path;
                    if entry.node.is_directory() {
                        assert!(sources.metadata(path).unwrap().is_dir(), "seed {seed}: {path:?}");
                        continue;
                    }
                    assert!(is_same(&sources.node_at(path).unwrap(), &entry.node), "seed {seed}: {path:?}");
                    let is_edited = before.get(path).is_none_or(|old| !is_same(&old.node, &entry.node));
                    assert_eq!(update.edited.contains(path), is_edited, "seed {seed}: {path:?}");
                    assert!(is_edited || is_damaged || earlier[path] == later[path], "seed {seed}: {path:?}");
                }
                let is_deleted = |old: &&Entry| !old.node.is_directory() && after.get(&old.path).is_none();
                for old in before.entries().iter().filter(is_deleted) {
                    let is_behind_link =
                        old.path.ancestors().skip(1).any(|it| checkout.join(it).is_symlink());
                    assert!(is_behind_link || sources.metadata(&old.path).is_none(), "seed {seed}: {old:?}");
                }
                assert_eq!(fs::read(checkout.join("build/a.o")).unwrap(), b"object");
            }
        }
    }
}
