//! Reads a tar archive into the store. Nothing in it is ever made on the host under its own name.

use std::cell::Cell;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use repro_cache::{Batch, CAPABILITIES, Entry, LINKED, Mtime, Node, Owner, joined, parse_capabilities};
use tar::EntryType;

use super::changes::Changes;
use super::view::Lookup;
use crate::compression::check_growth;
use crate::{Error, Result};

const MAX_ENTRIES: usize = 2_000_000;
/// The limit on the total length of one archive's paths and link targets.
const MAX_NAME_BYTES: usize = 256 << 20;
const MAX_PATH_BYTES: usize = 4000;
/// The limit on the long names and attributes that precede one file.
const MAX_HEADER_BYTES: u64 = 4 << 20;

/// Starts the key of an extended attribute in a pax header.
pub(super) const PAX_ATTRIBUTE: &str = "SCHILY.xattr.";
pub(super) const WHITEOUT: &str = ".wh.";
pub(super) const OPAQUE_WHITEOUT: &str = ".wh..wh..opq";

#[derive(Default)]
pub struct Archive {
    members: Vec<Member>,
    /// Counts the device nodes and pipes, which are left out.
    pub special: usize,
}

enum Member {
    Entry(Entry),
    HardLink { path: PathBuf, target: PathBuf },
}

/// Makes a member's path relative to the archive's root. Refuses one that holds `..` or is too long.
pub(super) fn plain(path: &Path) -> io::Result<PathBuf> {
    let refuse =
        |fault| Err(io::Error::other(format!("the path `{:.200}` {fault}", path.display().to_string())));
    if path.components().any(|part| part == Component::ParentDir) {
        return refuse("holds `..`");
    }
    if path.as_os_str().len() > MAX_PATH_BYTES || path.iter().any(|name| name.len() > 255) {
        return refuse("is too long");
    }
    Ok(path.components().filter(|part| matches!(part, Component::Normal(_))).collect())
}

/// A reader that fails when its allowance is used up, which keeps a header from filling the memory.
struct HeaderLimit<'a, R> {
    stream: R,
    position: usize,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for HeaderLimit<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut count = self.stream.read(buffer)?;
        // `umoci insert` does not pad an archive's last file. Docker accepts that, so the padding is supplied
        // here.
        if count == 0 && self.allowance.get() <= MAX_HEADER_BYTES {
            count = buffer.len().min(self.position.next_multiple_of(512) - self.position);
            buffer[..count].fill(0);
        }
        self.position += count;
        let left = self.allowance.get().checked_sub(count as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("a header is larger than 4 MiB"))?);
        Ok(count)
    }
}

/// Reads a member's owner. An extended header overrides the ids of the plain one.
fn owner_of(member: &mut tar::Entry<impl Read>) -> io::Result<Owner> {
    let id = |field: io::Result<u64>| field.ok().and_then(|id| id.try_into().ok()).unwrap_or(0);
    let mut owner = Owner::of((id(member.header().uid()), id(member.header().gid())));
    // For a global header, asking would read its content.
    if !member.header().entry_type().is_pax_global_extensions() {
        for extension in member.pax_extensions()?.into_iter().flatten().flatten() {
            if extension.key().ok().and_then(|key| key.strip_prefix(PAX_ATTRIBUTE)) == Some(CAPABILITIES) {
                owner.capabilities = parse_capabilities(extension.value_bytes());
            }
        }
    }
    Ok(owner)
}

impl Archive {
    /// Gives all members to this user and group.
    pub fn change_owner(&mut self, ids: (u32, u32)) {
        for member in &mut self.members {
            if let Member::Entry(entry) = member {
                entry.owner =
                    Owner { ids, ..entry.owner.as_deref().copied().unwrap_or_default() }.unless_root();
            }
        }
    }

    /// Reads a tar stream, and adds the contents of its files to the batch.
    pub fn read(batch: &Batch, stream: impl Read) -> Result<Self> {
        let allowance = Cell::new(MAX_HEADER_BYTES);
        let mut add = batch.adder();
        let mut tar = tar::Archive::new(HeaderLimit { stream, position: 0, allowance: &allowance });
        let mut archive = Self::default();
        let mut names = 0;
        let mut holes = 0u64;
        for member in tar.entries()? {
            let mut member = member?;
            let path = plain(&member.path()?)?;
            let target = member.link_name()?.unwrap_or_default().into_owned();
            let kind = member.header().entry_type();
            let mode = member.header().mode().unwrap_or(0o644) as u16 & 0o7777;
            let mtime = member
                .header()
                .mtime()
                .ok()
                .map(|seconds| Mtime { seconds: seconds.cast_signed(), nanoseconds: 0 });
            let owner = owner_of(&mut member)?.unless_root();
            names += path.as_os_str().len() + target.as_os_str().len();
            if archive.members.len() == MAX_ENTRIES || names > MAX_NAME_BYTES {
                return Err(
                    io::Error::other("it has more than 2,000,000 files, or 256 MiB of their names").into()
                );
            }
            // A sparse file expands after decompression, so it needs a limit of its own.
            holes = holes.saturating_add(if kind.is_gnu_sparse() { member.size() } else { 0 });
            check_growth(0, holes)?;
            // The allowance limits only headers, and not a file's content.
            allowance.set(u64::MAX);
            let node = match kind {
                EntryType::Directory => Some(Node::Directory { mode, opaque: false }),
                EntryType::Regular if member.path_bytes().ends_with(b"/") => {
                    Some(Node::Directory { mode, opaque: false })
                }
                EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                    let added = add(&mut member)?;
                    if added.size < member.size() {
                        return Err(io::Error::other(format!("it ends within `{}`", path.display())).into());
                    }
                    Some(Node::File { mode, size: added.size, digest: added.digest, crc: None })
                }
                EntryType::Symlink => Some(Node::Link(target)),
                EntryType::Link => {
                    archive.members.push(Member::HardLink { path: path.clone(), target: plain(&target)? });
                    None
                }
                _ => {
                    archive.special += usize::from(!kind.is_pax_global_extensions());
                    None
                }
            };
            archive.members.extend(node.map(|node| Member::Entry(Entry { path, mtime, node, owner })));
            allowance.set(MAX_HEADER_BYTES);
        }
        Ok(archive)
    }

    /// Places the archive's members under `folder`. If it is an image's layer, its whiteouts delete files.
    pub fn apply(self, changes: &mut Changes, folder: &Path, is_layer: bool) -> Result<()> {
        for member in self.members {
            match member {
                Member::Entry(Entry { path, .. }) if path.as_os_str().is_empty() => {}
                Member::Entry(entry) => {
                    let path = joined(folder, &entry.path);
                    let name = path.file_name().unwrap_or_default().as_bytes();
                    match name.strip_prefix(WHITEOUT.as_bytes()).filter(|_| is_layer) {
                        Some(_) if name == OPAQUE_WHITEOUT.as_bytes() => {
                            changes.clear(path.parent().unwrap_or(folder))?
                        }
                        Some(b"" | b"." | b"..") => {
                            return Err(
                                io::Error::other(format!("`{}` deletes no file", path.display())).into()
                            );
                        }
                        Some(hidden) => {
                            let path = path.with_file_name(std::ffi::OsStr::from_bytes(hidden));
                            changes.put(Entry::new(path, Node::Deleted))?;
                        }
                        None => changes.put(Entry { path, ..entry })?,
                    }
                }
                Member::HardLink { path, target } => {
                    let first = changes
                        .get(&changes.locate(&folder.join(&target))?)
                        .filter(|first| !first.node.is_directory());
                    let absent = || {
                        io::Error::other(format!(
                            "`{}` is a hard link to `{}`, which is no file",
                            path.display(),
                            target.display()
                        ))
                    };
                    let mut first = first.ok_or_else(absent)?.clone();
                    if let Node::File { mode, .. } = &mut first.node {
                        *mode |= LINKED;
                    }
                    changes.put(first.clone())?;
                    changes.put(Entry { path: folder.join(path), ..first })?;
                }
            }
        }
        Ok(())
    }
}

/// Turns an error that malformed data causes into one that names `what`. The machine's own faults pass
/// unchanged.
pub fn as_unpack_error(what: &str, error: Error) -> Error {
    match error {
        // The store reads a member's content itself, so a fault in the data can come back as its error.
        Error::Io(cause) | Error::Store(repro_cache::Error::Io(cause))
            if matches!(
                cause.kind(),
                io::ErrorKind::Other
                    | io::ErrorKind::InvalidData
                    | io::ErrorKind::InvalidInput
                    | io::ErrorKind::UnexpectedEof
            ) =>
        {
            Error::Unpack { package: what.into(), cause }
        }
        other => other,
    }
}
