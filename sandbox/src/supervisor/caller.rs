//! Finds the file that a waiting thread's system call is about.

use std::ffi::{CStr, OsStr};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use nix::libc;
use rustix::fs::{Mode, OFlags};

use super::calls::Naming;
use crate::Files;
use crate::seccomp::Call;

impl Call {
    fn in_proc(&self, name: &str) -> String {
        format!("/proc/{}/{name}", self.thread)
    }

    /// Returns the id that the caller believes it has, in a sandbox with one id.
    pub(super) fn apparent_uid(&self) -> Option<u32> {
        std::fs::read_to_string(self.in_proc("uid_map")).ok()?.split_whitespace().next()?.parse().ok()
    }

    /// Returns the caller's uid on the host.
    pub(super) fn host_uid(&self) -> Option<u32> {
        let status = std::fs::read_to_string(self.in_proc("status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("Uid:"))?.split_whitespace().last()?.parse().ok()
    }

    /// Returns the filesystem as the caller sees it.
    pub(super) fn files(&self) -> io::Result<Files> {
        Files::under(self.in_proc("root").as_ref())
    }

    fn text(&self, position: usize) -> io::Result<PathBuf> {
        let mut bytes = [0; libc::PATH_MAX as usize];
        // The read ends early where the caller's memory does.
        let length =
            std::fs::File::open(self.in_proc("mem"))?.read_at(&mut bytes, self.arguments[position])?;
        let text = CStr::from_bytes_until_nul(&bytes[..length]).map_err(io::Error::other)?;
        Ok(OsStr::from_bytes(text.to_bytes()).into())
    }

    /// Returns the link in `/proc` that leads to a descriptor of the caller.
    fn link_to(&self, descriptor: i32) -> String {
        if descriptor == libc::AT_FDCWD {
            self.in_proc("cwd")
        } else {
            self.in_proc(&format!("fd/{descriptor}"))
        }
    }

    /// Returns the call's descriptor, and the path relative to that.
    fn operands(&self, naming: Naming) -> io::Result<(i32, PathBuf)> {
        Ok(match naming {
            Naming::Path { .. } => (libc::AT_FDCWD, self.text(0)?),
            Naming::Descriptor => (self.arguments[0] as i32, PathBuf::new()),
            Naming::At { .. } => (self.arguments[0] as i32, self.text(1)?),
        })
    }

    /// Returns the path that the call names, within [`Self::files`].
    pub(super) fn path(&self, naming: Naming) -> io::Result<PathBuf> {
        let (descriptor, path) = self.operands(naming)?;
        if path.is_absolute() {
            return Ok(path);
        }
        let start = std::fs::read_link(self.link_to(descriptor))?;
        // The kernel shows both paths from the top of the caller's mounts, which after `chroot` is not its root.
        let root = std::fs::read_link(self.in_proc("root"))?;
        Ok(Path::new("/").join(start.strip_prefix(root).map_err(io::Error::other)?).join(path))
    }

    /// Opens the file that the call names, for no reading or writing.
    pub(super) fn open(&self, naming: Naming) -> io::Result<OwnedFd> {
        let (descriptor, path) = self.operands(naming)?;
        if path.as_os_str().is_empty() {
            return Ok(rustix::fs::open(
                self.link_to(descriptor),
                OFlags::PATH | OFlags::CLOEXEC,
                Mode::empty(),
            )?);
        }
        let follows_links = match naming {
            Naming::Path { follows_links } => follows_links,
            Naming::At { flags: Some(flags) } => {
                self.arguments[flags] as i32 & libc::AT_SYMLINK_NOFOLLOW == 0
            }
            _ => true,
        };
        let flags = if follows_links { OFlags::PATH } else { OFlags::PATH | OFlags::NOFOLLOW };
        self.files()?.resolve(&self.path(naming)?, flags)
    }
}

/// Returns a path that leads to the open file, for the calls that take no `O_PATH` descriptor.
pub fn path_to(file: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}
