//! Compressed storage for the objects that no sandbox mounts.
//!
//! A pack is a file of blocks. A block is one zstd frame of at most 1 MiB of [chunks](crate::chunking), so small files
//! are compressed together, as in an archive. A small object is one chunk, and a large one has a layout. The index
//! says where each chunk lies, and has the layouts.
//!
//! A pack never changes, and its name is never used again. It is on the disk before a row names it. A row counts only
//! while its pack is there, so deleting the file deletes its chunks at once, even on a full disk.

mod listing;
mod prune;
mod read;
mod write;

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::LazyLock;

use repro_model::Digest;
use rusqlite::{Connection, OptionalExtension, Row};

pub use self::listing::Listing;
pub use self::read::PackedObject;
pub use self::write::PackWriter;
use crate::Result;
use crate::chunking::{Layout, size_of};
use crate::index::Index;

pub const FOLDER: &str = "packs";
/// About what a chunk's row takes in the index.
const ROW_BYTES: u64 = 64;
/// The columns that [`Chunk::of_row`] reads.
const COLUMNS: &str = "digest, size, start, pack, offset, length, block_size";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct PackId(i64);

impl PackId {
    fn file_name(self) -> String {
        format!("{:016x}", self.0)
    }
}

/// Says where a block lies. Blocks sort in the order of the disk.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Block {
    pack: PackId,
    offset: u32,
    /// The length in the pack, and the size once it is decompressed.
    length: u32,
    size: u32,
}

impl Block {
    fn end(self) -> u64 {
        u64::from(self.offset) + u64::from(self.length)
    }
}

/// Says where a chunk lies.
#[derive(Debug, Clone, Copy)]
struct Chunk {
    digest: Digest,
    size: u32,
    /// The chunk's position in the decompressed block.
    start: u32,
    block: Block,
}

impl Chunk {
    fn of_row(row: &Row) -> rusqlite::Result<Self> {
        let block =
            Block { pack: PackId(row.get(3)?), offset: row.get(4)?, length: row.get(5)?, size: row.get(6)? };
        Ok(Self { digest: Digest(row.get(0)?), size: row.get(1)?, start: row.get(2)?, block })
    }

    fn find(index: &Connection, digest: Digest) -> rusqlite::Result<Option<Self>> {
        static QUERY: LazyLock<String> =
            LazyLock::new(|| format!("SELECT {COLUMNS} FROM chunks WHERE digest = ?"));
        index.prepare_cached(&QUERY)?.query_row([digest.0], Self::of_row).optional()
    }

    /// Returns the chunk's share of its block's length.
    fn share(self) -> u64 {
        (u64::from(self.block.length) * u64::from(self.size)).div_ceil(self.block.size.max(1).into())
    }

    fn within(self, block: &[u8]) -> io::Result<&[u8]> {
        let chunk = block.get(self.start as usize..).and_then(|rest| rest.get(..self.size as usize));
        chunk.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "a chunk lies outside its block"))
    }
}

fn layout_in(row: &Row, column: usize) -> rusqlite::Result<Layout> {
    postcard::from_bytes(row.get_ref(column)?.as_blob()?).map_err(|cause| {
        rusqlite::Error::FromSqlConversionFailure(column, rusqlite::types::Type::Blob, cause.into())
    })
}

fn find_layout(index: &Connection, digest: Digest) -> rusqlite::Result<Option<Layout>> {
    let mut query = index.prepare_cached("SELECT chunks FROM layouts WHERE digest = ?")?;
    query.query_row([digest.0], |row| layout_in(row, 0)).optional()
}

/// A store's packs.
#[derive(Clone, Copy)]
pub struct Packs<'s> {
    pub folder: &'s std::path::Path,
    pub index: &'s Index,
}

impl<'s> Packs<'s> {
    fn path_of(self, pack: PackId) -> PathBuf {
        self.folder.join(pack.file_name())
    }

    /// Finds a chunk whose pack is there.
    fn chunk(self, digest: Digest) -> Result<Option<Chunk>> {
        let found = Chunk::find(&self.index.connection(), digest)?;
        Ok(found.filter(|chunk| self.length_of(chunk.block.pack) >= chunk.block.end()))
    }

    /// Returns the length of a pack's file, which is 0 if there is none.
    fn length_of(self, pack: PackId) -> u64 {
        self.path_of(pack).metadata().map_or(0, |file| file.len())
    }

    /// Removes from the list each object that is one chunk of a pack. For many, that is quicker than asking for each.
    pub fn strike_out(self, objects: &mut Vec<(Digest, u64)>) -> Result<()> {
        objects.sort_unstable();
        let mut connection = self.index.connection();
        let index = connection.transaction()?;
        let mut lengths = HashMap::new();
        let mut is_there = |block: Block| {
            *lengths.entry(block.pack).or_insert_with(|| self.length_of(block.pack)) >= block.end()
        };
        objects.retain(|(digest, _)| {
            !Chunk::find(&index, *digest).ok().flatten().is_some_and(|chunk| is_there(chunk.block))
        });
        Ok(())
    }

    pub fn has_chunk(self, digest: Digest) -> Result<bool> {
        Ok(self.chunk(digest)?.is_some())
    }

    pub fn size_of_chunk(self, digest: Digest) -> Result<Option<u64>> {
        Ok(self.chunk(digest)?.map(|chunk| chunk.size.into()))
    }

    /// Returns an object's size, if the packs have all of it.
    pub fn size_of(self, digest: Digest) -> Result<Option<u64>> {
        if let Some(size) = self.size_of_chunk(digest)? {
            return Ok(Some(size));
        }
        let Some(layout) = find_layout(&self.index.connection(), digest)? else { return Ok(None) };
        for (chunk, _) in &layout {
            if !self.has_chunk(*chunk)? {
                return Ok(None);
            }
        }
        Ok(Some(size_of(&layout)))
    }

    pub fn open(self, digest: Digest) -> Result<Option<PackedObject<'s>>> {
        let index = self.index.connection();
        Ok(match Chunk::find(&index, digest)? {
            Some(chunk) => Some(PackedObject::of_chunk(self, chunk)),
            None => find_layout(&index, digest)?.map(|layout| PackedObject::of_layout(self, layout)),
        })
    }

    /// Sorts work so that objects which share a block follow each other, and each block is decompressed once. Work on
    /// any other object comes first, in its old order.
    pub fn sort_by_block<T>(self, work: &mut [T], object: impl Fn(&T) -> Option<Digest>) -> Result<()> {
        let mut connection = self.index.connection();
        // One transaction spares each lookup its own lock on the index.
        let index = connection.transaction()?;
        let block_of = |item: &T| Some(Chunk::find(&index, object(item)?).ok()??.block);
        work.sort_by_cached_key(block_of);
        Ok(())
    }
}
