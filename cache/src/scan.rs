//! Turns a directory that was built in a lease's working space into a tree.

use std::fs::{Metadata, Permissions};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use fs_err as fs;
use rayon::prelude::*;
use repro_model::{Digest, OWNER_ATTRIBUTE};

use crate::checkout::OPAQUE;
use crate::write_behind::with_write_behind;
use crate::{Batch, Content, Entry, LINKED, Lease, Mtime, Node, Owner, Result, Tree, remove_all};

impl Lease<'_> {
    /// Stores `directory` as a tree without mtimes, holds it, and deletes the directory.
    ///
    /// Files are moved, so the directory must be the lease's own and out of use. An overlay's
    /// deletions and opaque directories are kept. Sockets, pipes and devices are left out.
    pub fn absorb(&self, directory: &Path) -> Result<Digest> {
        let batch = self.batch()?;
        let entries = with_write_behind(directory, || batch.absorb(directory))?;
        let digest = batch.add_tree(&Tree::new(entries)?)?;
        // Only duplicates are left. Deleting them before the commit avoids syncing them.
        remove_all(directory)?;
        batch.commit(Content::Tree(digest))?;
        Ok(digest)
    }
}

impl Batch<'_> {
    /// Moves the files of a directory in the lease's folder into the batch.
    pub fn absorb(&self, directory: &Path) -> Result<Vec<Entry>> {
        let entry = |(path, metadata): (PathBuf, Metadata)| {
            let node = node(self, &directory.join(&path), &metadata).transpose()?;
            Some(node.map(|node| Entry::new(path, node)))
        };
        list(directory)?.into_par_iter().filter_map(entry).collect()
    }

    /// Does the same for what a container wrote. The entries keep their mtimes and hard links, and get the owners that
    /// `owner_of` finds for their paths within the directory.
    pub fn absorb_exactly(
        &self,
        directory: &Path,
        owner_of: &(dyn Fn(&Path, &Metadata) -> Owner + Sync),
    ) -> Result<Vec<Entry>> {
        // All owners are read first, since moving one name of a file changes what its other names show.
        let with_owner = |(path, metadata): (PathBuf, Metadata)| {
            if metadata.is_file() {
                grant(&directory.join(&path), &metadata, 0o600)?;
            }
            Ok((owner_of(&path, &metadata), path, metadata))
        };
        let found = list(directory)?.into_par_iter().map(with_owner).collect::<Result<Vec<_>>>()?;
        let entry = |(owner, path, metadata): (Owner, PathBuf, Metadata)| {
            let file = directory.join(&path);
            if metadata.is_file() {
                disown(&file)?;
            }
            let Some(mut node) = node(self, &file, &metadata)? else { return Ok(None) };
            if let Node::File { mode, .. } = &mut node
                && metadata.nlink() > 1
            {
                *mode |= LINKED;
            }
            let mtime = Some(Mtime { seconds: metadata.mtime(), nanoseconds: metadata.mtime_nsec() as u32 });
            let owner = owner.unless_root().filter(|_| node != Node::Deleted);
            Ok(Some(Entry { path, mtime, node, owner }))
        };
        found.into_par_iter().map(entry).filter_map(Result::transpose).collect()
    }
}

/// Makes a file fit to become an object: the user's own, with no capabilities and no remembered owner.
fn disown(path: &Path) -> Result<()> {
    let user = rustix::process::geteuid().as_raw();
    fs::os::unix::fs::lchown(path, Some(user), Some(rustix::process::getegid().as_raw()))?;
    rustix::fs::lremovexattr(path, OWNER_ATTRIBUTE).ok();
    Ok(())
}

/// Lists everything below `root` with its original metadata, and makes each directory readable on the way.
fn list(root: &Path) -> Result<Vec<(PathBuf, Metadata)>> {
    let mut found = Vec::new();
    let mut pending = vec![PathBuf::new()];
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(root.join(&directory))? {
            let entry = entry?;
            let path = directory.join(entry.file_name());
            let metadata = entry.metadata()?;
            if metadata.is_dir() {
                grant(&entry.path(), &metadata, 0o700)?;
                pending.push(path.clone());
            }
            found.push((path, metadata));
        }
    }
    Ok(found)
}

fn grant(path: &Path, metadata: &Metadata, bits: u32) -> Result<()> {
    if metadata.mode() & bits != bits {
        fs::set_permissions(path, Permissions::from_mode(metadata.mode() | bits))?;
    }
    Ok(())
}

fn node(batch: &Batch, path: &Path, metadata: &Metadata) -> Result<Option<Node>> {
    let mode = (metadata.mode() & 0o7777) as u16;
    Ok(Some(if metadata.is_file() {
        grant(path, metadata, 0o400)?;
        let (digest, size) = batch.adopt(path)?;
        Node::File { mode, size, digest, crc: None }
    } else if metadata.is_dir() {
        let mut value = [0];
        Node::Directory {
            mode,
            opaque: rustix::fs::lgetxattr(path, OPAQUE, &mut value).is_ok() && value == *b"y",
        }
    } else if metadata.is_symlink() {
        Node::Link(fs::read_link(path)?)
    } else if metadata.file_type().is_char_device() && metadata.rdev() == 0 {
        Node::Deleted
    } else {
        return Ok(None);
    }))
}
