//! What one pass over a log finds out, so that any part of it can then be shown quickly.

use std::io::{self, Read};
use std::ops::ControlFlow;
use std::sync::LazyLock;

use aho_corasick::AhoCorasick;

use super::blocks::{count_lines, for_each_block};
use super::escapes::without_escapes;

/// How compilers, test runners and annotations announce an error. A bare `error` would also find `-Werror` and
/// `0 errors`.
const ERROR_SIGNS: [&str; 18] = [
    "error: ",
    "Error: ",
    "ERROR: ",
    "error[E",
    "error TS",
    "[ERROR]",
    "fatal: ",
    "FAILED ",
    "FAILED:",
    "FAILED\n",
    "FAIL: ",
    "***Failed",
    "CMake Error",
    "npm ERR!",
    "panicked at",
    "Segmentation fault",
    "Traceback (most recent call last)",
    "undefined reference to",
];

static SIGNS: LazyLock<AhoCorasick> =
    LazyLock::new(|| AhoCorasick::new(ERROR_SIGNS).expect("the signs are few"));

#[derive(Default)]
pub struct Outline {
    pub lines: u64,
    /// The first [`Self::MAX_ERRORS`] lines that look like errors.
    pub errors: Vec<u64>,
    /// Some lines, about a block apart, each with the offset at which it starts.
    starts: Vec<(u64, u64)>,
}

impl Outline {
    pub const MAX_ERRORS: usize = 1000;

    pub fn of(log: &mut dyn Read) -> io::Result<Self> {
        let mut outline = Self::default();
        let mut offset = 0;
        let mut is_at_start = true;
        for_each_block(log, 1, |first, block| {
            outline.starts.extend(is_at_start.then_some((first, offset)));
            offset += block.len() as u64;
            is_at_start = block.ends_with(b"\n");
            outline.lines = first + count_lines(block) - u64::from(is_at_start);
            if outline.errors.len() < Self::MAX_ERRORS {
                outline.note_errors(first, &without_escapes(block));
            }
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(outline)
    }

    fn note_errors(&mut self, mut line: u64, text: &[u8]) {
        let mut counted = 0;
        for found in SIGNS.find_iter(text) {
            line += count_lines(&text[counted..found.start()]);
            counted = found.start();
            if self.errors.last() != Some(&line) && self.errors.len() < Self::MAX_ERRORS {
                self.errors.push(line);
            }
        }
    }

    /// Returns the nearest known line at or before this one, and the offset at which it starts.
    pub fn start_before(&self, line: u64) -> (u64, u64) {
        self.starts.iter().rfind(|(first, _)| *first <= line).copied().unwrap_or((1, 0))
    }
}
