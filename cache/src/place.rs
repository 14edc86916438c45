//! Where trees are taken from and written to, and how that work is watched.

use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags};

use crate::Totals;

/// A name in an open directory, or `.` for the directory itself. No link is followed from there on, so
/// nothing outside is read or written, whatever another process does meanwhile.
pub struct Place {
    pub directory: OwnedFd,
    pub name: OsString,
    /// What messages call it.
    pub shown: PathBuf,
}

impl Place {
    /// The path from the directory to what lies at `within`.
    pub(crate) fn route(&self, within: &Path) -> PathBuf {
        joined(self.name.as_ref(), within)
    }

    pub(crate) fn open(&self, route: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        let confined = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        rustix::fs::openat2(&self.directory, route, flags | OFlags::CLOEXEC, Mode::empty(), confined)
    }

    /// Names what lies at `within` in an error.
    pub(crate) fn about<E: Into<std::io::Error>>(&self, within: &Path) -> impl Fn(E) -> std::io::Error {
        move |error| crate::error::about(&joined(&self.shown, within))(error)
    }
}

/// Like [`Path::join`], but an empty `rest` adds no slash.
pub fn joined(base: &Path, rest: &Path) -> PathBuf {
    if rest.as_os_str().is_empty() { base.into() } else { [base, rest].iter().collect() }
}

/// A route's directory and its last name.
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

    /// Asked often. Once it is true, work stops with [`crate::Error::Interrupted`].
    fn should_stop(&self) -> bool {
        false
    }
}

impl Meter for () {}

pub(crate) fn advance(meter: &dyn Meter, bytes: usize) -> crate::Result<()> {
    meter.advance(bytes as u64);
    if meter.should_stop() { Err(crate::Error::Interrupted) } else { Ok(()) }
}
