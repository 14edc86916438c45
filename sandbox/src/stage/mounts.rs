//! Builds the sandbox's filesystem.
//!
//! Every mount is first made detached, while the host's files are in reach. They are attached only
//! after `pivot_root`, so a link in a layer cannot send one to a place on the host.

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use fs_err as fs;
use fs_err::os::unix::fs::symlink;
use rustix::fs::{CWD, FileType, OFlags};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags as Flags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
    fsconfig_create, fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, move_mount, open_tree, unmount,
};
use rustix::process::{fchdir, pivot_root};

use crate::error::{During, Failure};
use crate::files::about;
use crate::runtime::{self, Runtime};
use crate::{Files, Hardware, Root, Spec, Stage, USER_ID, sys};

const WRITABLE: Flags = Flags::MOUNT_ATTR_NOSUID.union(Flags::MOUNT_ATTR_NODEV);
const READ_ONLY: Flags = WRITABLE.union(Flags::MOUNT_ATTR_RDONLY);
/// A device on a read-only mount can be written to, but its mode on the host cannot be changed.
const DEVICE: Flags = Flags::MOUNT_ATTR_NOSUID.union(Flags::MOUNT_ATTR_RDONLY);

const DEVICES: [&str; 6] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];
/// Describes the processors and memory nodes, which compilers and numeric libraries look up.
const HARDWARE: &str = "/sys/devices/system";

/// Makes the filesystem of `spec` this process's root.
pub fn enter(spec: &Spec, runtime: &Runtime) -> Result<(), Failure> {
    let root = match &spec.root {
        Root::Overlay { layers, upper, work } => overlay(layers, upper, work).during(Stage::Overlay)?,
        Root::Directory(directory) => bind(directory, WRITABLE).during(Stage::Binds)?,
    };
    let binds = binds(spec, runtime).during(Stage::Binds)?;
    let proc = filesystem("proc", &[], WRITABLE | Flags::MOUNT_ATTR_NOEXEC).during(Stage::Proc)?;
    let devices = devices(&spec.hardware).during(Stage::Devices)?;
    change_root(&root).during(Stage::PivotRoot)?;

    binds.iter().try_for_each(|(mount, target)| attach(mount, target)).during(Stage::Binds)?;
    for (path, role) in [(runtime::SUDO, runtime::AS_SUDO), (runtime::DOCKER, runtime::AS_DOCKER)] {
        fs::write(path, runtime.script(role)).during(Stage::Binds)?;
        fs::set_permissions(path, Permissions::from_mode(0o755)).during(Stage::Binds)?;
    }
    attach(&proc, "/proc".as_ref()).during(Stage::Proc)?;
    protect_proc().during(Stage::Proc)?;
    devices.iter().try_for_each(|(mount, target)| attach(mount, target)).during(Stage::Devices)?;
    DEVICE_LINKS.iter().try_for_each(|(link, target)| symlink(target, link)).during(Stage::Devices)
}

fn overlay(layers: &[PathBuf], upper: &Path, work: &Path) -> io::Result<OwnedFd> {
    // The kernel refuses a repeated layer. Only its highest occurrence matters, since that hides the others.
    let mut seen = std::collections::HashSet::new();
    let lower = layers.iter().rev().filter(|path| seen.insert(*path));
    // An option holds 255 bytes, and gives meaning to `:` and `,`. Descriptor numbers are short and plain.
    let directories = [upper, work].into_iter().chain(lower.map(PathBuf::as_path));
    let open =
        directories.map(|path| File::open(path).map_err(about(path))).collect::<io::Result<Vec<_>>>()?;
    let names: Vec<String> = open.iter().map(|directory| directory.as_raw_fd().to_string()).collect();
    std::env::set_current_dir("/proc/self/fd")?;
    let lower = names[2..].join(":");
    let options = [
        ("lowerdir", &*lower),
        ("upperdir", &names[0]),
        ("workdir", &names[1]),
        ("userxattr", ""),
        ("volatile", ""),
    ];
    let overlay = filesystem("overlay", &options, WRITABLE)?;
    if rustix::fs::fstatvfs(&overlay)?.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY) {
        return Err(io::Error::other("the kernel mounted it read-only"));
    }
    Ok(overlay)
}

fn binds(spec: &Spec, runtime: &Runtime) -> io::Result<Vec<(OwnedFd, PathBuf)>> {
    let mut mounts = vec![(tmpfs("755")?, runtime::DIRECTORY.into()), (tmpfs("755")?, "/sys".into())];
    for (source, target) in &runtime.files {
        mounts.push((bind(source, READ_ONLY)?, target.clone()));
    }
    let hardware = Path::new(if spec.hardware.devices.is_empty() { HARDWARE } else { "/sys" });
    if hardware.exists() {
        mounts.push((bind(hardware, READ_ONLY)?, hardware.into()));
    }
    for granted in &spec.binds {
        let flags = if granted.writable { WRITABLE } else { READ_ONLY };
        let part = |path: &PathBuf| Files::under(&granted.source)?.resolve(path, OFlags::PATH);
        let part = granted.within.as_ref().map(part).transpose()?;
        // `part` stays open until it is bound, so nothing can swap the path for a link meanwhile.
        let source = part
            .as_ref()
            .map_or(granted.source.clone(), |part| format!("/proc/self/fd/{}", part.as_raw_fd()).into());
        mounts.push((bind(&source, flags)?, granted.target.clone()));
    }
    Ok(mounts)
}

fn devices(hardware: &Hardware) -> io::Result<Vec<(OwnedFd, PathBuf)>> {
    let terminals = filesystem("devpts", &[("ptmxmode", "666"), ("mode", "620")], Flags::MOUNT_ATTR_NOSUID)?;
    let mut mounts = vec![(tmpfs("755")?, "/dev".into()), (terminals, "/dev/pts".into())];
    let size = hardware.shared_memory.map_or("50%".into(), |bytes| bytes.to_string());
    mounts.push((filesystem("tmpfs", &[("mode", "1777"), ("size", &size)], WRITABLE)?, "/dev/shm".into()));
    for (source, target) in &hardware.devices {
        mounts.push((bind(source, DEVICE)?, target.clone()));
    }
    for device in DEVICES {
        mounts.push((bind(device.as_ref(), DEVICE)?, device.into()));
    }
    Ok(mounts)
}

/// When the host's user is root, the sandbox's user owns the kernel's settings in `/proc`, and an
/// owner needs no capability to change them. Whatever it owns there becomes read-only.
fn protect_proc() -> io::Result<()> {
    if fs::metadata("/proc")?.uid() != USER_ID {
        return Ok(());
    }
    for entry in fs::read_dir("/proc")? {
        let entry = entry?;
        // `/proc/1` is the init's own folder, and links such as `self` lead to a process's folder.
        if entry.file_name() != "1" && !entry.file_type()?.is_symlink() {
            attach(&bind(&entry.path(), READ_ONLY)?, &entry.path())?;
        }
    }
    Ok(())
}

fn change_root(root: &OwnedFd) -> io::Result<()> {
    // The new root must be attached somewhere, and every Linux system has this directory.
    attach(root, "/proc".as_ref())?;
    fchdir(root)?;
    // This stacks the old root on top of the new one, so it needs no folder to be moved to.
    pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    std::env::set_current_dir("/")
}

fn tmpfs(mode: &str) -> io::Result<OwnedFd> {
    filesystem("tmpfs", &[("mode", mode)], WRITABLE)
}

/// Creates a detached filesystem. An option with an empty value is a flag.
fn filesystem(kind: &str, options: &[(&str, &str)], flags: Flags) -> io::Result<OwnedFd> {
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
fn bind(source: &Path, flags: Flags) -> io::Result<OwnedFd> {
    let how = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    let mount = open_tree(CWD, source, how).map_err(about(source))?;
    sys::restrict_mount(mount.as_fd(), flags).map_err(about(source))?;
    Ok(mount)
}

/// Attaches a detached mount at `target`, which is created if need be.
fn attach(mount: &OwnedFd, target: &Path) -> io::Result<()> {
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
