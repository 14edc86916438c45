//! Access from the host to files that untrusted commands control.
//!
//! The kernel resolves every path as if the given directory were the root, so no symbolic link and
//! no `..` leads out of it.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use backon::{BlockingRetryable, ConstantBuilder};
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

const SYSFS_MAGIC: rustix::fs::FsWord = 0x6265_6572;
const OVERLAYFS_MAGIC: rustix::fs::FsWord = 0x794c_7630;

/// A directory tree that paths cannot escape.
#[derive(Debug)]
pub struct Files(OwnedFd);

/// A path on the host to an entry of [`Files`]. Its directory is held open, so only its last part is a step's to
/// choose. Whoever uses it must not follow a link there.
pub struct HostPath {
    path: PathBuf,
    _directory: OwnedFd,
}

impl HostPath {
    fn new(directory: OwnedFd, name: &OsStr) -> Self {
        let path = Path::new(&format!("/proc/self/fd/{}", directory.as_raw_fd())).join(name);
        Self { path, _directory: directory }
    }
}

impl std::ops::Deref for HostPath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.path
    }
}

/// The type of a directory entry. Links are not followed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    File,
    Directory,
    Link,
    Other,
}

impl From<FileType> for Kind {
    fn from(kind: FileType) -> Self {
        match kind {
            FileType::RegularFile => Self::File,
            FileType::Directory => Self::Directory,
            FileType::Symlink => Self::Link,
            _ => Self::Other,
        }
    }
}

impl From<&Metadata> for Kind {
    fn from(metadata: &Metadata) -> Self {
        FileType::from_raw_mode(metadata.mode()).into()
    }
}

impl From<OwnedFd> for Files {
    fn from(root: OwnedFd) -> Self {
        Self(root)
    }
}

impl Files {
    /// Confines paths to a directory of the host.
    pub fn under(directory: &Path) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        rustix::fs::open(directory, flags, Mode::empty()).map(Self).map_err(about(directory))
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    /// Opens `path` with these flags. A file that this creates gets mode 644.
    pub fn resolve(&self, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        let mode = Mode::from_raw_mode(if flags.contains(OFlags::CREATE) { 0o644 } else { 0 });
        let confined = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        let open = || {
            rustix::fs::openat2(&self.0, Path::new("/").join(path), flags | OFlags::CLOEXEC, mode, confined)
        };
        // The kernel asks for another try when any rename races with a `..`.
        let at_once = ConstantBuilder::new().with_delay(Duration::ZERO).with_max_times(99);
        open.retry(at_once).when(|error| *error == Errno::AGAIN).call().map_err(about(path))
    }

    /// Returns the metadata of `path`, following links.
    pub fn metadata(&self, path: &Path) -> io::Result<Metadata> {
        File::from(self.resolve(path, OFlags::PATH)?).metadata().map_err(about(path))
    }

    /// Returns the type of `path` itself, which may be a link.
    pub fn kind(&self, path: &Path) -> io::Result<Kind> {
        let entry = File::from(self.resolve(path, OFlags::PATH | OFlags::NOFOLLOW)?);
        Ok(Kind::from(&entry.metadata().map_err(about(path))?))
    }

    /// Opens a regular file for reading. A pipe or a device is refused, so reads cannot hang. So is a file
    /// of `/proc` or `/sys`, which would be read with this process's rights.
    pub fn open(&self, path: &Path) -> io::Result<File> {
        let file = File::from(self.resolve(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?);
        let filesystem = rustix::fs::fstatfs(&file).map_err(about(path))?.f_type;
        let is_virtual = [rustix::fs::PROC_SUPER_MAGIC, SYSFS_MAGIC].contains(&filesystem);
        if file.metadata().map_err(about(path))?.is_file() && !is_virtual {
            Ok(file)
        } else {
            Err(about(path)(io::Error::other("not a regular file")))
        }
    }

    /// Reads a regular file of at most `limit` bytes.
    pub fn read(&self, path: &Path, limit: u64) -> io::Result<Vec<u8>> {
        let mut content = Vec::new();
        let size = self.open(path)?.take(limit + 1).read_to_end(&mut content).map_err(about(path))?;
        if size as u64 > limit {
            return Err(about(path)(io::Error::new(
                io::ErrorKind::FileTooLarge,
                format!("larger than {limit} bytes"),
            )));
        }
        Ok(content)
    }

    /// Creates a file, and its parents, in place of any file or link at `path`.
    pub fn write(&self, path: &Path, content: &[u8]) -> io::Result<()> {
        let (parent, name) = self.parent_of(path)?;
        // Replacing the entry, instead of truncating it, never writes through a link that a step left there.
        rustix::fs::unlinkat(&parent, name, AtFlags::empty()).ok();
        let mut file = File::from(self.resolve(path, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?);
        file.write_all(content).map_err(about(path))
    }

    /// Opens a directory, which is created with its parents if need be.
    pub fn create_directory(&self, path: &Path) -> io::Result<OwnedFd> {
        let open = || self.resolve(path, OFlags::PATH | OFlags::DIRECTORY);
        match open() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let (parent, name) = self.parent_of(path)?;
                match rustix::fs::mkdirat(&parent, name, Mode::from_raw_mode(0o755)) {
                    Ok(()) | Err(Errno::EXIST) => open(),
                    Err(error) => Err(about(path)(error)),
                }
            }
            result => result,
        }
    }

    /// Opens the directory that holds `path`, creating it if need be. Also returns the name within it.
    pub fn parent_of<'a>(&self, path: &'a Path) -> io::Result<(OwnedFd, &'a OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or_else(|| about(path)(Errno::INVAL))?;
        Ok((self.create_directory(parent)?, name))
    }

    /// Returns the target of the link at `path`.
    pub fn read_link(&self, path: &Path) -> io::Result<PathBuf> {
        let link = self.resolve(path, OFlags::PATH | OFlags::NOFOLLOW)?;
        let target = rustix::fs::readlinkat(link, "", Vec::new()).map_err(about(path))?;
        Ok(OsString::from_vec(target.into_bytes()).into())
    }

    /// Returns a name by which this process can reach `path`, whose directory must exist.
    pub fn host_path(&self, path: &Path) -> io::Result<HostPath> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or_else(|| about(path)(Errno::INVAL))?;
        Ok(HostPath::new(self.resolve(parent, OFlags::PATH | OFlags::DIRECTORY)?, name))
    }

    /// Does the same, and creates the directory if need be.
    pub fn new_host_path(&self, path: &Path) -> io::Result<HostPath> {
        let (directory, name) = self.parent_of(path)?;
        Ok(HostPath::new(directory, name))
    }

    /// Lists a directory's entries, sorted by name.
    pub fn list(&self, path: &Path) -> io::Result<Vec<(OsString, Kind)>> {
        let directory = self.resolve(path, OFlags::RDONLY | OFlags::DIRECTORY)?;
        let mut entries = Vec::new();
        for entry in Dir::read_from(&directory).map_err(about(path))? {
            let entry = entry.map_err(about(path))?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            let kind = match entry.file_type() {
                // Some filesystems do not give the type in a listing.
                FileType::Unknown => {
                    let status = rustix::fs::statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW);
                    FileType::from_raw_mode(status.map_err(about(&path.join(name)))?.st_mode)
                }
                known => known,
            };
            if name != "." && name != ".." {
                entries.push((name.to_owned(), kind.into()));
            }
        }
        entries.sort_by(|left, right| left.0.cmp(&right.0));
        Ok(entries)
    }
}

pub(crate) fn is_on_overlay(file: impl std::os::fd::AsFd) -> bool {
    rustix::fs::fstatfs(file).is_ok_and(|found| found.f_type == OVERLAYFS_MAGIC)
}

/// Adds `path` to an error's message, and keeps its kind.
pub(crate) fn about<E: Into<io::Error>>(path: &Path) -> impl Fn(E) -> io::Error {
    move |error| {
        let error = error.into();
        io::Error::new(error.kind(), format!("{}: {error}", path.display()))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_and_dots_never_lead_outside() {
        let outer = tempfile::tempdir().unwrap();
        let root = outer.path().join("root");
        let secret = outer.path().join("secret");
        fs::create_dir(&root).unwrap();
        fs::write(&secret, "host").unwrap();
        symlink(&secret, root.join("absolute")).unwrap();
        symlink("../secret", root.join("relative")).unwrap();
        symlink("..", root.join("up")).unwrap();
        let files = Files::under(&root).unwrap();
        for path in ["absolute", "relative", "up/secret", "../secret"].map(Path::new) {
            assert!(!files.read(path, 100).is_ok_and(|content| content == b"host"), "{path:?}");
            files.write(path, b"inside").unwrap();
            assert_eq!(files.read(path, 100).unwrap(), b"inside");
        }
        assert_eq!(fs::read(&secret).unwrap(), b"host");
    }

    #[test]
    fn pipes_and_large_files_are_refused() {
        let root = tempfile::tempdir().unwrap();
        nix::unistd::mkfifo(&root.path().join("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
        let files = Files::under(root.path()).unwrap();
        files.write("a/b/large".as_ref(), b"12345").unwrap();
        assert_eq!(files.read("pipe".as_ref(), 4).unwrap_err().to_string(), "pipe: not a regular file");
        assert_eq!(
            files.read("a/b/large".as_ref(), 4).unwrap_err().to_string(),
            "a/b/large: larger than 4 bytes"
        );
    }
}
