//! Mounts the root filesystem's layers.

use std::collections::HashSet;
use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use fs_err as fs;
use nix::unistd::{setfsgid, setfsuid};
use repro_model::{Lower, OwnedFolder, RUNNER_ID};
use rustix::fs::{AtFlags, Gid, Mode, Timespec, Timestamps, Uid};
use rustix::mount::MountFlags;
use rustix::thread::{CapabilitySets, capabilities, set_capabilities};

use super::mounts::{attach, bind, filesystem, own_files, tmpfs};
use crate::files::about;
use crate::{ROOT, Users};

/// The longest value that `fsconfig` takes for an option.
const MAX_OPTION_BYTES: usize = 255;

pub fn mount(layers: &[Lower], upper: &Path, work: &Path, users: &Users) -> io::Result<OwnedFd> {
    let open = |path: &Path| File::open(path).map_err(about(path));
    let mut open_folders = vec![open(upper)?, open(work)?];
    if users.ids().is_some() {
        // The upper directory is what shows as `/`.
        std::os::unix::fs::fchown(&open_folders[0], Some(0), Some(0)).map_err(about(upper))?;
    }
    if layers.iter().any(|layer| layer.folders.is_some()) {
        // A layer must be attached somewhere, and nothing needs this path any more.
        attach(&tmpfs(users, &[])?, upper)?;
    }
    // The kernel refuses a repeated layer. Only its highest occurrence matters, since that hides the others.
    let mut seen = HashSet::new();
    for (index, layer) in layers.iter().rev().filter(|layer| seen.insert(&layer.path)).enumerate() {
        if let Some(list) = &layer.folders {
            let skeleton = upper.join(index.to_string());
            fs::create_dir(&skeleton)?;
            let skeleton = open(&skeleton)?;
            create_folders(&skeleton, &fs::read(list)?).map_err(about(list))?;
            open_folders.push(skeleton);
        }
        open_folders.push(open(&layer.path)?);
    }
    // An option gives meaning to `:` and `,`. Descriptor numbers are short and plain.
    let names: Vec<String> = open_folders.iter().map(|folder| folder.as_raw_fd().to_string()).collect();
    std::env::set_current_dir("/proc/self/fd")?;
    let lower = names[2..].join(":");
    let options = [
        ("lowerdir", &*lower),
        ("upperdir", &names[0]),
        ("workdir", &names[1]),
        ("userxattr", ""),
        ("volatile", ""),
    ];
    let overlay = if lower.len() <= MAX_OPTION_BYTES {
        filesystem("overlay", &options, own_files(users))?
    } else {
        // The older call takes a page of options, but does not explain its failures.
        let joined = options
            .map(|(name, value)| if value.is_empty() { name.into() } else { format!("{name}={value}") });
        rustix::mount::mount(
            "overlay",
            work,
            "overlay",
            MountFlags::empty(),
            &*CString::new(joined.join(","))?,
        )?;
        bind(work, own_files(users))?
    };
    if rustix::fs::fstatvfs(&overlay)?.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY) {
        return Err(io::Error::other("the kernel mounted it read-only"));
    }
    Ok(overlay)
}

/// Makes a layer's folders anew, empty and with their owners. Laid just above that layer, they decide who owns each
/// merged folder. So the store need not hold folders that its user could not delete.
fn create_folders(skeleton: &File, list: &[u8]) -> io::Result<()> {
    let folders: Vec<OwnedFolder> = postcard::from_bytes(list).map_err(io::Error::other)?;
    // Nearly all belong to root and have this process's usual mode, and so take one call.
    setfsuid(0.into());
    setfsgid(0.into());
    for OwnedFolder { path, .. } in &folders {
        rustix::fs::mkdirat(skeleton, OsStr::from_bytes(path), Mode::from_raw_mode(0o755))?;
    }
    setfsuid(RUNNER_ID.into());
    setfsgid(RUNNER_ID.into());
    // Leaving root's id has switched off the capabilities that concern files.
    let sets = capabilities(None)?;
    set_capabilities(None, CapabilitySets { effective: sets.permitted, ..sets })?;
    for &OwnedFolder { path, mode, ids, mtime_seconds } in &folders {
        let path = OsStr::from_bytes(path);
        if ids != ROOT {
            let (uid, gid) = ids;
            rustix::fs::chownat(
                skeleton,
                path,
                Some(Uid::from_raw(uid)),
                Some(Gid::from_raw(gid)),
                AtFlags::empty(),
            )?;
        }
        if mode != 0o755 {
            rustix::fs::chmodat(skeleton, path, Mode::from_raw_mode(mode.into()), AtFlags::empty())?;
        }
        let time = Timespec { tv_sec: mtime_seconds, tv_nsec: 0 };
        let times = Timestamps { last_access: time, last_modification: time };
        rustix::fs::utimensat(skeleton, path, &times, AtFlags::empty())?;
    }
    Ok(())
}
