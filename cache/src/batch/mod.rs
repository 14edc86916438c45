//! Publishing objects, atomically and durably.

mod new_object;

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use fs_err as fs;
use rayon::prelude::*;
use repro_model::Digest;
use rustix::fs::RenameFlags;
use rustix::io::Errno;

pub use self::new_object::{Added, NewObject, Sums};
use crate::disk_usage::allocated_size;
use crate::error::with_path;
use crate::packs::PackWriter;
use crate::sparse::{self, PIECE};
use crate::store::object_name;
use crate::{Content, Error, Lease, Lock, Result, Tree, remove_all};

/// Up to this many files are synced one by one. For more, one sync of the filesystem is quicker.
pub const SYNCED_SINGLY: usize = 512;

/// Objects on their way into the store. Nothing appears there until [`Batch::commit`].
pub struct Batch<'a> {
    pub(crate) lease: &'a Lease<'a>,
    staging: PathBuf,
    directory: OwnedFd,
    next: AtomicU32,
    contents: Mutex<Contents>,
    pub(crate) packs: PackWriter<'a>,
    /// Whether new objects go into packs.
    pub(crate) is_packing: bool,
    _deferred: Lock,
}

#[derive(Default)]
struct Contents {
    /// Maps each new object to the number that names its file in `staging`.
    staged: HashMap<Digest, u32>,
    /// The first byte of every digest, which names a folder to sync. Objects that the store already has count too,
    /// since their writer may not have synced them yet.
    prefixes: BTreeSet<u8>,
    /// The disk space that the new objects take.
    room: u64,
}

impl Lease<'_> {
    /// Begins a batch of loose objects, which a layer can link to and a program can open.
    pub fn batch(&self) -> Result<Batch<'_>> {
        let _deferred = self.store.defer_collection()?;
        let idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let staging = idle.map_or_else(|| self.directory("batch"), Ok)?;
        let directory = fs::File::open(&staging)?.into_parts().0.into();
        Ok(Batch {
            lease: self,
            packs: PackWriter::new(self.store.packs(), staging.clone()),
            is_packing: false,
            staging,
            directory,
            next: 0.into(),
            contents: Mutex::default(),
            _deferred,
        })
    }

    /// Begins a batch whose objects are compressed into packs. It suits content that is only ever copied out.
    pub fn packing_batch(&self) -> Result<Batch<'_>> {
        let mut batch = self.batch()?;
        batch.is_packing = true;
        Ok(batch)
    }

    /// Stores and holds a tree whose files the lease holds already.
    pub fn add_tree(&self, tree: &Tree) -> Result<Digest> {
        let batch = self.batch()?;
        let digest = batch.add_tree(tree)?;
        batch.commit(Content::Tree(digest))?;
        Ok(digest)
    }
}

impl<'a> Batch<'a> {
    /// Adds all that `reader` gives, and returns its digest and size.
    pub fn add(&self, reader: impl Read) -> Result<(Digest, u64)> {
        let added = self.add_with(reader, &mut vec![0; PIECE], Error::Io, |_| Ok(()))?;
        Ok((added.digest, added.size))
    }

    /// Returns a function that adds one file after another, and reuses one buffer for all of them.
    pub fn adder(&self) -> impl FnMut(&mut dyn Read) -> Result<Added> {
        let mut buffer = vec![0; PIECE];
        move |reader| self.add_with(reader, &mut buffer, Error::Io, |_| Ok(()))
    }

    /// Like [`Batch::add`], through a buffer of [`PIECE`] bytes.
    ///
    /// `read_error` wraps the errors of `reader`. `inspect` sees each piece, and ends the work if it fails.
    pub(crate) fn add_with(
        &self,
        mut reader: impl Read,
        buffer: &mut [u8],
        read_error: impl Fn(io::Error) -> Error,
        mut inspect: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<Added> {
        let mut object = self.object();
        loop {
            let piece = sparse::fill(&mut reader, buffer).map_err(&read_error)?;
            inspect(piece)?;
            if piece.len() < PIECE {
                return object.finish_with(piece);
            }
            object.write_all(piece)?;
        }
    }

    /// Begins an object that the caller writes piece by piece.
    pub fn object(&self) -> NewObject<'_, 'a> {
        NewObject::new(self, self.next.fetch_add(1, Ordering::Relaxed))
    }

    /// Adds a loose object whose digest the caller has checked.
    pub(crate) fn add_checked(&self, digest: Digest, content: &[u8]) -> Result<()> {
        Ok(self.object().finish_loose(digest, 0, content)?)
    }

    pub fn add_tree(&self, tree: &Tree) -> Result<Digest> {
        let mut out = io::BufWriter::with_capacity(PIECE, self.object());
        tree.write_to(&mut out)?;
        // The buffered rest is not flushed, so a small tree that the store already has is never written.
        let (object, rest) = out.into_parts();
        Ok(object.finish_with(&rest.unwrap_or_else(io::WriterPanicked::into_inner))?.digest)
    }

    /// Adds a file in the lease's folder. The file is moved if it becomes a new loose object, and otherwise stays.
    pub(crate) fn adopt(&self, path: &Path) -> Result<(Digest, u64)> {
        if self.is_packing {
            return self.add(fs::File::open(path)?);
        }
        let (digest, size) = Digest::of_reader(fs::File::open(path)?)?;
        self.adopt_known(path, digest, size)?;
        Ok((digest, size))
    }

    /// Adds a file in the lease's folder that the caller has hashed. The file is moved if its content is new.
    pub fn adopt_known(&self, path: &Path, digest: Digest, size: u64) -> Result<()> {
        let number = self.next.fetch_add(1, Ordering::Relaxed);
        if self.claim(digest, size, number) {
            fs::rename(path, self.staging.join(staged_name(number)))?;
        }
        Ok(())
    }

    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the store has this content. If so, the commit makes sure that it is on the disk.
    pub(crate) fn reuses(&self, digest: Digest, size: u64) -> bool {
        let store = self.lease.store;
        let is_stored = store.has_whole(digest, size);
        if is_stored && store.loose_size_of(digest).is_some() {
            self.contents().prefixes.insert(digest.0[0]);
        }
        is_stored
    }

    /// Makes the staged file `number` the source of `digest`. Returns false if the store or this batch already has
    /// that content.
    fn claim(&self, digest: Digest, size: u64, number: u32) -> bool {
        let stored = self.lease.store.has_whole(digest, size);
        let mut contents = self.contents();
        contents.prefixes.insert(digest.0[0]);
        let is_new = !stored && *contents.staged.entry(digest).or_insert(number) == number;
        contents.room += if is_new { allocated_size(size) } else { 0 };
        is_new
    }

    /// Returns the disk space that the new objects take.
    pub fn new_bytes(&self) -> Result<u64> {
        Ok(self.packs.flush()? + self.contents().room)
    }

    /// Publishes what has gone into packs so far.
    pub(crate) fn publish_packs(&self) -> Result<()> {
        self.lease.store.index.count_growth(self.packs.flush()?)?;
        self.packs.publish()
    }

    /// Publishes the objects. The lease then holds `content`, which must be among them.
    pub fn commit(self, content: Content) -> Result<()> {
        self.commit_all(&[content])
    }

    /// Does the same for any number of contents.
    pub fn commit_all(self, contents: &[Content]) -> Result<()> {
        let store = self.lease.store;
        self.publish_packs()?;
        let Contents { mut staged, mut prefixes, room } = std::mem::take(&mut *self.contents());
        // If nothing is new, whoever published these objects has synced their folders, or is about to.
        if staged.is_empty() {
            prefixes.clear();
        }
        let _span = tracing::debug_span!("commit", objects = staged.len(), bytes = room).entered();
        store.index.count_growth(room)?;
        self.sync(
            staged.len(),
            staged.par_iter().map(|(_, number)| self.staging.join(staged_name(*number))),
        )?;
        // A tree goes last, so that even after a crash a tree in the store has all its files.
        let last: Vec<_> =
            contents.iter().filter_map(|content| staged.remove_entry(&content.digest())).collect();
        // Renaming in the order of creation is quicker, since such files have their inodes in the same blocks.
        let mut staged: Vec<_> = staged.into_iter().collect();
        staged.sort_unstable_by_key(|(_, number)| *number);
        for (digest, number) in staged.into_iter().chain(last) {
            let from = staged_name(number);
            let to = object_name(digest);
            match rustix::fs::renameat_with(&self.directory, from, &store.objects, to, RenameFlags::NOREPLACE)
            {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(error) => return Err(with_path(&store.object_path(digest))(error).into()),
            }
        }
        self.sync(prefixes.len(), prefixes.par_iter().map(|prefix| store.object_folder(*prefix)))?;
        contents.iter().try_for_each(|content| self.lease.require(*content))
    }

    fn sync(&self, count: usize, paths: impl ParallelIterator<Item = PathBuf>) -> io::Result<()> {
        if count > SYNCED_SINGLY {
            return rustix::fs::syncfs(&self.directory).map_err(with_path(&self.staging));
        }
        paths.try_for_each(|path| fs::File::open(path)?.sync_all())
    }
}

/// Names a staged file. ext4 searches a folder's block name by name, and long names leave few in each block.
fn staged_name(number: u32) -> String {
    format!("{number:032}")
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        // Deleting even an empty folder may wait for the disk, so the next batch gets it.
        if std::fs::read_dir(&self.staging).is_ok_and(|mut left| left.next().is_none()) {
            self.lease
                .idle
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .push(std::mem::take(&mut self.staging));
        } else {
            remove_all(&self.staging).ok();
        }
    }
}
