//! Gathers chunks into blocks and blocks into packs, and publishes them.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use fs_err::os::unix::fs::FileExt;
use fs_err::{self as fs, File};
use rayon::prelude::*;
use repro_model::Digest;

use super::{Block, COLUMNS, PackId, Packs, ROW_BYTES};
use crate::Result;
use crate::chunking::{Layout, MAX_CHUNK_BYTES};

/// A pack ends once it is this long. Collection copies a whole pack to free a part of it.
const PACK_BYTES: u32 = 32 << 20;
/// Beside level 3, which `actions/cache` uses, this is a tenth quicker and a twentieth larger.
const LEVEL: i32 = 2;
/// Each thread fills a block of its own, so that neighbouring files stay together. More threads than this share.
const OPEN_BLOCKS: usize = 64;

/// Writes packs into a folder of a lease. The store has none of their chunks until [`PackWriter::publish`].
pub struct PackWriter<'s> {
    packs: Packs<'s>,
    staging: PathBuf,
    open: [Mutex<OpenBlock>; OPEN_BLOCKS],
    /// The chunks that were taken so far. Those of an open block have no slot yet.
    ///
    /// A batch may have millions. A tree grows without doubling, and gives them in the order of the index's pages.
    chunks: Mutex<BTreeMap<Digest, Option<Slot>>>,
    written: Mutex<Written>,
    idle: Mutex<Vec<Encoder>>,
}

/// Says where a chunk lies in a block, which is given by its position in [`Written::blocks`].
#[derive(Clone, Copy)]
struct Slot {
    block: u32,
    start: u32,
    size: u32,
}

/// Compresses blocks. It is used again, because touching its memory for the first time is slow.
struct Encoder {
    compressor: zstd::bulk::Compressor<'static>,
    frame: Vec<u8>,
}

impl Encoder {
    fn new() -> io::Result<Self> {
        let mut compressor = zstd::bulk::Compressor::new(LEVEL)?;
        compressor.include_checksum(true)?;
        Ok(Self { compressor, frame: Vec::with_capacity(zstd::zstd_safe::compress_bound(MAX_CHUNK_BYTES)) })
    }

    fn encode(&mut self, block: &[u8]) -> io::Result<&[u8]> {
        self.frame.clear();
        self.compressor.compress_to_buffer(block, &mut self.frame)?;
        Ok(&self.frame)
    }
}

#[derive(Default)]
struct OpenBlock {
    bytes: Vec<u8>,
    chunks: Layout,
}

#[derive(Default)]
struct Written {
    /// The pack that is being written, and its length so far.
    current: Option<(PackId, File, u32)>,
    packs: Vec<PackId>,
    bytes: u64,
    blocks: Vec<Block>,
    layouts: HashMap<Digest, Layout>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<'s> PackWriter<'s> {
    pub fn new(packs: Packs<'s>, staging: PathBuf) -> Self {
        let open = std::array::from_fn(|_| Mutex::default());
        Self {
            packs,
            staging,
            open,
            chunks: Mutex::default(),
            written: Mutex::default(),
            idle: Mutex::default(),
        }
    }

    pub fn add(&self, digest: Digest, chunk: &[u8]) -> io::Result<()> {
        let mut open = locked(&self.open[rayon::current_thread_index().unwrap_or(0) % OPEN_BLOCKS]);
        // The block is written before the chunk is taken, so that after a failure no chunk counts as there.
        if open.bytes.len() + chunk.len() > MAX_CHUNK_BYTES {
            self.seal(&mut open)?;
        }
        if self.take(digest) {
            open.bytes.extend_from_slice(chunk);
            open.chunks.push((digest, chunk.len() as u32));
        }
        Ok(())
    }

    /// Returns false if the chunk was taken before.
    fn take(&self, digest: Digest) -> bool {
        let mut chunks = locked(&self.chunks);
        let Entry::Vacant(entry) = chunks.entry(digest) else { return false };
        entry.insert(None);
        true
    }

    /// Adds a zstd frame that holds exactly these chunks.
    pub fn add_block(&self, frame: &[u8], chunks: &[(Digest, u32)]) -> io::Result<()> {
        let mut written = locked(&self.written);
        let written = &mut *written;
        let (pack, file, length) = match &mut written.current {
            Some(current) => current,
            none => {
                let pack = PackId(fastrand::i64(0..));
                let file = File::create_new(self.staging.join(pack.file_name()))?;
                written.packs.push(pack);
                none.insert((pack, file, 0))
            }
        };
        file.write_all_at(frame, (*length).into())?;
        let size = chunks.iter().map(|(_, size)| size).sum();
        let block = Block { pack: *pack, offset: *length, length: frame.len() as u32, size };
        *length += block.length;
        written.bytes += u64::from(block.length);
        let mut start = 0;
        locked(&self.chunks).extend(chunks.iter().map(|&(digest, size)| {
            let slot = Slot { block: written.blocks.len() as u32, start, size };
            start += size;
            (digest, Some(slot))
        }));
        written.blocks.push(block);
        if let Some((_, file, _)) = written.current.take_if(|(.., length)| *length >= PACK_BYTES) {
            // This starts writing the pack to the disk, so that the last sync has little to wait for.
            rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).ok();
        }
        Ok(())
    }

    /// Notes that an object consists of these chunks.
    pub fn add_layout(&self, digest: Digest, layout: Layout) {
        locked(&self.written).layouts.insert(digest, layout);
    }

    fn seal(&self, open: &mut OpenBlock) -> io::Result<()> {
        if !open.chunks.is_empty() {
            let idle = locked(&self.idle).pop();
            let mut encoder = idle.map_or_else(Encoder::new, Ok)?;
            self.add_block(encoder.encode(&open.bytes)?, &open.chunks)?;
            locked(&self.idle).push(encoder);
            open.bytes.clear();
            open.chunks.clear();
        }
        Ok(())
    }

    /// Writes the blocks that are still open, and returns the disk space that the packs and their rows take.
    pub fn flush(&self) -> io::Result<u64> {
        match &self.open.iter().filter(|open| !locked(open).chunks.is_empty()).collect::<Vec<_>>()[..] {
            // A small batch does not start the threads.
            [only] => self.seal(&mut locked(only))?,
            [] => {}
            several => several.par_iter().try_for_each(|open| self.seal(&mut locked(open)))?,
        }
        let written = locked(&self.written);
        Ok(written.bytes + ROW_BYTES * (locked(&self.chunks).len() + written.layouts.len()) as u64)
    }

    /// Moves the packs into the store, and returns once they and their rows are on the disk.
    pub fn publish(&self) -> Result<()> {
        self.flush()?;
        let Written { packs, blocks, layouts, .. } = std::mem::take(&mut *locked(&self.written));
        let chunks = std::mem::take(&mut *locked(&self.chunks));
        if chunks.is_empty() && layouts.is_empty() {
            return Ok(());
        }
        let _span =
            tracing::debug_span!("publish_packs", packs = packs.len(), chunks = chunks.len()).entered();
        for &pack in &packs {
            let staged = self.staging.join(pack.file_name());
            File::open(&staged)?.sync_all()?;
            fs::rename(staged, self.packs.path_of(pack))?;
        }
        File::open(self.packs.folder)?.sync_all()?;
        let indexed = self.packs.index.durably(|index| {
            let mut insert = index.prepare(&format!(
                "INSERT OR REPLACE INTO chunks ({COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?)"
            ))?;
            for (digest, slot) in chunks {
                let Slot { block, start, size } = slot.expect("no block is open after a flush");
                let block = blocks[block as usize];
                insert.execute((
                    digest.0,
                    size,
                    start,
                    block.pack.0,
                    block.offset,
                    block.length,
                    block.size,
                ))?;
            }
            for (digest, layout) in layouts {
                let bytes = postcard::to_stdvec(&layout).expect("a list of numbers has an encoding");
                index.execute("INSERT OR REPLACE INTO layouts VALUES (?, ?)", (digest.0, bytes))?;
            }
            Ok(())
        });
        if indexed.as_ref().is_err_and(crate::Error::is_disk_full) {
            packs.into_iter().try_for_each(|pack| fs::remove_file(self.packs.path_of(pack)))?;
        }
        indexed
    }
}
