//! Opening a store, reading its objects, and its locks.

use std::collections::HashSet;
use std::fs::{Permissions, TryLockError};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use fs_err::{self as fs, File};
use rayon::prelude::*;
use repro_model::Digest;
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;

use crate::api::client::Remote;
use crate::chunking::MAX_CHUNK_BYTES;
use crate::error::with_path;
use crate::index::Index;
use crate::packs::{self, Packs};
use crate::{Error, Object, Result, Tree};

const FORMAT: u32 = 2;
/// The format that had no packs.
const FORMAT_WITHOUT_PACKS: u32 = 1;
const FORMAT_PREFIX: &str = "repro-store ";
pub(crate) const RESERVE: &str = "reserve";
/// Collection takes this lock exclusively. Whoever is about to refer to content takes it shared.
pub(crate) const COLLECTION_LOCK: &str = "collect";

/// An open store. Any number of processes may have the same store open.
pub struct Store {
    root: PathBuf,
    pub(crate) objects: OwnedFd,
    packs: PathBuf,
    pub(crate) index: Index,
    remote: Option<Remote>,
    pub(crate) tidies_later: bool,
}

/// A file lock, which is released when it is dropped or its process dies.
pub struct Lock(#[expect(dead_code, reason = "held for its flock")] std::fs::File);

impl Store {
    /// Opens the store at `root`, and creates it if need be.
    pub fn open(root: &Path) -> Result<Self> {
        let root = std::path::absolute(root)?;
        let marker = root.join("format");
        if !marker.exists() {
            lay_out(&root, &marker)?;
        }
        Self::existing(&root)
    }

    /// Opens the store at `root`, which must exist.
    pub fn existing(root: &Path) -> Result<Self> {
        let root = root.to_owned();
        let marker = root.join("format");
        if format_in(&marker)? == Some(FORMAT_WITHOUT_PACKS) {
            lay_out(&root, &marker)?;
        }
        match format_in(&marker)? {
            Some(FORMAT) => Ok(Self {
                packs: root.join(packs::FOLDER),
                index: Index::open(&root.join("index.sqlite"))?,
                objects: File::open(root.join("objects"))?.into_parts().0.into(),
                root,
                remote: None,
                tidies_later: false,
            }),
            Some(found) if found > FORMAT => Err(Error::NewerFormat {
                what: format!("the store at {}", root.display()),
                found,
                known: FORMAT,
            }),
            _ => Err(Error::NotAStore(marker)),
        }
    }

    /// Sets the server on which to look for content that the store lacks.
    pub fn with_remote(self, remote: Option<Remote>) -> Self {
        Self { remote, ..self }
    }

    /// Leaves slow work to another process of this program, which must then call [`crate::tidy`].
    pub fn tidying_later(self, tidies_later: bool) -> Self {
        Self { tidies_later, ..self }
    }

    pub fn remote(&self) -> Option<&Remote> {
        self.remote.as_ref()
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub(crate) fn object_path(&self, digest: Digest) -> PathBuf {
        self.root.join("objects").join(object_name(digest))
    }

    /// Returns the folder of the objects whose digests start with this byte.
    pub(crate) fn object_folder(&self, prefix: u8) -> PathBuf {
        self.root.join(format!("objects/{prefix:02x}"))
    }

    pub(crate) fn packs(&self) -> Packs<'_> {
        Packs { folder: &self.packs, index: &self.index }
    }

    /// Returns an object's size, if the store has it.
    pub fn size_of(&self, digest: Digest) -> Option<u64> {
        self.loose_size_of(digest).or_else(|| self.packs().size_of(digest).ok()?)
    }

    pub(crate) fn loose_size_of(&self, digest: Digest) -> Option<u64> {
        let found = rustix::fs::statat(&self.objects, object_name(digest), AtFlags::empty());
        found.ok().map(|found| found.st_size.cast_unsigned())
    }

    /// Whether the store has the object. If its size is not `size`, the object is checked, and deleted if it is
    /// damaged.
    pub(crate) fn has_whole(&self, digest: Digest, size: u64) -> bool {
        // A small object has no layout to look for.
        let packed = || match size > MAX_CHUNK_BYTES as u64 {
            true => self.packs().size_of(digest).ok()?,
            false => self.packs().size_of_chunk(digest).ok()?,
        };
        self.loose_size_of(digest)
            .or_else(packed)
            .is_some_and(|length| length == size || !self.discard_if_damaged(digest))
    }

    /// Returns those of these objects for which [`Store::has_whole`] is false.
    pub fn lacking(&self, mut objects: Vec<(Digest, u64)>) -> Result<HashSet<Digest>> {
        self.packs().strike_out(&mut objects)?;
        // A small object that is left is not in the packs, so they are not asked again.
        let is_lacking = |&(digest, size): &(Digest, u64)| {
            size <= MAX_CHUNK_BYTES as u64 && self.loose_size_of(digest).is_none()
                || !self.has_whole(digest, size)
        };
        let lacking = objects.into_par_iter().with_min_len(256).filter(is_lacking);
        Ok(lacking.map(|(digest, _)| digest).collect())
    }

    /// Deletes the object if its content does not match its digest. Returns whether the object is now absent.
    pub(crate) fn discard_if_damaged(&self, digest: Digest) -> bool {
        if self.loose_size_of(digest).is_some() {
            let path = self.object_path(digest);
            return !has_digest(&path, digest) && crate::remove_all(&path).is_ok();
        }
        let Ok(_deferred) = self.defer_collection() else { return false };
        match self.open_checked(digest) {
            Err(Error::Missing(_)) => true,
            Err(Error::Damaged(_)) => self.packs().discard_damage_around(digest).is_ok(),
            _ => false,
        }
    }

    pub fn open_object(&self, digest: Digest) -> Result<Object<'_>> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        match rustix::fs::openat(&self.objects, object_name(digest), flags, Mode::empty()) {
            Ok(file) => Ok(File::from_parts(file.into(), self.object_path(digest)).into()),
            Err(Errno::NOENT) => self.packs().open(digest)?.map(Into::into).ok_or(Error::Missing(digest)),
            Err(error) => Err(with_path(&self.object_path(digest))(error).into()),
        }
    }

    /// Like [`Store::open_object`], but first reads the object once to check its digest.
    pub fn open_checked(&self, digest: Digest) -> Result<Object<'_>> {
        let is_sound = Digest::of_reader(self.open_object(digest)?).map_err(unreadable(digest))?.0 == digest;
        if is_sound { self.open_object(digest) } else { Err(Error::Damaged(digest)) }
    }

    /// Returns an object's content, after checking it against its digest.
    pub fn read_object(&self, digest: Digest) -> Result<Vec<u8>> {
        let mut object = self.open_object(digest)?;
        let mut bytes = Vec::with_capacity(object.size()? as usize);
        object.read_to_end(&mut bytes).map_err(unreadable(digest))?;
        if Digest::of(&bytes) == digest { Ok(bytes) } else { Err(Error::Damaged(digest)) }
    }

    pub fn read_tree(&self, digest: Digest) -> Result<Tree> {
        Tree::decode(&self.read_object(digest)?)
    }

    /// Takes the lock with this name, unless another holder has it.
    pub fn try_lock(&self, name: &str) -> Result<Option<Lock>> {
        let file = self.lock_file(name)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Lock(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(with_path(&self.lock_path(name))(error).into()),
        }
    }

    /// Waits for the lock with this name.
    pub fn lock(&self, name: &str) -> Result<Lock> {
        let file = self.lock_file(name)?;
        if file.try_lock().is_err() {
            let _span = waiting_for(name);
            file.lock().map_err(with_path(&self.lock_path(name)))?;
        }
        Ok(Lock(file))
    }

    /// Keeps collection from starting until the returned lock is dropped.
    pub(crate) fn defer_collection(&self) -> Result<Lock> {
        let file = self.lock_file(COLLECTION_LOCK)?;
        if file.try_lock_shared().is_err() {
            let _span = waiting_for(COLLECTION_LOCK);
            file.lock_shared().map_err(with_path(&self.lock_path(COLLECTION_LOCK)))?;
        }
        Ok(Lock(file))
    }

    fn lock_path(&self, name: &str) -> PathBuf {
        self.root.join("locks").join(&Digest::of(name).hex()[..16])
    }

    fn lock_file(&self, name: &str) -> Result<std::fs::File> {
        Ok(fs::OpenOptions::new().create(true).append(true).open(self.lock_path(name))?.into_parts().0)
    }

    /// Waits until nobody is adding content, and blocks all writers until the returned lock is dropped.
    pub(crate) fn block_writers(&self) -> Result<Lock> {
        self.lock(COLLECTION_LOCK)
    }
}

/// Logs that a lock is busy, and returns a span that covers the wait.
fn waiting_for(lock: &str) -> tracing::span::EnteredSpan {
    // The rest of a lock's name may be a private address, so only its first word is logged.
    let kind = lock.split(|letter: char| !letter.is_alphanumeric()).next();
    tracing::info!(kind, "waiting for a lock");
    tracing::debug_span!("lock", kind).entered()
}

/// Returns an object's path within `objects/`.
pub(crate) fn object_name(digest: Digest) -> String {
    let mut name = digest.hex();
    name.insert(2, '/');
    name
}

/// Sets aside the disk space that collection needs to work on a full disk.
pub(crate) fn reserve(root: &Path) {
    fs::write(root.join(RESERVE), vec![1; 1 << 20]).ok();
}

/// Returns a function that reports a failure to read an object. Bytes of a pack that do not decompress are damage.
pub(crate) fn unreadable(digest: Digest) -> impl Fn(io::Error) -> Error {
    move |error| {
        if error.kind() == io::ErrorKind::InvalidData { Error::Damaged(digest) } else { error.into() }
    }
}

fn format_in(marker: &Path) -> io::Result<Option<u32>> {
    Ok(fs::read_to_string(marker)?.trim().strip_prefix(FORMAT_PREFIX).and_then(|number| number.parse().ok()))
}

/// Lays out a new store, or adds to an older one what it lacks. Each step may be repeated, and the format file `marker`
/// is written last, so the next process finishes what a killed one began.
fn lay_out(root: &Path, marker: &Path) -> Result<()> {
    fs::create_dir_all(root)?;
    let guard = File::open(root)?;
    guard.file().lock().map_err(with_path(root))?;
    if marker.exists() && format_in(marker)? != Some(FORMAT_WITHOUT_PACKS) {
        return Ok(());
    }
    // An older store on a full disk must open, or it could not be collected.
    fs::remove_file(root.join(RESERVE)).ok();
    for name in ["objects", packs::FOLDER, "layers", "runs", "scratch", "locks", "cache"] {
        // Nothing below may inherit a default ACL or a group, or be seen by other users.
        let folder = root.join(name);
        fs::create_dir_all(&folder)?;
        rustix::fs::removexattr(&folder, "system.posix_acl_default").ok();
        fs::set_permissions(&folder, Permissions::from_mode(0o700))?;
    }
    for prefix in 0..=u8::MAX {
        fs::create_dir_all(root.join(format!("objects/{prefix:02x}")))?;
    }
    Index::create(&root.join("index.sqlite"))?;
    let staged = marker.with_extension("new");
    fs::write(&staged, format!("{FORMAT_PREFIX}{FORMAT}\n"))?;
    reserve(root);
    rustix::fs::syncfs(&guard).map_err(with_path(root))?;
    fs::rename(staged, marker)?;
    Ok(guard.sync_all()?)
}

/// Whether the file at `path` can be read and has this digest.
pub(crate) fn has_digest(path: &Path, digest: Digest) -> bool {
    File::open(path).and_then(Digest::of_reader).is_ok_and(|(found, _)| found == digest)
}
