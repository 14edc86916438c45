//! Finds texts that must never enter the store.

use std::io::{self, Read};

use aho_corasick::AhoCorasick;

use crate::sparse::{PIECE, fill};

/// Searches for a set of texts, such as a run's secrets.
#[derive(Default, Clone)]
pub struct Screen(Option<AhoCorasick>);

/// Searches a stream piece by piece.
pub(crate) struct Scan<'a> {
    screen: &'a Screen,
    /// The end of the earlier pieces, kept because a text may span two pieces.
    end: Vec<u8>,
}

impl Screen {
    pub fn new(texts: &[&str]) -> Self {
        if texts.is_empty() {
            return Self(None);
        }
        Self(Some(AhoCorasick::new(texts).expect("the texts are of a limited size")))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn finds(&self, bytes: impl AsRef<[u8]>) -> bool {
        self.0.as_ref().is_some_and(|texts| texts.is_match(bytes.as_ref()))
    }

    pub fn finds_in(&self, mut reader: impl Read) -> io::Result<bool> {
        if self.is_empty() {
            return Ok(false);
        }
        let mut scan = self.scan();
        let mut buffer = vec![0; PIECE];
        loop {
            match fill(&mut reader, &mut buffer)? {
                [] => return Ok(false),
                piece if scan.finds(piece) => return Ok(true),
                _ => {}
            }
        }
    }

    /// Puts `***` in the place of each text.
    pub fn mask(&self, text: &str) -> String {
        let mut found: Vec<_> = self.0.iter().flat_map(|texts| texts.find_overlapping_iter(text)).collect();
        found.sort_by_key(aho_corasick::Match::start);
        let mut masked = String::new();
        let mut done = 0;
        for found in found {
            // A match that overlaps the last one gives no range here, and only extends that mask.
            if let Some(before) = text.get(done..found.start()) {
                masked.push_str(before);
                masked.push_str("***");
            }
            done = done.max(found.end());
        }
        masked + &text[done..]
    }

    pub(crate) fn scan(&self) -> Scan<'_> {
        Scan { screen: self, end: Vec::new() }
    }
}

impl Scan<'_> {
    pub fn finds(&mut self, piece: &[u8]) -> bool {
        let Some(texts) = &self.screen.0 else { return false };
        self.end.extend_from_slice(piece);
        let is_found = texts.is_match(&self.end);
        self.end.drain(..self.end.len().saturating_sub(texts.max_pattern_len()));
        is_found
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_text_is_found_across_pieces_and_masked_whole() {
        let screen = super::Screen::new(&["secret", "cretin"]);
        let mut scan = screen.scan();
        assert_eq!(["a long se", "cr", "et"].map(|piece| scan.finds(piece.as_bytes())), [false, false, true]);
        assert_eq!(screen.mask("a secretin, é secret"), "a ***, é ***");
    }
}
