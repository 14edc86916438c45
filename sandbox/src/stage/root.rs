//! Builds the sandbox's filesystem.
//!
//! Every mount is first made detached, while the host's files are in reach. They are attached only
//! after `pivot_root`, so a link in a layer cannot send one to a place on the host.

use std::fs::Permissions;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use fs_err as fs;
use fs_err::os::unix::fs::symlink;
use nix::unistd::{setfsgid, setfsuid};
use repro_model::RUNNER_ID;
use rustix::mount::{MountAttrFlags as Flags, UnmountFlags, unmount};
use rustix::process::{fchdir, pivot_root};

use super::mounts::{READ_ONLY, WRITABLE, attach, bind, filesystem, own_files, tmpfs};
use super::{elevator, overlay, sysfs};
use crate::error::{During, Failure};
use crate::runtime::{self, Runtime};
use crate::{Bind, Mount, Role, Root, Spec, Stage, Users, sys, tool_socket};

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

/// Makes the filesystem of `spec` this process's root. Returns `/proc/sys` as it was before it was protected.
pub fn enter(spec: &Spec, runtime: &Runtime, passed: Vec<OwnedFd>) -> Result<Option<OwnedFd>, Failure> {
    let root = match &spec.root {
        Root::Overlay { layers, upper, work } => {
            overlay::mount(layers, upper, work, &spec.users).during(Stage::Overlay)?
        }
        Root::Directory(directory) => bind(directory, WRITABLE).during(Stage::Binds)?,
    };
    let binds = binds(spec, runtime).during(Stage::Binds)?;
    // A container's mount may lie around our own folder, or within one of the kernel's.
    let is_in_kernels = |(_, target): &(OwnedFd, PathBuf)| {
        ["/dev", "/proc", "/sys"].iter().any(|top| target.starts_with(top))
    };
    let (late, early): (Vec<_>, Vec<_>) =
        mounts_of_container(spec, passed).during(Stage::Binds)?.into_iter().partition(is_in_kernels);
    let proc = filesystem("proc", &[], WRITABLE | Flags::MOUNT_ATTR_NOEXEC).during(Stage::Proc)?;
    let devices = devices(spec).during(Stage::Devices)?;
    let huge_pages = sysfs::read_huge_pages();
    change_root(&root).during(Stage::PivotRoot)?;
    if spec.users.ids().is_some() {
        // What the init creates from here on belongs to root.
        setfsuid(0.into());
        setfsgid(0.into());
    }

    early.iter().chain(&binds).try_for_each(|(mount, target)| attach(mount, target)).during(Stage::Binds)?;
    write_programs(spec, runtime).during(Stage::Binds)?;
    attach(&proc, "/proc".as_ref()).during(Stage::Proc)?;
    let settings = fs::File::open("/proc/sys").ok().map(|folder| folder.into_parts().0.into());
    protect_proc().during(Stage::Proc)?;
    if spec.role != Role::Build {
        sysfs::fill(spec, huge_pages).during(Stage::Binds)?;
    }
    devices.iter().try_for_each(|(mount, target)| attach(mount, target)).during(Stage::Devices)?;
    DEVICE_LINKS.iter().try_for_each(|(link, target)| symlink(target, link)).during(Stage::Devices)?;
    late.iter().try_for_each(|(mount, target)| attach(mount, target)).during(Stage::Binds)?;
    if spec.options.is_read_only {
        sys::set_read_only(root.as_fd(), true).during(Stage::Binds)?;
    }
    Ok(settings)
}

fn write_programs(spec: &Spec, runtime: &Runtime) -> io::Result<()> {
    if let Some(program) = &runtime.nameless {
        write(runtime::PROGRAM, program, 0o755)?;
    }
    write(runtime::INVOCATION, runtime.invocation.join("\n").as_bytes(), 0o644)?;
    write(runtime::SUDO, runtime.script(runtime::AS_SUDO).as_bytes(), 0o755)?;
    write(runtime::BUILDX, runtime.script(runtime::AS_BUILDX).as_bytes(), 0o755)?;
    let for_tools = format!("{} {}", runtime.invocation.join(" "), runtime::AS_TOOL);
    write(runtime::TOOL, tool_socket::script(&for_tools).as_bytes(), 0o755)?;
    let by_name = |role: &str| runtime.script(&format!("{role} \"${{0##*/}}\""));
    write(runtime::SYSTEM_COMMAND, by_name(runtime::AS_SYSTEM_COMMAND).as_bytes(), 0o755)?;
    write(runtime::SWITCH_USER, by_name(runtime::AS_SWITCH_USER).as_bytes(), 0o755)?;
    if spec.users.ids().is_some() {
        write(runtime::ELEVATE, elevator::elevator(), 0o4755)?;
    }
    Ok(())
}

fn write(path: &str, mut content: impl io::Read, mode: u32) -> io::Result<()> {
    io::copy(&mut content, &mut fs::File::create(path)?)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

fn binds(spec: &Spec, runtime: &Runtime) -> io::Result<Vec<(OwnedFd, PathBuf)>> {
    let users = &spec.users;
    // Any user may leave a note for the host there.
    let own_folder = tmpfs(users, &[("mode", "1777")])?;
    let mut mounts = vec![(own_folder, runtime::DIRECTORY.into()), (tmpfs(users, &[])?, "/sys".into())];
    for (source, target) in &runtime.files {
        mounts.push((bind(source, READ_ONLY)?, target.clone()));
    }
    let hardware = Path::new(if spec.hardware.devices.is_empty() { HARDWARE } else { "/sys" });
    if hardware.exists() {
        mounts.push((bind(hardware, READ_ONLY)?, hardware.into()));
    }
    for granted in &spec.binds {
        mounts.push((bind_granted(granted, users)?, granted.target.clone()));
    }
    Ok(mounts)
}

fn bind_granted(granted: &Bind, users: &Users) -> io::Result<OwnedFd> {
    bind(&granted.source, if granted.writable { own_files(users) } else { READ_ONLY })
}

fn mounts_of_container(spec: &Spec, passed: Vec<OwnedFd>) -> io::Result<Vec<(OwnedFd, PathBuf)>> {
    let mut passed = passed.into_iter();
    let create = |mount: &Mount| {
        let detached = match mount {
            Mount::Bind(granted) => bind_granted(granted, &spec.users)?,
            Mount::Passed(_) => passed.next().ok_or(io::ErrorKind::InvalidInput)?,
            Mount::Tmpfs { options, may_execute, .. } => {
                let given = options.iter().map(|(name, value)| (name.as_str(), value.as_str()));
                let mount =
                    tmpfs(&spec.users, &[("mode", "1777")].into_iter().chain(given).collect::<Vec<_>>())?;
                if !may_execute {
                    sys::restrict_mount(mount.as_fd(), Flags::MOUNT_ATTR_NOEXEC)?;
                }
                mount
            }
        };
        Ok((detached, mount.target().clone()))
    };
    spec.options.mounts.iter().map(create).collect()
}

fn devices(Spec { hardware, users, .. }: &Spec) -> io::Result<Vec<(OwnedFd, PathBuf)>> {
    let terminals = filesystem("devpts", &[("ptmxmode", "666"), ("mode", "620")], Flags::MOUNT_ATTR_NOSUID)?;
    let mut mounts = vec![(tmpfs(users, &[])?, "/dev".into()), (terminals, "/dev/pts".into())];
    let size = hardware.shared_memory.map_or("50%".into(), |bytes| bytes.to_string());
    mounts.push((tmpfs(users, &[("mode", "1777"), ("size", &size)])?, "/dev/shm".into()));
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
    if fs::metadata("/proc")?.uid() != RUNNER_ID {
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
