//! Where a restore keeps a new file until it may replace the old one, so that a kill leaves none in the user's folder.
//!
//! That is the lease's own folder, wherever a file can be moved from there. Otherwise it lies beside the old one, and
//! its path is first written to the lease's journal. Whoever deletes a dead lease deletes the files in its journal.

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use rustix::fs::{AtFlags, Mode, StatxFlags};

const JOURNAL: &str = "staged";
const PREFIX: &str = ".repro-";

pub struct Staging {
    pub folder: OwnedFd,
    /// The properties of `folder`, or `None` if every file must be staged beside the one that it replaces.
    properties: Option<DirectoryProperties>,
    journal: PathBuf,
    /// A random number that keeps this restore's temporary names apart from all others.
    token: u64,
}

/// What two directories must share so that a file made in one can be moved to the other, and looks as if it was
/// made there.
#[derive(PartialEq)]
struct DirectoryProperties {
    mount: u64,
    device: (u32, u32),
    inherited_group: Option<u32>,
}

impl DirectoryProperties {
    fn of(directory: &OwnedFd) -> Option<Self> {
        let wanted = StatxFlags::MNT_ID | StatxFlags::MODE | StatxFlags::GID;
        let found = rustix::fs::statx(directory, "", AtFlags::EMPTY_PATH, wanted).ok()?;
        Some(Self {
            mount: found.stx_mnt_id,
            device: (found.stx_dev_major, found.stx_dev_minor),
            inherited_group: Mode::from(u32::from(found.stx_mode))
                .contains(Mode::SGID)
                .then_some(found.stx_gid),
        })
    }
}

impl Staging {
    /// Prepares to stage files in `lease`, which is the folder of a lease.
    pub fn new(lease: &Path) -> io::Result<Self> {
        let folder: OwnedFd = fs::File::open(lease)?.into_parts().0.into();
        Ok(Self {
            properties: DirectoryProperties::of(&folder),
            folder,
            journal: lease.join(JOURNAL),
            token: fastrand::u64(..),
        })
    }

    /// Stages every file beside the one that it replaces.
    pub fn only_beside(self) -> Self {
        Self { properties: None, ..self }
    }

    pub fn can_move_to(&self, directory: &OwnedFd) -> bool {
        self.properties.is_some() && self.properties == DirectoryProperties::of(directory)
    }

    /// Returns the temporary name of the entry at this position.
    pub fn name(&self, position: usize) -> OsString {
        format!("{PREFIX}{:016x}-{position}", self.token).into()
    }

    /// Writes a temporary name to the journal. Call this before creating that name in `directory`.
    pub fn note(&self, directory: &OwnedFd, position: usize) -> io::Result<()> {
        // A sandbox's path leads elsewhere on the host, where nothing has this name.
        let Ok(folder) = fs::read_link(format!("/proc/self/fd/{}", directory.as_raw_fd())) else {
            return Ok(());
        };
        let line = [folder.join(self.name(position)).as_os_str().as_bytes(), b"\0"].concat();
        fs::OpenOptions::new().create(true).append(true).open(&self.journal)?.write_all(&line)
    }
}

/// Deletes what the restores of a dead lease left outside its folder.
pub fn remove_staged(lease: &Path) {
    let journal = std::fs::read(lease.join(JOURNAL)).unwrap_or_default();
    for line in journal.split_inclusive(|byte| *byte == 0).filter_map(|line| line.strip_suffix(b"\0")) {
        let path = Path::new(OsStr::from_bytes(line));
        if path.file_name().is_some_and(|name| name.as_bytes().starts_with(PREFIX.as_bytes())) {
            std::fs::remove_file(path).ok();
        }
    }
}
