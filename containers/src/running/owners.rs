//! Works out who owns the files that a Dockerfile's `RUN` wrote.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use repro_cache::{Entry, Node, OPAQUE, Owner, read_capabilities};
use repro_envs::image::{Lookup, View};
use repro_model::{IdMap, LINK_OWNER_ATTRIBUTE, OWNER_ATTRIBUTE, parse_remembered_owner};

/// An overlay sets this on a file that it copied up from a lower layer.
const COPIED_UP: &str = "user.overlay.origin";

pub struct Written<'a> {
    /// The overlay's upper directory.
    pub upper: &'a Path,
    /// The image that the command ran on.
    pub below: &'a View,
    pub ids: Option<IdMap>,
    /// Who the command ran as.
    pub user: (u32, u32),
}

fn attribute(path: &Path, name: &str) -> Option<Vec<u8>> {
    let mut value = [0; 256];
    rustix::fs::lgetxattr(path, name, &mut value).ok().map(|length| value[..length].into())
}

impl Written<'_> {
    pub fn owner_of(&self, path: &Path, found: &Metadata) -> Owner {
        let file = self.upper.join(path);
        let capabilities = found.is_file().then(|| read_capabilities(&file)).flatten();
        if let Some(ids) = self.ids {
            return Owner { ids: ids.to_sandbox((found.uid(), found.gid())), capabilities };
        }
        // With one id, a file has its creator's ids, or root's if it is the image's, unless an attribute names others.
        let is_merged = found.is_dir() && self.below.is_directory(path) && attribute(&file, OPAQUE).is_none();
        let usual = if is_merged || attribute(&file, COPIED_UP).is_some() { (0, 0) } else { self.user };
        let remembered = if found.is_symlink() {
            file.parent().and_then(|folder| attribute(folder, LINK_OWNER_ATTRIBUTE))
        } else {
            attribute(&file, OWNER_ATTRIBUTE)
        };
        let (uid, gid) = parse_remembered_owner(&remembered.unwrap_or_default());
        Owner { ids: (uid.unwrap_or(usual.0), gid.unwrap_or(usual.1)), capabilities }
    }

    /// Gives an entry back what the mounted layers could not show of it, and what it therefore lost when it was
    /// copied up.
    pub fn complete(&self, mut entry: Entry) -> Entry {
        let Some(old) = self.below.get(&entry.path) else { return entry };
        let ids_of = |entry: &Entry| entry.owner.as_ref().map(|owner| owner.ids).unwrap_or_default();
        let is_same_file = entry.node.object().is_some() && entry.node.object() == old.node.object();
        let has_capabilities = entry.owner.as_ref().is_some_and(|owner| owner.capabilities.is_some());
        if self.ids.is_none() && is_same_file && !has_capabilities && ids_of(&entry) == ids_of(old) {
            entry.owner.clone_from(&old.owner);
        }
        // In the store, each folder is open to its owner.
        if let (Node::Directory { mode, .. }, Node::Directory { mode: old, .. }) =
            (&mut entry.node, &old.node)
            && *mode == old | 0o700
        {
            *mode = *old;
        }
        entry
    }
}
