//! Reads the index that a checkout of format 1 holds: version 2, as `git read-tree` writes it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY as SHA1, digest};

pub const SUBMODULE: u32 = 0o160_000;

pub struct Tracked<'i> {
    pub path: &'i Path,
    pub mode: u32,
    pub id: &'i [u8],
}

/// The id that git gives a file with this content.
pub fn blob_id(content: &[u8]) -> Vec<u8> {
    digest(&SHA1, &[format!("blob {}\0", content.len()).as_bytes(), content].concat()).as_ref().into()
}

/// Returns the files that the index tracks, or `None` if it has another format.
pub fn read(index: &[u8]) -> Option<Vec<Tracked<'_>>> {
    let (count, mut rest) = index.strip_prefix(b"DIRC\0\0\0\x02")?.split_first_chunk()?;
    let mut all = Vec::new();
    for _ in 0..u32::from_be_bytes(*count) {
        // An entry has 62 bytes of fixed fields and then its name. The mode is at byte 24, and the id at byte 40.
        let (fixed, after) = rest.split_first_chunk::<62>()?;
        let name = after.split(|byte| *byte == 0).next()?;
        let mode = u32::from_be_bytes(*fixed[24..].first_chunk()?);
        all.push(Tracked { path: OsStr::from_bytes(name).as_ref(), mode, id: &fixed[40..60] });
        // Each entry is padded with at least one zero.
        rest = rest.get((fixed.len() + name.len() + 1).next_multiple_of(8)..)?;
    }
    Some(all)
}
