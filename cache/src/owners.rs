//! Gives files on the host the owners that a tree has for them, and reads owners back.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use fs_err::{self as fs, File};
use rayon::prelude::*;
use repro_model::{Digest, IdMap, LayerId, Lower, OWNER_ATTRIBUTE, OwnedFolder, RUNNER_ID};
use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, Uid, XattrFlags};

use crate::checkout::CHECKOUT_LOCK;
use crate::disk_usage::unshared_size;
use crate::error::with_path;
use crate::write_behind::with_write_behind;
use crate::{Content, Entry, LAYER_MTIME, Lease, Node, Owner, Result, Tree};

pub const CAPABILITIES: &str = "security.capability";
const RUNNER: (u32, u32) = (RUNNER_ID, RUNNER_ID);
/// The position of the byte that has the revision of a file's capabilities.
const REVISION: usize = 3;

/// Says how the owners of a tree's entries show on the host.
#[derive(Debug, Clone, Copy)]
pub enum Ownership<'a> {
    /// All files belong to the host's user.
    Ignored,
    /// All files belong to the host's user, and any owner but root is noted in [`OWNER_ATTRIBUTE`].
    Remembered,
    /// Files belong to subordinate ids. An entry with no owner is root's, unless it lies in one of `runner`'s folders.
    Real { ids: IdMap, of_runner: &'a [&'a str] },
}

/// Reads the value of [`CAPABILITIES`]. Revision 3 adds the id of a namespace's root, which no image may hold.
pub fn parse_capabilities(value: &[u8]) -> Option<[u8; 20]> {
    let mut capabilities = *value.first_chunk::<20>().filter(|start| matches!(start[REVISION], 2 | 3))?;
    capabilities[REVISION] = 2;
    Some(capabilities)
}

/// Reads the capabilities of the file at `path`, without following a link there.
pub fn read_capabilities(path: &Path) -> Option<[u8; 20]> {
    let mut value = [0; 24];
    let length = rustix::fs::lgetxattr(path, CAPABILITIES, &mut value).ok()?;
    parse_capabilities(&value[..length])
}

impl Ownership<'_> {
    /// The ownership of a folder that is `runner`'s throughout, such as its home.
    pub fn of_home(ids: Option<IdMap>) -> Self {
        ids.map_or(Self::Ignored, |ids| Self::Real { ids, of_runner: &[""] })
    }

    fn owner_of(self, entry: &Entry) -> Owner {
        let is_runners = matches!(self, Self::Real { of_runner, .. }
            if of_runner.iter().any(|folder| entry.path.starts_with(folder)));
        entry.owner.as_deref().copied().unwrap_or(if is_runners {
            Owner::of(RUNNER)
        } else {
            Owner::default()
        })
    }

    /// Whether a file that the host's user has just written needs [`Self::give`].
    pub fn changes(self, entry: &Entry) -> bool {
        match (self, &entry.node) {
            (Self::Ignored, _) | (_, Node::Deleted) | (Self::Remembered, Node::Link(_)) => false,
            (Self::Remembered, _) => self.owner_of(entry).ids != (0, 0),
            (Self::Real { .. }, _) => self.owner_of(entry) != Owner::of(RUNNER),
        }
    }

    /// Whether the entry's object may itself get the entry's owner. A process without the subordinate ids must still be
    /// able to read it, and it must grant nothing to whoever runs it.
    pub(crate) fn may_give_object(self, entry: &Entry) -> bool {
        let Owner { ids: (uid, _), capabilities } = self.owner_of(entry);
        matches!(self, Self::Real { .. })
            && matches!(entry.node, Node::File { mode, .. } if mode & 0o6444 == 0o444)
            && capabilities.is_none()
            // Only another uid tells later checkouts that the object is not as it was.
            && uid != RUNNER_ID
    }

    /// Gives the entry's owner to a file, which is open with `O_PATH`.
    pub fn give(self, entry: &Entry, file: &OwnedFd) -> io::Result<()> {
        let Owner { ids: (uid, gid), capabilities } = self.owner_of(entry);
        let mode = rustix::fs::fstat(file)?.st_mode;
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let set_mode = |mode| rustix::fs::chmod(&path, Mode::from_raw_mode(mode));
        match self {
            Self::Ignored => {}
            Self::Remembered => {
                // Only whoever may write a file may set its attributes.
                set_mode(mode | 0o200)?;
                rustix::fs::setxattr(
                    &path,
                    OWNER_ATTRIBUTE,
                    format!("{uid}:{gid}").as_bytes(),
                    XattrFlags::empty(),
                )?;
                set_mode(mode)?;
            }
            Self::Real { ids, .. } => {
                let (uid, gid) = ids.to_host((uid, gid));
                rustix::fs::chownat(
                    file,
                    "",
                    Some(Uid::from_raw(uid)),
                    Some(Gid::from_raw(gid)),
                    AtFlags::EMPTY_PATH,
                )?;
                let is_file = FileType::from_raw_mode(mode).is_file();
                // A change of owner clears the set-user-id and set-group-id bits.
                if is_file && mode & 0o6000 != 0 {
                    set_mode(mode)?;
                }
                if let Some(mut capabilities) = capabilities.filter(|_| is_file) {
                    // In revision 3 they count only in a namespace with this root, and so never on the host.
                    capabilities[REVISION] = 3;
                    let value = [&capabilities[..], &ids.uids.to_host(0).to_le_bytes()].concat();
                    rustix::fs::setxattr(&path, CAPABILITIES, &value, XattrFlags::empty())?;
                }
            }
        }
        Ok(())
    }

    /// Gives their owners to entries that were written into `folder`, which nothing else is using.
    pub fn give_all<'e>(self, entries: impl IntoIterator<Item = &'e Entry>, folder: &Path) -> io::Result<()> {
        let changed: Vec<&Entry> = entries.into_iter().filter(|entry| self.changes(entry)).collect();
        changed.par_iter().with_min_len(256).try_for_each(|entry| {
            let path = folder.join(&entry.path);
            let file =
                rustix::fs::open(&path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty());
            file.map_err(io::Error::from).and_then(|file| self.give(entry, &file)).map_err(with_path(&path))
        })
    }

    /// Whether the store may hold folders that have their owners. An ordinary user could not delete those.
    fn may_keep_folders(self) -> bool {
        !matches!(self, Self::Real { ids, .. } if !ids.is_of_root())
    }
}

/// Gives everything in `folder`, and the folder itself, to these ids of the host. Nothing else may be using it.
pub fn hand_over(folder: &Path, (uid, gid): (u32, u32)) -> io::Result<()> {
    for entry in walkdir::WalkDir::new(folder).follow_root_links(false) {
        let entry = entry?;
        std::os::unix::fs::lchown(entry.path(), Some(uid), Some(gid)).map_err(with_path(entry.path()))?;
    }
    Ok(())
}

const OWNED: &str = "owned-";
/// The parts of an owned checkout. Each is there only if the layer needs it.
const FILES: &str = "files";
const FOLDERS: &str = "folders";
const LIST_OF_FOLDERS: &str = "list";

/// Returns the start of the names of a layer's owned checkouts, among the kept directories.
pub(crate) fn kind_of_checkout(tree: Digest) -> String {
    format!("{OWNED}{}", &tree.hex()[..16])
}

/// Returns that start of a kept directory's name, if it is an owned checkout.
pub(crate) fn kind_in(name: &str) -> Option<&str> {
    Some(name.rsplit_once('-')?.0).filter(|kind| kind.starts_with(OWNED))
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
        let ready = kept.join("ready");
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
