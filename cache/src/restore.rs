//! Writes a tree among files that are already there: all of it, or none.
//!
//! Each file is checked as it is copied. One that replaces another is [staged](crate::staging), and renamed
//! only once all have been checked. After a fault, what was made is taken away again.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use repro_model::{Digest, Hasher};
use rustix::fs::{AtFlags, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use crate::capture::mode;
use crate::place::{advance, split};
use crate::sparse::{self, PIECE};
use crate::staging::Staging;
use crate::stamps::{Stamp, let_settle, settles_soon};
use crate::store::{missing, object_name};
use crate::threads::for_files;
use crate::{Entry, Error, HardLink, Lease, Meter, Node, Place, Result, Stamps, Store, Tree};

/// How many entries one thread writes in a row.
const RUN: usize = 64;

/// The place that takes what a tree has at `top`. An empty `top` is the whole tree.
pub struct Target {
    pub top: PathBuf,
    pub place: Place,
}

/// What has been done for an entry.
#[derive(Clone, Copy, PartialEq)]
enum Done {
    Nothing,
    Created,
    /// It lies under its spare name, and is to replace what has its own.
    Staged,
    /// The same, but in the lease's folder.
    StagedApart,
    /// A directory was made, and what had its name lies under the spare name.
    Displaced,
}

impl Lease<'_> {
    /// Files that `known` says are right already are left alone. Returns the stamps of all.
    ///
    /// A directory that has no mtime in the tree is made if need be, and otherwise left as it is.
    pub fn restore(
        &self,
        tree: &Tree,
        targets: &[Target],
        known: &Stamps,
        meter: &dyn Meter,
    ) -> Result<Stamps> {
        self.store.restore(tree, targets, known, meter, self.root())
    }
}

impl Store {
    /// `scratch` is the folder of a lease.
    pub(crate) fn restore(
        &self,
        tree: &Tree,
        targets: &[Target],
        known: &Stamps,
        meter: &dyn Meter,
        scratch: &Path,
    ) -> Result<Stamps> {
        let linked = &tree.hard_links().iter().flat_map(|one| [one.link, one.original]).collect();
        let attempt = |staging: &Staging| {
            meter.begin(tree.totals());
            let work = Restore {
                store: self,
                tree,
                entries: tree.entries(),
                linked,
                targets,
                known,
                meter,
                staging,
            };
            let mut done = vec![Done::Nothing; work.entries.len()];
            let written = work.write(&mut done).and_then(|stamps| work.commit(&mut done, stamps));
            written.inspect_err(|_| work.take_back(&done))
        };
        let staging = Staging::new(scratch)?;
        match attempt(&staging) {
            // Project quotas and encryption refuse moves even within one mount.
            Err(Error::Io(error)) if error.kind() == io::ErrorKind::CrossesDevices => {
                attempt(&staging.only_beside())
            }
            result => result,
        }
    }
}

struct Restore<'a> {
    store: &'a Store,
    tree: &'a Tree,
    entries: &'a [Entry],
    /// The positions of the files that have several names.
    linked: &'a BTreeSet<usize>,
    targets: &'a [Target],
    known: &'a Stamps,
    meter: &'a dyn Meter,
    staging: &'a Staging,
}

/// Keeps the last directory open, since neighbours in a tree share theirs.
#[derive(Default)]
struct Cursor(Option<(usize, PathBuf, OwnedFd)>);

/// Where one entry goes.
struct Spot<'a> {
    entry: &'a Entry,
    directory: &'a OwnedFd,
    name: OsString,
    index: usize,
    place: &'a Place,
    within: &'a Path,
    staging: &'a Staging,
}

impl Spot<'_> {
    fn spare_name(&self) -> OsString {
        self.staging.name(self.index)
    }

    /// The directory and the name that the new file has for now.
    fn location(&self, done: Done) -> (&OwnedFd, OsString) {
        match done {
            Done::Staged => (self.directory, self.spare_name()),
            Done::StagedApart => (&self.staging.folder, self.spare_name()),
            _ => (self.directory, self.name.clone()),
        }
    }

    fn check<T>(&self, result: Result<T, impl Into<io::Error>>) -> Result<T> {
        Ok(result.map_err(self.place.about(self.within))?)
    }

    fn look(&self) -> Result<Stat> {
        self.check(rustix::fs::statat(self.directory, &self.name, AtFlags::SYMLINK_NOFOLLOW))
    }

    fn rename(&self, from: &OsStr, to: &OsStr) -> Result<()> {
        self.check(rustix::fs::renameat(self.directory, from, self.directory, to))
    }

    fn remove(&self, name: &OsStr, flags: AtFlags) -> Result<()> {
        self.check(rustix::fs::unlinkat(self.directory, name, flags))
    }

    fn open_directory(&self) -> Result<OwnedFd> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        self.check(rustix::fs::openat(self.directory, &self.name, flags, Mode::empty()))
    }

    /// Calls `create` with the entry's own place, or with a spare one if something has that.
    fn create<T>(
        &self,
        done: &mut Done,
        create: impl Fn(&OwnedFd, &OsStr) -> rustix::io::Result<T>,
    ) -> Result<T> {
        let state = match create(self.directory, &self.name) {
            Err(Errno::EXIST) if FileType::from_raw_mode(self.look()?.st_mode).is_dir() => {
                return self.check(Err(io::Error::other("a directory is in the way of this file")));
            }
            Err(Errno::EXIST) if self.staging.can_move_to(self.directory) => Done::StagedApart,
            Err(Errno::EXIST) => self.staging.note(self.directory, self.index).map(|()| Done::Staged)?,
            made => return self.check(made).inspect(|_| *done = Done::Created),
        };
        let (directory, name) = self.location(state);
        self.check(create(directory, &name)).inspect(|_| *done = state)
    }
}

impl<'a> Restore<'a> {
    fn spot<'c>(&self, index: usize, cursor: &'c mut Cursor) -> Result<Spot<'c>>
    where
        'a: 'c,
    {
        let entry = &self.entries[index];
        let found = self.targets.iter().enumerate().find_map(|(number, target)| {
            Some((number, &target.place, entry.path.strip_prefix(&target.top).ok()?))
        });
        let (number, place, within) = found
            .ok_or_else(|| Error::InvalidTree(format!("`{}` has no place to go", entry.path.display())))?;
        let route = place.route(within);
        let (parent, name) = split(&route);
        cursor.0.take_if(|(target, open, _)| *target != number || open.as_os_str() != parent.as_os_str());
        let (.., directory) = match &mut cursor.0 {
            Some(open) => open,
            none => {
                let opened =
                    place.open(parent, OFlags::PATH | OFlags::DIRECTORY).map_err(place.about(within))?;
                none.insert((number, parent.into(), opened))
            }
        };
        Ok(Spot { entry, directory, name: name.into(), index, place, within, staging: self.staging })
    }

    fn write(&self, done: &mut [Done]) -> Result<Vec<Stamp>> {
        let mut cursor = Cursor::default();
        for (index, done) in done.iter_mut().enumerate() {
            if self.entries[index].node.is_directory() {
                make_directory(&self.spot(index, &mut cursor)?, done)?;
            }
        }
        let stamps = std::sync::Mutex::new(Vec::new());
        let write_run = |buffer: &mut Vec<u8>, (run, done): (usize, &mut [Done])| {
            let (mut cursor, mut new) = (Cursor::default(), Vec::new());
            for (index, done) in (run * RUN..).zip(done) {
                if !self.entries[index].node.is_directory() && !self.tree.is_hard_link(index) {
                    new.extend(self.write_entry(&self.spot(index, &mut cursor)?, done, buffer)?);
                }
            }
            stamps.lock().unwrap_or_else(std::sync::PoisonError::into_inner).append(&mut new);
            Result::<()>::Ok(())
        };
        for_files(done.len(), || {
            done.par_chunks_mut(RUN).enumerate().try_for_each_init(|| vec![0; PIECE], write_run)
        })?;
        self.write_hard_links(done)?;
        Ok(stamps.into_inner().unwrap_or_default())
    }

    fn write_hard_links(&self, done: &mut [Done]) -> Result<()> {
        let mut at_link = Cursor::default();
        let mut at_original = Cursor::default();
        for &HardLink { link, original } in self.tree.hard_links() {
            let source = self.spot(original, &mut at_original)?;
            let (from, old) = source.location(done[original]);
            let spot = self.spot(link, &mut at_link)?;
            let create =
                |to: &OwnedFd, new: &OsStr| rustix::fs::linkat(from, &old, to, new, AtFlags::empty());
            match spot.create(&mut done[link], create) {
                Ok(()) => advance(self.meter, spot.entry.node.object().map_or(0, |(_, size)| size as usize))?,
                // The two lie on different mounts here, or the filesystem has no hard links.
                Err(_) => drop(self.write_entry(&spot, &mut done[link], &mut vec![0; PIECE])?),
            }
        }
        Ok(())
    }

    fn write_entry(&self, spot: &Spot, done: &mut Done, buffer: &mut [u8]) -> Result<Option<Stamp>> {
        let times = spot.entry.mtime.map(crate::Mtime::timestamps);
        match &spot.entry.node {
            Node::File { mode, size, digest, crc } => {
                let is_linked = self.linked.contains(&spot.index);
                if !is_linked && let Some(stamp) = self.if_in_place(spot) {
                    return advance(self.meter, *size as usize).map(|()| Some(stamp));
                }
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let create = |directory: &OwnedFd, name: &OsStr| {
                    rustix::fs::openat(directory, name, flags, Mode::from(0o600))
                };
                let file = File::from(spot.create(done, create)?);
                self.copy((*digest, *size, *crc), spot, &file, buffer)?;
                spot.check(rustix::fs::fchmod(&file, Mode::from(u32::from(*mode))))?;
                spot.check(times.map(|times| rustix::fs::futimens(&file, &times)).transpose())?;
                Ok(stamp(spot.entry, &spot.check(rustix::fs::fstat(&file))?)
                    .filter(|_| *done == Done::Created && !is_linked))
            }
            Node::Link(target) => {
                spot.create(done, |directory, name| rustix::fs::symlinkat(target, directory, name))?;
                let (directory, name) = spot.location(*done);
                let set = |times| rustix::fs::utimensat(directory, name, &times, AtFlags::SYMLINK_NOFOLLOW);
                spot.check(times.map(set).transpose()).map(|_| None)
            }
            Node::Directory { .. } | Node::Deleted => Ok(None),
        }
    }

    fn if_in_place(&self, spot: &Spot) -> Option<Stamp> {
        let Entry { path, mtime: Some(mtime), node: Node::File { mode: wanted, digest, .. } } = spot.entry
        else {
            return None;
        };
        let found = (!self.known.is_empty())
            .then(|| rustix::fs::statat(spot.directory, &spot.name, AtFlags::SYMLINK_NOFOLLOW).ok())??;
        let is_alike = (mode(&found), found.st_mtime, found.st_mtime_nsec as u32)
            == (*wanted, mtime.seconds, mtime.nanoseconds);
        self.known
            .find(path, &found)
            .filter(|stamp| is_alike && found.st_nlink == 1 && stamp.digest() == *digest)
    }

    fn copy(
        &self,
        content: (Digest, u64, Option<u32>),
        spot: &Spot,
        to: &File,
        buffer: &mut [u8],
    ) -> Result<()> {
        let ((digest, size, expected), flags) = (content, OFlags::RDONLY | OFlags::CLOEXEC);
        let object = rustix::fs::openat(&self.store.objects, object_name(digest), flags, Mode::empty());
        let mut object = File::from(object.map_err(|error| missing(error.into(), digest))?);
        let (mut crc, mut hasher) = (crc32fast::Hasher::new(), expected.is_none().then(Hasher::default));
        let mut length = 0;
        loop {
            let piece = sparse::fill(&mut object, buffer).map_err(|_| Error::Damaged(digest))?;
            crc.update(piece);
            hasher.iter_mut().for_each(|hasher| hasher.update(piece));
            spot.check(sparse::append(to, length, piece))?;
            length += piece.len() as u64;
            advance(self.meter, piece.len())?;
            if piece.len() < PIECE {
                break;
            }
        }
        let is_sound = hasher.map_or(expected == Some(crc.finalize()), |hasher| hasher.finish() == digest);
        if is_sound && length == size { Ok(()) } else { Err(Error::Damaged(digest)) }
    }

    /// Children first, since they change their directory's mtime, and its mode may shut us out.
    fn commit(&self, done: &mut [Done], mut stamps: Vec<Stamp>) -> Result<Stamps> {
        let mut cursor = Cursor::default();
        for (index, entry) in self.entries.iter().enumerate().rev() {
            let state = &mut done[index];
            let done = *state;
            if matches!(done, Done::Staged | Done::StagedApart) {
                let spot = self.spot(index, &mut cursor)?;
                let (directory, name) = spot.location(done);
                spot.check(rustix::fs::renameat(directory, name, spot.directory, &spot.name))?;
            }
            *state = Done::Nothing;
            if matches!(done, Done::Staged | Done::StagedApart) && !self.linked.contains(&index) {
                stamps.extend(stamp(entry, &self.spot(index, &mut cursor)?.look()?));
            } else if let Node::Directory { mode, .. } = entry.node
                && (done != Done::Nothing || entry.mtime.is_some())
            {
                let spot = self.spot(index, &mut cursor)?;
                if done == Done::Displaced {
                    spot.remove(&spot.spare_name(), AtFlags::empty())?;
                }
                let directory = spot.open_directory()?;
                let timed = entry.mtime.map(|mtime| rustix::fs::futimens(&directory, &mtime.timestamps()));
                match timed.transpose().and_then(|_| rustix::fs::fchmod(&directory, u32::from(mode).into())) {
                    // Another user's directory, such as `/tmp`, stays as it is.
                    Err(Errno::PERM) if done == Done::Nothing => {}
                    result => spot.check(result)?,
                }
            }
        }
        // Each name that a file gets changes its ctime, so these are stamped last.
        for &index in self.linked {
            let found = self.spot(index, &mut cursor).and_then(|spot| spot.look());
            stamps.extend(found.ok().and_then(|found| stamp(&self.entries[index], &found)));
        }
        let_settle();
        Ok(Stamps::new(stamps))
    }

    fn take_back(&self, done: &[Done]) {
        let mut cursor = Cursor::default();
        for (index, done) in done.iter().enumerate().rev().filter(|(_, done)| **done != Done::Nothing) {
            let Ok(spot) = self.spot(index, &mut cursor) else { continue };
            let flags = if spot.entry.node.is_directory() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
            let (directory, name) = spot.location(*done);
            rustix::fs::unlinkat(directory, name, flags).ok();
            if *done == Done::Displaced {
                spot.rename(&spot.spare_name(), &spot.name).ok();
            }
        }
    }
}

fn make_directory(spot: &Spot, done: &mut Done) -> Result<()> {
    let make = || rustix::fs::mkdirat(spot.directory, &spot.name, Mode::from(0o700));
    match make() {
        Err(Errno::EXIST) => {}
        made => return spot.check(made).map(|()| *done = Done::Created),
    }
    let found = spot.look()?;
    if !FileType::from_raw_mode(found.st_mode).is_dir() {
        spot.staging.note(spot.directory, spot.index)?;
        spot.rename(&spot.name, &spot.spare_name())?;
        *done = Done::Displaced;
        spot.check(make())?;
    } else if found.st_mode & 0o300 != 0o300 && spot.entry.mtime.is_some() {
        spot.check(rustix::fs::fchmod(spot.open_directory()?, Mode::from(found.st_mode | 0o700)))?;
    }
    Ok(())
}

fn stamp(entry: &Entry, found: &Stat) -> Option<Stamp> {
    let Node::File { digest, crc: Some(crc), .. } = entry.node else { return None };
    settles_soon(found).then(|| Stamp::new(&entry.path, found, digest, crc))
}
