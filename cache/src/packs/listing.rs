//! All that the packs hold, for counting, checking and collecting.

use std::collections::{HashMap, HashSet};
use std::io;

use fs_err as fs;
use rayon::prelude::*;
use repro_model::Digest;

use super::read::is_damage;
use super::{COLUMNS, Chunk, PackId, PackedObject, Packs, ROW_BYTES, layout_in};
use crate::chunking::Layout;
use crate::place::advance;
use crate::{Meter, Result};

pub struct Listing {
    /// The length of each pack's file.
    pub(super) files: HashMap<PackId, u64>,
    /// The chunks whose packs are there, in the order of the disk.
    pub(super) chunks: Vec<Chunk>,
    /// The large objects that have all their chunks.
    layouts: HashMap<Digest, Layout>,
    /// The digests of the rows that no longer count.
    pub(super) stale: Vec<Digest>,
}

impl Packs<'_> {
    pub fn list(self) -> Result<Listing> {
        // Layouts are read before chunks, and chunks before files, since a writer adds them in the opposite order.
        let layouts = self
            .index
            .rows("SELECT * FROM layouts", [], |row| Ok((Digest(row.get(0)?), layout_in(row, 1)?)))?;
        let mut chunks = self.index.rows(&format!("SELECT {COLUMNS} FROM chunks"), [], Chunk::of_row)?;
        let mut files = HashMap::new();
        for entry in fs::read_dir(self.folder)? {
            let entry = entry?;
            if let Ok(number) = i64::from_str_radix(&entry.file_name().to_string_lossy(), 16) {
                files.insert(PackId(number), entry.metadata()?.len());
            }
        }
        let is_gone =
            |chunk: &mut Chunk| files.get(&chunk.block.pack).is_none_or(|end| *end < chunk.block.end());
        let mut stale: Vec<Digest> = chunks.extract_if(.., is_gone).map(|chunk| chunk.digest).collect();
        chunks.sort_unstable_by_key(|chunk| chunk.digest);
        let has = |digest: Digest| chunks.binary_search_by_key(&digest, |chunk| chunk.digest).is_ok();
        let mut layouts = HashMap::from_iter(layouts);
        let broken =
            layouts.extract_if(|_, layout: &mut Layout| !layout.iter().all(|(digest, _)| has(*digest)));
        stale.extend(broken.map(|(digest, _)| digest));
        chunks.sort_unstable_by_key(|chunk| (chunk.block, chunk.start, chunk.size));
        Ok(Listing { files, chunks, layouts, stale })
    }

    /// Hashes all chunks and large objects, and returns the digests of those that are damaged.
    pub fn damaged(self, listing: &Listing, meter: &dyn Meter) -> Result<Vec<Digest>> {
        let mut damaged = self.damaged_chunks(&listing.chunks, meter)?;
        let check = |(digest, layout): (&Digest, &Layout)| {
            advance(meter, 0)?;
            Ok((!self.gives(layout, *digest)?).then_some(*digest))
        };
        damaged.extend(
            listing
                .layouts
                .par_iter()
                .map(check)
                .filter_map(Result::transpose)
                .collect::<Result<Vec<_>>>()?,
        );
        Ok(damaged)
    }

    /// Whether these chunks can be read, and together have this digest.
    pub fn gives(self, layout: &Layout, digest: Digest) -> io::Result<bool> {
        match Digest::of_reader(PackedObject::of_layout(self, layout.clone())) {
            Err(cause) if is_damage(&cause) => Ok(false),
            read => Ok(read?.0 == digest),
        }
    }

    /// The chunks must be in the order of the disk.
    fn damaged_chunks(self, chunks: &[Chunk], meter: &dyn Meter) -> Result<Vec<Digest>> {
        let check = |chunks: &[Chunk]| {
            advance(meter, chunks[0].block.length as usize)?;
            let block = match self.decompressed(chunks[0].block) {
                Err(cause) if !is_damage(&cause) => return Err(cause.into()),
                block => block,
            };
            let is_sound = |chunk: &Chunk| {
                let bytes = block.as_ref().ok().and_then(|block| chunk.within(block).ok());
                bytes.is_some_and(|bytes| Digest::of(bytes) == chunk.digest)
            };
            Ok(Vec::from_iter(chunks.iter().filter(|chunk| !is_sound(chunk)).map(|chunk| chunk.digest)))
        };
        let blocks = chunks.par_chunk_by(|one, other| one.block == other.block);
        Ok(blocks.map(check).collect::<Result<Vec<_>>>()?.concat())
    }

    /// Forgets a damaged object, and whatever else is damaged in the packs that it lies in. A fault of the disk seldom
    /// hits only one chunk. The caller must keep collection away.
    pub fn discard_damage_around(self, object: Digest) -> Result<()> {
        let listing = self.list()?;
        let own: HashSet<Digest> = listing.with_parts(object).collect();
        let of_object = listing.chunks.iter().filter(|chunk| own.contains(&chunk.digest));
        let packs: HashSet<PackId> = of_object.map(|chunk| chunk.block.pack).collect();
        let near =
            Vec::from_iter(listing.chunks.iter().copied().filter(|chunk| packs.contains(&chunk.block.pack)));
        let mut damaged = self.damaged_chunks(&near, &())?;
        damaged.push(object);
        self.forget(damaged)
    }

    /// Deletes the rows of these chunks and layouts. A collection then frees their bytes.
    pub fn forget(self, mut digests: Vec<Digest>) -> Result<()> {
        if digests.is_empty() {
            return Ok(());
        }
        digests.sort_unstable();
        self.index.durably(|index| {
            let mut of_chunks = index.prepare("DELETE FROM chunks WHERE digest = ?")?;
            let mut of_layouts = index.prepare("DELETE FROM layouts WHERE digest = ?")?;
            digests.iter().try_for_each(|digest| {
                of_layouts.execute([digest.0]).and(of_chunks.execute([digest.0])).map(drop)
            })
        })
    }
}

impl Listing {
    /// Returns the disk space that each chunk and each layout takes.
    pub fn sizes(&self) -> impl Iterator<Item = (Digest, u64)> {
        let of_chunks = self.chunks.iter().map(|chunk| (chunk.digest, chunk.share() + ROW_BYTES));
        of_chunks.chain(self.layouts.keys().map(|digest| (*digest, ROW_BYTES)))
    }

    /// Returns the bytes of the packs that no row leads to.
    pub fn waste(&self) -> u64 {
        self.files.values().sum::<u64>().saturating_sub(self.chunks.iter().map(|chunk| chunk.share()).sum())
    }

    /// Returns an object's digest, and those of its chunks if it has several.
    pub fn with_parts(&self, object: Digest) -> impl Iterator<Item = Digest> {
        let parts = self.layouts.get(&object).into_iter().flatten();
        parts.map(|(digest, _)| *digest).chain([object])
    }
}
