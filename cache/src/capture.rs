//! Copies files that others own and may be changing into the store, as a tree.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;
use repro_model::{Digest, IdMap, RUNNER_ID};
use rustix::fs::{AtFlags, Dir, FileType, OFlags, Stat};
use rustix::io::Errno;

use crate::batch::Sums;
use crate::chunking::MAX_CHUNK_BYTES;
use crate::place::{advance, joined, mode};
use crate::sparse::{PIECE, fill};
use crate::stamps::{Stamp, is_settled};
use crate::threads::for_files;
use crate::{
    Added, Batch, Content, Entry, Error, Lease, Meter, Mtime, Node, OPAQUE, Owner, Place, Result, Screen,
    Stamps, Totals, Tree,
};

/// How many names one thread examines in a row.
const NAMES_PER_TASK: usize = 512;

/// What to do with a path.
#[derive(Clone, Copy)]
pub struct Choice {
    pub keep: bool,
    /// Whether to look inside the directory.
    pub descend: bool,
}

/// Chooses what to capture. It receives a path within the place, and whether that path is a directory.
pub type Select<'a> = &'a (dyn Fn(&Path, bool) -> Choice + Sync);

/// Receives each file that the screen keeps out of the store: its path in the tree, and its content.
pub type Withhold<'a> = &'a (dyn Fn(&Path, &mut dyn Read) -> io::Result<()> + Sync);

/// Builds one tree from the files of one or more places. Its public fields are options.
pub struct Capture<'a> {
    batch: Batch<'a>,
    meter: &'a dyn Meter,
    known: Stamps,
    found: Found,
    hashed: Totals,
    /// Whether entries get their mtimes.
    pub with_mtimes: bool,
    /// A file is left out if this screen finds a text in its content, its path or its link target.
    pub screen: Screen,
    /// Whether the screen also looks inside archives. An archive that it cannot search is then left out.
    pub unpacks: bool,
    /// Archives with these digests are kept, whatever is inside.
    pub trusted: HashSet<Digest>,
    pub with_hard_links: bool,
    /// If this is set, only regular files become entries. Links are kept for [`Capture::take_links`], and files
    /// that the screen rejects go to this function.
    pub files_only: Option<Withhold<'a>>,
    /// Whether the place is an overlay's upper directory, with deletions and opaque directories.
    pub is_overlay: bool,
    /// With these, entries get their owners: all of an overlay's, and elsewhere those that are not `runner`'s.
    pub ids: Option<IdMap>,
    /// Whether a file that this user may not read is left out. Otherwise it is an error.
    pub is_lenient: bool,
    /// A tree that the lease holds and whose objects are known to be intact. The capture does not check again that
    /// the store has them.
    pub sound: Option<&'a Tree>,
}

#[derive(Default)]
struct Found {
    /// The entries so far. A file that has not been read yet has no CRC.
    entries: Vec<Entry>,
    stamps: Vec<Stamp>,
    /// The directories to list next, by their paths within the place.
    directories: Vec<PathBuf>,
    /// The number of sockets, pipes and devices.
    special: u64,
    left_out: Vec<PathBuf>,
    /// The files that have several names, by their device and inode.
    names: HashMap<(u64, u64), Vec<PathBuf>>,
    links: Vec<PathBuf>,
}

pub struct Captured {
    /// The digest of the tree, which the lease holds.
    pub tree: Digest,
    pub totals: Totals,
    /// The files that had to be read.
    pub hashed: Totals,
    /// How much the store grew.
    pub new_bytes: u64,
    /// How many sockets, pipes and devices were left out.
    pub special: u64,
    /// The paths that the screen rejected or that could not be read, as messages show them.
    pub left_out: Vec<String>,
    pub stamps: Stamps,
}

impl Lease<'_> {
    /// Begins a capture. A file that still matches its stamp in `known` is not read.
    pub fn capture<'a>(&'a self, known: Stamps, meter: &'a dyn Meter) -> Result<Capture<'a>> {
        Ok(Capture {
            batch: self.packing_batch()?,
            meter,
            known,
            found: Found::default(),
            hashed: Totals::default(),
            with_mtimes: true,
            screen: Screen::default(),
            unpacks: true,
            trusted: HashSet::new(),
            with_hard_links: false,
            files_only: None,
            is_overlay: false,
            ids: None,
            is_lenient: false,
            sound: None,
        })
    }
}

impl Capture<'_> {
    /// Adds the files of `place` that `select` chooses, under the path `at` of the tree. A file that vanishes
    /// meanwhile is left out.
    pub fn add(&mut self, place: &Place, at: &Path, select: Select) -> Result<()> {
        if is_proc_or_sys(&place.directory) {
            return Ok(());
        }
        let _span = tracing::debug_span!("capture").entered();
        // Entries of earlier calls are set aside, since their paths do not lie in this place.
        let mut earlier = std::mem::take(&mut self.found.entries);
        let found = Mutex::new(std::mem::take(&mut self.found));
        let walk = Walk { capture: self, place, at, select, found: &found };
        walk.examine(&place.directory, &[(place.name.clone(), PathBuf::new())])?;
        loop {
            let level = std::mem::take(&mut walk.found().directories);
            if level.is_empty() {
                break;
            }
            for_files(level.len(), || level.par_iter().try_for_each(|directory| walk.list(directory)))?;
        }

        let mut entries = std::mem::take(&mut walk.found().entries);
        walk.mark_lost_as_unread(&mut entries)?;
        let is_unread = |entry: &Entry| matches!(entry.node, Node::File { crc: None, .. });
        let work = Totals::of(entries.iter().filter(|entry| is_unread(entry)));
        self.meter.begin(work);
        // Neighbours compress best together, and are mostly read together.
        let mut unread = Vec::from_iter(entries.iter_mut().filter(|entry| is_unread(entry)));
        unread.sort_unstable_by(|one, other| one.path.as_os_str().cmp(other.path.as_os_str()));
        let unread = unread.into_par_iter().with_max_len(64);
        let read = |buffer: &mut Vec<u8>, entry: &mut Entry| walk.read(entry, buffer);
        for_files(work.files as usize, || unread.try_for_each_init(|| vec![0; PIECE], read))?;
        // A file that is still unread has vanished, or was left out.
        entries.retain(|entry| !is_unread(entry));
        // The shorter list is the one that is copied.
        if entries.len() < earlier.len() {
            std::mem::swap(&mut entries, &mut earlier);
        }
        entries.append(&mut earlier);
        self.found = Found { entries, ..found.into_inner().unwrap_or_else(PoisonError::into_inner) };
        self.hashed = Totals { files: self.hashed.files + work.files, bytes: self.hashed.bytes + work.bytes };
        Ok(())
    }

    /// Returns the entries that were added so far, in no particular order.
    pub fn entries(&mut self) -> &mut Vec<Entry> {
        &mut self.found.entries
    }

    pub fn has_left_out(&self) -> bool {
        !self.found.left_out.is_empty()
    }

    /// Returns the paths that were left out so far, sorted and with secrets masked.
    pub fn left_out(&self) -> Vec<String> {
        let mut names: Vec<String> =
            self.found.left_out.iter().map(|path| self.screen.mask(&path.to_string_lossy())).collect();
        names.sort();
        names
    }

    /// Returns the links that were met since the last call, chosen or not, by their paths within their place. Links
    /// are collected only with [`Capture::files_only`].
    pub fn take_links(&mut self) -> Vec<PathBuf> {
        std::mem::take(&mut self.found.links)
    }

    /// Publishes the tree. A directory that was not chosen, but holds something that was, is added without an
    /// mtime.
    pub fn finish(self) -> Result<Captured> {
        self.finish_with_tree().map(|(captured, _)| captured)
    }

    pub fn finish_with_tree(self) -> Result<(Captured, Tree)> {
        let left_out = self.left_out();
        let Self { batch, known, found: Found { entries, stamps, special, names, .. }, hashed, .. } = self;
        // The old stamps are freed first, to lower the peak of memory.
        drop(known);
        let whole = Tree::with_parents(entries)?.with_hard_links(names.into_values())?;
        let tree = batch.add_tree(&whole)?;
        let totals = whole.totals();
        let new_bytes = batch.new_bytes()?;
        batch.commit(Content::Tree(tree))?;
        Ok((
            Captured { tree, totals, hashed, new_bytes, special, left_out, stamps: Stamps::new(stamps) },
            whole,
        ))
    }
}

/// Whether the file lies in `/proc` or `/sys`. Read with this process's rights, those could reveal the host.
fn is_proc_or_sys(file: impl AsFd) -> bool {
    const SYSFS: rustix::fs::FsWord = 0x6265_6572;
    rustix::fs::fstatfs(file).is_ok_and(|found| [rustix::fs::PROC_SUPER_MAGIC, SYSFS].contains(&found.f_type))
}

struct Walk<'a> {
    capture: &'a Capture<'a>,
    place: &'a Place,
    at: &'a Path,
    select: Select<'a>,
    found: &'a Mutex<Found>,
}

impl Walk<'_> {
    fn found(&self) -> std::sync::MutexGuard<'_, Found> {
        self.found.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Opens a path within the place. Returns `None` if it has vanished, or is left out as unreadable.
    fn open(&self, within: &Path, flags: OFlags) -> Result<Option<OwnedFd>> {
        match self.place.open(&self.place.route(within), flags) {
            Err(Errno::NOENT) => Ok(None),
            Err(Errno::ACCESS) if self.capture.is_lenient => {
                self.leave_out(within);
                Ok(None)
            }
            opened => Ok(Some(opened.map_err(self.place.file_error(within))?)),
        }
    }

    fn leave_out(&self, within: &Path) {
        self.found().left_out.push(joined(&self.place.shown, within));
    }

    fn is_opaque(&self, within: &Path) -> bool {
        let mut value = [0];
        let open = || self.place.open(&self.place.route(within), OFlags::RDONLY | OFlags::DIRECTORY);
        self.capture.is_overlay
            && open().and_then(|folder| rustix::fs::fgetxattr(folder, OPAQUE, &mut value)).is_ok()
            && value == *b"y"
    }

    fn list(&self, within: &Path) -> Result<()> {
        advance(self.capture.meter, 0)?;
        let Some(directory) = self.open(within, OFlags::RDONLY | OFlags::DIRECTORY)? else { return Ok(()) };
        if is_proc_or_sys(&directory) {
            return Ok(());
        }
        let mut names = Vec::new();
        for entry in Dir::read_from(&directory).map_err(self.place.file_error(within))? {
            let entry = entry.map_err(self.place.file_error(within))?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." {
                names.push(name.to_owned());
            }
        }
        names.into_par_iter().chunks(NAMES_PER_TASK).try_for_each(|names| {
            let paths: Vec<PathBuf> = names.iter().map(|name| within.join(name)).collect();
            self.examine(&directory, &names.into_iter().zip(paths).collect::<Vec<_>>())
        })
    }

    /// Examines some names of one directory, each given with its path within the place.
    fn examine(&self, directory: impl AsFd, names: &[(OsString, PathBuf)]) -> Result<()> {
        // Results are gathered here, so that the shared lock is taken once for all the names.
        let mut new = Found::default();
        for (name, within) in names {
            let found = match rustix::fs::statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => continue,
                found => found.map_err(self.place.file_error(within))?,
            };
            let kind = FileType::from_raw_mode(found.st_mode);
            let Choice { keep, descend } = (self.select)(within, kind.is_dir());
            let is_files_only = self.capture.files_only.is_some();
            if is_files_only && kind.is_symlink() {
                new.links.push(within.clone());
                continue;
            }
            if !is_files_only && (keep || descend) && self.capture.screen.finds(within.as_os_str().as_bytes())
            {
                self.leave_out(within);
                continue;
            }
            if descend && kind.is_dir() {
                new.directories.push(within.clone());
            }
            let mut path = joined(self.at, within);
            if !keep || path.as_os_str().is_empty() || is_files_only && kind.is_dir() {
                continue;
            }
            let node = match kind {
                FileType::Directory => Node::Directory { mode: mode(&found), opaque: self.is_opaque(within) },
                FileType::CharacterDevice if self.capture.is_overlay && found.st_rdev == 0 => Node::Deleted,
                FileType::Symlink => {
                    let target = rustix::fs::readlinkat(&directory, name, [])
                        .map_err(self.place.file_error(within))?;
                    if self.capture.screen.finds(target.as_bytes()) {
                        self.leave_out(within);
                        continue;
                    }
                    Node::Link(OsString::from_vec(target.into_bytes()).into())
                }
                FileType::RegularFile => self.file_node(&path, &found, &mut new.stamps),
                _ => {
                    new.special += 1;
                    continue;
                }
            };
            if self.capture.with_hard_links && kind.is_file() && found.st_nlink > 1 {
                self.found().names.entry((found.st_dev, found.st_ino)).or_default().push(path.clone());
            }
            path.shrink_to_fit();
            let owner = self.owner(&directory, name, &found);
            new.entries.push(Entry { path, mtime: self.mtime(&found), node, owner });
        }
        let mut all = self.found();
        all.entries.append(&mut new.entries);
        all.stamps.append(&mut new.stamps);
        all.directories.append(&mut new.directories);
        all.links.append(&mut new.links);
        all.special += new.special;
        Ok(())
    }

    fn owner(&self, directory: impl AsFd, name: &OsStr, found: &Stat) -> Option<Box<Owner>> {
        let ids = self.capture.ids?.to_sandbox((found.st_uid, found.st_gid));
        let is_program = FileType::from_raw_mode(found.st_mode).is_file() && found.st_mode & 0o111 != 0;
        let path = || Path::new(&format!("/proc/self/fd/{}", directory.as_fd().as_raw_fd())).join(name);
        let owner =
            Owner { ids, capabilities: is_program.then(|| crate::read_capabilities(&path())).flatten() };
        (self.capture.is_overlay || owner != Owner::of((RUNNER_ID, RUNNER_ID))).then(|| owner.into())
    }

    fn mtime(&self, found: &Stat) -> Option<Mtime> {
        self.capture
            .with_mtimes
            .then_some(Mtime { seconds: found.st_mtime, nanoseconds: found.st_mtime_nsec as u32 })
    }

    /// Makes a file's node from its stamp, if the file is unchanged. Otherwise the node has no CRC, which marks it for
    /// reading.
    fn file_node(&self, path: &Path, found: &Stat, stamps: &mut Vec<Stamp>) -> Node {
        let size = found.st_size.cast_unsigned();
        let stamp = self.capture.known.find(path, found);
        stamps.extend(stamp);
        let digest = stamp.map_or(Digest([0; 32]), |stamp| stamp.digest());
        Node::File { mode: mode(found), size, digest, crc: stamp.map(|stamp| stamp.crc()) }
    }

    /// Marks for reading the unchanged files whose content the store no longer has.
    fn mark_lost_as_unread(&self, entries: &mut [Entry]) -> Result<()> {
        let to_check = |entry: &Entry| match entry.node {
            Node::File { digest, size, crc: Some(_), .. } => {
                let sound = self.capture.sound.and_then(|tree| tree.get(&entry.path)?.node.object());
                Some((digest, size)).filter(|object| Some(*object) != sound)
            }
            _ => None,
        };
        let objects = entries.par_iter().with_min_len(1024).filter_map(to_check).collect();
        let lost = self.capture.batch.lease.store.lacking(objects)?;
        for entry in entries {
            if let Node::File { digest, crc, .. } = &mut entry.node
                && lost.contains(digest)
            {
                *crc = None;
            }
        }
        self.found().stamps.retain(|stamp| !lost.contains(&stamp.digest()));
        Ok(())
    }

    fn is_unsafe_archive(&self, mut file: &File) -> io::Result<bool> {
        let Capture { screen, unpacks, trusted, meter, .. } = self.capture;
        if !unpacks || !screen.may_be_packed_in(file, *meter)? {
            return Ok(false);
        }
        let is_trusted = !trusted.is_empty() && trusted.contains(&Digest::of_reader(&mut file)?.0);
        file.rewind()?;
        Ok(!is_trusted)
    }

    /// Adds a file's content to the batch, unless the screen finds something in it. Reading stops at `size`, so that a
    /// file which keeps growing cannot hold the capture up.
    fn store(&self, mut file: &File, size: u64, within: &Path, buffer: &mut [u8]) -> Result<Option<Added>> {
        let Capture { batch, screen, meter, .. } = self.capture;
        // A large file's chunks enter the batch as they are cut. So it is first read whole, to keep out all of one that
        // holds a secret, and of one that the store has.
        if size > MAX_CHUNK_BYTES as u64 {
            let mut scan = screen.scan();
            let mut sums = Sums::default();
            let mut content = file.take(size);
            while let piece @ [_, ..] = fill(&mut content, buffer).map_err(self.place.file_error(within))? {
                advance(*meter, 0)?;
                if scan.finds(piece) {
                    return Ok(None);
                }
                sums.update(piece);
            }
            let known = sums.finish();
            if batch.reuses(known.digest, known.size) {
                return advance(*meter, known.size as usize).map(|()| Some(known));
            }
            file.rewind().map_err(self.place.file_error(within))?;
        }
        let mut scan = screen.scan();
        let mut is_found = false;
        let added = batch.add_with(file.take(size), buffer, self.place.file_error(within), |piece| {
            is_found = scan.finds(piece);
            // The error only stops the copy. `is_found` tells it from a real interruption.
            if is_found { Err(Error::Interrupted) } else { advance(*meter, piece.len()) }
        });
        if is_found { Ok(None) } else { added.map(Some) }
    }

    /// Stores a file's content and completes its entry. The entry stays unread if the file is gone or is left out.
    fn read(&self, entry: &mut Entry, buffer: &mut [u8]) -> Result<()> {
        let within = entry.path.strip_prefix(self.at).unwrap_or(&entry.path);
        // The name may have become a pipe or a terminal since it was listed, and opening it must not block.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
        let Some(file) = self.open(within, flags)?.map(File::from) else { return Ok(()) };
        let found = rustix::fs::fstat(&file).map_err(self.place.file_error(within))?;
        if !FileType::from_raw_mode(found.st_mode).is_file() {
            return Ok(());
        }
        // This is decided before reading, so that a change during the read cannot hide behind the stamp.
        let is_settled = is_settled(&found);
        let withhold = || -> Result<()> {
            // An interrupted search looks like a find, so the interruption is reported first.
            advance(self.capture.meter, 0)?;
            self.leave_out(within);
            let Some(withhold) = self.capture.files_only else { return Ok(()) };
            (&file).rewind().map_err(self.place.file_error(within))?;
            Ok(withhold(&entry.path, &mut (&file).take(found.st_size.cast_unsigned()))?)
        };
        let is_named =
            self.capture.files_only.is_some() && self.capture.screen.finds(entry.path.as_os_str().as_bytes());
        if is_named || self.is_unsafe_archive(&file).map_err(self.place.file_error(within))? {
            return withhold();
        }
        let Some(added) = self.store(&file, found.st_size.cast_unsigned(), within, buffer)? else {
            return withhold();
        };
        if is_settled {
            let stamp = Stamp::new(&entry.path, &found, added.digest, added.crc);
            self.found().stamps.push(stamp);
        }
        entry.mtime = self.mtime(&found);
        entry.node =
            Node::File { mode: mode(&found), size: added.size, digest: added.digest, crc: Some(added.crc) };
        Ok(())
    }
}
