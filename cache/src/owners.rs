//! Gives files on the host the owners that a tree has for them, and reads owners back.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use rayon::prelude::*;
use repro_model::{IdMap, OWNER_ATTRIBUTE, RUNNER_ID};
use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, Uid, XattrFlags};

use crate::error::with_path;
use crate::{Entry, Node, Owner};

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

    pub(crate) fn owner_of(self, entry: &Entry) -> Owner {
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
    pub(crate) fn may_keep_folders(self) -> bool {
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
