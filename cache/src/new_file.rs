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

use crate::error::with_path;

const SUFFIX: &str = ".repro-part";

pub struct NewFile {
    file: File,
    /// The file's temporary name.
    temporary: PathBuf,
    /// Whether the file has its temporary name now.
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
            let file = unnamed.or_else(named).map_err(with_path(folder))?;
            // Where there are no locks, no name counts as abandoned either.
            file.lock().ok();
            // Until the file was locked, another process could take it for abandoned and delete it.
            if !is_named || file.metadata().map_err(with_path(&temporary))?.nlink() > 0 {
                return Ok(Self { file, temporary, is_named });
            }
        }
    }

    /// Writes `content` to `path`, following a link there. A file is replaced and keeps its mode. A device or a
    /// pipe is written to directly.
    pub fn write(path: &Path, content: &[u8]) -> io::Result<()> {
        let found = std::fs::metadata(path).ok();
        if found.as_ref().is_some_and(|found| !found.is_file()) {
            return fs_err::write(path, content);
        }
        let path = std::fs::canonicalize(path).unwrap_or_else(|_| path.into());
        let new = Self::beside(&path, 0o666)?;
        if let Some(found) = found {
            new.file
                .set_permissions(Permissions::from_mode(found.mode() & 0o777))
                .map_err(with_path(&path))?;
        }
        new.file().write_all(content).map_err(with_path(&path))?;
        new.persist(&path)
    }

    /// Whether the path is the name of such a file while it is written.
    pub fn is_temporary(path: &Path) -> bool {
        path.as_os_str().as_bytes().ends_with(SUFFIX.as_bytes())
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Syncs the file and moves it to `path`, replacing any file there. `path` must be on the same filesystem.
    pub fn persist(mut self, path: &Path) -> io::Result<()> {
        self.file.sync_all().map_err(with_path(path))?;
        if !self.is_named {
            let open = format!("/proc/self/fd/{}", self.file.as_raw_fd());
            let link = |name: &Path| rustix::fs::linkat(CWD, &open, CWD, name, AtFlags::SYMLINK_FOLLOW);
            // A link cannot replace a file, so that case goes through the temporary name.
            match link(path) {
                Err(Errno::EXIST) => link(&self.temporary).map_err(with_path(path))?,
                linked => return linked.map_err(with_path(path)),
            }
            self.is_named = true;
        }
        std::fs::rename(&self.temporary, path).map_err(with_path(path))?;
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
