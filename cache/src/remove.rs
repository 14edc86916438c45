//! Deleting directories that steps or the kernel have locked.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use fs_err as fs;

/// Deletes whatever is at `path`, even directories that lack the permissions for it.
pub fn remove_all(path: &Path) -> io::Result<()> {
    let remove = || match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    };
    remove().or_else(|_| {
        make_writable(path)?;
        remove()
    })
}

fn make_writable(root: &Path) -> io::Result<()> {
    let mut pending = vec![root.to_owned()];
    while let Some(path) = pending.pop() {
        if fs::symlink_metadata(&path).is_ok_and(|found| found.is_dir()) {
            fs::set_permissions(&path, Permissions::from_mode(0o700))?;
            for entry in fs::read_dir(&path)? {
                pending.push(entry?.path());
            }
        }
    }
    Ok(())
}

/// Gives every folder below `root` back to this user, with the permissions to empty it. After that, any process of the
/// user can delete it all, even one without the subordinate ids. What cannot be changed is left as it is.
pub(crate) fn reclaim_folders(root: &Path) {
    let user = rustix::process::geteuid();
    let mut pending = vec![root.to_owned()];
    while let Some(path) = pending.pop() {
        let Ok(found) = std::fs::symlink_metadata(&path) else { continue };
        if found.uid() != user.as_raw() {
            std::os::unix::fs::lchown(&path, Some(user.as_raw()), None).ok();
        }
        if found.mode() & 0o700 != 0o700 {
            std::fs::set_permissions(&path, Permissions::from_mode(0o700)).ok();
        }
        let entries = std::fs::read_dir(&path).into_iter().flatten().flatten();
        pending.extend(
            entries
                .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                .map(|entry| entry.path()),
        );
    }
}
