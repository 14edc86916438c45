//! Finds texts that must never enter the store.

use std::io::{self, Read};
use std::ops::Not;

use aho_corasick::AhoCorasick;

#[derive(Default, Clone)]
pub struct Screen(Option<AhoCorasick>);

/// Looks at a stream piece by piece.
pub(crate) struct Scan<'a> {
    screen: &'a Screen,
    /// The end of what came before, in which a text may begin.
    end: Vec<u8>,
}

impl crate::Store {
    /// The first path of the tree in whose name, content or target the screen may find something.
    pub fn first_secret_in(
        &self,
        tree: repro_model::Digest,
        screen: &Screen,
    ) -> crate::Result<Option<std::path::PathBuf>> {
        for crate::Entry { path, node, .. } in
            (!screen.is_empty()).then(|| self.read_tree(tree)).transpose()?.unwrap_or_default().entries()
        {
            let content = node.object().map(|(digest, _)| self.open_object(digest)).transpose()?;
            if screen.finds(format!("{path:?} {node:?}"))
                || content.is_some_and(|file| screen.may_be_within(file, &()))
            {
                return Ok(Some(path.clone()));
            }
        }
        Ok(None)
    }
}

impl Screen {
    pub fn new(texts: &[&str]) -> Self {
        Self(
            texts.is_empty().not().then(|| AhoCorasick::new(texts).expect("the texts are of a limited size")),
        )
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn finds(&self, bytes: impl AsRef<[u8]>) -> bool {
        self.0.as_ref().is_some_and(|texts| texts.is_match(bytes.as_ref()))
    }

    pub fn finds_in(&self, mut reader: impl Read) -> io::Result<bool> {
        let (mut scan, mut buffer) =
            (self.scan(), vec![0; self.0.as_ref().map_or(0, |_| crate::sparse::PIECE)]);
        loop {
            match crate::sparse::fill(&mut reader, &mut buffer)? {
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
        let (mut masked, mut done) = (String::new(), 0);
        for found in found {
            masked.extend(text.get(done..found.start()).into_iter().flat_map(|before| [before, "***"]));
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
