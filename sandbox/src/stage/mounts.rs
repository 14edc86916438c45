//! Creates detached mounts, and attaches them.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use fs_err as fs;
use rustix::fs::{CWD, FileType};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags as Flags, MoveMountFlags, OpenTreeFlags, fsconfig_create,
    fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, move_mount, open_tree,
};

use crate::files::about;
use crate::{Users, sys};

pub const WRITABLE: Flags = Flags::MOUNT_ATTR_NOSUID.union(Flags::MOUNT_ATTR_NODEV);
pub const READ_ONLY: Flags = WRITABLE.union(Flags::MOUNT_ATTR_RDONLY);

/// Returns the flags of a mount for the sandbox's own files. With a range of ids, set-user-id bits work there.
pub fn own_files(users: &Users) -> Flags {
    if users.ids().is_some() { Flags::MOUNT_ATTR_NODEV } else { WRITABLE }
}

/// Creates a detached `tmpfs`, which belongs to root if the sandbox has one.
pub fn tmpfs(users: &Users, options: &[(&str, &str)]) -> io::Result<OwnedFd> {
    let owner: &[_] = if users.ids().is_some() { &[("uid", "0"), ("gid", "0")] } else { &[] };
    filesystem("tmpfs", &[&[("mode", "755")], owner, options].concat(), own_files(users))
}

/// Creates a detached filesystem. An option with an empty value is a flag.
pub fn filesystem(kind: &str, options: &[(&str, &str)], flags: Flags) -> io::Result<OwnedFd> {
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    let set = |(name, value): &(&str, &str)| match *value {
        "" => fsconfig_set_flag(&context, *name),
        value => fsconfig_set_string(&context, *name, value),
    };
    [("source", kind)]
        .iter()
        .chain(options)
        .try_for_each(set)
        .and_then(|()| fsconfig_create(&context))
        .and_then(|()| fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags))
        .map_err(|error| {
            // The kernel leaves its own explanation to be read here, after a letter for its level.
            let mut message = [0; 512];
            match rustix::io::read(&context, &mut message) {
                Ok(length) if length > 2 => {
                    io::Error::other(String::from_utf8_lossy(&message[2..length]).trim())
                }
                _ => error.into(),
            }
        })
}

/// Creates a detached bind mount of `source`, and of all mounts below it.
pub fn bind(source: &Path, flags: Flags) -> io::Result<OwnedFd> {
    bind_at(CWD, source, flags)
}

pub fn bind_at(folder: impl AsFd, source: &Path, flags: Flags) -> io::Result<OwnedFd> {
    let how = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    let mount = open_tree(folder, source, how | OpenTreeFlags::AT_EMPTY_PATH).map_err(about(source))?;
    sys::restrict_mount(mount.as_fd(), flags).map_err(about(source))?;
    Ok(mount)
}

/// Attaches a detached mount at `target`, which is created if need be.
pub fn attach(mount: &OwnedFd, target: &Path) -> io::Result<()> {
    if !target.exists() {
        if FileType::from_raw_mode(rustix::fs::fstat(mount)?.st_mode).is_dir() {
            fs::create_dir_all(target)?;
        } else {
            fs::create_dir_all(target.parent().unwrap_or(target))?;
            fs::write(target, "")?;
        }
    }
    let how = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    move_mount(mount, "", CWD, target, how).map_err(about(target))
}
