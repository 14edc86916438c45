//! Separates a terminal's escape sequences from text.
//!
//! A terminal's own parser will not do: after an `ESC ]` that never ends, it swallows all that follows. Here a sequence
//! must end within its line, and the bytes of one that does not are text.

use std::borrow::Cow;

use memchr::{memchr, memchr3};

const ESCAPE: u8 = 0x1b;
const BELL: u8 = 0x07;

pub enum Token<'a> {
    Text(&'a [u8]),
    /// The parameters of a sequence that sets colours and weight.
    Style(&'a [u8]),
    /// The cursor goes back, so that what follows would overwrite earlier text.
    Rewind,
}

pub fn tokens(mut rest: &[u8]) -> impl Iterator<Item = Token<'_>> {
    std::iter::from_fn(move || {
        loop {
            let (token, length) = match rest {
                [] => return None,
                [ESCAPE, after @ ..] => {
                    let (token, length) = sequence(after);
                    (token, length + 1)
                }
                _ => {
                    let length = memchr(ESCAPE, rest).unwrap_or(rest.len());
                    (Some(Token::Text(&rest[..length])), length)
                }
            };
            rest = &rest[length..];
            if token.is_some() {
                return token;
            }
        }
    })
}

/// Reads what follows an escape character. Returns what it means, if anything, and how many bytes it takes.
fn sequence(bytes: &[u8]) -> (Option<Token<'_>>, usize) {
    match bytes {
        [b'[', body @ ..] => {
            let length = body.iter().take_while(|byte| matches!(byte, 0x20..=0x3f)).count();
            match body.get(length) {
                Some(b'm') => (Some(Token::Style(&body[..length])), length + 2),
                Some(b'A' | b'F' | b'G') => (Some(Token::Rewind), length + 2),
                Some(0x40..=0x7e) => (None, length + 2),
                _ => (None, 1),
            }
        }
        [b']' | b'P' | b'X' | b'^' | b'_', body @ ..] => {
            let end = memchr3(BELL, ESCAPE, b'\n', body).unwrap_or(body.len());
            match body[end..] {
                [BELL, ..] => (None, end + 2),
                [ESCAPE, b'\\', ..] => (None, end + 3),
                _ => (None, 1),
            }
        }
        [0x20..=0x2f, 0x30..=0x7e, ..] => (None, 2),
        [0x30..=0x7e, ..] => (None, 1),
        _ => (None, 0),
    }
}

/// Returns the text without escapes. It keeps every line feed, and has a carriage return where the cursor went back.
pub fn without_escapes(bytes: &[u8]) -> Cow<'_, [u8]> {
    if memchr(ESCAPE, bytes).is_none() {
        return bytes.into();
    }
    let mut plain = Vec::with_capacity(bytes.len());
    for token in tokens(bytes) {
        match token {
            Token::Text(text) => plain.extend_from_slice(text),
            Token::Rewind => plain.push(b'\r'),
            Token::Style(_) => {}
        }
    }
    plain.into()
}
