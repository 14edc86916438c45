//! On GitHub an action runs as the steps' user. A built-in one runs on the host, and so asks here what that user may do.

use std::io;
use std::path::{Path, PathBuf};

use repro_sandbox::{Access, Sandbox};
use rustix::fs::{AtFlags, Gid, OFlags, Uid};

#[derive(Clone, Copy)]
pub struct Rights<'a> {
    pub(crate) sandbox: &'a Sandbox,
    pub(crate) is_runner: bool,
    /// The host's ids of a container's user.
    pub(crate) owner: Option<(u32, u32)>,
}

impl Rights<'_> {
    /// Fails if `runner` would be refused. A container's user is taken to be allowed.
    pub fn check(self, access: Access, paths: &[PathBuf]) -> io::Result<()> {
        if self.is_runner { self.sandbox.check_access(access, paths) } else { Ok(()) }
    }

    /// Gives files that the host has written, at these paths within `folder`, to a container's user.
    pub fn hand_over<'p>(self, folder: &Path, paths: impl Iterator<Item = &'p Path>) -> io::Result<()> {
        let Some((uid, gid)) = self.owner else { return Ok(()) };
        for path in paths {
            let file = self
                .sandbox
                .files()
                .resolve(&repro_cache::joined(folder, path), OFlags::PATH | OFlags::NOFOLLOW)?;
            rustix::fs::chownat(
                file,
                "",
                Some(Uid::from_raw(uid)),
                Some(Gid::from_raw(gid)),
                AtFlags::EMPTY_PATH,
            )?;
        }
        Ok(())
    }
}
