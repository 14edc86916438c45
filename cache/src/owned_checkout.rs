//! Checks a layer out with the owners that a sandbox is to see.

use std::collections::HashMap;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use fs_err::{self as fs, File};
use repro_model::{Digest, LayerId, Lower, OwnedFolder};

use crate::checkout::CHECKOUT_LOCK;
use crate::disk_usage::unshared_size;
use crate::error::with_path;
use crate::write_behind::with_write_behind;
use crate::{Content, Entry, LAYER_MTIME, Lease, Node, Ownership, Result, Store, Tree};

/// The start of the name of each kept directory that holds such a checkout.
const OWNED: &str = "owned-";
/// The folder that a checkout has once it is whole.
const READY: &str = "ready";
/// The parts of an owned checkout. Each is there only if the layer needs it.
const FILES: &str = "files";
const FOLDERS: &str = "folders";
const LIST_OF_FOLDERS: &str = "list";

/// Returns the start of the names of a layer's owned checkouts, among the kept directories.
fn kind_of_checkout(tree: Digest) -> String {
    format!("{OWNED}{}", &tree.hex()[..16])
}

/// Returns that start of a kept directory's name, if it is an owned checkout.
pub(crate) fn kind_in(name: &str) -> Option<&str> {
    Some(name.rsplit_once('-')?.0).filter(|kind| kind.starts_with(OWNED))
}

/// Returns the folder with the files of the owned checkout in a kept directory, if it has its own.
pub(crate) fn files_in(kept: &Path) -> Option<PathBuf> {
    Some(kept.join(READY).join(FILES)).filter(|files| files.exists())
}

impl Store {
    /// Lists the kept directories that hold owned checkouts of these trees, each with its tree.
    pub(crate) fn owned_checkouts(
        &self,
        trees: impl IntoIterator<Item = Digest>,
    ) -> Result<Vec<(Digest, PathBuf)>> {
        let mut by_kind = HashMap::<String, Vec<PathBuf>>::new();
        for folder in fs::read_dir(self.root().join("cache"))? {
            let folder = folder?;
            if let Some(kind) = kind_in(&folder.file_name().to_string_lossy()) {
                by_kind.entry(kind.into()).or_default().push(folder.path());
            }
        }
        let of_tree = |tree| {
            by_kind.remove(&kind_of_checkout(tree)).into_iter().flatten().map(move |folder| (tree, folder))
        };
        Ok(trees.into_iter().flat_map(of_tree).collect())
    }
}

impl Lease<'_> {
    /// Copies a tree that the lease holds into an empty directory that nothing else is using, with its owners.
    pub fn copy_with_owners(&self, tree: Digest, folder: &Path, ownership: Ownership) -> Result<()> {
        let tree = self.store.read_tree(tree)?;
        self.store.copy(&tree, folder, LAYER_MTIME)?;
        Ok(ownership.give_all(tree.entries(), folder)?)
    }

    /// Returns what to mount, from the bottom up, so that a layer shows with its owners.
    ///
    /// A layer whose files need other owners is written once more, into a kept directory. Whichever checkout comes first
    /// takes the inodes of those files' objects, and the other gets copies.
    pub fn checkout_with_owners(&self, layer: LayerId, ownership: Ownership) -> Result<Vec<Lower>> {
        self.require(Content::Tree(layer.0))?;
        let is_plain = match ownership {
            Ownership::Ignored => true,
            Ownership::Remembered => !Tree::has_owners(self.store.open_object(layer.0)?),
            Ownership::Real { .. } => false,
        };
        if is_plain {
            return Ok(vec![self.checkout(layer)?.into()]);
        }
        let kept = self.kept_directory(&kind_of_checkout(layer.0), format!("{} {ownership:?}", layer.0))?;
        let ready = kept.join(READY);
        if !ready.exists() {
            let _lock = self.store.lock(&format!("owners {}", kept.display()))?;
            if !ready.exists() {
                let _span = tracing::info_span!("check_out_with_owners", layer = %layer.0).entered();
                let staged = self.directory("owned")?;
                // A sync reports the failed writes since its descriptor was opened.
                let folder = File::open(&staged)?;
                let tree = self.store.read_tree(layer.0)?;
                with_write_behind(&staged, || self.write_owned(&tree, ownership, &staged))?;
                self.count_growth(unshared_size(&staged))?;
                rustix::fs::syncfs(folder).map_err(with_path(&staged))?;
                fs::rename(&staged, &ready)?;
            }
        }
        let part = |name: &str| Some(ready.join(name)).filter(|path| path.exists());
        let path = part(FILES).map_or_else(|| self.checkout(layer), Ok)?;
        Ok([Lower { path, folders: part(LIST_OF_FOLDERS) }]
            .into_iter()
            .chain(part(FOLDERS).map(Lower::from))
            .collect())
    }

    fn write_owned(&self, tree: &Tree, ownership: Ownership, staged: &Path) -> Result<()> {
        let (folders, others): (Vec<&Entry>, Vec<&Entry>) = tree
            .entries()
            .iter()
            .filter(|entry| ownership.changes(entry))
            .partition(|entry| entry.node.is_directory());
        let write = |tree: &Tree, name: &str, owned: Vec<&Entry>| {
            let folder = staged.join(name);
            fs::create_dir(&folder)?;
            let _lock = self.store.lock(CHECKOUT_LOCK)?;
            self.store.write_layer(tree, &folder, ownership)?;
            Result::<()>::Ok(ownership.give_all(owned, &folder)?)
        };
        let has_files = !others.is_empty();
        if has_files {
            let with_folders = folders.iter().copied().filter(|_| ownership.may_keep_folders());
            write(tree, FILES, with_folders.chain(others).collect())?;
        }
        if folders.is_empty() || has_files && ownership.may_keep_folders() {
            return Ok(());
        }
        // Empty folders, laid just above the layer, decide who owns the merged ones.
        let needed: std::collections::BTreeSet<&Path> =
            folders.iter().flat_map(|entry| entry.path.ancestors()).collect();
        let see_through = |entry: &Entry| match entry.node {
            Node::Directory { mode, .. } => {
                Some(Entry { node: Node::Directory { mode, opaque: false }, ..entry.clone() })
            }
            _ => None,
        };
        let skeleton =
            Tree::new(needed.into_iter().filter_map(|path| see_through(tree.get(path)?)).collect())?;
        if ownership.may_keep_folders() {
            return write(&skeleton, FOLDERS, folders);
        }
        let list: Vec<OwnedFolder> =
            skeleton.entries().iter().map(|entry| listed(entry, ownership)).collect();
        Ok(fs::write(staged.join(LIST_OF_FOLDERS), postcard::to_stdvec(&list).map_err(io::Error::other)?)?)
    }
}

fn listed<'e>(entry: &'e Entry, ownership: Ownership) -> OwnedFolder<'e> {
    let ids = ownership.owner_of(entry).ids;
    OwnedFolder {
        path: entry.path.as_os_str().as_bytes(),
        mode: if let Node::Directory { mode, .. } = entry.node { mode } else { 0o755 },
        // The way through the host's ids turns one that the range lacks into nobody's.
        ids: if let Ownership::Real { ids: map, .. } = ownership {
            map.to_sandbox(map.to_host(ids))
        } else {
            ids
        },
        mtime_seconds: entry.mtime.unwrap_or(LAYER_MTIME).seconds,
    }
}
