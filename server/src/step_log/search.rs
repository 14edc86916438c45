//! Finds text in a whole log.

use std::io::{self, Read};
use std::ops::ControlFlow;

use aho_corasick::AhoCorasick;
use memchr::{memchr2, memrchr2};

use super::blocks::{count_lines, for_each_block};
use super::escapes::without_escapes;

/// How much of a line is shown on each side of what was found.
const CONTEXT_BYTES: usize = 120;

/// The first match on a line, with the text around it.
pub struct Hit {
    pub line: u64,
    pub before: String,
    pub found: String,
    pub after: String,
}

/// Returns up to `limit` lines from `from` on that hold `wanted`, whatever its colours and the case of its ASCII
/// letters. `log` stands at the line `line`.
pub fn search(log: &mut dyn Read, line: u64, from: u64, wanted: &str, limit: usize) -> io::Result<Vec<Hit>> {
    let searcher =
        AhoCorasick::builder().ascii_case_insensitive(true).build([wanted]).map_err(io::Error::other)?;
    let readable = |bytes: &[u8]| String::from_utf8_lossy(bytes).replace(char::is_control, " ");
    let mut hits: Vec<Hit> = Vec::new();
    for_each_block(log, line, |mut line, block| {
        let text = without_escapes(block);
        let mut counted = 0;
        for found in searcher.find_iter(&*text) {
            line += count_lines(&text[counted..found.start()]);
            counted = found.start();
            if line < from || hits.last().is_some_and(|hit| hit.line == line) {
                continue;
            }
            let before = &text[found.start().saturating_sub(CONTEXT_BYTES)..found.start()];
            let after = &text[found.end()..text.len().min(found.end() + CONTEXT_BYTES)];
            hits.push(Hit {
                line,
                before: readable(&before[memrchr2(b'\n', b'\r', before).map_or(0, |end| end + 1)..]),
                found: readable(&text[found.range()]),
                after: readable(&after[..memchr2(b'\n', b'\r', after).unwrap_or(after.len())]),
            });
            if hits.len() == limit {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(hits)
}
