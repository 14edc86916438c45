//! The launcher: creates the namespaces, and forks the init into them.

mod init;
mod mounts;

use std::io;
use std::os::fd::AsFd;

use nix::sched::{CloneFlags, unshare};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, fork, getegid, geteuid, setgroups, sethostname};
use rustix::mount::{MountPropagationFlags, mount_change};

use crate::error::{During, Failure};
use crate::protocol::{Channel, Reply};
use crate::{HOSTNAME, Network, Spec, Stage, USER_ID, sys};

pub fn launch() -> io::Result<()> {
    sys::drop_inheritance()?;
    // The host passes its socket as standard input.
    let channel = Channel(io::stdin().as_fd().try_clone_to_owned()?.into());
    let (spec, _) = channel.receive::<Spec>()?;
    // SAFETY: this process has one thread, so its child may do anything.
    match create_namespaces(&spec).and_then(|()| unsafe { fork() }.during(Stage::PidNamespace)) {
        Ok(ForkResult::Child) => init::run(&spec, &channel),
        Ok(ForkResult::Parent { child }) => Ok(waitpid(child, None).map(drop)?),
        Err(failure) => channel.send(&Reply::Failed(failure), &[]),
    }
}

fn create_namespaces(spec: &Spec) -> Result<(), Failure> {
    // Only root may drop its groups. Another user's stay, and grant nothing in a tree that it owns.
    setgroups(&[]).ok();
    enter_user_namespace(USER_ID, USER_ID).during(Stage::UserNamespace)?;
    unshare(CloneFlags::CLONE_NEWNS).during(Stage::MountNamespace)?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .during(Stage::MountNamespace)?;
    unshare(CloneFlags::CLONE_NEWPID).during(Stage::PidNamespace)?;
    unshare(CloneFlags::CLONE_NEWIPC).during(Stage::IpcNamespace)?;
    unshare(CloneFlags::CLONE_NEWUTS).and_then(|()| sethostname(HOSTNAME)).during(Stage::UtsNamespace)?;
    if spec.network != Network::Host {
        unshare(CloneFlags::CLONE_NEWNET).during(Stage::NetworkNamespace)?;
        sys::raise_loopback().during(Stage::NetworkNamespace)?;
    }
    Ok(())
}

/// Enters a new user namespace, in which this process's user and group have these ids.
pub fn enter_user_namespace(uid: u32, gid: u32) -> io::Result<()> {
    // Read the ids first: in the new namespace they are unmapped until the maps are written.
    let outer_uid = geteuid();
    let outer_gid = getegid();
    unshare(CloneFlags::CLONE_NEWUSER)?;
    // The kernel lets an unprivileged process write `gid_map` only after this.
    fs_err::write("/proc/self/setgroups", "deny")?;
    fs_err::write("/proc/self/uid_map", format!("{uid} {outer_uid} 1"))?;
    fs_err::write("/proc/self/gid_map", format!("{gid} {outer_gid} 1"))
}
