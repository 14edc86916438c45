//! Guards the user's files against the commands that write one.

use std::io::{self, Read};
use std::path::Path;

/// How many bytes are read to tell what kind of file it is.
const START_BYTES: u64 = 4096;

/// Whether writing to `path` would destroy a file of the user's. An empty file may be replaced, and so may an
/// earlier output, which `is_ours` recognises by its first bytes.
pub fn would_lose(path: &Path, is_ours: impl Fn(&[u8]) -> bool) -> io::Result<bool> {
    if !path.is_file() {
        return Ok(false);
    }
    let mut start = Vec::new();
    fs_err::File::open(path)?.take(START_BYTES).read_to_end(&mut start)?;
    Ok(!start.is_empty() && !is_ours(&start))
}
