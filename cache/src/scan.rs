//! Turns a directory that was built in a lease's working space into a tree.

use std::fs::{Metadata, Permissions};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use fs_err as fs;
use rayon::prelude::*;
use repro_model::Digest;

use crate::checkout::OPAQUE;
use crate::{Batch, Content, Entry, LINKED, Lease, Mtime, Node, Result, Tree, remove_all};

impl Lease<'_> {
    /// Stores `directory` as a tree without mtimes, holds it, and deletes the directory.
    ///
    /// Files are moved, so the directory must be the lease's own and out of use. An overlay's
    /// deletions and opaque directories are kept. Sockets, pipes and devices are left out.
    pub fn absorb(&self, directory: &Path) -> Result<Digest> {
        let batch = self.batch()?;
        let entries = batch.absorb(directory, false)?;
        let digest = batch.add_tree(&Tree::new(entries)?)?;
        // Only duplicates are left. Deleting them before the commit avoids syncing them.
        remove_all(directory)?;
        batch.commit(Content::Tree(digest))?;
        Ok(digest)
    }
}

impl Batch<'_> {
    /// Moves the files of a directory in the lease's folder into the batch. With `exactly`, the entries keep their
    /// mtimes and hard links.
    pub fn absorb(&self, directory: &Path, exactly: bool) -> Result<Vec<Entry>> {
        let entry = |(path, metadata): (PathBuf, Metadata)| {
            let node = node(self, &directory.join(&path), &metadata).transpose()?;
            let mtime = exactly
                .then(|| Mtime { seconds: metadata.mtime(), nanoseconds: metadata.mtime_nsec() as u32 });
            Some(node.map(|mut node| {
                if let Node::File { mode, .. } = &mut node
                    && exactly
                    && metadata.nlink() > 1
                {
                    *mode |= LINKED;
                }
                Entry { path, mtime, node }
            }))
        };
        list(directory)?.into_par_iter().filter_map(entry).collect()
    }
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
