//! Takes objects into packs. Of a large object, only the chunks that the packs lack are fetched.

use rayon::prelude::*;

use super::Lacking;
use crate::remote::Remote;
use crate::{Batch, Meter, Result, Tree};

/// A chunk of this size gains little from a block that it shares, so it is stored as the server has compressed it.
const OWN_BLOCK_BYTES: u32 = 64 << 10;

impl Remote {
    pub(super) fn take_packed(
        &self,
        batch: &Batch,
        Lacking { small, large }: Lacking,
        meter: &dyn Meter,
    ) -> Result<()> {
        let packs = batch.lease.store.packs();
        let layouts = self.layouts_of(&large)?;
        let mut chunks = small;
        for &(digest, size) in layouts.iter().flat_map(|(_, layout)| layout) {
            if !packs.has_chunk(digest)? {
                chunks.push((digest, size));
            }
        }
        self.fetch_all(chunks, meter, &|_| true, |frame, chunk| {
            // A tree stays loose, as in any batch. Should these bytes be a chunk of a larger file too, they are needed twice.
            if Tree::has_header(chunk) {
                batch.add_checked(frame.digest, chunk)?;
                if !layouts.iter().flat_map(|(_, layout)| layout).any(|(digest, _)| *digest == frame.digest) {
                    return Ok(());
                }
            }
            match frame.size {
                ..OWN_BLOCK_BYTES => batch.packs.add(frame.digest, chunk)?,
                _ => batch.packs.add_block(frame.compressed(), &[(frame.digest, frame.size)])?,
            }
            Ok(())
        })?;
        // The server's word on what an object consists of is checked by reading it back.
        batch.publish_packs()?;
        layouts.into_par_iter().try_for_each(|(object, layout)| {
            if !packs.gives(&layout, object)? {
                return Err(self.mismatch(object));
            }
            batch.packs.add_layout(object, layout);
            Ok(())
        })
    }
}
