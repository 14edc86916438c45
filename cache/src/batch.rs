//! Publishing objects, atomically and durably.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use fs_err::{self as fs, File};
use repro_model::{Digest, Hasher};
use rustix::fs::{CWD, RenameFlags};
use rustix::io::Errno;

use crate::error::about;
use crate::{Content, Error, Lease, Lock, Result, Tree, remove_all};

/// Up to this many files are synced one by one. For more, one sync of the filesystem is quicker.
const FEW: usize = 32;

/// Objects on their way into the store. Nothing appears there until [`Batch::commit`].
pub struct Batch<'a> {
    lease: &'a Lease<'a>,
    staging: PathBuf,
    next: AtomicU64,
    contents: Mutex<Contents>,
    _deferred: Lock,
}

#[derive(Default)]
struct Contents {
    /// New objects, by the number of their file in `staging`.
    staged: HashMap<Digest, u64>,
    /// The first bytes of all digests. An object that is there already may not be synced yet.
    prefixes: BTreeSet<u8>,
}

impl Lease<'_> {
    pub fn batch(&self) -> Result<Batch<'_>> {
        let _deferred = self.store.defer_collection()?;
        let staging = self.directory("batch")?;
        Ok(Batch { lease: self, staging, next: AtomicU64::new(0), contents: Mutex::default(), _deferred })
    }
}

impl Batch<'_> {
    /// Adds all that `reader` gives, and returns its digest and size.
    pub fn add(&self, mut reader: impl Read) -> Result<(Digest, u64)> {
        let (number, path) = self.new_file();
        let mut copy = Hashing { file: File::create_new(&path)?, hasher: Hasher::default() };
        let size = io::copy(&mut io::BufReader::with_capacity(128 << 10, &mut reader), &mut copy)?;
        let digest = copy.hasher.finish();
        if !self.claim(digest, number) {
            fs::remove_file(&path)?;
        }
        Ok((digest, size))
    }

    /// Like [`Batch::add`], for content whose digest is known. After an error, drop the batch.
    pub fn add_expected(&self, reader: impl Read, expected: Digest) -> Result<()> {
        match self.add(reader)? {
            (found, _) if found == expected => Ok(()),
            (found, _) => Err(Error::WrongDigest { expected, found }),
        }
    }

    pub fn add_tree(&self, tree: &Tree) -> Result<Digest> {
        Ok(self.add(tree.encode().as_slice())?.0)
    }

    /// Adds a file of the lease's own by moving it, if its content is new.
    pub(crate) fn adopt(&self, path: &Path) -> Result<(Digest, u64)> {
        let (digest, size) = Digest::of_reader(File::open(path)?)?;
        let (number, staged) = self.new_file();
        if self.claim(digest, number) {
            fs::rename(path, staged)?;
        }
        Ok((digest, size))
    }

    fn new_file(&self) -> (u64, PathBuf) {
        let number = self.next.fetch_add(1, Ordering::Relaxed);
        (number, self.staged_path(number))
    }

    fn staged_path(&self, number: u64) -> PathBuf {
        self.staging.join(number.to_string())
    }

    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes that file the source of `digest`, unless the store or this batch has one.
    fn claim(&self, digest: Digest, number: u64) -> bool {
        let stored = self.lease.store.has_object(digest);
        let mut contents = self.contents();
        contents.prefixes.insert(digest.0[0]);
        !stored && *contents.staged.entry(digest).or_insert(number) == number
    }

    /// Publishes the objects. The lease then holds `content`, which must be among them.
    pub fn commit(self, content: Content) -> Result<()> {
        let store = self.lease.store;
        let Contents { staged, prefixes } = std::mem::take(&mut *self.contents());
        self.sync(staged.values().map(|number| self.staged_path(*number)))?;
        // A tree goes last, so that even after a crash a tree in the store has all its files.
        let (last, first): (Vec<_>, Vec<_>) =
            staged.into_iter().partition(|(digest, _)| *digest == content.digest());
        for (digest, number) in first.into_iter().chain(last) {
            let (from, to) = (self.staged_path(number), store.object_path(digest));
            match rustix::fs::renameat_with(CWD, from, CWD, &to, RenameFlags::NOREPLACE) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(error) => return Err(about(&to)(error).into()),
            }
        }
        self.sync(prefixes.iter().map(|prefix| store.root().join(format!("objects/{prefix:02x}"))))?;
        if self.lease.hold(content)? { Ok(()) } else { Err(Error::Missing(content.digest())) }
    }

    fn sync(&self, mut paths: impl ExactSizeIterator<Item = PathBuf>) -> io::Result<()> {
        if paths.len() > FEW {
            return rustix::fs::syncfs(File::open(&self.staging)?).map_err(about(&self.staging));
        }
        paths.try_for_each(|path| File::open(path)?.sync_all())
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        remove_all(&self.staging).ok();
    }
}

struct Hashing {
    file: File,
    hasher: Hasher,
}

impl Write for Hashing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(bytes)?;
        self.hasher.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
