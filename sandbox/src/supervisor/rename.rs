//! Makes a folder of an overlay's lower layers fit to be renamed.
//!
//! An overlay in a user namespace refuses that with `EXDEV`. So the folder's contents move into a new folder, which
//! lies in the upper layer alone, and that takes the old one's place.

use std::collections::HashMap;
use std::ffi::{CString, OsStr};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use repro_model::{IdMap, OWNER_ATTRIBUTE};
use rustix::fs::{
    AtFlags, Dir, FileType, Gid, Mode, OFlags, RenameFlags, Stat, Timespec, Timestamps, Uid, XattrFlags,
};
use rustix::io::Errno;
use rustix::path::Arg;

use super::caller::path_to;
use super::calls::Naming;
use crate::files::is_on_overlay;
use crate::seccomp::Call;
use crate::{Files, Kind};

/// Folders that nest deeper than this are left to fail with `EXDEV`.
const MAX_DEPTH: usize = 128;

pub fn prepare(call: &Call, naming: Naming, ids: Option<IdMap>) -> io::Result<()> {
    let path = call.path(naming)?;
    let Some((parent, name)) = path.parent().zip(path.file_name()) else { return Ok(()) };
    let parent = call.files()?.resolve(parent, OFlags::PATH | OFlags::DIRECTORY)?;
    if !is_on_overlay(&parent) || !FileType::from_raw_mode(status(&parent, name)?.st_mode).is_dir() {
        return Ok(());
    }
    // A rename that the kernel is going to refuse is not worth a copy.
    let above = rustix::fs::fstat(&parent)?;
    let may_write = |ids: IdMap| {
        above.st_mode & 0o022 != 0
            || call.host_uid().is_some_and(|uid| [above.st_uid, ids.uids.to_host(0)].contains(&uid))
    };
    if ids.is_none_or(may_write) && !holds_mount(call, &std::fs::read_link(path_to(&parent))?.join(name))? {
        lift(&parent, name, &format!(".repro-rename-{}", call.thread), 0)?;
    }
    Ok(())
}

/// Whether anything is mounted on or in the folder. This thread is in another mount namespace, so the kernel would
/// let it move a mount point, and drop the mount.
fn holds_mount(call: &Call, folder: &Path) -> io::Result<bool> {
    let mounts = std::fs::read(format!("/proc/{}/mountinfo", call.thread))?;
    let mounts = String::from_utf8_lossy(&mounts);
    let mut points = mounts.lines().filter_map(|line| line.split(' ').nth(4));
    Ok(points.any(|point| Path::new(&point.replace("\\040", " ")).starts_with(folder)))
}

fn status(parent: &OwnedFd, name: impl Arg) -> rustix::io::Result<Stat> {
    rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)
}

fn open(parent: &OwnedFd, name: impl Arg) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat2(parent, name, flags, Mode::empty(), rustix::fs::ResolveFlags::NO_XDEV)
}

/// Puts the folder `name` wholly into the upper layer. `spare` is a name that no folder holds.
fn lift(parent: &OwnedFd, name: &OsStr, spare: &str, depth: usize) -> rustix::io::Result<()> {
    // Only an attempt shows whether the overlay can rename it as it is.
    match rustix::fs::renameat_with(parent, name, parent, spare, RenameFlags::NOREPLACE) {
        Err(Errno::XDEV) if depth < MAX_DEPTH => {}
        renamed => return renamed.and_then(|()| rustix::fs::renameat(parent, spare, parent, name)),
    }
    let old = open(parent, name)?;
    let before = rustix::fs::fstat(&old)?;
    if depth == 0 {
        keep_hard_links(&old, spare).ok();
    }
    rustix::fs::mkdirat(parent, spare, Mode::RWXU)?;
    let new = open(parent, spare)?;
    let replace = || {
        move_entries(&old, &new, spare, depth)?;
        copy_attributes(&old, &before, &new)?;
        rustix::fs::renameat(parent, spare, parent, name)
    };
    replace().inspect_err(|_| {
        // What has moved goes back, so that a failure such as a full disk loses nothing.
        move_entries(&new, &old, spare, depth).ok();
        rustix::fs::unlinkat(parent, spare, AtFlags::REMOVEDIR).ok();
    })
}

/// Links a file's names anew in the upper layer. The overlay would give each name a copy of its own.
fn keep_hard_links(folder: &OwnedFd, spare: &str) -> io::Result<()> {
    let files = Files::from(folder.try_clone()?);
    let mut names: HashMap<(u64, u64), Vec<PathBuf>> = HashMap::new();
    let mut pending = vec![PathBuf::new()];
    while let Some(within) = pending.pop() {
        for (name, kind) in files.list(&within)? {
            let path = within.join(name);
            if kind == Kind::Directory {
                pending.push(path);
            } else if kind == Kind::File {
                let found = files.metadata(&path)?;
                names.entry((found.dev(), found.ino())).or_default().push(path);
            }
        }
    }
    for (first, others) in names.values().filter_map(|all| all.split_first()) {
        for other in others {
            let (from, old) = files.parent_of(first)?;
            let (to, new) = files.parent_of(other)?;
            rustix::fs::linkat(from, old, &to, spare, AtFlags::empty())?;
            rustix::fs::renameat(&to, spare, &to, new)?;
            // A rename does nothing if both names are already of one file.
            rustix::fs::unlinkat(&to, spare, AtFlags::empty()).ok();
        }
    }
    Ok(())
}

fn move_entries(from: &OwnedFd, to: &OwnedFd, spare: &str, depth: usize) -> rustix::io::Result<()> {
    let names: Vec<CString> =
        Dir::read_from(from)?.map(|entry| Ok(entry?.file_name().to_owned())).collect::<Result<_, Errno>>()?;
    for name in names.iter().filter(|name| ![c".", c".."].contains(&name.as_c_str())) {
        let rename = || rustix::fs::renameat(from, name, to, name);
        match rename() {
            Err(Errno::XDEV) => {
                lift(from, OsStr::from_bytes(name.to_bytes()), spare, depth + 1)?;
                rename()?;
            }
            moved => moved?,
        }
    }
    Ok(())
}

fn copy_attributes(old: &OwnedFd, before: &Stat, new: &OwnedFd) -> rustix::io::Result<()> {
    let mut owner = [0; 32];
    if let Ok(length) = rustix::fs::fgetxattr(old, OWNER_ATTRIBUTE, &mut owner) {
        rustix::fs::fsetxattr(new, OWNER_ATTRIBUTE, &owner[..length], XattrFlags::empty())?;
    }
    rustix::fs::fchown(new, Some(Uid::from_raw(before.st_uid)), Some(Gid::from_raw(before.st_gid)))?;
    rustix::fs::fchmod(new, Mode::from_raw_mode(before.st_mode))?;
    let time = Timespec { tv_sec: before.st_mtime, tv_nsec: before.st_mtime_nsec as _ };
    rustix::fs::futimens(new, &Timestamps { last_access: time, last_modification: time })
}
