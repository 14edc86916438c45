//! Takes from the server what the store lacks.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use fs_err as fs;
use rayon::prelude::*;
use repro_model::Digest;

use super::Remote;
use super::chunk::{MAX_CHUNK_BYTES, Unpacker, batches, frames};
use super::wire::{Digests, Layout, MAX_TREE_BYTES};
use crate::api::client::in_parallel;
use crate::error::with_path;
use crate::place::advance;
use crate::sparse::PIECE;
use crate::{Batch, Content, Error, Lease, Meter, Result, Totals, Tree};

/// The most objects whose layouts one request asks for.
const LAYOUTS_PER_REQUEST: usize = 256;

/// A chunk to fetch.
struct Piece {
    digest: Digest,
    size: u32,
    /// The large object that the chunk is part of, and its offset there. It is `None` if the chunk is a whole
    /// object.
    place: Option<(Digest, u64)>,
}

impl Remote {
    /// Fetches and holds as much of `contents` as the server has. Returns whether that is all of them.
    pub(super) fn take(&self, lease: &Lease, contents: &[Content], meter: &dyn Meter) -> Result<bool> {
        let _span = tracing::info_span!("fetch_from_server", contents = contents.len()).entered();
        let layouts = self.layouts(&contents.iter().map(|content| content.digest()).collect::<Vec<_>>())?;
        let mut objects = Vec::new();
        let mut trees = Vec::new();
        let mut found = Vec::new();
        for (content, layout) in contents.iter().zip(layouts) {
            let Some(layout) = layout else { continue };
            match *content {
                Content::Object(digest) => objects.push((digest, size_of(&layout))),
                Content::Tree(digest) => {
                    let bytes = self.read(digest, &layout)?;
                    objects.extend(Tree::decode(&bytes).map_err(|cause| self.fault(cause))?.objects());
                    trees.push(bytes);
                }
            }
            found.push(*content);
        }
        let batch = lease.batch()?;
        if let Err(error) = self.take_objects(&batch, objects, meter) {
            // What has arrived stays, so that the next attempt goes on from there.
            batch.commit_all(&[]).ok();
            return match error {
                Error::Remote { status: Some(404), .. } => Ok(false),
                _ => Err(error),
            };
        }
        // The trees are added only now, since a tree in the store must have all its files.
        for bytes in &trees {
            batch.add(bytes.as_slice())?;
        }
        batch.commit_all(&found)?;
        Ok(found.len() == contents.len())
    }

    /// Fetches a tree's list of files, without their content.
    pub(super) fn read_tree(&self, digest: Digest) -> Result<Tree> {
        let layout = self.layouts(&[digest])?.pop().flatten().ok_or_else(|| self.lacks(digest))?;
        Tree::decode(&self.read(digest, &layout)?).map_err(|cause| self.fault(cause))
    }

    fn lacks(&self, digest: Digest) -> Error {
        self.refusal(Some(reqwest::StatusCode::NOT_FOUND), format!("it lacks {digest}"))
    }

    fn layouts(&self, digests: &[Digest]) -> Result<Vec<Option<Layout>>> {
        let ask = |digests: &&[Digest]| {
            let question = Digests { digests: digests.to_vec(), ..Digests::default() };
            let mut layouts: Vec<Option<Layout>> = self.post("layouts", &question, Duration::ZERO)?;
            layouts.resize(digests.len(), None);
            Ok(layouts)
        };
        Ok(in_parallel(&digests.chunks(LAYOUTS_PER_REQUEST).collect::<Vec<_>>(), ask)?.concat())
    }

    /// Fetches an encoded tree into memory. One that is over the limit is not fetched, and so fails its check.
    fn read(&self, digest: Digest, layout: &Layout) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for batch in batches(layout, |chunk| chunk.1).filter(|_| size_of(layout) <= MAX_TREE_BYTES) {
            let chunks = self.fetch(batch.iter().copied())?;
            for (digest, _) in batch {
                bytes.extend(&chunks[digest]);
            }
        }
        if Digest::of(&bytes) == digest { Ok(bytes) } else { Err(self.mismatch(digest)) }
    }

    fn mismatch(&self, digest: Digest) -> Error {
        self.fault(format!("what it sent as {digest} has another digest or size"))
    }

    /// Fetches chunks. It fails unless every one of them arrives with its stated size.
    fn fetch(
        &self,
        mut chunks: impl Iterator<Item = (Digest, u32)> + Clone,
    ) -> Result<HashMap<Digest, Vec<u8>>> {
        let digests = Vec::from_iter(chunks.clone().map(|chunk| chunk.0).collect::<BTreeSet<_>>());
        let count = digests.len();
        let question = serde_json::to_vec(&Digests { digests, ..Digests::default() })?;
        let answer = self.post_bytes("fetch", &question, Duration::ZERO)?;
        let mut unpacker = Unpacker::default();
        let mut found = HashMap::new();
        // An answer may not unpack to more than was asked for.
        let mut room: u64 = chunks.clone().map(|chunk| u64::from(chunk.1)).sum();
        for frame in frames(&answer).take(count) {
            let frame = frame.map_err(|cause| self.fault(cause))?;
            room = room.checked_sub(frame.size.into()).ok_or_else(|| self.mismatch(frame.digest))?;
            found.insert(frame.digest, unpacker.open(frame).map_err(|cause| self.fault(cause))?);
        }
        match chunks.find(|(digest, size)| found.get(digest).map(Vec::len) != Some(*size as usize)) {
            Some((digest, _)) => Err(self.mismatch(digest)),
            None => Ok(found),
        }
    }

    fn take_objects(&self, batch: &Batch, mut objects: Vec<(Digest, u64)>, meter: &dyn Meter) -> Result<()> {
        let lease = batch.lease;
        let mut seen = HashSet::new();
        objects.retain(|object| seen.insert(*object) && !lease.store.has_whole(object.0, object.1));
        let (small, mut large): (Vec<_>, Vec<_>) =
            objects.into_iter().partition(|(_, size)| *size <= MAX_CHUNK_BYTES as u64);
        let mut pieces: Vec<Piece> =
            small.iter().map(|&(digest, size)| Piece { digest, size: size as u32, place: None }).collect();
        if large.is_empty() {
            return self.take_pieces(batch, &pieces, "".as_ref(), meter);
        }
        // Large objects are assembled in this folder, which outlasts the process so that a stopped download can
        // resume.
        let folder = lease.kept_directory("partial", "")?;
        let _lock = lease.store.lock("partial")?;
        // Another process may have fetched some of them while this one waited for the lock.
        large.retain(|object| !lease.store.has_whole(object.0, object.1));
        let layouts = self.layouts(&large.iter().map(|object| object.0).collect::<Vec<_>>())?;
        for (&(object, size), layout) in large.iter().zip(layouts) {
            let layout = layout.ok_or_else(|| self.lacks(object))?;
            if size_of(&layout) != size || layout.iter().any(|chunk| chunk.1 as usize > MAX_CHUNK_BYTES) {
                return Err(self.mismatch(object));
            }
            pieces.extend(missing_pieces(&folder.join(object.hex()), object, &layout)?);
        }
        self.take_pieces(batch, &pieces, &folder, meter)?;
        large.par_iter().try_for_each(|&(object, size)| {
            let path = folder.join(object.hex());
            if Digest::of_reader(fs::File::open(&path)?)?.0 != object {
                fs::remove_file(path)?;
                return Err(self.mismatch(object));
            }
            batch.adopt_known(&path, object, size)?;
            Ok(crate::remove_all(&path)?)
        })
    }

    fn take_pieces(&self, batch: &Batch, pieces: &[Piece], folder: &Path, meter: &dyn Meter) -> Result<()> {
        meter.begin(Totals { files: 0, bytes: pieces.iter().map(|piece| u64::from(piece.size)).sum() });
        let take = |pieces: &&[Piece]| {
            let chunks = self.fetch(pieces.iter().map(|piece| (piece.digest, piece.size)))?;
            let mut buffer = vec![0; PIECE];
            for Piece { digest, place, .. } in *pieces {
                let chunk = chunks[digest].as_slice();
                match place {
                    None => {
                        batch.add_with(chunk, &mut buffer, Error::Io, |_| Ok(()))?;
                    }
                    // A chunk of zeros stays a hole in the file.
                    Some(_) if chunk.iter().all(|byte| *byte == 0) => {}
                    Some((object, offset)) => {
                        let file = fs::OpenOptions::new().write(true).open(folder.join(object.hex()))?;
                        file.file().write_all_at(chunk, *offset).map_err(with_path(file.path()))?;
                    }
                }
                advance(meter, chunk.len())?;
            }
            Ok(())
        };
        in_parallel(&batches(pieces, |piece| piece.size).collect::<Vec<_>>(), take).map(drop)
    }
}

fn size_of(layout: &Layout) -> u64 {
    layout.iter().map(|chunk| u64::from(chunk.1)).sum()
}

/// Gives the file at `path` the object's size, and returns the chunks that it does not hold yet.
fn missing_pieces(path: &Path, object: Digest, layout: &Layout) -> Result<Vec<Piece>> {
    let file = fs::OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path)?;
    let is_begun = file.metadata()?.len() > 0;
    file.set_len(size_of(layout))?;
    let mut pieces = Vec::new();
    let mut offset = 0;
    for &(digest, size) in layout {
        // A new file holds no chunk, so nothing of it is read.
        let mut chunk = vec![0; if is_begun { size as usize } else { 0 }];
        file.file().read_exact_at(&mut chunk, offset).map_err(with_path(path))?;
        if Digest::of(&chunk) != digest {
            pieces.push(Piece { digest, size, place: Some((object, offset)) });
        }
        offset += u64::from(size);
    }
    Ok(pieces)
}
