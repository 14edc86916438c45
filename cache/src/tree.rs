//! Trees, and the bytes that they are stored as.
//!
//! The encoding is the line `repro-tree 1`, then each entry in [postcard]'s stable wire format, with
//! the fields and variants in the order declared here. Equal trees have equal bytes.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use repro_model::Digest;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const FORMAT: u32 = 1;
const FORMAT_PREFIX: &str = "repro-tree ";

/// Entries in depth-first order, with siblings sorted by their bytes.
///
/// Every path is relative and plain, and its parent is a directory of the same tree. So writing a
/// tree into an empty directory can never reach outside it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Tree(Vec<Entry>);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    #[serde(with = "path_bytes")]
    pub path: PathBuf,
    /// Layers have none, so that their digests do not depend on when they were built.
    pub mtime: Option<Mtime>,
    pub node: Node,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Mtime {
    pub seconds: i64,
    pub nanoseconds: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Node {
    File {
        mode: u16,
        size: u64,
        digest: Digest,
    },
    /// An opaque directory hides what lower layers have at its path.
    Directory {
        mode: u16,
        opaque: bool,
    },
    Link(#[serde(with = "path_bytes")] PathBuf),
    /// Hides what lower layers have at this path.
    Deleted,
}

impl Tree {
    pub fn new(mut entries: Vec<Entry>) -> Result<Self> {
        entries.sort_unstable_by(|left, right| left.path.cmp(&right.path));
        Self::checked(entries)
    }

    fn checked(entries: Vec<Entry>) -> Result<Self> {
        let mut directories: Vec<&Path> = Vec::new();
        let mut previous = Path::new("");
        for Entry { path, node, .. } in &entries {
            let invalid = |fault| Err(Error::InvalidTree(format!("`{}` {fault}", path.display())));
            let bytes = path.as_os_str().as_bytes();
            if bytes.contains(&0)
                || bytes.split(|byte| *byte == b'/').any(|part| matches!(part, b"" | b"." | b".."))
            {
                return invalid("is not a plain relative path");
            }
            if path.as_path() <= previous {
                return invalid("is repeated or out of order");
            }
            let parent = path.parent().unwrap_or(path);
            while directories.pop_if(|directory| *directory != parent).is_some() {}
            if directories.is_empty() && !parent.as_os_str().is_empty() {
                return invalid("does not lie in a directory of the tree");
            }
            if matches!(node, Node::Directory { .. }) {
                directories.push(path);
            }
            previous = path;
        }
        Ok(Self(entries))
    }

    pub fn entries(&self) -> &[Entry] {
        &self.0
    }

    /// The objects that the tree's files are, with their sizes.
    pub fn objects(&self) -> impl Iterator<Item = (Digest, u64)> {
        self.0.iter().filter_map(|entry| match entry.node {
            Node::File { digest, size, .. } => Some((digest, size)),
            _ => None,
        })
    }

    pub fn encode(&self) -> Vec<u8> {
        let add = |bytes, entry| postcard::to_extend(entry, bytes).expect("writing to memory cannot fail");
        self.0.iter().fold(format!("{FORMAT_PREFIX}{FORMAT}\n").into_bytes(), add)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let mut parts =
            bytes.strip_prefix(FORMAT_PREFIX.as_bytes()).unwrap_or_default().splitn(2, |byte| *byte == b'\n');
        let format = parts.next().and_then(|number| str::from_utf8(number).ok()?.parse().ok());
        let mut rest = match (format, parts.next()) {
            (Some(FORMAT), Some(rest)) => rest,
            (Some(found), _) if found > FORMAT => {
                return Err(Error::NewerFormat { what: "a tree".into(), found, known: FORMAT });
            }
            _ => return Err(Error::InvalidTree("it has no header".into())),
        };
        let mut entries = Vec::new();
        while !rest.is_empty() {
            let (entry, after) =
                postcard::take_from_bytes(rest).map_err(|error| Error::InvalidTree(error.to_string()))?;
            entries.push(entry);
            rest = after;
        }
        Self::checked(entries)
    }
}

/// Paths are bytes, which need not be UTF-8.
mod path_bytes {
    use serde::{Deserializer, Serializer};

    use super::*;

    pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(path.as_os_str().as_bytes())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
        <&[u8]>::deserialize(deserializer).map(|bytes| OsStr::from_bytes(bytes).into())
    }
}
