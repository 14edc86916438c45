//! Reads some lines of a log, with their styles.

use std::io::{self, BufRead, BufReader, Read};
use std::ops::RangeInclusive;

use super::escapes::{Token, tokens};
use super::style::{Span, Style};

/// Of a line longer than twice this, only so much of its start and of its end is shown.
const HALF_LINE_BYTES: usize = 16 << 10;
/// A window ends early once its lines have this many bytes.
const MAX_WINDOW_BYTES: usize = 8 << 20;

pub struct Line {
    pub number: u64,
    /// Text that a terminal would overwrite is kept, with a line feed after it.
    pub spans: Vec<Span>,
    /// How many bytes from the middle of the line are left out.
    pub omitted: u64,
}

/// Reads the `wanted` lines, or as many as there are or fit. `log` stands at the line `line`.
pub fn read_lines(log: &mut dyn Read, line: u64, wanted: RangeInclusive<u64>) -> io::Result<Vec<Line>> {
    let mut log = BufReader::with_capacity(64 << 10, log);
    for _ in line..*wanted.start() {
        if log.skip_until(b'\n')? == 0 {
            break;
        }
    }
    let mut style = Style::default();
    let mut lines = Vec::new();
    let mut size = 0;
    for number in wanted {
        let (bytes, omitted) = read_line(&mut log)?;
        size += bytes.len();
        if bytes.is_empty() || size > MAX_WINDOW_BYTES {
            break;
        }
        lines.push(Line { number, spans: spans(&bytes, &mut style), omitted });
    }
    Ok(lines)
}

/// Returns a line with its end, and how many bytes are left out of its middle.
fn read_line(log: &mut impl BufRead) -> io::Result<(Vec<u8>, u64)> {
    let mut line = Vec::new();
    let mut omitted = 0;
    while log.by_ref().take(1 << 20).read_until(b'\n', &mut line)? > 0 {
        if line.len() > 2 * HALF_LINE_BYTES {
            omitted += line.drain(HALF_LINE_BYTES..line.len() - HALF_LINE_BYTES).len() as u64;
        }
        if line.ends_with(b"\n") {
            break;
        }
    }
    if omitted > 0 {
        line.splice(HALF_LINE_BYTES..HALF_LINE_BYTES, " … ".bytes());
    }
    Ok((line, omitted))
}

/// `style` is the one that the line before left, and becomes the one that this line leaves.
fn spans(line: &[u8], style: &mut Style) -> Vec<Span> {
    let mut spans: Vec<Span> = Vec::new();
    // A return counts only once text follows it, so that CRLF and a leading return add no empty row.
    let mut has_returned = false;
    for token in tokens(line) {
        let text = match token {
            Token::Text(text) => String::from_utf8_lossy(text),
            Token::Rewind => "\r".into(),
            Token::Style(parameters) => {
                style.apply(parameters);
                continue;
            }
        };
        for (position, piece) in text.split('\r').enumerate() {
            has_returned |= position > 0;
            let piece = piece.replace(|letter: char| letter.is_control() && letter != '\t', "");
            if piece.is_empty() {
                continue;
            }
            if let Some(last) = spans.last_mut().filter(|_| has_returned) {
                last.text.push('\n');
            }
            has_returned = false;
            match spans.last_mut().filter(|last| last.style == *style) {
                Some(last) => last.text += &piece,
                None => spans.push(Span { text: piece, style: *style }),
            }
        }
    }
    spans
}
