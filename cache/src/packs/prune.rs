//! Frees the room of chunks that nothing needs. The caller must keep all writers out.

use std::collections::HashSet;
use std::path::Path;

use fs_err as fs;
use repro_model::Digest;

use super::{Block, Chunk, Listing, PackId, PackWriter, Packs, ROW_BYTES};
use crate::{Error, Result};

impl Packs<'_> {
    /// Deletes the chunks and layouts that `is_dead` names. A pack with some left is written again in `staging`, unless
    /// less than `tolerance` percent of it are dead. Returns by how much the packs are then larger than the
    /// listing's sizes for what is left.
    pub fn prune(
        self,
        listing: Listing,
        is_dead: impl Fn(Digest) -> bool,
        tolerance: u64,
        staging: &Path,
    ) -> Result<i64> {
        let mut dead: Vec<Digest> =
            listing.sizes().map(|(digest, _)| digest).filter(|digest| is_dead(*digest)).collect();
        let Listing { files, mut chunks, stale, .. } = listing;
        dead.extend(stale);
        chunks.retain(|chunk| !is_dead(chunk.digest));
        // Whole packs go first, which makes room for the rest on a full disk.
        let needed: HashSet<PackId> = chunks.iter().map(|chunk| chunk.block.pack).collect();
        for pack in files.keys().filter(|pack| !needed.contains(pack)) {
            fs::remove_file(self.path_of(*pack))?;
        }

        let mut excess = 0;
        let listed = |live: &[Chunk]| live.iter().map(|chunk| chunk.share()).sum::<u64>();
        // The smallest copies come first, and make room for the larger ones.
        let mut packs = Vec::from_iter(chunks.chunk_by(|one, other| one.block.pack == other.block.pack));
        packs.sort_by_cached_key(|live| listed(live));
        for live in packs {
            let pack = live[0].block.pack;
            let listed = listed(live);
            let waste = files[&pack].saturating_sub(listed);
            let whole_blocks = blocks(live).filter(|(block, chunks)| fills(chunks, *block));
            let is_tight =
                whole_blocks.map(|(block, _)| u64::from(block.length)).sum::<u64>() == files[&pack];
            if is_tight || waste * 100 < files[&pack] * tolerance {
                excess += waste.cast_signed();
                continue;
            }
            match self.rewrite(live, staging) {
                Ok(length) => {
                    fs::remove_file(self.path_of(pack))?;
                    excess += length.cast_signed() - listed.cast_signed();
                }
                // Without room for a copy, or with a damaged block, the pack stays as it is.
                Err(Error::Io(_)) => excess += waste.cast_signed(),
                Err(fault) if fault.is_disk_full() => excess += waste.cast_signed(),
                Err(fault) => return Err(fault),
            }
        }
        // A dead row that stays does no harm: its chunk is still there, or its pack is gone.
        match self.forget(dead) {
            Err(fault) if !fault.is_disk_full() => Err(fault),
            _ => Ok(excess),
        }
    }

    /// Moves these chunks to a new pack, and returns its length. Only a block that has lost chunks is compressed again.
    fn rewrite(self, live: &[Chunk], staging: &Path) -> Result<u64> {
        let staging = tempfile::tempdir_in(staging)?;
        let writer = PackWriter::new(self, staging.path().into());
        for (block, chunks) in blocks(live) {
            if fills(chunks, block) {
                let layout = Vec::from_iter(chunks.iter().map(|chunk| (chunk.digest, chunk.size)));
                writer.add_block(&self.compressed(block)?, &layout)?;
            } else {
                let bytes = self.decompressed(block)?;
                chunks.iter().try_for_each(|chunk| writer.add(chunk.digest, chunk.within(&bytes)?))?;
            }
        }
        let length = writer.flush()? - ROW_BYTES * live.len() as u64;
        writer.publish().map(|()| length)
    }
}

/// Groups chunks, which are in the order of the disk, by their blocks.
fn blocks(chunks: &[Chunk]) -> impl Iterator<Item = (Block, &[Chunk])> {
    chunks.chunk_by(|one, other| one.block == other.block).map(|chunks| (chunks[0].block, chunks))
}

fn fills(chunks: &[Chunk], block: Block) -> bool {
    chunks.iter().map(|chunk| chunk.size).sum::<u32>() == block.size
}
