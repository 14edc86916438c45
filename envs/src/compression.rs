//! Decompresses streams, and limits how far they may grow.

use std::io::{self, BufRead, Read};

/// Decompressed data may be `MAX_RATIO` times its packed size, plus `SPARE_BYTES`.
const MAX_RATIO: u64 = 100;
const SPARE_BYTES: u64 = 512 << 20;

/// Fails if data has grown so far that it looks like a decompression bomb.
pub fn check_growth(packed: u64, unpacked: u64) -> io::Result<()> {
    if unpacked > packed.saturating_mul(MAX_RATIO) + SPARE_BYTES {
        return Err(io::Error::other(format!(
            "it grows to more than {MAX_RATIO} times its size, which is the limit"
        )));
    }
    Ok(())
}

/// Decompresses gzip, zstd, xz or bzip2, as the stream's first bytes tell. Any other stream passes unchanged.
pub fn decompressed<'r>(mut stream: impl BufRead + 'r) -> io::Result<Box<dyn Read + 'r>> {
    let mut start = Vec::new();
    stream.by_ref().take(6).read_to_end(&mut start)?;
    let whole = io::Cursor::new(start.clone()).chain(stream);
    Ok(match start[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
        // A zstd stream may start with a skippable frame, which has its own magic numbers.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(whole)?)
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0] => Box::new(liblzma::bufread::XzDecoder::new_multi_decoder(whole)),
        [b'B', b'Z', b'h', b'1'..=b'9', 0x31, 0x41] => Box::new(bzip2::bufread::MultiBzDecoder::new(whole)),
        _ => Box::new(whole),
    })
}
