//! The packets in which git's protocol frames all that it sends.

use std::io::{self, Read, Write};

pub const FLUSH: &str = "0000";

/// Yields the content of each packet, and keeps what follows the last whole one.
pub struct Packets<'b>(pub &'b [u8]);

impl<'b> Iterator for Packets<'b> {
    type Item = &'b [u8];

    fn next(&mut self) -> Option<&'b [u8]> {
        let (packet, rest) = self.0.split_at_checked(4 + content_length(self.0.get(..4)?)?)?;
        self.0 = rest;
        Some(&packet[4..])
    }
}

/// A packet starts with its length in four hexadecimal digits, which count too. Smaller numbers are separators.
fn content_length(digits: &[u8]) -> Option<usize> {
    Some(usize::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?.saturating_sub(4))
}

pub fn packet(line: &str) -> String {
    format!("{:04x}{line}\n", line.len() + 5)
}

/// Copies the pack out of the answer to a `fetch`, and returns whether there was one.
pub fn copy_pack(mut answer: impl Read, pack: &mut impl Write) -> io::Result<bool> {
    let mut has_begun = false;
    let mut digits = [0; 4];
    while answer.read_exact(&mut digits).is_ok()
        && let Some(length) = content_length(&digits)
    {
        let mut content = vec![0; length];
        answer.read_exact(&mut content)?;
        match &content[..] {
            // The first byte names the channel. The others are for progress and errors.
            [1, data @ ..] if has_begun => pack.write_all(data)?,
            other => has_begun |= other.trim_ascii() == b"packfile",
        }
    }
    Ok(has_begun)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_channel_after_its_heading_is_the_pack() {
        let mut pack = Vec::new();
        assert!(copy_pack(&b"000dpackfile\n0007\x01PA0006\x02%0007\x01CK0000"[..], &mut pack).unwrap());
        assert_eq!(pack, b"PACK");
        assert!(!copy_pack(&b"<html>no</html>"[..], &mut pack).unwrap());
        assert!(copy_pack(&b"000dpackfile\n0009\x01P"[..], &mut pack).is_err());
    }
}
