//! Reads the text files that users write.

use std::io::Read;
use std::path::Path;

use fs_err as fs;

use crate::{Error, Result};

/// How many names a message lists before it only counts the rest.
const MAX_LISTED: usize = 5;

/// Joins the first few names for a message.
pub fn listed(names: &[String]) -> String {
    repro_model::first_of(MAX_LISTED, names.iter()).join(", ")
}

/// Reads a file that the user wrote, without its byte order mark.
pub fn read_text(path: &Path, limit: usize) -> Result<String> {
    decode(fs::File::open(path).map_err(|error| Error::input(error.to_string()))?, path, limit)
}

/// Reads at most `limit` bytes of UTF-8, and drops a byte order mark. `path` names the source in messages.
pub fn decode(reader: impl Read, path: &Path, limit: usize) -> Result<String> {
    let mut bytes = Vec::new();
    reader.take(limit as u64 + 1).read_to_end(&mut bytes).map_err(|error| Error::input(error.to_string()))?;
    if bytes.len() > limit {
        return Err(Error::input(format!("{} is larger than {} MiB", path.display(), limit >> 20)));
    }
    let text = str::from_utf8(&bytes).map_err(|error| {
        let line = 1 + memchr::memchr_iter(b'\n', &bytes[..error.valid_up_to()]).count();
        Error::input(format!(
            "line {line} of {} is not UTF-8: save the file in that encoding",
            path.display()
        ))
    })?;
    Ok(text.trim_start_matches('\u{feff}').into())
}
