//! git's index, as `git read-tree` writes it. A checkout gives it its files' times, which `git update-index --refresh`
//! would read them all for. Its configuration has git compare only the size and the whole seconds of the mtime.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY as SHA1, digest};

/// The offsets in an entry of version 2.
const MTIME: usize = 8;
const MODE: usize = 24;
const SIZE: usize = 36;
const OBJECT: usize = 40;
const NAME: usize = 62;
const ID_BYTES: usize = 20;

pub struct Entry<'i> {
    start: usize,
    pub path: &'i OsStr,
    pub object: &'i [u8],
    pub is_submodule: bool,
}

/// The id that git gives a file with this content.
pub fn object_id(size: u64, mut content: impl std::io::Read) -> std::io::Result<Vec<u8>> {
    let (mut hash, mut buffer) = (Context::new(&SHA1), vec![0; size.clamp(1, 1 << 18) as usize]);
    hash.update(format!("blob {size}\0").as_bytes());
    while let count @ 1.. = content.read(&mut buffer)? {
        hash.update(&buffer[..count]);
    }
    Ok(hash.finish().as_ref().into())
}

/// `None` if it has another format.
pub fn entries(index: &[u8]) -> Option<Vec<Entry<'_>>> {
    let (count, mut next) = (u32::from_be_bytes(*index.strip_prefix(b"DIRC\0\0\0\x02")?.first_chunk()?), 12);
    let entry = |_| {
        let (start, rest) = (next, index.get(next..)?);
        let name = &rest[NAME..NAME + memchr::memchr(0, rest.get(NAME..)?)?];
        next += (NAME + name.len() + 1).next_multiple_of(8);
        let is_submodule = u32::from_be_bytes(*rest[MODE..].first_chunk()?) == 0o160_000;
        Some(Entry {
            start,
            path: OsStr::from_bytes(name),
            object: &rest[OBJECT..OBJECT + ID_BYTES],
            is_submodule,
        })
    };
    (0..count).map(entry).collect()
}

/// A copy in which these entries have this time and their sizes. The others count as changed.
pub fn dated(index: &[u8], seconds: u32, same: &[(&Entry, u64)]) -> Vec<u8> {
    let mut body = index[..index.len().saturating_sub(ID_BYTES)].to_vec();
    for (Entry { start, .. }, size) in same {
        body[start + MTIME..][..4].copy_from_slice(&seconds.to_be_bytes());
        body[start + SIZE..][..4].copy_from_slice(&(*size as u32).to_be_bytes());
    }
    body.extend_from_slice(digest(&SHA1, &body).as_ref());
    body
}
