//! Where trees are taken from and written to, and how that work is watched.

use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags, Stat};

use crate::error::with_path;
use crate::{Error, Result, Totals};

/// A name in an open directory, or `.` for the directory itself. No link is followed from there on, so
/// nothing outside is read or written, whatever another process does meanwhile.
pub struct Place {
    pub directory: OwnedFd,
    pub name: OsString,
    /// The path that messages show for this place.
    pub shown: PathBuf,
}

impl Place {
    /// Turns a path within the place into a path from [`Place::directory`].
    pub(crate) fn route(&self, within: &Path) -> PathBuf {
        joined(self.name.as_ref(), within)
    }

    pub(crate) fn open(&self, route: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        let confined = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        rustix::fs::openat2(&self.directory, route, flags | OFlags::CLOEXEC, Mode::empty(), confined)
    }

    /// Returns a function that reports an I/O error as one about the file at `within`.
    pub(crate) fn file_error<E: Into<std::io::Error>>(&self, within: &Path) -> impl Fn(E) -> Error {
        move |error| Error::File(with_path(&joined(&self.shown, within))(error))
    }
}

/// Like [`Path::join`], but an empty `rest` adds no slash.
pub fn joined(base: &Path, rest: &Path) -> PathBuf {
    if rest.as_os_str().is_empty() { base.into() } else { [base, rest].iter().collect() }
}

/// Splits a path into its directory and its last name.
pub(crate) fn split(route: &Path) -> (&Path, &OsStr) {
    let bytes = route.as_os_str().as_bytes();
    match bytes.iter().rposition(|byte| *byte == b'/') {
        Some(slash) => (OsStr::from_bytes(&bytes[..slash]).as_ref(), OsStr::from_bytes(&bytes[slash + 1..])),
        None => (".".as_ref(), route.as_os_str()),
    }
}

/// Watches long work, and may end it.
pub trait Meter: Sync {
    fn begin(&self, _work: Totals) {}

    fn advance(&self, _bytes: u64) {}

    /// The work calls this often, and stops with [`Error::Interrupted`] once it returns true.
    fn should_stop(&self) -> bool {
        false
    }
}

impl Meter for () {}

/// Reports progress, and fails if the meter asks to stop.
pub(crate) fn advance(meter: &dyn Meter, bytes: usize) -> Result<()> {
    meter.advance(bytes as u64);
    if meter.should_stop() { Err(Error::Interrupted) } else { Ok(()) }
}

/// Returns a file's permission bits, as a tree stores them.
pub(crate) fn mode(found: &Stat) -> u16 {
    (found.st_mode & 0o7777) as u16
}
