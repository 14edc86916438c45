//! Takes from the server what the store lacks.

mod loose;
mod packed;

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use repro_model::Digest;

use super::Remote;
use super::chunk::{Frame, Unpacker, batches, frames};
use super::wire::{Digests, MAX_TREE_BYTES};
use crate::api::client::in_parallel;
use crate::batch::SYNCED_SINGLY;
use crate::chunking::{Layout, MAX_CHUNK_BYTES, size_of};
use crate::place::advance;
use crate::write_behind::with_write_behind;
use crate::{Batch, Content, Error, Meter, Result, Totals, Tree};

/// The most objects whose layouts one request asks for.
const LAYOUTS_PER_REQUEST: usize = 256;

/// Says whether a chunk must be checked against its own digest as it arrives.
type IsChecked<'a> = &'a (dyn Fn(Digest) -> bool + Sync);

/// The objects that the store lacks, each with its size.
struct Lacking {
    /// These are one chunk each.
    small: Vec<(Digest, u32)>,
    large: Vec<(Digest, u64)>,
}

impl Remote {
    /// Fetches as much of `contents` as the server has, and commits the batch, whose lease then holds it. Returns whether
    /// that is all of them.
    pub(super) fn take(&self, batch: Batch, contents: &[Content], meter: &dyn Meter) -> Result<bool> {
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
        let mut seen = HashSet::new();
        objects.retain(|object| seen.insert(*object));
        let absent = batch.lease.store.lacking(objects.clone())?;
        objects.retain(|(digest, _)| absent.contains(digest));
        let large = objects.extract_if(.., |(_, size)| *size > MAX_CHUNK_BYTES as u64).collect();
        let small = objects.into_iter().map(|(digest, size)| (digest, size as u32)).collect();
        let lacking = Lacking { small, large };
        let taken = match (batch.is_packing, lacking.small.len() > SYNCED_SINGLY) {
            (true, _) => self.take_packed(&batch, lacking, meter),
            (false, true) => {
                with_write_behind(batch.lease.root(), || self.take_loose(&batch, lacking, meter))
            }
            (false, false) => self.take_loose(&batch, lacking, meter),
        };
        if let Err(error) = taken {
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

    fn mismatch(&self, digest: Digest) -> Error {
        self.fault(format!("what it sent as {digest} has another digest or size"))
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

    /// Returns the layout of each of these objects. It fails unless the server has them all, with these sizes.
    fn layouts_of(&self, objects: &[(Digest, u64)]) -> Result<Vec<(Digest, Layout)>> {
        let layouts = self.layouts(&objects.iter().map(|(digest, _)| *digest).collect::<Vec<_>>())?;
        let check = |(&(object, size), layout): (&(Digest, u64), Option<Layout>)| {
            let layout = layout.ok_or_else(|| self.lacks(object))?;
            let fits =
                size_of(&layout) == size && layout.iter().all(|chunk| chunk.1 as usize <= MAX_CHUNK_BYTES);
            if fits { Ok((object, layout)) } else { Err(self.mismatch(object)) }
        };
        objects.iter().zip(layouts).map(check).collect()
    }

    /// Fetches an encoded tree into memory. One that is over the limit is not fetched, and so fails its check.
    fn read(&self, digest: Digest, layout: &Layout) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for batch in batches(layout, |chunk| chunk.1).filter(|_| size_of(layout) <= MAX_TREE_BYTES) {
            let mut chunks = HashMap::new();
            self.fetch(batch, &|_| true, |frame, chunk| {
                chunks.insert(frame.digest, chunk);
                Ok(())
            })?;
            for (digest, _) in batch {
                bytes.extend(&chunks[digest]);
            }
        }
        if Digest::of(&bytes) == digest { Ok(bytes) } else { Err(self.mismatch(digest)) }
    }

    /// Fetches chunks with one request, and gives each to `receive` once, in any order. It fails unless every one of
    /// them arrives with its stated size, and with its digest if `is_checked` says so.
    fn fetch(
        &self,
        chunks: &[(Digest, u32)],
        is_checked: IsChecked,
        mut receive: impl FnMut(Frame, Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        let mut pending: HashMap<Digest, u32> = chunks.iter().copied().collect();
        if let Some((digest, _)) = chunks.iter().find(|(digest, size)| pending[digest] != *size) {
            return Err(self.mismatch(*digest));
        }
        let question = Digests { digests: pending.keys().copied().collect(), ..Digests::default() };
        let answer = self.post_bytes("fetch", &serde_json::to_vec(&question)?, Duration::ZERO)?;
        let mut unpacker = Unpacker::default();
        for frame in frames(&answer).take(pending.len()) {
            let frame = frame.map_err(|cause| self.fault(cause))?;
            if pending.remove(&frame.digest) != Some(frame.size) {
                return Err(self.mismatch(frame.digest));
            }
            let chunk =
                if is_checked(frame.digest) { unpacker.open(frame) } else { unpacker.open_unchecked(frame) };
            receive(frame, chunk.map_err(|cause| self.fault(cause))?)?;
        }
        pending.into_keys().next().map_or(Ok(()), |digest| Err(self.mismatch(digest)))
    }

    /// Does the same for any number of chunks, over several connections.
    fn fetch_all(
        &self,
        mut chunks: Vec<(Digest, u32)>,
        meter: &dyn Meter,
        is_checked: IsChecked,
        receive: impl Fn(Frame, &[u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        let mut sizes = HashMap::new();
        if let Some((digest, _)) =
            chunks.iter().find(|(digest, size)| sizes.entry(*digest).or_insert(*size) != size)
        {
            return Err(self.mismatch(*digest));
        }
        chunks.retain(|(digest, _)| sizes.remove(digest).is_some());
        meter.begin(Totals { files: 0, bytes: size_of(&chunks) });
        let take = |chunks: &&[(Digest, u32)]| {
            self.fetch(chunks, is_checked, |frame, chunk| {
                receive(frame, &chunk).and_then(|()| advance(meter, chunk.len()))
            })
        };
        in_parallel(&batches(&chunks, |chunk| chunk.1).collect::<Vec<_>>(), take).map(drop)
    }
}
