//! Lets root mount filesystems, but not take away the mounts that guard the host.
//!
//! The kernel locks a mount, and its flags, when it is copied into a mount namespace of another user namespace.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use fs_err as fs;
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{ForkResult, fork};
use rustix::mount::{MountPropagationFlags, mount_change};

use super::enter_user_namespace;
use crate::protocol::Channel;

/// Opens this process's namespace of that kind.
pub fn current(kind: &str) -> io::Result<OwnedFd> {
    Ok(fs::File::open(format!("/proc/self/ns/{kind}"))?.into_parts().0.into())
}

pub fn switch_to(mounts: &OwnedFd) -> io::Result<()> {
    Ok(setns(mounts, CloneFlags::CLONE_NEWNS)?)
}

/// Enters a copy of the current mount namespace, which this process's user namespace owns. Returns that copy.
pub fn enter_copy() -> io::Result<OwnedFd> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    current("mnt")
}

/// Returns a nested user namespace, and its locked copy of the mounts.
///
/// With `is_for_root`, the one id is root in that namespace, and what root mounts there reaches later copies.
pub fn locked_copy(is_for_root: bool) -> io::Result<[OwnedFd; 2]> {
    let create = || {
        if is_for_root {
            enter_user_namespace(0, 0)?;
            unshare(CloneFlags::CLONE_NEWNS)?;
            mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC)?;
        } else {
            unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS)?;
        }
        io::Result::Ok([current("user")?, current("mnt")?])
    };
    // No process can leave a user namespace again, so a child makes them.
    let (ours, theirs) = UnixStream::pair()?;
    // SAFETY: the init has one thread, so its child may do anything.
    match unsafe { fork() }? {
        ForkResult::Child => {
            match create() {
                Ok([user, mounts]) => Channel(theirs).send(&None::<String>, &[user.as_fd(), mounts.as_fd()]),
                Err(error) => Channel(theirs).send(&Some(error.to_string()), &[]),
            }
            .ok();
            // SAFETY: this ends the process, and runs none of the parent's exit handlers.
            unsafe { nix::libc::_exit(0) }
        }
        ForkResult::Parent { child } => {
            drop(theirs);
            let (fault, namespaces) = Channel(ours).receive::<Option<String>>()?;
            nix::sys::wait::waitpid(child, None)?;
            namespaces.try_into().map_err(|_| io::Error::other(fault.unwrap_or_default()))
        }
    }
}
