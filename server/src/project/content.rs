//! Takes content in, checks it, and gives it out.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io::{self, Read};
use std::sync::Mutex;

use hyper::body::{Buf, Bytes};
use repro_cache::Tree;
use repro_cache::remote::chunk::{Unpacker, batches, frames};
use repro_cache::remote::wire::{
    Digests, Layout, MAX_BATCH_CHUNKS, MAX_BODY_BYTES, MAX_DIGESTS, MAX_TREE_BYTES, NewObject,
};
use repro_model::Digest;

use super::Project;
use super::pieces::{Located, Need, Piece};
use crate::facts::{Fact, Id, Packed, Tally};
use crate::{Error, Result, locked};

/// Lets only one large tree or document be in memory at a time.
static LARGE: Mutex<()> = Mutex::new(());
const LARGE_BYTES: u64 = 4 << 20;

/// Lists what a root over some trees would need.
#[derive(Default)]
pub struct Survey {
    pub missing: Vec<Digest>,
    pub packs: BTreeSet<Id>,
    /// The totals of the trees that were read. A tree that is already a root is not read.
    pub totals: repro_cache::Totals,
}

fn not_found(digest: Digest) -> Error {
    Error::NotFound(format!("the project has no {digest}"))
}

impl Project {
    /// Stores the body of an upload as one pack, after checking each chunk against its digest.
    pub fn add_pack(&self, body: Bytes) -> Result<()> {
        let packed = |frame: io::Result<_>| frame.map_err(Error::invalid);
        let all = frames(&body).take(MAX_BATCH_CHUNKS + 1).map(packed).collect::<Result<Vec<_>>>()?;
        if all.len() > MAX_BATCH_CHUNKS
            || all.iter().map(|frame| frame.size as usize).sum::<usize>() > MAX_BODY_BYTES
        {
            return Err(Error::TooLarge(format!(
                "a batch has at most {MAX_BATCH_CHUNKS} chunks, and unpacks to at most 16 MiB"
            )));
        }
        let mut unpacker = Unpacker::default();
        for frame in &all {
            unpacker.open(*frame).map_err(Error::invalid)?;
        }
        let listed: Vec<Packed> = all
            .iter()
            .map(|frame| Packed { digest: frame.digest, size: frame.size, length: frame.bytes.len() as u32 })
            .collect();
        self.count(Tally { received: body.len() as u64, ..Tally::default() }, None);
        // Usable packs may hold all of these chunks already.
        if self.pieces(listed.iter().map(|frame| frame.digest), Need::ToKeep)?.is_some() {
            return Ok(());
        }
        let id = Id::new();
        self.storage.put(&self.pack_name(id), body)?;
        self.append(id, Fact::Pack(listed))
    }

    /// Records that these chunks make up an object, after checking them against its digest.
    pub fn add_object(&self, NewObject { digest, chunks }: NewObject) -> Result<()> {
        self.sync()?;
        if self.locate(digest, Need::ToKeep)?.is_some() {
            return Ok(());
        }
        let pieces = self.pieces(chunks.iter().copied(), Need::ToKeep)?.ok_or(Error::Incomplete)?;
        // A pack may have been collected meanwhile.
        let explain = |cause: std::io::Error| match self
            .sync()
            .and_then(|()| self.pieces(chunks.iter().copied(), Need::ToKeep))
        {
            Ok(None) => Error::Incomplete,
            _ => Error::Storage(cause.to_string()),
        };
        match Digest::of_reader(ChunkReader::new(self, &pieces)).map_err(explain)?.0 {
            found if found == digest && !chunks.is_empty() => {
                self.append(Id::new(), Fact::Recipe(digest, chunks))
            }
            _ => Err(Error::invalid(format!("those chunks do not give the digest {digest}"))),
        }
    }

    /// Finds the packs that hold these objects and trees, and the digests that are missing. Call it after a sync.
    pub fn survey(&self, Digests { digests, trees }: &Digests) -> Result<Survey> {
        let mut survey = Survey::default();
        let mut seen = HashSet::new();
        let mut check = |survey: &mut Survey, digest: Digest, size: Option<u64>| {
            let found = self.locate(digest, Need::ToKeep)?;
            match &found {
                Some(found) if size.is_some_and(|size| size != found.size()) => {
                    return Err(Error::invalid(format!("a tree has the wrong size for {digest}")));
                }
                Some(found) => {
                    survey.packs.extend(found.pieces.iter().map(|piece| piece.pack).chain(found.recipe))
                }
                None => {
                    if survey.missing.len() < MAX_DIGESTS && seen.insert(digest) {
                        survey.missing.push(digest);
                    }
                }
            }
            Ok(found)
        };
        for digest in digests {
            check(&mut survey, *digest, None)?;
        }
        for tree in trees {
            // A run's layers are usually roots already, which name their packs.
            if let Some(packs) = self.packs_of_tree(*tree)? {
                survey.packs.extend(packs);
            } else if let Some(found) = check(&mut survey, *tree, None)? {
                self.with_bytes(&found, |bytes| {
                    for entry in Tree::scan(bytes).map_err(Error::invalid)? {
                        let entry = entry.map_err(Error::invalid)?;
                        survey.totals = survey.totals.with(&entry);
                        if let Some((digest, size)) = entry.node.object() {
                            check(&mut survey, digest, Some(size))?;
                        }
                    }
                    Ok(())
                })?;
            }
        }
        Ok(survey)
    }

    fn with_bytes<T>(&self, found: &Located, work: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
        if found.size() > MAX_TREE_BYTES {
            return Err(Error::TooLarge("a tree has at most 128 MiB".into()));
        }
        let _alone = (found.size() > LARGE_BYTES).then(|| locked(&LARGE));
        let mut bytes = Vec::with_capacity(found.size() as usize);
        ChunkReader::new(self, &found.pieces)
            .read_to_end(&mut bytes)
            .map_err(|cause| Error::Storage(cause.to_string()))?;
        work(&bytes)
    }

    /// Locates an object. If this replica does not know of it, syncs and looks again.
    fn find(&self, digest: Digest) -> Result<Located> {
        if let Some(found) = self.locate(digest, Need::ToRead)? {
            return Ok(found);
        }
        self.sync()?;
        self.locate(digest, Need::ToRead)?.ok_or_else(|| not_found(digest))
    }

    /// Reads a whole document, unless it is larger than `limit`.
    pub fn with_document<T>(
        &self,
        digest: Digest,
        limit: u64,
        work: impl FnOnce(&[u8]) -> Result<T>,
    ) -> Result<T> {
        match self.find(digest)? {
            found if found.size() > limit => {
                Err(Error::TooLarge(format!("{digest} is over {} MiB", limit >> 20)))
            }
            found => self.with_bytes(&found, work),
        }
    }

    pub fn tree(&self, digest: Digest) -> Result<Tree> {
        self.with_document(digest, MAX_TREE_BYTES / 8, |bytes| Tree::decode(bytes).map_err(Error::invalid))
    }

    /// Gives `work` the objects, one after the other.
    pub fn stream<T>(
        &self,
        objects: impl Iterator<Item = Digest>,
        work: impl FnOnce(&mut dyn Read) -> Result<T>,
    ) -> Result<T> {
        let mut pieces = Vec::new();
        for digest in objects {
            pieces.extend(self.find(digest)?.pieces);
        }
        work(&mut ChunkReader::new(self, &pieces))
    }

    /// Gives `work` an object from this offset on. The chunks before it are not read.
    pub fn stream_from<T>(
        &self,
        digest: Digest,
        mut offset: u64,
        work: impl FnOnce(&mut dyn Read) -> io::Result<T>,
    ) -> Result<T> {
        let pieces = self.find(digest)?.pieces;
        let mut rest = &pieces[..];
        while let [first, others @ ..] = rest
            && offset >= u64::from(first.frame.size)
        {
            offset -= u64::from(first.frame.size);
            rest = others;
        }
        let mut reader = ChunkReader::new(self, rest);
        io::copy(&mut reader.by_ref().take(offset), &mut io::sink())?;
        Ok(work(&mut reader)?)
    }

    pub fn layouts(&self, digests: &[Digest]) -> Result<Vec<Option<Layout>>> {
        self.sync()?;
        let mut count = 0;
        let layout = |digest: &Digest| {
            let found = self.locate(*digest, Need::ToRead)?;
            count += found.as_ref().map_or(0, |found| found.pieces.len());
            if count > 2 * MAX_DIGESTS {
                return Err(Error::TooLarge(format!("these objects have over {} chunks", 2 * MAX_DIGESTS)));
            }
            Ok(found.map(|found| {
                found.pieces.iter().map(|piece| (piece.frame.digest, piece.frame.size)).collect()
            }))
        };
        digests.iter().map(layout).collect()
    }

    /// Returns the frames of these chunks, in any order.
    pub fn fetch(&self, digests: &[Digest]) -> Result<Vec<Bytes>> {
        let piece = |digest: &Digest| {
            let found = self.find(*digest)?;
            found.pieces.first().filter(|_| found.recipe.is_none()).copied().ok_or_else(|| not_found(*digest))
        };
        let wanted = digests.iter().take(MAX_BATCH_CHUNKS + 1);
        // Only if a chunk is unknown are they sought one by one, which syncs, and names the one that is missing.
        let known = self.pieces(wanted.clone().copied(), Need::ToRead)?;
        let pieces = known.map_or_else(|| wanted.map(piece).collect(), Ok)?;
        if pieces.len() > MAX_BATCH_CHUNKS
            || pieces.iter().map(|piece| piece.frame.size as usize).sum::<usize>() > MAX_BODY_BYTES
        {
            return Err(Error::TooLarge(format!(
                "a batch has at most {MAX_BATCH_CHUNKS} chunks, of 16 MiB in all"
            )));
        }
        self.read_frames(&pieces)
    }

    /// Reads the frames of these pieces, with one request to the storage for each pack.
    fn read_frames(&self, pieces: &[Piece]) -> Result<Vec<Bytes>> {
        let mut all = Vec::new();
        let mut packs = BTreeMap::<Id, BTreeSet<(u64, u64)>>::new();
        for Piece { pack, offset, frame } in pieces {
            packs.entry(*pack).or_default().insert((*offset, offset + u64::from(frame.length)));
        }
        for (pack, ranges) in packs {
            // Neighbours are read as one.
            let mut joined: Vec<std::ops::Range<u64>> = Vec::new();
            for (start, end) in ranges {
                match joined.last_mut().filter(|last| last.end == start) {
                    Some(last) => last.end = end,
                    None => joined.push(start..end),
                }
            }
            let Some(found) = self.storage.ranges(&self.pack_name(pack), &joined)? else {
                // The pack was collected. After a sync, the client's next attempt finds another copy or none.
                return self.sync().and(Err(Error::Storage(format!("{} is missing", self.pack_name(pack)))));
            };
            all.extend(found);
        }
        Ok(all)
    }
}

/// Reads chunks as one stream, unpacking and checking each.
struct ChunkReader<'a> {
    project: &'a Project,
    batches: Box<dyn Iterator<Item = &'a [Piece]> + 'a>,
    ready: std::collections::VecDeque<Bytes>,
}

impl<'a> ChunkReader<'a> {
    fn new(project: &'a Project, pieces: &'a [Piece]) -> Self {
        Self {
            project,
            batches: Box::new(batches(pieces, |piece| piece.frame.size)),
            ready: Default::default(),
        }
    }

    fn load(&mut self, pieces: &[Piece]) -> Result<()> {
        let mut chunks = HashMap::new();
        let mut unpacker = Unpacker::default();
        for bytes in self.project.read_frames(pieces)? {
            for frame in frames(&bytes) {
                let frame = frame?;
                chunks.insert(frame.digest, Bytes::from(unpacker.open(frame)?));
            }
        }
        // The frames came in the order of their packs, so put the chunks back in the object's order.
        for Piece { frame, .. } in pieces.iter().filter(|piece| piece.frame.size > 0) {
            self.ready.push_back(chunks.get(&frame.digest).ok_or_else(|| not_found(frame.digest))?.clone());
        }
        Ok(())
    }
}

impl Read for ChunkReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.ready.pop_front_if(|chunk| chunk.is_empty());
        while self.ready.is_empty()
            && let Some(pieces) = self.batches.next()
        {
            self.load(pieces).map_err(io::Error::other)?;
        }
        self.ready.front_mut().map_or(Ok(0), |chunk| chunk.reader().read(buffer))
    }
}
