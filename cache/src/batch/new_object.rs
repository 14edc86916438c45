//! Writes one object of a batch, piece by piece.

use std::fs::File;
use std::io::{self, Write};

use repro_model::{Digest, Hasher};
use rustix::fs::{AtFlags, Mode, OFlags};

use super::{Batch, staged_name};
use crate::chunking::{Layout, MAX_CHUNK_BYTES, settled_chunks};
use crate::error::with_path;
use crate::{Result, Tree, sparse};

/// The digest, size and CRC-32 of content that was added to a batch.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Added {
    pub digest: Digest,
    pub size: u64,
    pub crc: u32,
}

#[derive(Default)]
pub struct Sums {
    hasher: Hasher,
    crc: crc32fast::Hasher,
    size: u64,
}

impl Sums {
    pub fn update(&mut self, piece: &[u8]) {
        self.hasher.update(piece);
        self.crc.update(piece);
        self.size += piece.len() as u64;
    }

    pub fn finish(self) -> Added {
        Added { digest: self.hasher.finish(), size: self.size, crc: self.crc.finalize() }
    }
}

/// An object that is being written. It joins its batch only when it is finished, but if it is large and bound for a
/// pack, its first chunks do so before.
pub struct NewObject<'b, 'a> {
    batch: &'b Batch<'a>,
    number: u32,
    sums: Sums,
    /// The file of a loose object, once something has been written.
    file: Option<File>,
    /// What has not been cut yet of an object that goes into a pack, and the chunks before that.
    pending: Vec<u8>,
    layout: Layout,
    is_packed: bool,
}

impl<'b, 'a> NewObject<'b, 'a> {
    pub(super) fn new(batch: &'b Batch<'a>, number: u32) -> Self {
        Self {
            batch,
            number,
            sums: Sums::default(),
            file: None,
            pending: Vec::new(),
            layout: Layout::new(),
            is_packed: false,
        }
    }

    pub fn finish(self) -> Result<Added> {
        self.finish_with(&[])
    }

    /// The last piece is written only if the content is new, so a small, known file costs no write.
    pub(super) fn finish_with(mut self, last: &[u8]) -> Result<Added> {
        self.choose_form(last);
        let offset = self.sums.size;
        self.sums.update(last);
        let added = std::mem::take(&mut self.sums).finish();
        if !self.is_packed {
            self.finish_loose(added.digest, offset, last)?;
        } else if !self.batch.reuses(added.digest, added.size) {
            self.finish_packed(added, last)?;
        }
        Ok(added)
    }

    /// A tree stays loose in any batch, since the order in which files appear and go is what says that it is whole.
    fn choose_form(&mut self, piece: &[u8]) {
        if self.sums.size == 0 {
            self.is_packed = self.batch.is_packing && !Tree::has_header(piece);
        }
    }

    pub(super) fn finish_loose(&mut self, digest: Digest, offset: u64, last: &[u8]) -> io::Result<()> {
        if self.batch.claim(digest, offset + last.len() as u64, self.number) {
            self.write_at(offset, last)?;
            // Dropping an object that still has its file deletes that file.
            self.file = None;
        }
        Ok(())
    }

    fn finish_packed(&mut self, Added { digest, size, .. }: Added, last: &[u8]) -> io::Result<()> {
        if size == last.len() as u64 {
            return self.batch.packs.add(digest, last);
        }
        self.pending.extend_from_slice(last);
        if size <= MAX_CHUNK_BYTES as u64 {
            return self.batch.packs.add(digest, &self.pending);
        }
        self.cut(true)?;
        self.batch.packs.add_layout(digest, std::mem::take(&mut self.layout));
        Ok(())
    }

    fn cut(&mut self, is_end: bool) -> io::Result<()> {
        let mut done = 0;
        for chunk in settled_chunks(&self.pending, is_end) {
            let digest = Digest::of(chunk);
            if !self.batch.lease.store.packs().has_chunk(digest).map_err(io::Error::other)? {
                self.batch.packs.add(digest, chunk)?;
            }
            self.layout.push((digest, chunk.len() as u32));
            done += chunk.len();
        }
        self.pending.drain(..done);
        Ok(())
    }

    fn write_at(&mut self, offset: u64, piece: &[u8]) -> io::Result<()> {
        let Batch { directory, staging, .. } = self.batch;
        let file = match &mut self.file {
            Some(file) => file,
            none => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let made = rustix::fs::openat(directory, staged_name(self.number), flags, Mode::from(0o644));
                none.insert(made.map_err(with_path(staging))?.into())
            }
        };
        sparse::append(file, offset, piece).map_err(with_path(staging))
    }
}

impl Write for NewObject<'_, '_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.choose_form(bytes);
        if self.is_packed {
            self.pending.extend_from_slice(bytes);
            // Each cut moves the rest to the front, so it waits until there is more to cut than to move.
            if self.pending.len() >= 2 * MAX_CHUNK_BYTES {
                self.cut(false)?;
            }
        } else {
            self.write_at(self.sums.size, bytes)?;
        }
        self.sums.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for NewObject<'_, '_> {
    fn drop(&mut self) {
        if self.file.is_some() {
            rustix::fs::unlinkat(&self.batch.directory, staged_name(self.number), AtFlags::empty()).ok();
        }
    }
}
