//! Cuts a log into blocks of whole lines, which are far quicker to scan than single ones.

use std::io::{self, Read, Write};
use std::ops::ControlFlow;

use memchr::{memchr_iter, memrchr};

use super::escapes::without_escapes;

const BLOCK_BYTES: usize = 1 << 20;

pub fn count_lines(bytes: &[u8]) -> u64 {
    memchr_iter(b'\n', bytes).count() as u64
}

/// Gives `take` each block, which is not empty, with the number of its first line. Only a line that is longer than a
/// block is split. `line` is the number of the line at which `log` stands.
pub fn for_each_block(
    log: &mut dyn Read,
    mut line: u64,
    mut take: impl FnMut(u64, &[u8]) -> io::Result<ControlFlow<()>>,
) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(BLOCK_BYTES);
    loop {
        log.take((BLOCK_BYTES - buffer.len()) as u64).read_to_end(&mut buffer)?;
        let last_line_end = memrchr(b'\n', &buffer).filter(|_| buffer.len() == BLOCK_BYTES);
        let block = &buffer[..last_line_end.map_or(buffer.len(), |end| end + 1)];
        if block.is_empty() || take(line, block)?.is_break() {
            return Ok(());
        }
        line += count_lines(block);
        buffer.drain(..block.len());
    }
}

/// Copies a log without its escapes. Text that a terminal would overwrite gets a line of its own.
pub fn write_plain(log: &mut dyn Read, out: &mut dyn Write) -> io::Result<()> {
    for_each_block(log, 1, |_, block| {
        let plain = without_escapes(block);
        let mut start = 0;
        for end in memchr_iter(b'\r', &plain) {
            out.write_all(&plain[start..end])?;
            let is_within_line = plain[start..end].last().is_some_and(|byte| *byte != b'\n');
            start = end + 1;
            if is_within_line && plain[start..].iter().find(|byte| **byte != b'\r') != Some(&b'\n') {
                out.write_all(b"\n")?;
            }
        }
        out.write_all(&plain[start..])?;
        Ok(ControlFlow::Continue(()))
    })
}
