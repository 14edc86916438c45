//! The launcher: creates the namespaces, and forks the init into them.

mod access;
mod elevator;
mod init;
mod knobs;
mod machine;
mod mounts;
mod overlay;
mod root;
mod seal;
mod ssh;
mod sysfs;

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, fork, getegid, geteuid, setgroups, sethostname};
use repro_model::RUNNER_ID;
use rustix::mount::{MountPropagationFlags, mount_change};

use crate::devices::Devices;
use crate::error::{During, Failure};
use crate::protocol::{Channel, Reply};
use crate::{HOSTNAME, Mount, Network, Role, Spec, Stage, Users, sys};

pub fn launch() -> io::Result<()> {
    sys::drop_inheritance()?;
    // The host passes its socket as standard input.
    let channel = Channel(io::stdin().as_fd().try_clone_to_owned()?.into());
    let (spec, joined) = channel.receive::<Spec>()?;
    let mut passed = Vec::new();
    for _ in spec.options.mounts.iter().filter(|mount| matches!(mount, Mount::Passed(_))) {
        passed.extend(channel.receive::<()>()?.1);
    }
    // SAFETY: this process has one thread, so its child may do anything.
    let start_init = |()| unsafe { fork() }.during(Stage::PidNamespace);
    match create_namespaces(&spec, &channel, joined).and_then(start_init) {
        Ok(ForkResult::Child) => init::run(&spec, &channel, passed),
        Ok(ForkResult::Parent { child }) => Ok(waitpid(child, None).map(drop)?),
        Err(failure) => channel.send(&Reply::Failed(failure), &[]),
    }
}

/// `joined` has the user and network namespaces of another sandbox, if this one is to share them.
fn create_namespaces(spec: &Spec, channel: &Channel, joined: Vec<OwnedFd>) -> Result<(), Failure> {
    // Only root may drop its groups. Another user's stay, and grant nothing in a tree that it owns.
    setgroups(&[]).ok();
    match spec.users {
        _ if let [users, network] = &joined[..] => setns(users, CloneFlags::CLONE_NEWUSER)
            .and_then(|()| setns(network, CloneFlags::CLONE_NEWNET))
            .map_err(io::Error::from),
        Users::Range(_) => await_range(channel),
        Users::Shared | Users::Guarded { .. } => enter_user_namespace(RUNNER_ID, RUNNER_ID),
    }
    .during(Stage::UserNamespace)?;
    unshare(CloneFlags::CLONE_NEWNS).during(Stage::MountNamespace)?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .during(Stage::MountNamespace)?;
    unshare(CloneFlags::CLONE_NEWPID).during(Stage::PidNamespace)?;
    unshare(CloneFlags::CLONE_NEWIPC).during(Stage::IpcNamespace)?;
    let hostname = spec.options.hostname.as_deref().unwrap_or(HOSTNAME);
    unshare(CloneFlags::CLONE_NEWUTS).and_then(|()| sethostname(hostname)).during(Stage::UtsNamespace)?;
    if spec.network != Network::Host && joined.is_empty() {
        create_network(spec).during(Stage::NetworkNamespace)?;
    }
    Ok(())
}

/// Enters a new user namespace. Only a process outside it may map more than one id, so the host does that.
fn await_range(channel: &Channel) -> io::Result<()> {
    unshare(CloneFlags::CLONE_NEWUSER)?;
    channel.send(&Reply::Unmapped, &[])?;
    channel.receive::<()>().map(drop)
}

fn create_network(spec: &Spec) -> io::Result<()> {
    unshare(CloneFlags::CLONE_NEWNET)?;
    let devices = Devices::open()?;
    devices.raise("lo")?;
    if spec.network == Network::Gateway {
        devices.add_card()?;
        // A new namespace starts with the host's setting. Forwarding would join Docker's networks to each other.
        fs_err::write("/proc/sys/net/ipv4/ip_forward", "0").ok();
    }
    if spec.network.has_gateway() {
        devices.add_gateway()?;
    }
    // `ping` needs this. The range must lie among the sandbox's own groups.
    let groups =
        if spec.users.ids().is_some() { "0 1000".into() } else { format!("{RUNNER_ID} {RUNNER_ID}") };
    fs_err::write("/proc/sys/net/ipv4/ping_group_range", groups).ok();
    // Docker lets anyone listen on any port. With one id, root could otherwise not do so either.
    if spec.role == Role::Container || spec.users.ids().is_none() {
        fs_err::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0").ok();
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
