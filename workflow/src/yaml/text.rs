//! The characters that the YAML parser reads, and where each came from.
//!
//! GitHub's parser is looser than the YAML standard: it takes a comment with no space before it, and
//! lines inside brackets or quotes at any indentation. Spaces mean nothing in those places, so
//! where our parser objects, spaces are added and the text is read again.

use saphyr_parser::{Marker, ScanError};

/// How many spaces a repair adds. This is deeper than any block that a person indents.
const INDENT: usize = 100;
/// How many characters may be parsed again in total, so that repairs cannot take long.
const REPAIR_BUDGET: usize = 4_000_000;

pub struct Text {
    /// Each character, and its byte offset in the source. The parser counts characters.
    letters: Vec<(char, usize)>,
    end: usize,
    read_again: usize,
}

impl Text {
    pub fn new(source: &str, start: usize) -> Self {
        let letters =
            source[start..].char_indices().map(|(offset, letter)| (letter, start + offset)).collect();
        Self { letters, end: source.len(), read_again: 0 }
    }

    pub fn string(&self) -> String {
        self.letters.iter().map(|(letter, _)| letter).collect()
    }

    pub fn offset(&self, marker: &Marker) -> usize {
        self.letters.get(marker.index()).map_or(self.end, |(_, offset)| *offset)
    }

    /// Mends the cause of `error` if GitHub would accept it, and says whether it did.
    pub fn repair(&mut self, error: &ScanError) -> bool {
        let at = error.marker().index();
        let places = match error.info() {
            _ if at >= self.letters.len() => return false,
            "comments must be separated from other tokens by whitespace"
            | "invalid indentation"
            | "invalid indentation in flow construct" => vec![at],
            "invalid indentation in quoted scalar" => self.quoted_lines(at),
            _ => return false,
        };
        self.read_again += (places.len() + 1) * (self.letters.len() + places.len() * INDENT);
        if places.is_empty() || self.read_again > REPAIR_BUDGET {
            return false;
        }
        // Going backwards keeps the earlier positions valid.
        for place in places.into_iter().rev() {
            let space = (' ', self.letters[place].1);
            self.letters.splice(place..place, [space; INDENT]);
        }
        true
    }

    /// Finds the start of each continuation line of the quoted scalar at `start`. There are none if the
    /// scalar never closes.
    fn quoted_lines(&self, start: usize) -> Vec<usize> {
        let quote = self.letters[start].0;
        let mut starts = Vec::new();
        let mut rest = self.letters.iter().map(|(letter, _)| *letter).enumerate().skip(start + 1).peekable();
        while let Some((index, letter)) = rest.next() {
            let escape = match quote {
                '"' => letter == '\\' && rest.next_if(|(_, next)| matches!(next, '"' | '\\')).is_some(),
                _ => letter == quote && rest.next_if(|(_, next)| *next == quote).is_some(),
            };
            if letter == '\n' {
                starts.push(index + 1);
            } else if letter == quote && !escape {
                return starts;
            }
        }
        Vec::new()
    }
}
