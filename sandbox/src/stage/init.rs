//! PID 1 of the sandbox. When it returns, the kernel ends every other process.

use std::collections::HashSet;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::time::Duration;

use nix::libc;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Pid, setsid};
use repro_model::RUNNER_ID;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::ioctl_tiocsctty;
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};

use super::machine::Machine;
use super::{root, ssh};
use crate::accounts::Credentials;
use crate::error::{During, Failure};
use crate::protocol::{Channel, Reply, Request};
use crate::runtime::{self, Runtime};
use crate::{
    Command, Exit, Network, ROOT, Role, Spec, Stage, determinism, gateway, seccomp, supervisor, sys,
    tool_socket,
};

const SYNCS: [i64; 5] =
    [libc::SYS_fsync, libc::SYS_fdatasync, libc::SYS_sync, libc::SYS_syncfs, libc::SYS_sync_file_range];
/// The init drops a client that stalls for this long.
const QUERY_TIMEOUT: Duration = Duration::from_secs(5);
/// The capabilities that Docker gives a container.
const OF_CONTAINERS: CapabilitySet = CapabilitySet::AUDIT_WRITE
    .union(CapabilitySet::CHOWN)
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::MKNOD)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::NET_RAW)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SYS_CHROOT);

pub fn run(spec: &Spec, channel: &Channel, passed: Vec<OwnedFd>) -> io::Result<()> {
    setsid()?;
    umask(Mode::from_bits_truncate(0o022));
    let (runtime, mut machine) = match enter_filesystem(spec, passed) {
        Ok(entered) => entered,
        Err(failure) => return channel.send(&Reply::Failed(failure), &[]),
    };
    // A change of ids clears this, so it comes after the last one.
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    // Keeps commands from reaching the host through this process's `/proc/1/exe`, `fd` or `mem`.
    prctl::set_dumpable(false)?;
    if spec.users.ids().is_none() {
        prctl::set_no_new_privs()?;
    } else if spec.role == Role::Container {
        for capability in (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
            if !OF_CONTAINERS.contains(capability) {
                // The numbers that this kernel does not know fail.
                remove_capability_from_bounding_set(capability).ok();
            }
        }
    }
    if spec.role == Role::Build {
        // dpkg syncs its database after each step of each package. The store syncs the finished layer once.
        seccomp::fake(&SYNCS.map(Into::into))?;
    }
    // With SIGCHLD blocked and read from a descriptor, one `poll` waits for both children and the host.
    let child_signal = SigSet::from(Signal::SIGCHLD);
    child_signal.thread_block()?;
    let children = SignalFd::with_flags(&child_signal, SfdFlags::SFD_CLOEXEC)?;
    let sudo_socket = runtime::listen(runtime::INIT_SOCKET)?;
    let (host_queries, for_queries) = UnixStream::pair()?;
    let mut for_host: Vec<OwnedFd> = machine.root.take().into_iter().collect();
    for_host.extend([
        runtime::listen(runtime::DOCKER_SOCKET)?.into(),
        tool_socket::open()?,
        for_queries.into(),
    ]);
    // These are bound before `bind` is intercepted, since nobody would answer yet.
    let has_own_gateway = spec.network.has_gateway() && spec.network != Network::Joined;
    let of_gateway = if has_own_gateway { gateway::open() } else { Ok(Vec::new()) };
    let of_gateway = match of_gateway.during(Stage::NetworkNamespace) {
        Ok(sockets) => sockets,
        Err(failure) => return channel.send(&Reply::Failed(failure), &[]),
    };
    let ssh_port = ssh::listen(spec);
    let calls = match intercept_calls(spec) {
        Ok(calls) => calls,
        Err(cause) => return channel.send(&Reply::NotDeterministic(cause.to_string()), &[]),
    };
    let intercepts_calls = calls.is_some();
    if intercepts_calls && spec.role != Role::Build {
        fs_err::write(runtime::SUPERVISED, "")?;
    }
    for_host.extend(calls);
    // Only the supervisor can tell when a step wants the port for itself.
    machine.ssh_port = ssh_port.filter(|_| intercepts_calls);
    for_host.extend(of_gateway);
    channel
        .send(&Reply::Ready { intercepts_calls }, &for_host.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
    // The host now has the only copies, so a socket closes when the host drops it.
    drop(for_host);

    // As for a runner that has logged in, later changes to its groups do not reach steps.
    let runner = spec.users.ids().map(|_| Credentials::of((RUNNER_ID, RUNNER_ID)));
    let init = Init { channel, runtime, runner, commands: HashSet::new() };
    serve(init, machine, &children, &Channel(host_queries), &sudo_socket)
}

/// Returns the listener for the supervisor. Another supervisor around the sandbox keeps ours out, and the sandbox works
/// without it, unless it has a seed or a clock.
fn intercept_calls(spec: &Spec) -> io::Result<Option<OwnedFd>> {
    let share = &spec.hardware.share;
    let mut selectors = supervisor::selectors(spec);
    if !share.has_seed && !share.has_clock {
        return Ok(if selectors.is_empty() { None } else { seccomp::intercept(&selectors).ok() });
    }
    let refused = |what: &str, cause| io::Error::other(format!("the kernel refuses {what}: {cause}"));
    if share.has_seed {
        fs_err::write(runtime::SEEDED, "")?;
        determinism::prepare_for_seed().map_err(|cause| refused("a fixed address layout", cause))?;
    }
    selectors.extend(determinism::selectors(share.has_seed, share.has_clock));
    seccomp::intercept(&selectors).map(Some).map_err(|cause| refused("a seccomp listener", cause))
}

/// Serves until the host closes its socket.
fn serve(
    mut init: Init,
    mut machine: Machine,
    children: &SignalFd,
    host_queries: &Channel,
    sudo_socket: &UnixListener,
) -> io::Result<()> {
    loop {
        let always = [children.as_fd(), init.channel.as_fd(), host_queries.as_fd(), sudo_socket.as_fd()];
        let sources = always.into_iter().chain(machine.ssh_port.as_ref().map(AsFd::as_fd));
        let mut sources: Vec<_> =
            sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| poll(&mut sources, None))?;
        let [has_exit, has_request, has_query, has_client, has_login] = std::array::from_fn(|index| {
            sources.get(index).is_some_and(|source| !source.revents().is_empty())
        });
        if has_login && let Some(Ok((command, stdio))) = machine.ssh_port.as_ref().map(ssh::accept) {
            // If the server cannot start, the client sees its connection closed.
            init.spawn(command, None, stdio).ok();
        }
        if has_exit {
            children.read_signal()?;
            init.reap()?;
        }
        if has_request {
            match init.channel.receive() {
                Ok((request, stdio)) => init.serve(request, stdio)?,
                Err(_closed) => return Ok(()),
            }
        }
        if has_query {
            machine.serve(host_queries, true)?;
        }
        if has_client && let Ok((client, _)) = sudo_socket.accept() {
            client.set_read_timeout(Some(QUERY_TIMEOUT))?;
            machine.serve(&Channel(client), false).ok();
        }
    }
}

fn enter_filesystem(spec: &Spec, passed: Vec<OwnedFd>) -> Result<(Runtime, Machine<'_>), Failure> {
    let runtime = Runtime::of_this_process().during(Stage::Binds)?;
    let settings = root::enter(spec, &runtime, passed)?;
    Ok((runtime, Machine::seal(spec, settings).during(Stage::Sudo)?))
}

struct Init<'a> {
    channel: &'a Channel,
    runtime: Runtime,
    /// With a range of ids, those of a command that names no user.
    runner: Option<Credentials>,
    /// The processes that the host started. Other children are orphans, and are reaped in silence.
    commands: HashSet<i32>,
}

impl Init<'_> {
    fn serve(&mut self, request: Request, stdio: Vec<OwnedFd>) -> io::Result<()> {
        match request {
            Request::Spawn(command, name) => {
                let result = self.spawn(command, name, stdio).map_err(|error| error.to_string());
                self.commands.extend(result.as_ref().ok());
                self.channel.send(&Reply::Spawned(result), &[])
            }
            Request::Signal { target, signal } => {
                // The process may have ended by now.
                kill(Pid::from_raw(target), Signal::try_from(signal)?).ok();
                Ok(())
            }
        }
    }

    fn spawn(&self, command: Command, name: Option<u64>, stdio: Vec<OwnedFd>) -> io::Result<i32> {
        let Command { mut arguments, mut env, directory, user, terminal, dropped_capabilities, .. } = command;
        let credentials = self
            .runner
            .as_ref()
            .map(|runner| if user.is_some() { Credentials::of(ROOT) } else { runner.clone() });
        if credentials.is_some() && user.is_some() {
            // As under Docker, the user may open `/dev/stdout` anew.
            let is_pipe = |file: &&OwnedFd| {
                rustix::fs::fstat(file)
                    .is_ok_and(|found| rustix::fs::FileType::from_raw_mode(found.st_mode).is_fifo())
            };
            stdio.iter().filter(is_pipe).try_for_each(|pipe| rustix::fs::fchmod(pipe, 0o666.into()))?;
        }
        if let Some(ids) = user {
            let helper = runtime::as_user(ids, dropped_capabilities);
            arguments.splice(..0, self.runtime.invocation.iter().cloned().chain(helper));
            for (name, _) in env.iter_mut().filter(|(name, _)| name.starts_with("LD_")) {
                name.insert_str(0, runtime::HIDDEN_PREFIX);
            }
        }
        let (program, arguments) = arguments.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let [input, output, error] = stdio.try_into().map_err(|_| io::ErrorKind::InvalidInput)?;
        let mut child = std::process::Command::new(program);
        child
            .args(arguments)
            .env_clear()
            .envs(env)
            .current_dir(directory)
            .stdin(input)
            .stdout(output)
            .stderr(error);
        let prepare = move || {
            name.map(determinism::take_name).transpose()?;
            setsid()?;
            if terminal {
                ioctl_tiocsctty(rustix::stdio::stdin())?;
            }
            credentials.as_ref().map(Credentials::assume).transpose()?;
            // The child would otherwise inherit the init's blocked SIGCHLD.
            Ok(SigSet::empty().thread_set_mask()?)
        };
        // SAFETY: the init has one thread, so its child may do anything before `exec`.
        Ok(unsafe { child.pre_exec(prepare) }.spawn()?.id().cast_signed())
    }

    fn reap(&mut self) -> io::Result<()> {
        while let Some((pid, status, usage)) = sys::reap_child() {
            let exit = status.code().map(Exit::Code).or(status.signal().map(Exit::Signal));
            if let Some(exit) = exit
                && self.commands.remove(&pid)
            {
                self.channel.send(&Reply::Exited(pid, exit, usage), &[])?;
            }
        }
        Ok(())
    }
}
