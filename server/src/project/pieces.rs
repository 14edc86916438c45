//! Indexes where each chunk lies, and which chunks make up an object.

use repro_model::Digest;

use super::Project;
use crate::facts::{Id, Packed};
use crate::{Result, locked};

pub const SCHEMA: &str = "
    CREATE TABLE pieces (digest BLOB, pack BLOB, offset INTEGER, length INTEGER, size INTEGER, PRIMARY KEY (digest, pack))
        WITHOUT ROWID;
    CREATE INDEX pieces_by_pack ON pieces (pack);
    CREATE TABLE recipes (digest BLOB, pack BLOB PRIMARY KEY, chunks BLOB);
    CREATE INDEX recipes_by_digest ON recipes (digest);";

/// How many chunks are looked up under one lock. A lock for each would be slow, and one for a large object would hold up others.
const CHUNKS_PER_TURN: usize = 256;

/// Says where one copy of a chunk lies.
#[derive(Clone, Copy)]
pub struct Piece {
    pub pack: Id,
    pub offset: u64,
    pub frame: Packed,
}

/// Lists an object's chunks. An object that is a single chunk has no recipe.
pub struct Located {
    pub recipe: Option<Id>,
    pub pieces: Vec<Piece>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// A new root is about to rely on the content, so condemned packs do not count.
    ToKeep,
    /// The content is only read, so a condemned pack will do.
    ToRead,
}

impl Located {
    pub fn size(&self) -> u64 {
        self.pieces.iter().map(|piece| u64::from(piece.frame.size)).sum()
    }
}

impl Project {
    pub(super) fn add_frames(&self, pack: Id, frames: &[Packed]) -> Result<()> {
        let mut pieces = locked(&self.pieces);
        let rows = pieces.transaction()?;
        let mut offset = 0;
        for Packed { digest, size, length } in frames {
            let mut insert = rows.prepare_cached("INSERT OR IGNORE INTO pieces VALUES (?, ?, ?, ?, ?)")?;
            insert.execute((digest.0, pack.0, offset, length, size))?;
            offset += length;
        }
        Ok(rows.commit()?)
    }

    pub(super) fn add_recipe(&self, id: Id, digest: Digest, chunks: &[Digest]) -> Result<()> {
        let row = (digest.0, id.0, chunks.iter().flat_map(|chunk| chunk.0).collect::<Vec<u8>>());
        locked(&self.pieces).execute("INSERT OR IGNORE INTO recipes VALUES (?, ?, ?)", row)?;
        Ok(())
    }

    pub(super) fn remove_pieces(&self, pack: Id) -> Result<()> {
        let pieces = locked(&self.pieces);
        pieces.execute("DELETE FROM pieces WHERE pack = ?", [pack.0])?;
        pieces.execute("DELETE FROM recipes WHERE pack = ?", [pack.0])?;
        Ok(())
    }

    /// Finds all of these chunks, or none. It prefers the oldest copy that is not condemned, so that the others fall out of use.
    pub(super) fn pieces(
        &self,
        mut chunks: impl Iterator<Item = Digest>,
        need: Need,
    ) -> Result<Option<Vec<Piece>>> {
        let mut pieces = Vec::new();
        loop {
            let copies = self.copies(chunks.by_ref().take(CHUNKS_PER_TURN))?;
            if copies.is_empty() {
                return Ok(Some(pieces));
            }
            let state = locked(&self.state);
            for copies in copies {
                let usable = copies.iter().find(|piece| state.is_usable(&piece.pack));
                let Some(piece) = usable.or(copies.last().filter(|_| need == Need::ToRead)) else {
                    return Ok(None);
                };
                pieces.push(*piece);
            }
        }
    }

    /// Lists the copies of each chunk, the oldest first.
    fn copies(&self, chunks: impl Iterator<Item = Digest>) -> Result<Vec<Vec<Piece>>> {
        let index = locked(&self.pieces);
        let mut query =
            index.prepare_cached("SELECT pack, offset, length, size FROM pieces WHERE digest = ?")?;
        let copies_of = |digest: Digest| {
            let read = |row: &rusqlite::Row| {
                let frame = Packed { digest, length: row.get(2)?, size: row.get(3)? };
                Ok(Piece { pack: Id(row.get(0)?), offset: row.get::<_, u32>(1)?.into(), frame })
            };
            query.query_map([digest.0], read)?.collect()
        };
        Ok(chunks.map(copies_of).collect::<rusqlite::Result<_>>()?)
    }

    pub(super) fn locate(&self, digest: Digest, need: Need) -> Result<Option<Located>> {
        if let Some(pieces) = self.pieces(std::iter::once(digest), need)? {
            return Ok(Some(Located { recipe: None, pieces }));
        }
        let query = "SELECT pack, chunks FROM recipes WHERE digest = ?";
        let read = |row: &rusqlite::Row| Ok((Id(row.get(0)?), row.get(1)?));
        let recipes: Vec<(Id, Vec<u8>)> = locked(&self.pieces)
            .prepare_cached(query)?
            .query_map([digest.0], read)?
            .collect::<Result<_, _>>()?;
        for (recipe, chunks) in recipes {
            if (need == Need::ToRead || locked(&self.state).is_usable(&recipe))
                && let Some(pieces) = self.pieces(chunks.as_chunks().0.iter().copied().map(Digest), need)?
            {
                return Ok(Some(Located { recipe: Some(recipe), pieces }));
            }
        }
        Ok(None)
    }
}
