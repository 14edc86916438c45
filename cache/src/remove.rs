//! Deleting directories that steps or the kernel have locked.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use fs_err as fs;
use rayon::prelude::*;

use crate::threads::on_many_threads;

const MANY_FOLDERS: usize = 64;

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

/// Deletes these paths, which nothing else is using, on many threads. Deleting a file often waits for the disk.
pub(crate) fn remove_in_parallel(paths: Vec<PathBuf>) -> crate::Result<()> {
    let subfolders = |folder: &PathBuf| {
        let is_folder = folder.symlink_metadata().is_ok_and(|found| found.is_dir());
        let entries =
            is_folder.then(|| std::fs::read_dir(folder).ok()).flatten().into_iter().flatten().flatten();
        entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path())
    };
    // The walk goes down until a level has work for every thread. Most small trees have no such level.
    let mut level = paths.clone();
    while (1..MANY_FOLDERS).contains(&level.len()) {
        level = level.iter().flat_map(subfolders).collect();
    }
    if !level.is_empty() {
        // What fails here, as below a read-only folder, is tried again from the top.
        let remove = || level.par_iter().with_max_len(8).for_each(|folder| drop(remove_all(folder)));
        on_many_threads(remove)?;
    }
    Ok(paths.iter().try_for_each(|path| remove_all(path))?)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wide_tree_is_deleted_whole_and_no_link_is_followed() {
        let home = tempfile::tempdir().unwrap();
        let [doomed, link, outside] = ["doomed", "link", "outside"].map(|name| home.path().join(name));
        for number in 0..2 * MANY_FOLDERS {
            fs::create_dir_all(outside.join(number.to_string())).unwrap();
            let folder = doomed.join(format!("a/{number}"));
            fs::create_dir_all(&folder).unwrap();
            fs::os::unix::fs::symlink(&outside, folder.join("link")).unwrap();
            fs::set_permissions(folder, Permissions::from_mode(0o500)).unwrap();
        }
        for path in [&link, &doomed.join("link")] {
            fs::os::unix::fs::symlink(&outside, path).unwrap();
        }
        remove_in_parallel(vec![doomed, link]).unwrap();
        assert_eq!(fs::read_dir(home.path()).unwrap().count(), 1);
        assert_eq!(fs::read_dir(outside).unwrap().count(), 2 * MANY_FOLDERS);
    }
}
