//! References to what the store keeps.

use jiff::Timestamp;
use repro_model::Digest;

/// Something that can be kept: one object, or a tree with all its files.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Content {
    Object(Digest),
    Tree(Digest),
}

impl Content {
    pub fn digest(self) -> Digest {
        let (Self::Object(digest) | Self::Tree(digest)) = self;
        digest
    }
}

/// The content that a name in the index refers to, and when the name was set.
#[derive(Debug, Clone, Copy)]
pub struct Named {
    pub content: Content,
    pub since: Timestamp,
}
