//! Trees, and the bytes that they are stored as.
//!
//! The encoding is the line `repro-tree 1`, then each entry in [postcard]'s stable wire format, with
//! the fields and variants in the order declared here. Equal trees have equal bytes.
//!
//! A tree that has hard links starts with `repro-tree 2`, and the list of its [`HardLink`]s comes before the entries.
//! A tree that has owners starts with `repro-tree 3`. That list, which may be empty, is followed by the list of each
//! [`Owner`] with its entry's position. No other tree is written so, since locks name layers by the digests of their trees.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fmt;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use repro_model::Digest;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const FORMAT_WITHOUT_HARD_LINKS: u32 = 1;
const FORMAT_WITHOUT_OWNERS: u32 = 2;
const FORMAT: u32 = 3;
const FORMAT_PREFIX: &str = "repro-tree ";

/// A bit of a file's mode. In a checkout, the files that have it and are otherwise equal are hard links to each other.
pub const LINKED: u16 = 0o10000;

/// Entries in depth-first order, with siblings sorted by their bytes.
///
/// Every path is relative and plain, and its parent is a directory of the same tree. So writing a
/// tree into an empty directory can never reach outside it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Tree {
    entries: Vec<Entry>,
    hard_links: Vec<HardLink>,
}

/// Says that a file is another name for an earlier one. Both are positions among the entries.
///
/// Each name is still a whole entry, so whoever ignores this gets a copy.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct HardLink {
    pub link: usize,
    pub original: usize,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    #[serde(with = "path_bytes")]
    pub path: PathBuf,
    /// Entries of layers and artifacts have no mtime, so that their digests do not depend on when they were made.
    pub mtime: Option<Mtime>,
    pub node: Node,
    /// Without one, the entry belongs to whoever usually has such a tree's files: root in an image, and `runner` in
    /// its home folder.
    #[serde(skip)]
    pub owner: Option<Box<Owner>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Owner {
    /// The uid and the gid.
    pub ids: (u32, u32),
    /// A file's capabilities, in revision 2 of the kernel's format.
    pub capabilities: Option<[u8; 20]>,
}

impl Owner {
    pub fn of(ids: (u32, u32)) -> Self {
        Self { ids, capabilities: None }
    }

    /// Returns the owner as an image's entry has it, where root goes without saying.
    pub fn unless_root(self) -> Option<Box<Self>> {
        (self != Self::default()).then(|| self.into())
    }
}

impl Entry {
    /// Makes an entry with no mtime and no owner.
    pub fn new(path: impl Into<PathBuf>, node: Node) -> Self {
        Self { path: path.into(), mtime: None, node, owner: None }
    }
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

    /// Returns a file's digest and size.
    pub fn object(&self) -> Option<(Digest, u64)> {
        if let Self::File { digest, size, .. } = *self { Some((digest, size)) } else { None }
    }
}

/// How much a tree holds. Links count as files.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub files: u64,
    pub bytes: u64,
}

impl Totals {
    pub fn of<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Self {
        entries.into_iter().fold(Self::default(), Self::with)
    }

    pub fn with(self, entry: &Entry) -> Self {
        match entry.node {
            Node::File { size, .. } => Self { files: self.files + 1, bytes: self.bytes.saturating_add(size) },
            Node::Link(_) => Self { files: self.files + 1, ..self },
            Node::Directory { .. } | Node::Deleted => self,
        }
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} file{}, {}", self.files, if self.files == 1 { "" } else { "s" }, size(self.bytes))
    }
}

/// Formats a size for people, such as `1.5 GB`.
pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().si().to_string()
}

impl Tree {
    pub fn new(mut entries: Vec<Entry>) -> Result<Self> {
        entries.par_sort_unstable_by(|left, right| order(&left.path, &right.path));
        Self::checked(entries)
    }

    /// Like [`Tree::new`], but adds a plain directory for each parent that is missing.
    pub fn with_parents(mut entries: Vec<Entry>) -> Result<Self> {
        entries.par_sort_unstable_by(|left, right| order(&left.path, &right.path));
        let mut missing = BTreeSet::new();
        let mut checked = Path::new("");
        for entry in &entries {
            let parent = entry.path.parent().unwrap_or(checked);
            let is_absent =
                |path: &&Path| entries.binary_search_by(|other| order(&other.path, path)).is_err();
            // Neighbours usually share their parent, which then needs only one search.
            if std::mem::replace(&mut checked, parent).as_os_str() != parent.as_os_str() {
                let above = parent.ancestors().filter(|path| !path.as_os_str().is_empty());
                missing.extend(above.take_while(is_absent).map(Path::to_owned));
            }
        }
        let node = Node::Directory { mode: 0o755, opaque: false };
        entries.extend(missing.into_iter().map(|path| Entry::new(path, node.clone())));
        Self::new(entries)
    }

    /// Returns this tree with `top` laid over it.
    pub fn overlaid(self, top: Self) -> Result<Self> {
        let is_hidden = |entry: &Entry| {
            let mut above = entry.path.ancestors().skip(1).filter_map(|path| top.get(path));
            top.get(&entry.path).is_some() || above.any(|parent| !parent.node.is_directory())
        };
        let mut entries = self.entries;
        entries.retain(|entry| !is_hidden(entry));
        entries.extend(top.entries);
        Self::new(entries)
    }

    /// Returns the same entries, moved below `folder`.
    pub fn moved_into(self, folder: &Path) -> Result<Self> {
        Self::with_parents(
            self.entries.into_iter().map(|entry| Entry { path: folder.join(&entry.path), ..entry }).collect(),
        )
    }

    fn checked(entries: Vec<Entry>) -> Result<Self> {
        let mut validator = Validator::default();
        entries.iter().try_for_each(|entry| validator.check(entry))?;
        Ok(Self { entries, hard_links: Vec::new() })
    }

    /// Makes the paths of each group hard links to one file. Paths that are missing from the tree, or differ from
    /// the group's first, are ignored.
    pub fn with_hard_links(mut self, groups: impl IntoIterator<Item = Vec<PathBuf>>) -> Result<Self> {
        let mut hard_links = Vec::new();
        for paths in groups {
            let positions: BTreeSet<usize> = paths.iter().filter_map(|path| self.position(path)).collect();
            let Some(&original) = positions.first() else { continue };
            let all = positions.into_iter().map(|link| HardLink { link, original });
            hard_links.extend(all.filter(|link| self.can_link(*link)));
        }
        hard_links.sort_unstable();
        self.hard_links = hard_links;
        self.with_checked_links()
    }

    /// Sets each entry's mtime to what `change` returns. A hard link gets the mtime of its original.
    pub fn with_mtimes(mut self, mut change: impl FnMut(&Entry) -> Option<Mtime>) -> Self {
        for entry in &mut self.entries {
            entry.mtime = change(entry);
        }
        for &HardLink { link, original } in &self.hard_links {
            self.entries[link].mtime = self.entries[original].mtime;
        }
        self
    }

    fn can_link(&self, HardLink { link, original }: HardLink) -> bool {
        let both = self.entries.get(link).zip(self.entries.get(original));
        original < link
            && both.is_some_and(|(link, original)| {
                link.node.object().is_some()
                    && (&link.node, link.mtime, &link.owner)
                        == (&original.node, original.mtime, &original.owner)
            })
    }

    fn with_checked_links(self) -> Result<Self> {
        let is_sound = self.hard_links.is_sorted_by(|left, right| left.link < right.link)
            && self.hard_links.iter().all(|link| self.can_link(*link) && !self.is_hard_link(link.original));
        if is_sound { Ok(self) } else { Err(Error::InvalidTree("a hard link does not fit its files".into())) }
    }

    /// Returns the hard links, in the order of the entries. A tree that is built from this one's entries has copies
    /// instead.
    pub fn hard_links(&self) -> &[HardLink] {
        &self.hard_links
    }

    pub(crate) fn is_hard_link(&self, position: usize) -> bool {
        self.hard_links.binary_search_by_key(&position, |found| found.link).is_ok()
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn get(&self, path: &Path) -> Option<&Entry> {
        self.position(path).map(|index| &self.entries[index])
    }

    fn position(&self, path: &Path) -> Option<usize> {
        let plain: PathBuf = path.components().collect();
        self.entries.binary_search_by(|entry| order(&entry.path, &plain)).ok()
    }

    /// Returns the entries that `other` lacks, or has with a different node.
    pub fn beyond<'t>(&'t self, other: &'t Self) -> impl Iterator<Item = &'t Entry> {
        let mut theirs = other.entries.iter().peekable();
        self.entries.iter().filter(move |own| {
            while theirs.next_if(|their| order(&their.path, &own.path).is_lt()).is_some() {}
            theirs
                .next_if(|their| order(&their.path, &own.path).is_eq())
                .is_none_or(|same| same.node != own.node)
        })
    }

    /// Returns the digest and size of each file.
    pub fn objects(&self) -> impl Iterator<Item = (Digest, u64)> {
        self.entries.iter().filter_map(|entry| entry.node.object())
    }

    pub fn object_at(&self, path: &str) -> Option<(Digest, u64)> {
        self.get(path.as_ref())?.node.object()
    }

    /// Describes the content of each file and link outside `.git`, for comparing two runs.
    pub fn source_facts(&self) -> repro_model::Facts {
        let sources = self.entries.iter().filter(|entry| !entry.path.iter().any(|name| name == ".git"));
        let fact = |entry: &Entry| match &entry.node {
            Node::File { digest, mode, .. } => Some(format!("{digest} {mode:o}")),
            Node::Link(target) => Some(format!("a link to {}", target.display())),
            _ => None,
        };
        sources.filter_map(|entry| Some((entry.path.display().to_string(), fact(entry)?))).collect()
    }

    pub fn totals(&self) -> Totals {
        Totals::of(&self.entries)
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.write_to(&mut bytes).expect("writing to memory cannot fail");
        bytes
    }

    pub(crate) fn write_to(&self, out: &mut impl Write) -> io::Result<()> {
        let owned = self.entries.iter().enumerate();
        let owners: Vec<(usize, &Owner)> =
            owned.filter_map(|(position, entry)| Some((position, entry.owner.as_deref()?))).collect();
        let (format, lists) = match (owners.is_empty(), self.hard_links.is_empty()) {
            (true, true) => (FORMAT_WITHOUT_HARD_LINKS, Ok(Vec::new())),
            (true, false) => (FORMAT_WITHOUT_OWNERS, postcard::to_stdvec(&self.hard_links)),
            (false, _) => (FORMAT, postcard::to_stdvec(&(&self.hard_links, owners))),
        };
        writeln!(out, "{FORMAT_PREFIX}{format}")?;
        out.write_all(&lists.map_err(io::Error::other)?)?;
        let mut bytes = Vec::new();
        for entry in &self.entries {
            bytes.clear();
            bytes = postcard::to_extend(entry, bytes).map_err(io::Error::other)?;
            out.write_all(&bytes)?;
        }
        Ok(())
    }

    pub(crate) fn has_header(mut content: impl io::Read) -> bool {
        let mut start = [0; FORMAT_PREFIX.len()];
        content.read_exact(&mut start).is_ok() && start == FORMAT_PREFIX.as_bytes()
    }

    /// Whether the tree that starts with these bytes has owners.
    pub(crate) fn has_owners(content: impl io::Read) -> bool {
        let header = format!("{FORMAT_PREFIX}{FORMAT}\n");
        io::read_to_string(content.take(header.len() as u64)).is_ok_and(|start| start == header)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let (hard_links, owners, rest) = Self::read_header(bytes)?;
        Self { entries: Self::read_entries(rest, owners).collect::<Result<_>>()?, hard_links }
            .with_checked_links()
    }

    /// Decodes a tree's entries one at a time, and checks each as it comes.
    pub fn scan(bytes: &[u8]) -> Result<impl Iterator<Item = Result<Entry>>> {
        let (_, owners, rest) = Self::read_header(bytes)?;
        Ok(Self::read_entries(rest, owners))
    }

    /// Returns the hard links, the owners, and the bytes of the entries.
    fn read_header(bytes: &[u8]) -> Result<(Vec<HardLink>, Owners, &[u8])> {
        let mut parts =
            bytes.strip_prefix(FORMAT_PREFIX.as_bytes()).unwrap_or_default().splitn(2, |byte| *byte == b'\n');
        let format = parts.next().and_then(|number| str::from_utf8(number).ok()?.parse().ok());
        match (format, parts.next()) {
            (Some(FORMAT_WITHOUT_HARD_LINKS), Some(rest)) => Ok((Vec::new(), Vec::new(), rest)),
            (Some(FORMAT_WITHOUT_OWNERS), Some(rest)) => match postcard::take_from_bytes::<Vec<_>>(rest) {
                Ok((hard_links, rest)) if !hard_links.is_empty() => Ok((hard_links, Vec::new(), rest)),
                _ => Err(Error::InvalidTree("it lacks its list of hard links".into())),
            },
            (Some(FORMAT), Some(rest)) => match postcard::take_from_bytes::<(_, Owners)>(rest) {
                Ok(((hard_links, owners), rest)) if !owners.is_empty() => Ok((hard_links, owners, rest)),
                _ => Err(Error::InvalidTree("it lacks its list of owners".into())),
            },
            (Some(found), _) if found > FORMAT => {
                Err(Error::NewerFormat { what: "a tree".into(), found, known: FORMAT })
            }
            _ => Err(Error::InvalidTree("it has no header".into())),
        }
    }

    fn read_entries(mut rest: &[u8], owners: Owners) -> impl Iterator<Item = Result<Entry>> {
        let mut validator = Validator::default();
        let mut owners = owners.into_iter().peekable();
        (0..).map_while(move |position| {
            // Taking the rest ends the iteration if this entry cannot be decoded.
            let all = std::mem::take(&mut rest);
            if all.is_empty() {
                let is_stray = owners.by_ref().count() > 0;
                return is_stray
                    .then(|| Err(Error::InvalidTree("an owner is out of order or has no entry".into())));
            }
            let taken = postcard::take_from_bytes(all).map_err(|error| Error::InvalidTree(error.to_string()));
            Some(taken.and_then(|(entry, after)| {
                rest = after;
                validator.check(&entry)?;
                Ok(Entry {
                    owner: owners.next_if(|(of, _)| *of == position).map(|(_, owner)| owner.into()),
                    ..entry
                })
            }))
        })
    }
}

/// Pairs the positions of entries with their owners.
type Owners = Vec<(usize, Owner)>;

/// Orders plain paths as [`Path`] does, without parsing them: a slash comes before every other byte.
fn order(left: &Path, right: &Path) -> Ordering {
    let [left, right] = [left, right].map(|path| path.as_os_str().as_bytes());
    let rank = |byte: &u8| (*byte != b'/', *byte);
    match left.iter().zip(right).find(|(left, right)| left != right) {
        Some((left, right)) => rank(left).cmp(&rank(right)),
        None => left.len().cmp(&right.len()),
    }
}

/// Checks, one entry at a time, that entries form a valid [`Tree`].
#[derive(Default)]
struct Validator {
    previous: PathBuf,
    previous_is_directory: bool,
}

impl Validator {
    fn check(&mut self, Entry { path, node, .. }: &Entry) -> Result<()> {
        let invalid = |fault| Err(Error::InvalidTree(format!("`{}` {fault}", path.display())));
        let bytes = path.as_os_str().as_bytes();
        let previous = &self.previous;
        if bytes.contains(&0)
            || bytes.split(|byte| *byte == b'/').any(|part| matches!(part, b"" | b"." | b".."))
        {
            return invalid("is not a plain relative path");
        }
        if order(path, previous).is_le() {
            return invalid("is repeated or out of order");
        }
        // The parent must be the previous entry or one of its ancestors, which are all directories of the tree.
        let is_known = |slash: usize| match previous.as_os_str().as_bytes().strip_prefix(&bytes[..slash]) {
            Some([]) => self.previous_is_directory,
            below => matches!(below, Some([b'/', ..])),
        };
        if !bytes.iter().rposition(|byte| *byte == b'/').is_none_or(is_known) {
            return invalid("does not lie in a directory of the tree");
        }
        self.previous.clone_from(path);
        self.previous_is_directory = node.is_directory();
        Ok(())
    }
}

/// Serializes a path as bytes, since it need not be UTF-8.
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
