//! Reads and patches git's index, in the format that `git read-tree` writes.
//!
//! A checkout writes its files' times into the index itself, since `git update-index --refresh` would read every
//! file. The checkout's configuration has git compare only the size and the whole seconds of the mtime.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY as SHA1, digest};
use repro_cache::{Mtime, Node};

/// The path of the index within a checkout.
pub const PATH: &str = ".git/index";

/// The offsets of fields within an entry, in version 2 of the format.
const MTIME: usize = 8;
const MODE: usize = 24;
const SIZE: usize = 36;
const OBJECT: usize = 40;
const NAME: usize = 62;
const ID_BYTES: usize = 20;

pub struct Entry<'i> {
    start: usize,
    pub path: &'i OsStr,
    object: &'i [u8],
    mode: u32,
    pub stat: Stat,
}

/// What git compares to tell whether a file has changed.
#[derive(Clone, Copy)]
pub struct Stat {
    seconds: u32,
    size: u32,
}

impl Stat {
    pub fn of(node: &Node, mtime: Mtime) -> Option<Self> {
        let size = match node {
            Node::File { size, .. } => *size as u32,
            Node::Link(target) => target.as_os_str().len() as u32,
            _ => return None,
        };
        Some(Self { seconds: mtime.seconds as u32, size })
    }
}

impl<'i> Entry<'i> {
    pub fn is_submodule(&self) -> bool {
        self.mode == 0o160_000
    }

    /// Returns a key that is equal for entries with the same path, content and mode.
    pub fn identity(&self) -> (&'i OsStr, &'i [u8], u32) {
        (self.path, self.object, self.mode)
    }
}

/// Parses the entries of an index. Returns `None` if it is damaged or not of version 2.
pub fn entries(index: &[u8]) -> Option<Vec<Entry<'_>>> {
    let count = u32::from_be_bytes(*index.strip_prefix(b"DIRC\0\0\0\x02")?.first_chunk()?);
    let body = index.get(..index.len().checked_sub(ID_BYTES)?)?;
    let mut next = 12;
    let entry = |_| {
        let start = next;
        let rest = body.get(start..)?;
        let length = memchr::memchr(0, rest.get(NAME..)?)?;
        next += (NAME + length + 1).next_multiple_of(8);
        let number = |offset: usize| Some(u32::from_be_bytes(*rest[offset..].first_chunk()?));
        Some(Entry {
            start,
            path: OsStr::from_bytes(&rest[NAME..NAME + length]),
            object: &rest[OBJECT..OBJECT + ID_BYTES],
            mode: number(MODE)?,
            stat: Stat { seconds: number(MTIME)?, size: number(SIZE)? },
        })
    };
    (0..count).map(entry).collect()
}

/// Returns a copy of the index with these times and sizes. git will read the file of an entry that gets none.
pub fn dated<'e>(index: &[u8], stats: impl Iterator<Item = (&'e Entry<'e>, Option<Stat>)>) -> Vec<u8> {
    let mut body = index[..index.len().saturating_sub(ID_BYTES)].to_vec();
    for (Entry { start, .. }, stat) in stats {
        let Some(Stat { seconds, size }) = stat else { continue };
        body[start + MTIME..][..4].copy_from_slice(&seconds.to_be_bytes());
        body[start + SIZE..][..4].copy_from_slice(&size.to_be_bytes());
    }
    body.extend_from_slice(digest(&SHA1, &body).as_ref());
    body
}
