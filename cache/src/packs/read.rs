//! Reads objects from their blocks.

use std::cell::RefCell;
use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::sync::Arc;

use fs_err::File;
use fs_err::os::unix::fs::FileExt;
use repro_model::Digest;

use super::{Block, Chunk, Packs};
use crate::Error;
use crate::chunking::{Layout, MAX_CHUNK_BYTES};

/// How many decompressed blocks a thread keeps. Work on a pool comes sorted by block. Any other thread reads in the order
/// of a tree, whose files may lie in the packs of many saves.
const RECENT_BLOCKS_IN_POOL: usize = 2;
const RECENT_BLOCKS: usize = 32;

thread_local! {
    /// The blocks that this thread has read last, the newest at the end.
    static RECENT: RefCell<Vec<(Block, Arc<Vec<u8>>)>> = const { RefCell::new(Vec::new()) };
}

fn invalid(cause: io::Error) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}

/// Whether a failure to read a block lies with the pack, and not with this process, as a lack of descriptors does.
pub(super) fn is_damage(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::NotFound)
}

impl Packs<'_> {
    pub(super) fn compressed(self, block: Block) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; block.length as usize];
        File::open(self.path_of(block.pack))?
            .read_exact_at(&mut bytes, block.offset.into())
            .map_err(invalid)?;
        Ok(bytes)
    }

    pub(super) fn decompressed(self, block: Block) -> io::Result<Vec<u8>> {
        zstd::bulk::decompress(&self.compressed(block)?, MAX_CHUNK_BYTES.min(block.size as usize))
            .map_err(invalid)
    }

    fn recent_or_decompressed(self, block: Block) -> io::Result<Arc<Vec<u8>>> {
        RECENT.with_borrow_mut(|recent| {
            let bytes = match recent.iter().position(|(known, _)| *known == block) {
                Some(position) => recent.remove(position).1,
                None => self.decompressed(block)?.into(),
            };
            let limit = rayon::current_thread_index().map_or(RECENT_BLOCKS, |_| RECENT_BLOCKS_IN_POOL);
            recent.drain(..recent.len().saturating_sub(limit - 1));
            recent.push((block, bytes.clone()));
            Ok(bytes)
        })
    }

    /// Returns a chunk with its block. `known` says where it lay a moment ago.
    fn load(self, digest: Digest, known: Option<Chunk>) -> io::Result<(Chunk, Arc<Vec<u8>>)> {
        let find = || match Chunk::find(&self.index.connection(), digest) {
            Ok(found) => {
                found.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, Error::Missing(digest)))
            }
            Err(cause) => Err(io::Error::other(Error::Index(cause))),
        };
        let mut chunk = known.map_or_else(find, Ok)?;
        loop {
            match self.recent_or_decompressed(chunk.block) {
                Ok(block) => return Ok((chunk, block)),
                Err(cause) if !is_damage(&cause) => return Err(cause),
                // A collection may just have moved the chunk to another pack.
                Err(cause) => match find()? {
                    moved if moved.block != chunk.block => chunk = moved,
                    _ => {
                        let message = format!("{}: {cause}", Error::Damaged(digest));
                        return Err(io::Error::new(io::ErrorKind::InvalidData, message));
                    }
                },
            }
        }
    }
}

/// An object that is read from packs, one chunk at a time.
pub struct PackedObject<'s> {
    packs: Packs<'s>,
    /// Each chunk, with the position in the object at which it ends.
    ends: Vec<(Digest, u64)>,
    /// Where the only chunk of a small object lies.
    only: Option<Chunk>,
    /// The number of the chunk that was read last, where it lies, and its block.
    loaded: Option<(usize, Chunk, Arc<Vec<u8>>)>,
    position: u64,
}

impl<'s> PackedObject<'s> {
    pub(super) fn of_chunk(packs: Packs<'s>, chunk: Chunk) -> Self {
        Self { only: Some(chunk), ..Self::of_layout(packs, vec![(chunk.digest, chunk.size)]) }
    }

    pub fn of_layout(packs: Packs<'s>, layout: Layout) -> Self {
        let mut end = 0;
        let with_end = |(digest, size)| {
            end += u64::from(size);
            (digest, end)
        };
        Self {
            packs,
            ends: layout.into_iter().map(with_end).collect(),
            only: None,
            loaded: None,
            position: 0,
        }
    }

    pub fn size(&self) -> u64 {
        self.ends.last().map_or(0, |(_, end)| *end)
    }
}

impl BufRead for PackedObject<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let number = self.ends.partition_point(|(_, end)| *end <= self.position);
        let Some(&(digest, end)) = self.ends.get(number) else { return Ok(&[]) };
        self.loaded.take_if(|(loaded, ..)| *loaded != number);
        let (_, chunk, block) = match &mut self.loaded {
            Some(loaded) => loaded,
            none => {
                let (chunk, block) = self.packs.load(digest, self.only)?;
                none.insert((number, chunk, block))
            }
        };
        let bytes = chunk.within(block)?;
        let start = bytes.len().checked_sub((end - self.position) as usize);
        Ok(&bytes[start.ok_or_else(|| io::Error::other(Error::Damaged(digest)))?..])
    }

    fn consume(&mut self, count: usize) {
        self.position += count as u64;
    }
}

impl Read for PackedObject<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

impl Seek for PackedObject<'_> {
    fn seek(&mut self, target: SeekFrom) -> io::Result<u64> {
        let position = match target {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(distance) => self.size().checked_add_signed(distance),
            SeekFrom::Current(distance) => self.position.checked_add_signed(distance),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
