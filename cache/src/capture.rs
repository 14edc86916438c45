//! Copies files that others own and may be changing into the store, as a tree.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;
use repro_model::Digest;
use rustix::fs::{AtFlags, Dir, FileType, OFlags, Stat};
use rustix::io::Errno;

use crate::place::{advance, joined};
use crate::sparse::PIECE;
use crate::stamps::{Stamp, is_settled};
use crate::threads::for_files;
use crate::{
    Batch, Content, Entry, Error, Lease, Meter, Mtime, Node, OPAQUE, Place, Result, Screen, Stamps, Totals,
    Tree,
};

/// How many names one thread looks at in a row.
const RUN: usize = 512;

/// What to do with a path.
#[derive(Clone, Copy)]
pub struct Choice {
    pub keep: bool,
    /// Look at what the directory holds.
    pub descend: bool,
}

/// Is given a path within the place, and whether it is a directory.
pub type Select<'a> = &'a (dyn Fn(&Path, bool) -> Choice + Sync);

/// Is given the path in the tree and the content of a file that the screen keeps out of the store.
pub type Withhold<'a> = &'a (dyn Fn(&Path, &mut dyn Read) -> std::io::Result<()> + Sync);

pub struct Capture<'a> {
    batch: Batch<'a>,
    meter: &'a dyn Meter,
    known: Stamps,
    found: Found,
    hashed: Totals,
    /// Whether entries get their mtimes.
    pub with_mtimes: bool,
    /// A file whose content, path or target this finds something in is left out.
    pub screen: Screen,
    /// The screen also looks inside archives, and one that it cannot search is left out.
    pub unpacks: bool,
    /// Archives with these digests are kept, whatever is inside.
    pub trusted: HashSet<Digest>,
    pub with_hard_links: bool,
    /// With this, only files become entries, and links are left to [`Capture::take_links`].
    pub files_only: Option<Withhold<'a>>,
    /// The place is an overlay's upper directory, with deletions and opaque directories.
    pub is_overlay: bool,
    /// What this user may not read is left out. Otherwise it is an error.
    pub is_lenient: bool,
    /// A tree that the lease holds, and whose objects were found sound. They are not looked for again.
    pub sound: Option<&'a Tree>,
}

#[derive(Default)]
struct Found {
    /// A file that is yet to be read has no CRC.
    entries: Vec<Entry>,
    stamps: Vec<Stamp>,
    /// Those to list next, by their paths within the place.
    directories: Vec<PathBuf>,
    /// Sockets, pipes and devices.
    special: u64,
    left_out: Vec<PathBuf>,
    /// The files that have several names, by their device and inode.
    names: HashMap<(u64, u64), Vec<PathBuf>>,
    links: Vec<PathBuf>,
}

pub struct Captured {
    /// The lease holds it.
    pub tree: Digest,
    pub totals: Totals,
    /// The files that had to be read.
    pub hashed: Totals,
    /// How much the store grew.
    pub new_bytes: u64,
    /// How many sockets, pipes and devices were left out.
    pub special: u64,
    /// What the screen found, or could not be read, as messages call it.
    pub left_out: Vec<String>,
    pub stamps: Stamps,
}

impl Lease<'_> {
    /// Files that are as `known` says are not read.
    pub fn capture<'a>(&'a self, known: Stamps, meter: &'a dyn Meter) -> Result<Capture<'a>> {
        Ok(Capture {
            batch: self.batch()?,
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
            is_lenient: false,
            sound: None,
        })
    }
}

impl Capture<'_> {
    /// Adds what `select` chooses of `place`, at the path `at` of the tree. What vanishes is left out.
    pub fn add(&mut self, place: &Place, at: &Path, select: Select) -> Result<()> {
        if is_kernels(&place.directory) {
            return Ok(());
        }
        let mut earlier = std::mem::take(&mut self.found.entries);
        let found = Mutex::new(std::mem::take(&mut self.found));
        let walk = Walk { capture: self, place, at, select, found: &found };
        walk.look(&place.directory, &[(place.name.clone(), PathBuf::new())])?;
        loop {
            let level = std::mem::take(&mut walk.found().directories);
            if level.is_empty() {
                break;
            }
            for_files(level.len(), || level.par_iter().try_for_each(|directory| walk.list(directory)))?;
        }

        let mut entries = std::mem::take(&mut walk.found().entries);
        let is_unread = |entry: &Entry| matches!(entry.node, Node::File { crc: None, .. });
        let work = Totals::of(entries.iter().filter(|entry| is_unread(entry)));
        self.meter.begin(work);
        let unread = entries.par_iter_mut().with_max_len(64).filter(|entry| is_unread(entry));
        let read = |buffer: &mut Vec<u8>, entry: &mut Entry| walk.read(entry, buffer);
        for_files(work.files as usize, || unread.try_for_each_init(|| vec![0; PIECE], read))?;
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

    /// What was added so far, in no order.
    pub fn entries(&mut self) -> &mut Vec<Entry> {
        &mut self.found.entries
    }

    pub fn has_left_out(&self) -> bool {
        !self.found.left_out.is_empty()
    }

    /// What was left out so far, as messages call it.
    pub fn left_out(&self) -> Vec<String> {
        let mut names: Vec<String> =
            self.found.left_out.iter().map(|path| self.screen.mask(&path.to_string_lossy())).collect();
        names.sort();
        names
    }

    /// With [`Capture::files_only`]: the links met since the last call, chosen or not, by their paths within their place.
    pub fn take_links(&mut self) -> Vec<PathBuf> {
        std::mem::take(&mut self.found.links)
    }

    /// Publishes the tree. Directories that were not chosen, but hold what was, are in it without mtimes.
    pub fn finish(self) -> Result<Captured> {
        self.finish_with_tree().map(|(captured, _)| captured)
    }

    pub fn finish_with_tree(self) -> Result<(Captured, Tree)> {
        let left_out = self.left_out();
        let Self { batch, known, found: Found { entries, stamps, special, names, .. }, hashed, .. } = self;
        drop(known);
        let whole = Tree::with_parents(entries)?.with_hard_links(names.into_values())?;
        let (tree, totals) = (batch.add_tree(&whole)?, whole.totals());
        let new_bytes = batch.new_bytes();
        batch.commit(Content::Tree(tree))?;
        Ok((
            Captured { tree, totals, hashed, new_bytes, special, left_out, stamps: Stamps::new(stamps) },
            whole,
        ))
    }
}

/// Whether this lies in `/proc` or `/sys`. With this process's rights, those may show the host.
fn is_kernels(file: impl AsFd) -> bool {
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

    /// `None` if it has vanished, or is left out.
    fn open(&self, within: &Path, flags: OFlags) -> Result<Option<OwnedFd>> {
        match self.place.open(&self.place.route(within), flags) {
            Err(Errno::NOENT) => Ok(None),
            Err(Errno::ACCESS) if self.capture.is_lenient => {
                self.leave_out(within);
                Ok(None)
            }
            opened => Ok(Some(opened.map_err(self.place.about(within))?)),
        }
    }

    fn leave_out(&self, within: &Path) {
        self.found().left_out.push(joined(&self.place.shown, within));
    }

    fn is_opaque(&self, within: &Path) -> bool {
        let (mut value, open) =
            ([0], || self.place.open(&self.place.route(within), OFlags::RDONLY | OFlags::DIRECTORY));
        self.capture.is_overlay
            && open().and_then(|folder| rustix::fs::fgetxattr(folder, OPAQUE, &mut value)).is_ok()
            && value == *b"y"
    }

    fn list(&self, within: &Path) -> Result<()> {
        advance(self.capture.meter, 0)?;
        let Some(directory) = self.open(within, OFlags::RDONLY | OFlags::DIRECTORY)? else { return Ok(()) };
        if is_kernels(&directory) {
            return Ok(());
        }
        let mut names = Vec::new();
        for entry in Dir::read_from(&directory).map_err(self.place.about(within))? {
            let entry = entry.map_err(self.place.about(within))?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            names.extend((name != "." && name != "..").then(|| name.to_owned()));
        }
        names.into_par_iter().chunks(RUN).try_for_each(|names| {
            let paths: Vec<PathBuf> = names.iter().map(|name| within.join(name)).collect();
            self.look(&directory, &names.into_iter().zip(paths).collect::<Vec<_>>())
        })
    }

    /// Looks at names of one directory, each with its path within the place.
    fn look(&self, directory: impl AsFd, names: &[(OsString, PathBuf)]) -> Result<()> {
        let mut new = Found::default();
        for (name, within) in names {
            let found = match rustix::fs::statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => continue,
                found => found.map_err(self.place.about(within))?,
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
            new.directories.extend((descend && kind.is_dir()).then(|| within.clone()));
            let mut path = joined(self.at, within);
            if !keep || path.as_os_str().is_empty() || is_files_only && kind.is_dir() {
                continue;
            }
            let node = match kind {
                FileType::Directory => Node::Directory { mode: mode(&found), opaque: self.is_opaque(within) },
                FileType::CharacterDevice if self.capture.is_overlay && found.st_rdev == 0 => Node::Deleted,
                FileType::Symlink => {
                    let target =
                        rustix::fs::readlinkat(&directory, name, []).map_err(self.place.about(within))?;
                    if self.capture.screen.finds(target.as_bytes()) {
                        self.leave_out(within);
                        continue;
                    }
                    Node::Link(OsString::from_vec(target.into_bytes()).into())
                }
                FileType::RegularFile => self.recall(&path, &found, &mut new.stamps),
                _ => {
                    new.special += 1;
                    continue;
                }
            };
            if self.capture.with_hard_links && kind.is_file() && found.st_nlink > 1 {
                self.found().names.entry((found.st_dev, found.st_ino)).or_default().push(path.clone());
            }
            path.shrink_to_fit();
            new.entries.push(Entry { path, mtime: self.mtime(&found), node });
        }
        let mut all = self.found();
        all.entries.append(&mut new.entries);
        all.stamps.append(&mut new.stamps);
        all.directories.append(&mut new.directories);
        all.links.append(&mut new.links);
        all.special += new.special;
        Ok(())
    }

    fn mtime(&self, found: &Stat) -> Option<Mtime> {
        self.capture
            .with_mtimes
            .then_some(Mtime { seconds: found.st_mtime, nanoseconds: found.st_mtime_nsec as u32 })
    }

    fn recall(&self, path: &Path, found: &Stat, stamps: &mut Vec<Stamp>) -> Node {
        let (size, store) = (found.st_size.cast_unsigned(), self.capture.batch.lease.store);
        let is_stored = |digest: Digest| {
            let sound = self.capture.sound.and_then(|tree| tree.get(path)?.node.object());
            sound == Some((digest, size)) || store.has_whole(digest, size)
        };
        let stamp = self.capture.known.find(path, found).filter(|stamp| is_stored(stamp.digest()));
        stamps.extend(stamp);
        let digest = stamp.map_or(Digest([0; 32]), |stamp| stamp.digest());
        Node::File { mode: mode(found), size, digest, crc: stamp.map(|stamp| stamp.crc()) }
    }

    fn is_unsafe_archive(&self, mut file: &File) -> Result<bool> {
        let Capture { screen, unpacks, trusted, meter, .. } = self.capture;
        if !unpacks || !screen.may_be_packed_in(file, *meter)? {
            return Ok(false);
        }
        let is_trusted = !trusted.is_empty() && trusted.contains(&Digest::of_reader(&mut file)?.0);
        Ok(file.rewind().map(|()| !is_trusted)?)
    }

    fn read(&self, entry: &mut Entry, buffer: &mut [u8]) -> Result<()> {
        let within = entry.path.strip_prefix(self.at).unwrap_or(&entry.path);
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
        let Some(file) = self.open(within, flags)?.map(File::from) else { return Ok(()) };
        let found = rustix::fs::fstat(&file).map_err(self.place.about(within))?;
        if !FileType::from_raw_mode(found.st_mode).is_file() {
            return Ok(());
        }
        let is_settled = is_settled(&found);
        // A file that keeps growing must not keep us for ever.
        let content = || (&file).take(found.st_size.cast_unsigned());
        let withhold = || -> Result<()> {
            // A search that was stopped has found nothing.
            advance(self.capture.meter, 0)?;
            self.leave_out(within);
            let Some(withhold) = self.capture.files_only else { return Ok(()) };
            (&file).rewind()?;
            Ok(withhold(&entry.path, &mut content())?)
        };
        let is_named =
            self.capture.files_only.is_some() && self.capture.screen.finds(entry.path.as_os_str().as_bytes());
        if is_named || self.is_unsafe_archive(&file)? {
            return withhold();
        }
        let (mut scan, mut is_found) = (self.capture.screen.scan(), false);
        let added = self.capture.batch.add_with(content(), buffer, |piece| {
            is_found = scan.finds(piece);
            if is_found { Err(Error::Interrupted) } else { advance(self.capture.meter, piece.len()) }
        });
        if is_found {
            return withhold();
        }
        let added = added?;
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

pub(crate) fn mode(found: &Stat) -> u16 {
    (found.st_mode & 0o7777) as u16
}
