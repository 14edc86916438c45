//! A new layer, made by changing what a stack shows.

use std::collections::BTreeMap;
use std::io;
use std::ops::Bound;
use std::path::{Path, PathBuf};

use repro_cache::{Entry, Node, Owner, Tree};

use super::view::{Lookup, View, covers};
use crate::Result;

pub struct Changes<'v> {
    below: &'v View,
    own: BTreeMap<PathBuf, Entry>,
    /// Caches the last result of `make_folder`, as the requested and the resolved path. Consecutive entries
    /// mostly share their folder.
    last: Option<(PathBuf, PathBuf)>,
    /// Owns the folders that are made because an entry lies in them.
    pub owner_of_new_folders: Owner,
}

impl Lookup for Changes<'_> {
    fn get(&self, path: &Path) -> Option<&Entry> {
        self.own
            .get(path)
            .map_or_else(|| self.beneath(path), |own| Some(own).filter(|own| own.node != Node::Deleted))
    }
}

impl<'v> Changes<'v> {
    pub fn on(below: &'v View) -> Self {
        Self { below, own: BTreeMap::new(), last: None, owner_of_new_folders: Owner::default() }
    }

    /// Returns what the lower layers would show at `path` if this layer had no entry there.
    fn beneath(&self, path: &Path) -> Option<&'v Entry> {
        let is_hidden = || path.ancestors().skip(1).filter_map(|above| self.own.get(above)).any(covers);
        self.below.get(path).filter(|_| !is_hidden())
    }

    /// Makes the folder that a path leads to part of this layer, and returns where it is.
    pub fn make_folder(&mut self, path: &Path) -> io::Result<PathBuf> {
        if let Some((_, real)) = self.last.as_ref().filter(|(asked, _)| asked.as_os_str() == path.as_os_str())
        {
            return Ok(real.clone());
        }
        let real = self.resolve(path)?;
        let mut level = PathBuf::new();
        for name in &real {
            level.push(name);
            let (mode, mtime, owner) = match self.get(&level) {
                Some(Entry { node: Node::Directory { mode, .. }, mtime, owner, .. }) => {
                    (*mode, *mtime, owner.clone())
                }
                Some(_) => return Err(io::Error::other(format!("`/{}` is not a folder", level.display()))),
                None => (0o755, None, self.owner_of_new_folders.unless_root()),
            };
            self.set(Entry {
                path: level.clone(),
                mtime,
                node: Node::Directory { mode, opaque: false },
                owner,
            });
        }
        self.last = Some((path.into(), real.clone()));
        Ok(real)
    }

    /// Adds the entry, and replaces whatever has its path. Two folders merge, unless the new one is opaque. As
    /// in an image, a deletion affects only the lower layers.
    pub fn put(&mut self, mut entry: Entry) -> io::Result<()> {
        let Some((parent, name)) = entry.path.parent().zip(entry.path.file_name()) else { return Ok(()) };
        if entry.node == Node::Deleted {
            let path = self.locate(&entry.path)?;
            match self.own.get(&path) {
                Some(Entry { node: Node::Directory { .. }, .. }) => return self.clear(&path),
                Some(_) => return Ok(()),
                None if self.beneath(&path).is_none() => return Ok(()),
                None => self.last = None,
            }
        }
        entry.path = self.make_folder(parent)?.join(name);
        self.set(entry);
        Ok(())
    }

    /// Hides what the lower layers have within a folder.
    pub fn clear(&mut self, folder: &Path) -> io::Result<()> {
        let folder = self.make_folder(folder)?;
        match self.own.get(&folder).cloned() {
            Some(entry @ Entry { node: Node::Directory { mode, .. }, .. }) => {
                self.set(Entry { node: Node::Directory { mode, opaque: true }, ..entry });
            }
            // An overlay's root cannot be opaque, so its entries are deleted one by one.
            _ => {
                let top =
                    self.below.within("".as_ref()).into_iter().filter(|entry| entry.path.iter().count() == 1);
                for entry in top {
                    self.put(Entry { node: Node::Deleted, owner: None, ..entry })?;
                }
            }
        }
        self.last = None;
        Ok(())
    }

    /// Inserts an entry whose parent is already in this layer.
    fn set(&mut self, mut entry: Entry) {
        let own = self.own.get(&entry.path);
        let is_covered = own.is_some_and(covers);
        let was_folder = own.is_some_and(|own| own.node.is_directory());
        if self.get(&entry.path).is_some_and(|old| !matches!(old.node, Node::File { .. })) {
            self.last = None;
        }
        if let Node::Directory { opaque, .. } = &mut entry.node {
            *opaque = (*opaque || is_covered) && self.below.is_directory(&entry.path);
        } else if was_folder {
            let after = self.own.range::<Path, _>((Bound::Excluded(entry.path.as_path()), Bound::Unbounded));
            let within: Vec<PathBuf> = after
                .map(|(path, _)| path.clone())
                .take_while(|path| path.starts_with(&entry.path))
                .collect();
            for path in within {
                self.own.remove(&path);
            }
        }
        self.own.insert(entry.path.clone(), entry);
    }

    pub fn finish(self) -> Result<Tree> {
        // In a folder that no lower layer shows, an overlay would list a deletion as a file.
        let is_needed = |entry: &&Entry| entry.node != Node::Deleted || self.beneath(&entry.path).is_some();
        Ok(Tree::new(self.own.values().filter(is_needed).cloned().collect())?)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use repro_model::Digest;

    use super::*;

    fn entry(path: &str, node: Node) -> Entry {
        Entry::new(path, node)
    }

    fn file(size: u64) -> Node {
        Node::File { mode: 0o644, size, digest: Digest([0; 32]), crc: None }
    }

    const FOLDER: Node = Node::Directory { mode: 0o755, opaque: false };

    #[test]
    fn links_lead_within_the_root() {
        let below = View::default();
        let mut changes = Changes::on(&below);
        for (path, target) in [("up", "../../.."), ("system", "/etc"), ("loop", "loop")] {
            changes.put(entry(path, Node::Link(target.into()))).unwrap();
        }
        changes.put(entry("up/a", file(1))).unwrap();
        changes.put(entry("system/b", file(1))).unwrap();
        assert!(changes.put(entry("loop/c", file(1))).is_err());
        let paths: Vec<PathBuf> =
            changes.finish().unwrap().entries().iter().map(|entry| entry.path.clone()).collect();
        assert_eq!(paths, ["a", "etc", "etc/b", "loop", "system", "up"].map(PathBuf::from));
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

        /// Each layer deletes first, as those of images do, and then adds.
        #[test]
        fn a_stack_shows_what_one_folder_would_hold(
            layers in prop::collection::vec(prop::collection::vec(("[ab](/[ab]){0,2}", 0..4u64), 0..6), 1..5),
        ) {
            let mut view = View::default();
            let mut flat = BTreeMap::<PathBuf, Node>::new();
            for (number, mut layer) in (0..).zip(layers) {
                layer.sort_by_key(|(_, kind)| *kind > 1);
                let mut changes = Changes::on(&view);
                for (text, kind) in &layer {
                    let path = Path::new(text);
                    let mut above = path.ancestors().skip(1).filter(|above| !above.as_os_str().is_empty());
                    let is_blocked = above.clone().any(|above| flat.get(above).is_some_and(|node| !node.is_directory()));
                    match kind {
                        0 if changes.own.contains_key(path) => {}
                        0 => {
                            changes.put(entry(text, Node::Deleted)).unwrap();
                            flat.retain(|known, _| !known.starts_with(path));
                        }
                        1 if flat.get(path) != Some(&FOLDER) || changes.own.contains_key(path) => {}
                        1 => {
                            changes.clear(path).unwrap();
                            flat.retain(|known, _| known == path || !known.starts_with(path));
                        }
                        _ => {
                            let node = if *kind == 2 { FOLDER } else { file(number) };
                            prop_assert_eq!(changes.put(entry(text, node.clone())).is_err(), is_blocked);
                            if !is_blocked {
                                flat.retain(|known, _| node.is_directory() || !known.starts_with(path));
                                flat.extend(above.by_ref().map(|above| (above.into(), FOLDER)).chain([(path.into(), node)]));
                            }
                        }
                    }
                }
                let tree = changes.finish().unwrap();
                view.push(tree);
                let shown: BTreeMap<_, _> = view.within("".as_ref()).into_iter().map(|entry| (entry.path, entry.node)).collect();
                prop_assert_eq!(&shown, &flat);
            }
        }
    }
}
