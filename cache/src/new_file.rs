//! A file in a folder of the user's, which appears whole or not at all, and leaves nothing behind if we are killed.
//!
//! It has no name while it is written. It needs a temporary one to replace another file, and throughout on a
//! filesystem such as NFS. Its lock then tells the next writer in that folder whether the name was abandoned.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;

use crate::error::about;

const SUFFIX: &str = ".repro-part";

pub struct NewFile {
    file: File,
    /// Its temporary name, and whether it has that name now.
    temporary: PathBuf,
    is_named: bool,
}

impl NewFile {
    /// Begins a file in the folder of `path`. The umask applies to `mode`.
    pub fn beside(path: &Path, mode: u32) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        let folder = path.parent().unwrap_or(&path);
        remove_abandoned(folder);
        let start: String = path.file_name().unwrap_or_default().to_string_lossy().chars().take(40).collect();
        let temporary = folder.join(format!(".{start}.{:016x}{SUFFIX}", fastrand::u64(..)));
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        loop {
            let unnamed = rustix::fs::open(folder, flags, Mode::from(mode)).map(File::from);
            let is_named = unnamed.is_err();
            let named =
                |_| File::options().read(true).write(true).create_new(true).mode(mode).open(&temporary);
            let file = unnamed.or_else(named).map_err(about(folder))?;
            // Where there are no locks, no name counts as abandoned either.
            file.lock().ok();
            // Until it was locked, another process could take it for abandoned.
            if !is_named || file.metadata()?.nlink() > 0 {
                return Ok(Self { file, temporary, is_named });
            }
        }
    }

    /// Gives `path` this content. A link there is followed, and a file keeps its mode. A device or a pipe is written to.
    pub fn write(path: &Path, content: &[u8]) -> io::Result<()> {
        let found = std::fs::metadata(path).ok();
        if found.as_ref().is_some_and(|found| !found.is_file()) {
            return fs_err::write(path, content);
        }
        let path = std::fs::canonicalize(path).unwrap_or_else(|_| path.into());
        let new = Self::beside(&path, 0o666)?;
        if let Some(found) = found {
            new.file.set_permissions(Permissions::from_mode(found.mode() & 0o777))?;
        }
        new.file().write_all(content).map_err(about(&path))?;
        new.persist(&path)
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Syncs it, and puts it in the place of any file at `path`, on the same filesystem.
    pub fn persist(mut self, path: &Path) -> io::Result<()> {
        self.file.sync_all().map_err(about(path))?;
        if !self.is_named {
            let open = format!("/proc/self/fd/{}", self.file.as_raw_fd());
            let link = |name: &Path| rustix::fs::linkat(CWD, &open, CWD, name, AtFlags::SYMLINK_FOLLOW);
            match link(path) {
                Err(Errno::EXIST) => link(&self.temporary).map_err(about(path))?,
                linked => return linked.map_err(about(path)),
            }
            self.is_named = true;
        }
        std::fs::rename(&self.temporary, path).map_err(about(path))?;
        self.is_named = false;
        Ok(())
    }
}

impl Drop for NewFile {
    fn drop(&mut self) {
        if self.is_named {
            std::fs::remove_file(&self.temporary).ok();
        }
    }
}

fn remove_abandoned(folder: &Path) {
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let is_ours = name.as_bytes().starts_with(b".")
            && name.as_bytes().ends_with(SUFFIX.as_bytes())
            && entry.file_type().is_ok_and(|kind| kind.is_file());
        // NFS locks only what is open for writing.
        if is_ours
            && let Ok(file) = File::options().write(true).open(entry.path())
            && file.try_lock().is_ok()
        {
            std::fs::remove_file(entry.path()).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_finished_files_stay_in_the_folder() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out");
        let count = || folder.path().read_dir().unwrap().count();
        std::fs::write(folder.path().join(format!(".out.1{SUFFIX}")), "of a killed process").unwrap();
        NewFile::beside(&path, 0o600).unwrap().file().write_all(b"given up").unwrap();
        assert_eq!(count(), 0);

        NewFile::write(&path, b"first").unwrap();
        std::fs::set_permissions(&path, Permissions::from_mode(0o640)).unwrap();
        NewFile::write(&path, b"second").unwrap();
        assert_eq!(std::fs::read(&path).unwrap(), b"second");
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o640);
        assert_eq!(count(), 1);
    }
}
