//! Guards the user's files against the commands that write one.

use std::io::{self, Read};
use std::path::Path;

/// How much of a file's start says what kind it is.
const START_BYTES: u64 = 4096;

/// Whether writing to `path` would lose a file of the user's: one that is not empty, and that `is_ours` does not know
/// by its start for an earlier output.
pub fn would_lose(path: &Path, is_ours: impl Fn(&[u8]) -> bool) -> io::Result<bool> {
    if !path.is_file() {
        return Ok(false);
    }
    let mut start = Vec::new();
    fs_err::File::open(path)?.take(START_BYTES).read_to_end(&mut start)?;
    Ok(!start.is_empty() && !is_ours(&start))
}
