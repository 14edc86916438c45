//! Reads a tar archive into the store. Nothing in it is ever made on the host under its own name.

use std::cell::Cell;
use std::io::{self, BufRead, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use repro_cache::{Batch, Entry, LINKED, Mtime, Node, joined};
use tar::EntryType;

use super::changes::Changes;
use super::view::Lookup;
use crate::{Error, Result};

const MAX_ENTRIES: usize = 2_000_000;
/// For all the paths and link targets of one archive.
const MAX_NAME_BYTES: usize = 256 << 20;
const MAX_PATH_BYTES: usize = 4000;
/// For the long names and attributes before one file.
const MAX_HEADER_BYTES: u64 = 4 << 20;
/// Compressed data may grow this many times, and by so much more.
const MAX_RATIO: u64 = 100;
const SPARE_BYTES: u64 = 512 << 20;
pub(super) const WHITEOUT: &str = ".wh.";
pub(super) const OPAQUE_WHITEOUT: &str = ".wh..wh..opq";

#[derive(Default)]
pub struct Archive {
    members: Vec<Member>,
    /// The device nodes and pipes, which are left out.
    pub special: usize,
}

enum Member {
    Entry(Entry),
    HardLink { path: PathBuf, target: PathBuf },
}

pub fn check_growth(packed: u64, unpacked: u64) -> io::Result<()> {
    if unpacked > packed.saturating_mul(MAX_RATIO) + SPARE_BYTES {
        return Err(io::Error::other(format!(
            "it grows to more than {MAX_RATIO} times its size, which is the limit"
        )));
    }
    Ok(())
}

/// What the stream holds, without any gzip, zstd, xz or bzip2 around it.
pub fn decompressed<'r>(mut stream: impl BufRead + 'r) -> io::Result<Box<dyn Read + 'r>> {
    let mut start = Vec::new();
    stream.by_ref().take(6).read_to_end(&mut start)?;
    let whole = io::Cursor::new(start.clone()).chain(stream);
    Ok(match start[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(whole)?)
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0] => Box::new(liblzma::bufread::XzDecoder::new_multi_decoder(whole)),
        [b'B', b'Z', b'h', b'1'..=b'9', 0x31, 0x41] => Box::new(bzip2::bufread::MultiBzDecoder::new(whole)),
        _ => Box::new(whole),
    })
}

/// The path from the archive's root.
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

/// Gives no more than its allowance, which keeps a header from filling the memory.
struct Rationed<'a, R> {
    stream: R,
    position: usize,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut count = self.stream.read(buffer)?;
        // `umoci insert` ends an archive with its last file's last byte, and Docker takes that.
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

impl Archive {
    /// Adds the files' contents to the batch.
    pub fn read(batch: &Batch, stream: impl Read) -> Result<Self> {
        let (allowance, mut add) = (Cell::new(MAX_HEADER_BYTES), batch.adder());
        let mut tar = tar::Archive::new(Rationed { stream, position: 0, allowance: &allowance });
        let (mut archive, mut names, mut holes) = (Self::default(), 0, 0u64);
        for member in tar.entries()? {
            let mut member = member?;
            let (path, target) =
                (plain(&member.path()?)?, member.link_name()?.unwrap_or_default().into_owned());
            let (kind, mode) =
                (member.header().entry_type(), member.header().mode().unwrap_or(0o644) as u16 & 0o7777);
            let mtime = member
                .header()
                .mtime()
                .ok()
                .map(|seconds| Mtime { seconds: seconds.cast_signed(), nanoseconds: 0 });
            names += path.as_os_str().len() + target.as_os_str().len();
            if archive.members.len() == MAX_ENTRIES || names > MAX_NAME_BYTES {
                return Err(
                    io::Error::other("it has more than 2,000,000 files, or 256 MiB of their names").into()
                );
            }
            holes = holes.saturating_add(if kind.is_gnu_sparse() { member.size() } else { 0 });
            check_growth(0, holes)?;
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
            archive.members.extend(node.map(|node| Member::Entry(Entry { path, mtime, node })));
            allowance.set(MAX_HEADER_BYTES);
        }
        Ok(archive)
    }

    /// Lays it out in `folder`. In a layer, whiteouts delete.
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
                            changes.put(Entry { path, mtime: None, node: Node::Deleted })?;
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

/// Says what a fault in the data is about. The machine's own faults stay what they are.
pub fn blame(what: &str, error: Error) -> Error {
    match error {
        Error::Store(repro_cache::Error::Io(cause))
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
