//! Writes trees out as directories.

use std::collections::{HashMap, HashSet};
use std::fs::{Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use fs_err::{self as fs, File};
use rayon::prelude::*;
use repro_model::{Digest, LayerId};
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};

use crate::disk_usage::allocated_size;
use crate::error::with_path;
use crate::siblings::Siblings;
use crate::store::unreadable;
use crate::{Content, Entry, Error, LINKED, Lease, Mtime, Node, Ownership, Result, Store, Tree};

/// The mtime of everything in a layer: 2 January 1980, which a zip file can hold in every time zone.
pub const LAYER_MTIME: Mtime = Mtime { seconds: 315_619_200, nanoseconds: 0 };
/// The extended attribute by which an overlay knows an opaque directory.
pub const OPAQUE: &str = "user.overlay.opaque";
/// Only one checkout is written at a time, so that two cannot both take an object's inode.
pub(crate) const CHECKOUT_LOCK: &str = "checkout";
/// gzip, bzip2 and xz refuse to replace a file that has another name, so these are never links to their objects.
const COMPRESSED: [&str; 5] = ["bz2", "gz", "lzma", "tgz", "xz"];

impl Lease<'_> {
    /// Returns the directory that holds `layer`, and writes it if need be. Its files may share inodes with objects,
    /// so it may only be used below an overlay.
    pub fn checkout(&self, layer: LayerId) -> Result<PathBuf> {
        self.require(Content::Tree(layer.0))?;
        let path = self.store.root().join("layers").join(layer.0.hex());
        if path.exists() {
            return Ok(path);
        }
        let _lock = self.store.lock(CHECKOUT_LOCK)?;
        if !path.exists() {
            let _span = tracing::info_span!("check_out_layer", layer = %layer.0).entered();
            let staged = self.directory("checkout")?;
            let tree = self.store.read_tree(layer.0)?;
            let copied = self.store.write_layer(&tree, &staged, Ownership::Ignored)?;
            self.store.index.note_checkout(layer, copied)?;
            rustix::fs::syncfs(File::open(&staged)?).map_err(with_path(self.root()))?;
            fs::rename(&staged, &path)?;
        }
        Ok(path)
    }

    /// Copies a tree that the lease holds into an empty directory that nothing else is using.
    /// Entries without an mtime get `mtime`.
    pub fn copy_tree(&self, tree: Digest, directory: &Path, mtime: Mtime) -> Result<()> {
        self.store.copy(&self.store.read_tree(tree)?, directory, mtime)
    }
}

/// Says what a tree is written for.
#[derive(Clone, Copy)]
enum Purpose<'a> {
    /// A layer, whose files may be hard links to their objects. They will get their owners afterwards.
    Checkout(Ownership<'a>),
    Copy,
}

/// Says which object's inode a file of a checkout may take.
#[derive(Clone, Copy)]
enum Take<'a> {
    Never,
    /// One that no other checkout has.
    Unused,
    /// Also one that these checkouts have at the same path.
    SharedWith(&'a Siblings),
}

impl<'a> Take<'a> {
    fn of(entry: &Entry, tree: &Tree, ownership: Ownership, siblings: &'a Siblings) -> Self {
        let Node::File { mode, .. } = entry.node else { return Self::Never };
        let is_compressed =
            entry.path.extension().is_some_and(|own| COMPRESSED.iter().any(|one| own == *one));
        // A file with several names may get its owner through any of them.
        let has_other_names = mode & LINKED != 0 || !tree.hard_links().is_empty();
        match ownership {
            // A linked object gets the file's mode, and must stay readable.
            _ if mode & 0o400 == 0 || is_compressed => Self::Never,
            Ownership::Ignored => Self::SharedWith(siblings),
            _ if has_other_names => Self::Never,
            _ if !ownership.changes(entry) => Self::SharedWith(siblings),
            _ if ownership.may_give_object(entry) => Self::Unused,
            _ => Self::Never,
        }
    }

    fn allows(self, entry: &Entry, object: &Metadata) -> bool {
        // An object keeps the owner that an earlier checkout gave it, even after that checkout is gone.
        let is_ours = object.uid() == rustix::process::geteuid().as_raw();
        match self {
            Self::Never => false,
            Self::Unused => is_ours && object.nlink() == 1,
            Self::SharedWith(siblings) => is_ours && (object.nlink() == 1 || siblings.have(entry, object)),
        }
    }
}

impl Store {
    pub(crate) fn copy(&self, tree: &Tree, directory: &Path, mtime: Mtime) -> Result<()> {
        self.write_tree(tree, directory, mtime, Purpose::Copy).map(drop)
    }

    /// Writes a layer's files, without their owners. The caller holds [`CHECKOUT_LOCK`].
    pub(crate) fn write_layer(&self, tree: &Tree, directory: &Path, ownership: Ownership) -> Result<u64> {
        self.write_tree(tree, directory, LAYER_MTIME, Purpose::Checkout(ownership))
    }

    /// Writes a tree into `root`, and returns the disk space that it takes beyond the objects.
    fn write_tree(&self, tree: &Tree, root: &Path, mtime: Mtime, purpose: Purpose) -> Result<u64> {
        let all = tree.entries();
        let written = (0..all.len()).filter(|position| !tree.is_hard_link(*position));
        let (directories, mut others): (Vec<&Entry>, Vec<&Entry>) =
            written.map(|position| &all[position]).partition(|entry| entry.node.is_directory());
        directories.iter().try_for_each(|entry| fs::create_dir(root.join(&entry.path)))?;

        // Of equal files that are marked `LINKED`, only the first is written. The others become links to it.
        let mut firsts = HashMap::new();
        let mut links = Vec::new();
        others.retain(|entry| match entry.node {
            Node::File { digest, mode, .. } if mode & LINKED != 0 => {
                let first = *firsts.entry((digest, mode, &entry.owner)).or_insert(&entry.path);
                let is_first = *first == entry.path;
                if !is_first {
                    links.push((first, &entry.path));
                }
                is_first
            }
            _ => true,
        });
        links.extend(tree.hard_links().iter().map(|one| (&all[one.original].path, &all[one.link].path)));
        self.packs().sort_by_block(&mut others, |entry| Some(entry.node.object()?.0))?;
        let checkout = match purpose {
            Purpose::Checkout(ownership) => Some((ownership, Siblings::of(self, tree))),
            Purpose::Copy => None,
        };
        let mut seen = HashSet::new();
        let take_of = |entry: &Entry| match &checkout {
            Some((ownership, siblings))
                if entry.node.object().is_some_and(|(digest, _)| seen.insert(digest)) =>
            {
                Take::of(entry, tree, *ownership, siblings)
            }
            _ => Take::Never,
        };
        let takes: Vec<Take> = others.iter().copied().map(take_of).collect();
        let write = |entry: &Entry, take| self.write_entry(entry, &root.join(&entry.path), mtime, take);
        let written = others.par_iter().zip(takes).with_min_len(64).map(|(entry, take)| write(entry, take));
        let copied = written.sum::<Result<u64>>()?;
        links.iter().try_for_each(|(first, path)| fs::hard_link(root.join(first), root.join(path)))?;
        // Children first, since a directory's mode may shut us out.
        let write_folder = |entry: &Entry| match entry.node {
            // A layer stays in the store, where its user must be able to delete it.
            Node::Directory { mode, opaque } if checkout.is_some() && mode & 0o700 != 0o700 => write(
                &Entry { node: Node::Directory { mode: mode | 0o700, opaque }, ..entry.clone() },
                Take::Never,
            ),
            _ => write(entry, Take::Never),
        };
        let folders = directories.iter().rev().map(|entry| write_folder(entry)).sum::<Result<u64>>()?;
        mtime.apply(root)?;
        Ok(copied + folders)
    }

    fn write_entry(&self, entry: &Entry, path: &Path, default_mtime: Mtime, take: Take) -> Result<u64> {
        let mut room = 0;
        match &entry.node {
            Node::File { mode, size, digest, .. } => {
                let object = self.object_path(*digest);
                let is_free = |found: &Metadata| found.len() == *size && take.allows(entry, found);
                let found =
                    (!matches!(take, Take::Never)).then(|| object.metadata().ok()).flatten().filter(is_free);
                if found.is_some() {
                    fs::hard_link(&object, path)?;
                } else {
                    let content = self.open_object(*digest)?;
                    if content.size()? != *size {
                        return Err(Error::Damaged(*digest));
                    }
                    content.copy_to(path).map_err(unreadable(*digest))?;
                    room = allocated_size(*size);
                }
                if found.is_none_or(|found| found.mode() & 0o7777 != u32::from(*mode)) {
                    set_mode(path, *mode)?;
                }
            }
            Node::Directory { mode, opaque } => {
                room = allocated_size(1);
                if *opaque {
                    rustix::fs::setxattr(path, OPAQUE, b"y", XattrFlags::empty()).map_err(with_path(path))?;
                }
                set_mode(path, *mode)?;
            }
            Node::Link(target) => fs::os::unix::fs::symlink(target, path)?,
            Node::Deleted => {
                rustix::fs::mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), 0)
                    .map_err(with_path(path))?;
            }
        }
        entry.mtime.unwrap_or(default_mtime).apply(path)?;
        Ok(room)
    }
}

fn set_mode(path: &Path, mode: u16) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode((mode & !LINKED).into()))
}

impl From<jiff::Timestamp> for Mtime {
    fn from(time: jiff::Timestamp) -> Self {
        Self { seconds: time.as_second(), nanoseconds: time.subsec_nanosecond().cast_unsigned() }
    }
}

impl Mtime {
    /// Gives this time to the file, directory or link at `path`.
    pub fn apply(self, path: &Path) -> io::Result<()> {
        rustix::fs::utimensat(CWD, path, &self.timestamps(), AtFlags::SYMLINK_NOFOLLOW)
            .map_err(with_path(path))
    }

    pub(crate) fn timestamps(self) -> Timestamps {
        let time = Timespec { tv_sec: self.seconds, tv_nsec: self.nanoseconds.into() };
        Timestamps { last_access: time, last_modification: time }
    }
}
