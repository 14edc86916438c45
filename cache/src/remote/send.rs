//! Sends what the server lacks of some trees.

use std::collections::{HashMap, HashSet};
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::time::Duration;

use rayon::prelude::*;
use repro_model::Digest;
use serde::Serialize;

use super::Remote;
use super::chunk::{MAX_CHUNK_BYTES, Packer, batches, cut};
use super::wire::{Committed, Digests, Layout, MAX_DIGESTS, MAX_TREE_BYTES, Naming, NewObject};
use crate::api::client::in_parallel;
use crate::place::advance;
use crate::store::unreadable;
use crate::{Error, Meter, Result, Store, Totals};

/// The status by which the server says that content is missing after all, as when it was just collected.
const INCOMPLETE: u16 = 409;

/// A chunk to send, and where it lies in its object.
struct Piece {
    object: Digest,
    offset: u64,
    digest: Digest,
    size: u32,
}

impl Remote {
    /// Sends what the server lacks of `trees`, which a lease must hold, and then posts `body` to the route. What an
    /// earlier, broken attempt sent is not sent again.
    pub(super) fn commit(
        &self,
        store: &Store,
        trees: &[Digest],
        route: &str,
        body: &impl Serialize,
        meter: &dyn Meter,
    ) -> Result<Committed> {
        let _span = tracing::debug_span!("send", route, trees = trees.len()).entered();
        let mut sizes = HashMap::new();
        for tree in trees {
            let size = store.open_object(*tree)?.size()?;
            if size > MAX_TREE_BYTES {
                return Err(self.fault("it takes no tree whose list of files is over 128 MiB"));
            }
            sizes.extend(store.read_tree(*tree)?.objects().chain([(*tree, size)]));
        }
        let work = Duration::from_millis(sizes.len() as u64 / 10 + 1000);
        // What this client has offered before was sent or counted then. Of the rest, whatever the server does not ask
        // for is reused.
        let mut unasked = sizes.clone();
        unasked.retain(|digest, _| self.is_first_offer(*digest));
        let mut reused_chunks = 0;
        // This takes several rounds: the server learns a tree's files only once it has the tree, and each answer
        // names a limited number of digests.
        for _ in 0..8 + sizes.len() / MAX_DIGESTS {
            let question = Digests { trees: trees.into(), ..Digests::default() };
            let missing = self.post::<Digests>("missing", &question, work)?.digests;
            // Only what these trees hold is sent, so a server cannot ask for other content of the store.
            let objects =
                missing.iter().map(|digest| Some((*digest, *sizes.get(digest)?))).collect::<Option<Vec<_>>>();
            let objects = objects.ok_or_else(|| self.fault("it asks for content that was not offered"))?;
            for digest in &missing {
                unasked.remove(digest);
            }
            let done = if objects.is_empty() {
                let reused_bytes = reused_chunks + unasked.values().sum::<u64>();
                self.post(route, &Naming { named: body, reused_bytes }, work).map(Some)
            } else {
                self.send(store, &objects, meter).map(|reused| {
                    reused_chunks += reused;
                    None
                })
            };
            match done {
                Ok(None) | Err(Error::Remote { status: Some(INCOMPLETE), .. }) => {}
                Ok(Some(committed)) => return Ok(committed),
                Err(error) => return Err(error),
            }
        }
        Err(self.fault("it does not keep what it is sent"))
    }

    /// Sends these objects. Returns the size of those of their chunks that the server had from an earlier push.
    fn send(&self, store: &Store, objects: &[(Digest, u64)], meter: &dyn Meter) -> Result<u64> {
        let (mut small, large): (Vec<_>, Vec<_>) =
            objects.iter().partition(|(_, size)| *size <= MAX_CHUNK_BYTES as u64);
        store.packs().sort_by_block(&mut small, |(digest, _)| Some(*digest))?;
        let layout = |&(object, _): &(Digest, u64)| {
            let chunks = cut(BufReader::new(store.open_object(object)?));
            let layout = chunks
                .map(|chunk| advance(meter, 0).and(chunk.map_err(unreadable(object))))
                .collect::<Result<Layout>>()?;
            match layout.len() {
                ..=MAX_DIGESTS => Ok((object, layout)),
                _ => Err(self.fault(format!("it takes no file of over {MAX_DIGESTS} chunks"))),
            }
        };
        let large: Vec<(Digest, Layout)> = large.par_iter().map(layout).collect::<Result<_>>()?;
        let chunks: Vec<Digest> = large.iter().flat_map(|(_, layout)| layout).map(|chunk| chunk.0).collect();
        let mut missing = HashSet::new();
        for digests in chunks.chunks(MAX_DIGESTS / 10) {
            let question = Digests { digests: digests.into(), ..Digests::default() };
            missing.extend(self.post::<Digests>("missing", &question, Duration::ZERO)?.digests);
        }

        let whole =
            |&(digest, size): &(Digest, u64)| Piece { object: digest, offset: 0, digest, size: size as u32 };
        let mut pieces: Vec<Piece> = small.iter().map(whole).collect();
        let mut reused = 0;
        for (object, layout) in &large {
            let mut offset = 0;
            for &(digest, size) in layout {
                let is_first_offer = self.is_first_offer(digest);
                // Removing the digest makes sure that a repeated chunk is sent only once.
                if missing.remove(&digest) {
                    pieces.push(Piece { object: *object, offset, digest, size });
                } else if is_first_offer {
                    reused += u64::from(size);
                }
                offset += u64::from(size);
            }
        }
        meter.begin(Totals { files: 0, bytes: pieces.iter().map(|piece| u64::from(piece.size)).sum() });
        in_parallel(&batches(&pieces, |piece| piece.size).collect::<Vec<_>>(), |batch| {
            self.send_batch(store, batch, meter)
        })?;
        in_parallel(&large, |(digest, layout)| {
            let object = NewObject { digest: *digest, chunks: layout.iter().map(|chunk| chunk.0).collect() };
            // The time grows with the object, since the server reads all of it to check its digest.
            self.post::<serde_json::Value>(
                "objects",
                &object,
                Duration::from_millis(50 * layout.len() as u64),
            )
        })?;
        Ok(reused)
    }

    fn send_batch(&self, store: &Store, pieces: &[Piece], meter: &dyn Meter) -> Result<()> {
        let mut packer = Packer::new()?;
        for of_object in pieces.chunk_by(|one, other| one.object == other.object) {
            let mut content = store.open_object(of_object[0].object)?;
            for &Piece { object, offset, digest, size } in of_object {
                let mut chunk = vec![0; size as usize];
                let read = content.seek(SeekFrom::Start(offset)).and_then(|_| content.read_exact(&mut chunk));
                if read.is_err() || Digest::of(&chunk) != digest {
                    return Err(Error::Damaged(object));
                }
                packer.add(digest, &chunk)?;
            }
        }
        self.post_bytes("chunks", &packer.frames, Duration::from_secs(1))?;
        advance(meter, pieces.iter().map(|piece| piece.size as usize).sum())
    }
}
