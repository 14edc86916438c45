//! The frames in which chunks travel, and lie on the server.
//!
//! A frame is the chunk's digest, its size, the length of what follows, and the chunk under zstd. The two numbers
//! have four bytes, the lowest first.

use std::io;

use repro_model::Digest;

pub use crate::chunking::{MAX_CHUNK_BYTES, cut};

const HEAD_BYTES: usize = 40;

pub struct Packer {
    zstd: zstd::bulk::Compressor<'static>,
    pub frames: Vec<u8>,
}

impl Packer {
    pub fn new() -> io::Result<Self> {
        Ok(Self { zstd: zstd::bulk::Compressor::new(zstd::DEFAULT_COMPRESSION_LEVEL)?, frames: Vec::new() })
    }

    pub fn add(&mut self, digest: Digest, chunk: &[u8]) -> io::Result<()> {
        let packed = self.zstd.compress(chunk)?;
        let lengths = [chunk.len(), packed.len()].map(|length| (length as u32).to_le_bytes());
        self.frames.extend(digest.0);
        self.frames.extend(lengths.as_flattened());
        self.frames.extend(&packed);
        Ok(())
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Frame<'a> {
    pub digest: Digest,
    pub size: u32,
    /// The whole frame, including its head.
    pub bytes: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Returns the chunk under zstd.
    pub fn compressed(self) -> &'a [u8] {
        &self.bytes[HEAD_BYTES..]
    }
}

fn invalid(cause: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}

fn mismatch(digest: Digest) -> io::Error {
    invalid(format!("the chunk {digest} has the wrong digest or size"))
}

/// Splits bytes into frames. The iterator ends after the first error.
pub fn frames(mut rest: &[u8]) -> impl Iterator<Item = io::Result<Frame<'_>>> {
    std::iter::from_fn(move || {
        let all = Some(std::mem::take(&mut rest)).filter(|all| !all.is_empty())?;
        let number = |at: usize| Some(u32::from_le_bytes(*all.get(at..)?.first_chunk()?));
        let mut read = || {
            let (bytes, after) = all.split_at_checked(HEAD_BYTES + number(36)? as usize)?;
            rest = after;
            Some(Frame { digest: Digest(*all.first_chunk()?), size: number(32)?, bytes })
        };
        Some(read().ok_or_else(|| invalid("a chunk is cut short".into())))
    })
}

#[derive(Default)]
pub struct Unpacker(zstd::bulk::Decompressor<'static>);

impl Unpacker {
    /// Unpacks a frame, and checks the chunk against its digest. It never unpacks more than the stated size.
    pub fn open(&mut self, frame: Frame) -> io::Result<Vec<u8>> {
        let chunk = self.open_unchecked(frame)?;
        if Digest::of(&chunk) == frame.digest { Ok(chunk) } else { Err(mismatch(frame.digest)) }
    }

    /// Does the same without hashing, for a caller that checks the whole object.
    pub(crate) fn open_unchecked(&mut self, Frame { digest, size, bytes }: Frame) -> io::Result<Vec<u8>> {
        if size as usize > MAX_CHUNK_BYTES {
            return Err(invalid(format!("the chunk {digest} is larger than 1 MiB")));
        }
        let mut chunk = Vec::with_capacity(size as usize);
        match self.0.decompress_to_buffer(&bytes[HEAD_BYTES..], &mut chunk) {
            Ok(length) if length != size as usize => Err(mismatch(digest)),
            Ok(_) => Ok(chunk),
            Err(cause) => Err(invalid(format!("the chunk {digest} does not unpack to its size: {cause}"))),
        }
    }
}

/// Splits `items` into batches, each small enough for one request.
pub fn batches<T>(mut items: &[T], size: impl Fn(&T) -> u32) -> impl Iterator<Item = &[T]> {
    const BATCH_BYTES: u64 = 4 << 20;
    std::iter::from_fn(move || {
        let mut bytes = 0;
        // The item that crosses the limit is still taken, so no batch is empty.
        let fits = |item: &&T| {
            let has_room = bytes < BATCH_BYTES;
            bytes += u64::from(size(item));
            has_room
        };
        let count = items.iter().take(super::wire::MAX_BATCH_CHUNKS).take_while(fits).count();
        items.split_off(..count).filter(|batch| !batch.is_empty())
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn open_all(bytes: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        frames(bytes).map(|frame| Unpacker::default().open(frame?)).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn frames_give_their_chunks_or_an_error(chunks: Vec<Vec<u8>>, at: usize, flip in 1..=u8::MAX) {
            let mut packer = Packer::new().unwrap();
            chunks.iter().for_each(|chunk| packer.add(Digest::of(chunk), chunk).unwrap());
            let mut bytes = packer.frames;
            prop_assert_eq!(&open_all(&bytes).unwrap(), &chunks);
            if let Some(at) = at.checked_rem(bytes.len()) {
                prop_assert!(open_all(&bytes[..at]).ok().is_none_or(|some| chunks.starts_with(&some)));
                bytes[at] ^= flip;
                prop_assert!(open_all(&bytes).ok().is_none_or(|same| same == chunks));
            }
        }
    }
}
