//! Gives git's index the times of a checkout's files, which `git update-index --refresh` would read them all for.
//!
//! The checkout's configuration has git compare only the size and the whole seconds of the mtime.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY as SHA1, digest};

/// The offsets in an entry of version 2.
const MTIME: usize = 8;
const SIZE: usize = 36;
const OBJECT: usize = 40;
const NAME: usize = 62;

/// The id that git gives a file with this content.
pub fn object_id(size: u64, mut content: impl std::io::Read) -> std::io::Result<Vec<u8>> {
    let (mut hash, mut buffer) = (Context::new(&SHA1), vec![0; size.clamp(1, 1 << 18) as usize]);
    hash.update(format!("blob {size}\0").as_bytes());
    while let count @ 1.. = content.read(&mut buffer)? {
        hash.update(&buffer[..count]);
    }
    Ok(hash.finish().as_ref().into())
}

/// `size_if_same` is given each path and its object's id. Other entries stay as they are, and so count as changed.
/// `None` if the index is not as `git read-tree` writes it.
pub fn date(
    index: &mut [u8],
    seconds: u32,
    mut size_if_same: impl FnMut(&Path, &[u8]) -> Option<u64>,
) -> Option<()> {
    let (body, checksum) = index.split_at_mut(index.len().checked_sub(SHA1.output_len())?);
    let count = u32::from_be_bytes(*body.strip_prefix(b"DIRC\0\0\0\x02")?.first_chunk()?);
    let mut rest = &mut body[12..];
    for _ in 0..count {
        let length = memchr::memchr(0, rest.get(NAME..)?)?;
        let (entry, after) = rest.split_at_mut_checked((NAME + length + 1).next_multiple_of(8))?;
        if let Some(size) =
            size_if_same(OsStr::from_bytes(&entry[NAME..NAME + length]).as_ref(), &entry[OBJECT..OBJECT + 20])
        {
            entry[MTIME..MTIME + 4].copy_from_slice(&seconds.to_be_bytes());
            entry[SIZE..SIZE + 4].copy_from_slice(&(size as u32).to_be_bytes());
        }
        rest = after;
    }
    checksum.copy_from_slice(digest(&SHA1, body).as_ref());
    Some(())
}
