//! Trees, and the bytes that they are stored as.
//!
//! The encoding is the line `repro-tree 1`, then each entry in [postcard]'s stable wire format, with
//! the fields and variants in the order declared here. Equal trees have equal bytes.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fmt;
use std::io::{self, Write};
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
    /// Layers and artifacts have none, so that their digests do not depend on when they were made.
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
        /// The content's CRC-32, which finds damage far sooner than the digest does. Layers have none.
        crc: Option<u32>,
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

impl Node {
    pub fn is_directory(&self) -> bool {
        matches!(self, Self::Directory { .. })
    }
}

/// How much a tree holds. Links count as files.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Totals {
    pub files: u64,
    pub bytes: u64,
}

impl Totals {
    pub fn of<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Self {
        entries.into_iter().fold(Self::default(), |Self { files, bytes }, entry| match entry.node {
            Node::File { size, .. } => Self { files: files + 1, bytes: bytes.saturating_add(size) },
            Node::Link(_) => Self { files: files + 1, bytes },
            Node::Directory { .. } | Node::Deleted => Self { files, bytes },
        })
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} file{}, {}", self.files, if self.files == 1 { "" } else { "s" }, size(self.bytes))
    }
}

/// Such as `1.5 GB`.
pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().si().to_string()
}

impl Tree {
    pub fn new(mut entries: Vec<Entry>) -> Result<Self> {
        entries.sort_unstable_by(|left, right| left.path.cmp(&right.path));
        Self::checked(entries)
    }

    /// Like [`Tree::new`], but adds a plain directory for each parent that is missing.
    pub fn with_parents(mut entries: Vec<Entry>) -> Result<Self> {
        entries.sort_unstable_by(|left, right| left.path.cmp(&right.path));
        let mut missing = BTreeSet::new();
        let mut checked = Path::new("");
        for entry in &entries {
            let parent = entry.path.parent().unwrap_or(checked);
            let is_absent = |path: &&Path| entries.binary_search_by(|other| (*other.path).cmp(path)).is_err();
            if std::mem::replace(&mut checked, parent).as_os_str() != parent.as_os_str() {
                let above = parent.ancestors().filter(|path| !path.as_os_str().is_empty());
                missing.extend(above.take_while(is_absent).map(Path::to_owned));
            }
        }
        let node = Node::Directory { mode: 0o755, opaque: false };
        entries.extend(missing.into_iter().map(|path| Entry { path, mtime: None, node: node.clone() }));
        Self::new(entries)
    }

    /// This tree with `top` laid over it.
    pub fn overlaid(self, top: Self) -> Result<Self> {
        let is_hidden = |entry: &Entry| {
            let mut above = entry.path.ancestors().skip(1).filter_map(|path| top.get(path));
            top.get(&entry.path).is_some() || above.any(|parent| !parent.node.is_directory())
        };
        let mut entries = self.0;
        entries.retain(|entry| !is_hidden(entry));
        entries.extend(top.0);
        Self::new(entries)
    }

    /// The same entries, within `folder`.
    pub fn moved_into(self, folder: &Path) -> Result<Self> {
        Self::with_parents(
            self.0.into_iter().map(|entry| Entry { path: folder.join(&entry.path), ..entry }).collect(),
        )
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
            if node.is_directory() {
                directories.push(path);
            }
            previous = path;
        }
        Ok(Self(entries))
    }

    pub fn entries(&self) -> &[Entry] {
        &self.0
    }

    pub fn get(&self, path: &Path) -> Option<&Entry> {
        self.0.binary_search_by(|entry| (*entry.path).cmp(path)).ok().map(|index| &self.0[index])
    }

    /// The objects that the tree's files are, with their sizes.
    pub fn objects(&self) -> impl Iterator<Item = (Digest, u64)> {
        self.0.iter().filter_map(|entry| match entry.node {
            Node::File { digest, size, .. } => Some((digest, size)),
            _ => None,
        })
    }

    pub fn totals(&self) -> Totals {
        Totals::of(&self.0)
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.write_to(&mut bytes).expect("writing to memory cannot fail");
        bytes
    }

    pub(crate) fn write_to(&self, out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "{FORMAT_PREFIX}{FORMAT}")?;
        let mut bytes = Vec::new();
        for entry in &self.0 {
            bytes.clear();
            bytes = postcard::to_extend(entry, bytes).map_err(io::Error::other)?;
            out.write_all(&bytes)?;
        }
        Ok(())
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
