//! Cuts large objects into chunks by their content, so that an edit changes only the chunks around it.
//!
//! The store and the server cut alike, and so know the same chunks.

use std::io::{self, Read};

use fastcdc::v2020::{FastCDC, StreamCDC};
use repro_model::Digest;

/// An object up to this size is one chunk.
pub const MAX_CHUNK_BYTES: usize = 1 << 20;
const MIN_CHUNK_BYTES: usize = 64 << 10;
const USUAL_CHUNK_BYTES: usize = 256 << 10;

/// An object's chunks, with their sizes.
pub type Layout = Vec<(Digest, u32)>;

/// Cuts an object into chunks, and returns the digest and size of each.
pub fn cut(object: impl Read) -> impl Iterator<Item = io::Result<(Digest, u32)>> {
    let chunks = StreamCDC::new(object, MIN_CHUNK_BYTES, USUAL_CHUNK_BYTES, MAX_CHUNK_BYTES);
    chunks.map(|chunk| Ok(chunk.map(|chunk| (Digest::of(&chunk.data), chunk.length as u32))?))
}

/// Returns the chunks at the start of `bytes` that nothing after `bytes` could change. At the object's end, that is all.
pub fn settled_chunks(bytes: &[u8], is_end: bool) -> impl Iterator<Item = &[u8]> {
    FastCDC::new(bytes, MIN_CHUNK_BYTES, USUAL_CHUNK_BYTES, MAX_CHUNK_BYTES)
        .take_while(move |chunk| is_end || chunk.offset + MAX_CHUNK_BYTES <= bytes.len())
        .map(|chunk| &bytes[chunk.offset..][..chunk.length])
}

pub fn size_of(layout: &Layout) -> u64 {
    layout.iter().map(|(_, size)| u64::from(*size)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_is_cut_alike_however_it_arrives() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut object = vec![0; 7 << 20];
        // Zeros have no cut point, and so give chunks of the largest size.
        random.fill(&mut object[..4 << 20]);
        let expected: Layout = cut(object.as_slice()).map(Result::unwrap).collect();
        for _ in 0..5 {
            let mut layout = Layout::new();
            let mut arrived = 0;
            while arrived < object.len() {
                arrived = object.len().min(arrived + random.usize(1..3 << 20));
                let pending = &object[size_of(&layout) as usize..arrived];
                let chunks = settled_chunks(pending, arrived == object.len());
                layout.extend(chunks.map(|chunk| (Digest::of(chunk), chunk.len() as u32)));
            }
            assert_eq!(layout, expected);
        }
    }
}
