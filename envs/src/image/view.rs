//! What a stack of layers shows, worked out from their trees as an overlay would.

use std::collections::BTreeMap;
use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use repro_cache::{Entry, Node, Store, Tree};
use repro_model::LayerId;

use crate::Result;

/// The kernel's limit on the links in one path.
const MAX_LINKS: usize = 40;
/// The limit on a file that is read into memory.
const MAX_READ_BYTES: u64 = 64 << 20;

/// Looks up paths in a stack of layers. Paths are relative to the stack's root.
pub trait Lookup {
    /// Returns the entry at `path`, following no links.
    fn get(&self, path: &Path) -> Option<&Entry>;

    fn is_directory(&self, path: &Path) -> bool {
        path.as_os_str().is_empty() || self.get(path).is_some_and(|entry| entry.node.is_directory())
    }

    /// Follows every link in `path`. The result need not exist. As after `chroot`, neither `..` nor a link
    /// leaves the root.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let mut found = PathBuf::new();
        let mut rest = path.to_owned();
        let mut links = 0;
        loop {
            let mut parts = rest.components();
            let Some(part) = parts.next() else { return Ok(found) };
            let mut after = parts.as_path().to_owned();
            match part {
                Component::RootDir => found.clear(),
                Component::ParentDir => _ = found.pop(),
                Component::Normal(name) => {
                    found.push(name);
                    if let Some(Entry { node: Node::Link(target), .. }) = self.get(&found) {
                        after = target.join(after);
                        links += 1;
                        found.pop();
                    }
                }
                Component::CurDir | Component::Prefix(_) => {}
            }
            if links > MAX_LINKS {
                return Err(io::Error::other(format!("`{}` leads through a loop of links", path.display())));
            }
            rest = after;
        }
    }

    /// Does the same as [`Self::resolve`], but does not follow a link at the path's end.
    fn locate(&self, path: &Path) -> io::Result<PathBuf> {
        match path.parent().zip(path.file_name()) {
            Some((parent, name)) => Ok(self.resolve(parent)?.join(name)),
            None => self.resolve(path),
        }
    }

    /// Follows every link in `path`, and returns the entry there.
    fn find(&self, path: &str) -> Option<&Entry> {
        self.get(&self.resolve(path.as_ref()).ok()?)
    }
}

#[derive(Default, Clone)]
pub struct View(Vec<Arc<Tree>>);

/// Whether an entry hides what lower layers have within its path.
pub(super) fn covers(entry: &Entry) -> bool {
    !matches!(entry.node, Node::Directory { opaque: false, .. })
}

impl Lookup for View {
    fn get(&self, path: &Path) -> Option<&Entry> {
        for tree in self.0.iter().rev() {
            match tree.get(path) {
                Some(entry) => return Some(entry).filter(|entry| entry.node != Node::Deleted),
                None if path.ancestors().skip(1).filter_map(|above| tree.get(above)).any(covers) => break,
                None => {}
            }
        }
        None
    }
}

impl From<Tree> for View {
    fn from(tree: Tree) -> Self {
        Self(vec![tree.into()])
    }
}

impl View {
    pub fn of(store: &Store, layers: &[LayerId]) -> Result<Self> {
        Ok(Self(layers.iter().map(|layer| store.read_tree(layer.0).map(Arc::new)).collect::<Result<_, _>>()?))
    }

    pub fn push(&mut self, layer: Tree) {
        self.0.push(layer.into());
    }

    /// Lists everything within a resolved folder, in a tree's order and with paths relative to that folder.
    pub fn within(&self, folder: &Path) -> Vec<Entry> {
        let mut shown = BTreeMap::new();
        for tree in &self.0 {
            let start = tree.entries().partition_point(|entry| entry.path.as_path() <= folder);
            for entry in tree.entries()[start..].iter().take_while(|entry| entry.path.starts_with(folder)) {
                shown.extend(self.get(&entry.path).map(|top| (&top.path, top)));
            }
        }
        let relative = |entry: &Entry| Entry {
            path: entry.path.strip_prefix(folder).unwrap_or(&entry.path).into(),
            mtime: entry.mtime,
            owner: entry.owner.clone(),
            node: match entry.node {
                Node::Directory { mode, .. } => Node::Directory { mode, opaque: false },
                ref other => other.clone(),
            },
        };
        shown.into_values().map(relative).collect()
    }

    /// Reads the file that `path` leads to, if there is one of at most 64 MiB.
    pub fn read(&self, store: &Store, path: &str) -> Result<Option<Vec<u8>>> {
        let object = self.find(path).and_then(|entry| entry.node.object());
        Ok(object
            .filter(|(_, size)| *size <= MAX_READ_BYTES)
            .map(|(digest, _)| store.read_object(digest))
            .transpose()?)
    }

    /// Reads the file as text, which is empty if there is no such file.
    pub fn text(&self, store: &Store, path: &str) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.read(store, path)?.unwrap_or_default()).into())
    }
}
