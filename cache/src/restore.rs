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

use crate::place::{advance, mode, split};
use crate::sparse::{self, PIECE};
use crate::staging::Staging;
use crate::stamps::{Stamp, settles_soon, wait_for_clock_tick};
use crate::threads::for_files;
use crate::{Entry, Error, HardLink, Lease, Meter, Node, Place, Result, Stamps, Store, Tree};

/// How many entries one thread writes in a row.
const ENTRIES_PER_TASK: usize = 64;

/// Says that the part of a tree below `top` is written to `place`. An empty `top` means the whole tree.
pub struct Target {
    pub top: PathBuf,
    pub place: Place,
}

/// What has been done for an entry.
#[derive(Clone, Copy, PartialEq)]
enum Done {
    Nothing,
    Created,
    /// The new file lies beside the old one under a temporary name, and is yet to replace it.
    Staged,
    /// The new file lies in the lease's folder, and is yet to replace the old one.
    StagedApart,
    /// A directory was made, and the file that had its name now has the temporary name.
    Displaced,
}

impl Lease<'_> {
    /// Writes a tree to its targets, and returns the stamps of its files. A file is left alone if its stamp in
    /// `known` shows that it is already right.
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
    /// Like [`Lease::restore`], with the lease given by its folder, `scratch`.
    pub(crate) fn restore(
        &self,
        tree: &Tree,
        targets: &[Target],
        known: &Stamps,
        meter: &dyn Meter,
        scratch: &Path,
    ) -> Result<Stamps> {
        let _span = tracing::debug_span!("restore", entries = tree.entries().len()).entered();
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
            if written.is_err() {
                work.roll_back(&done);
            }
            written
        };
        let staging = Staging::new(scratch)?;
        match attempt(&staging) {
            // Project quotas and encryption refuse moves even within one mount.
            Err(Error::File(error)) if error.kind() == io::ErrorKind::CrossesDevices => {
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
struct Destination<'a> {
    entry: &'a Entry,
    directory: &'a OwnedFd,
    name: OsString,
    index: usize,
    place: &'a Place,
    within: &'a Path,
    staging: &'a Staging,
}

impl Destination<'_> {
    fn temporary_name(&self) -> OsString {
        self.staging.name(self.index)
    }

    /// Returns the directory and the name under which the new file lies now.
    fn location(&self, done: Done) -> (&OwnedFd, OsString) {
        match done {
            Done::Staged => (self.directory, self.temporary_name()),
            Done::StagedApart => (&self.staging.folder, self.temporary_name()),
            _ => (self.directory, self.name.clone()),
        }
    }

    /// Reports an error as one about this entry's file.
    fn check<T>(&self, result: Result<T, impl Into<io::Error>>) -> Result<T> {
        result.map_err(self.place.file_error(self.within))
    }

    fn stat(&self) -> Result<Stat> {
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

    /// Calls `create` with the entry's own directory and name, or with temporary ones if that name is taken.
    fn create<T>(
        &self,
        done: &mut Done,
        create: impl Fn(&OwnedFd, &OsStr) -> rustix::io::Result<T>,
    ) -> Result<T> {
        let state = match create(self.directory, &self.name) {
            Err(Errno::EXIST) if FileType::from_raw_mode(self.stat()?.st_mode).is_dir() => {
                return self.check(Err(io::Error::other("a directory is in the way of this file")));
            }
            Err(Errno::EXIST) if self.staging.can_move_to(self.directory) => Done::StagedApart,
            Err(Errno::EXIST) => {
                self.staging.note(self.directory, self.index)?;
                Done::Staged
            }
            made => {
                let made = self.check(made)?;
                *done = Done::Created;
                return Ok(made);
            }
        };
        let (directory, name) = self.location(state);
        let made = self.check(create(directory, &name))?;
        *done = state;
        Ok(made)
    }
}

impl<'a> Restore<'a> {
    fn destination<'c>(&self, index: usize, cursor: &'c mut Cursor) -> Result<Destination<'c>>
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
                    place.open(parent, OFlags::PATH | OFlags::DIRECTORY).map_err(place.file_error(within))?;
                none.insert((number, parent.into(), opened))
            }
        };
        Ok(Destination { entry, directory, name: name.into(), index, place, within, staging: self.staging })
    }

    /// Writes every entry without replacing any file yet. Directories come first, so that files can be written in
    /// parallel.
    fn write(&self, done: &mut [Done]) -> Result<Vec<Stamp>> {
        let mut cursor = Cursor::default();
        for (index, done) in done.iter_mut().enumerate() {
            if self.entries[index].node.is_directory() {
                make_directory(&self.destination(index, &mut cursor)?, done)?;
            }
        }
        let stamps = std::sync::Mutex::new(Vec::new());
        let mut files: Vec<(usize, &mut Done)> = done.iter_mut().enumerate().collect();
        files.retain(|(index, _)| {
            !self.entries[*index].node.is_directory() && !self.tree.is_hard_link(*index)
        });
        self.store
            .packs()
            .sort_by_block(&mut files, |(index, _)| Some(self.entries[*index].node.object()?.0))?;
        let write_task = |buffer: &mut Vec<u8>, files: &mut [(usize, &mut Done)]| {
            let mut cursor = Cursor::default();
            let mut new = Vec::new();
            for (index, done) in files {
                new.extend(self.write_entry(&self.destination(*index, &mut cursor)?, done, buffer)?);
            }
            stamps.lock().unwrap_or_else(std::sync::PoisonError::into_inner).append(&mut new);
            Result::<()>::Ok(())
        };
        for_files(files.len(), || {
            files.par_chunks_mut(ENTRIES_PER_TASK).try_for_each_init(|| vec![0; PIECE], write_task)
        })?;
        self.write_hard_links(done)?;
        Ok(stamps.into_inner().unwrap_or_default())
    }

    fn write_hard_links(&self, done: &mut [Done]) -> Result<()> {
        let mut at_link = Cursor::default();
        let mut at_original = Cursor::default();
        for &HardLink { link, original } in self.tree.hard_links() {
            let source = self.destination(original, &mut at_original)?;
            let (from, old) = source.location(done[original]);
            let destination = self.destination(link, &mut at_link)?;
            let create =
                |to: &OwnedFd, new: &OsStr| rustix::fs::linkat(from, &old, to, new, AtFlags::empty());
            match destination.create(&mut done[link], create) {
                Ok(()) => {
                    advance(self.meter, destination.entry.node.object().map_or(0, |(_, size)| size as usize))?
                }
                // The two lie on different mounts here, or the filesystem has no hard links.
                Err(_) => {
                    self.write_entry(&destination, &mut done[link], &mut vec![0; PIECE])?;
                }
            }
        }
        Ok(())
    }

    fn write_entry(
        &self,
        destination: &Destination,
        done: &mut Done,
        buffer: &mut [u8],
    ) -> Result<Option<Stamp>> {
        let times = destination.entry.mtime.map(crate::Mtime::timestamps);
        match &destination.entry.node {
            Node::File { mode, size, digest, crc } => {
                let is_linked = self.linked.contains(&destination.index);
                if !is_linked && let Some(stamp) = self.stamp_if_current(destination) {
                    advance(self.meter, *size as usize)?;
                    return Ok(Some(stamp));
                }
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let create = |directory: &OwnedFd, name: &OsStr| {
                    rustix::fs::openat(directory, name, flags, Mode::from(0o600))
                };
                let file = File::from(destination.create(done, create)?);
                self.copy(*digest, *size, *crc, destination, &file, buffer)?;
                destination.check(rustix::fs::fchmod(&file, Mode::from(u32::from(*mode))))?;
                if let Some(times) = times {
                    destination.check(rustix::fs::futimens(&file, &times))?;
                }
                // A later rename or link changes the ctime, so `commit` stamps those files.
                Ok(stamp(destination.entry, &destination.check(rustix::fs::fstat(&file))?)
                    .filter(|_| *done == Done::Created && !is_linked))
            }
            Node::Link(target) => {
                destination.create(done, |directory, name| rustix::fs::symlinkat(target, directory, name))?;
                if let Some(times) = times {
                    let (directory, name) = destination.location(*done);
                    destination.check(rustix::fs::utimensat(
                        directory,
                        name,
                        &times,
                        AtFlags::SYMLINK_NOFOLLOW,
                    ))?;
                }
                Ok(None)
            }
            Node::Directory { .. } | Node::Deleted => Ok(None),
        }
    }

    /// Returns the stamp of the file at the destination, if it already has the entry's content, mode and mtime.
    fn stamp_if_current(&self, destination: &Destination) -> Option<Stamp> {
        let Entry { path, mtime: Some(mtime), node: Node::File { mode: wanted, digest, .. }, .. } =
            destination.entry
        else {
            return None;
        };
        if self.known.is_empty() {
            return None;
        }
        let found =
            rustix::fs::statat(destination.directory, &destination.name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
        let is_alike = (mode(&found), found.st_mtime, found.st_mtime_nsec as u32)
            == (*wanted, mtime.seconds, mtime.nanoseconds);
        self.known
            .find(path, &found)
            .filter(|stamp| is_alike && found.st_nlink == 1 && stamp.digest() == *digest)
    }

    /// Copies an object into `to`. It checks the content by its CRC-32, or by its digest if the tree has no CRC.
    fn copy(
        &self,
        digest: Digest,
        size: u64,
        expected: Option<u32>,
        destination: &Destination,
        to: &File,
        buffer: &mut [u8],
    ) -> Result<()> {
        let mut object = self.store.open_object(digest)?;
        let mut crc = crc32fast::Hasher::new();
        let mut hasher = expected.is_none().then(Hasher::default);
        let mut length = 0;
        loop {
            let piece = sparse::fill(&mut object, buffer).map_err(|_| Error::Damaged(digest))?;
            crc.update(piece);
            if let Some(hasher) = &mut hasher {
                hasher.update(piece);
            }
            destination.check(sparse::append(to, length, piece))?;
            length += piece.len() as u64;
            advance(self.meter, piece.len())?;
            if piece.len() < PIECE {
                break;
            }
        }
        let is_sound = hasher.map_or(expected == Some(crc.finalize()), |hasher| hasher.finish() == digest);
        if is_sound && length == size { Ok(()) } else { Err(Error::Damaged(digest)) }
    }

    /// Renames the staged files into place, and gives directories their modes and mtimes.
    ///
    /// Children come first, since they change their directory's mtime, and its mode may shut us out.
    fn commit(&self, done: &mut [Done], mut stamps: Vec<Stamp>) -> Result<Stamps> {
        let mut cursor = Cursor::default();
        for (index, entry) in self.entries.iter().enumerate().rev() {
            let state = &mut done[index];
            let done = *state;
            if matches!(done, Done::Staged | Done::StagedApart) {
                let destination = self.destination(index, &mut cursor)?;
                let (directory, name) = destination.location(done);
                destination.check(rustix::fs::renameat(
                    directory,
                    name,
                    destination.directory,
                    &destination.name,
                ))?;
            }
            // From here on, a rollback leaves this entry alone.
            *state = Done::Nothing;
            if matches!(done, Done::Staged | Done::StagedApart) && !self.linked.contains(&index) {
                stamps.extend(stamp(entry, &self.destination(index, &mut cursor)?.stat()?));
            } else if let Node::Directory { mode, .. } = entry.node
                && (done != Done::Nothing || entry.mtime.is_some())
            {
                let destination = self.destination(index, &mut cursor)?;
                if done == Done::Displaced {
                    destination.remove(&destination.temporary_name(), AtFlags::empty())?;
                }
                let directory = destination.open_directory()?;
                let timed = entry.mtime.map(|mtime| rustix::fs::futimens(&directory, &mtime.timestamps()));
                match timed.transpose().and_then(|_| rustix::fs::fchmod(&directory, u32::from(mode).into())) {
                    // Another user's directory, such as `/tmp`, stays as it is.
                    Err(Errno::PERM) if done == Done::Nothing => {}
                    result => destination.check(result)?,
                }
            }
        }
        // Each name that a file gets changes its ctime, so these are stamped last.
        for &index in self.linked {
            let found = self.destination(index, &mut cursor).and_then(|destination| destination.stat());
            stamps.extend(found.ok().and_then(|found| stamp(&self.entries[index], &found)));
        }
        wait_for_clock_tick();
        Ok(Stamps::new(stamps))
    }

    fn roll_back(&self, done: &[Done]) {
        let mut cursor = Cursor::default();
        for (index, done) in done.iter().enumerate().rev().filter(|(_, done)| **done != Done::Nothing) {
            let Ok(destination) = self.destination(index, &mut cursor) else { continue };
            let flags =
                if destination.entry.node.is_directory() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
            let (directory, name) = destination.location(*done);
            rustix::fs::unlinkat(directory, name, flags).ok();
            if *done == Done::Displaced {
                destination.rename(&destination.temporary_name(), &destination.name).ok();
            }
        }
    }
}

fn make_directory(destination: &Destination, done: &mut Done) -> Result<()> {
    let make = || rustix::fs::mkdirat(destination.directory, &destination.name, Mode::from(0o700));
    match make() {
        Err(Errno::EXIST) => {}
        made => {
            destination.check(made)?;
            *done = Done::Created;
            return Ok(());
        }
    }
    let found = destination.stat()?;
    if !FileType::from_raw_mode(found.st_mode).is_dir() {
        destination.staging.note(destination.directory, destination.index)?;
        destination.rename(&destination.name, &destination.temporary_name())?;
        *done = Done::Displaced;
        destination.check(make())?;
    } else if found.st_mode & 0o300 != 0o300 && destination.entry.mtime.is_some() {
        // The directory must be writable for now. `commit` gives it the tree's mode.
        destination
            .check(rustix::fs::fchmod(destination.open_directory()?, Mode::from(found.st_mode | 0o700)))?;
    }
    Ok(())
}

fn stamp(entry: &Entry, found: &Stat) -> Option<Stamp> {
    let Node::File { digest, crc: Some(crc), .. } = entry.node else { return None };
    settles_soon(found).then(|| Stamp::new(&entry.path, found, digest, crc))
}
