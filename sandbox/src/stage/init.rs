//! PID 1 of the sandbox. When it returns, the kernel ends every other process.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;

use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::sys::signalfd::SignalFd;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Pid, setsid};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{WaitOptions, ioctl_tiocsctty, wait};

use super::mounts;
use crate::error::{During, Failure};
use crate::protocol::{Channel, Reply, Request};
use crate::runtime::{self, Runtime};
use crate::{Command, Exit, Network, Spec, Stage, gateway};

pub fn run(spec: &Spec, channel: &Channel) -> io::Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    setsid()?;
    umask(Mode::from_bits_truncate(0o022));
    let runtime = match enter_filesystem(spec) {
        Ok(runtime) => runtime,
        Err(failure) => return channel.send(&Reply::Failed(failure), &[]),
    };
    // Keeps commands from reaching the host through this process's `/proc/1/exe`, `fd` or `mem`.
    prctl::set_dumpable(false)?;
    prctl::set_no_new_privs()?;
    // With SIGCHLD blocked and read from a descriptor, one `poll` waits for both children and the host.
    let child_signal = SigSet::from(Signal::SIGCHLD);
    child_signal.thread_block()?;
    let children = SignalFd::with_flags(&child_signal, nix::sys::signalfd::SfdFlags::SFD_CLOEXEC)?;
    let mut for_host: Vec<OwnedFd> = vec![File::open("/")?.into(), crate::docker_socket::open()?];
    if spec.network == Network::Gateway {
        match gateway::open().during(Stage::NetworkNamespace) {
            Ok(sockets) => for_host.extend(sockets),
            Err(failure) => return channel.send(&Reply::Failed(failure), &[]),
        }
    }
    channel.send(&Reply::Ready, &for_host.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
    // The host now has the only copies, so a socket closes when the host drops it.
    drop(for_host);

    let mut init = Init { channel, runtime, commands: HashSet::new() };
    loop {
        let mut sources = [PollFd::new(channel, PollFlags::IN), PollFd::new(&children, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut sources, None))?;
        if !sources[1].revents().is_empty() {
            children.read_signal()?;
            init.reap()?;
        }
        if !sources[0].revents().is_empty() {
            match channel.receive() {
                Ok((request, stdio)) => init.serve(request, stdio)?,
                Err(_closed) => return Ok(()),
            }
        }
    }
}

fn enter_filesystem(spec: &Spec) -> Result<Runtime, Failure> {
    let runtime = Runtime::of_this_process().during(Stage::Binds)?;
    mounts::enter(spec, &runtime)?;
    Ok(runtime)
}

struct Init<'a> {
    channel: &'a Channel,
    runtime: Runtime,
    /// The processes that the host started. Other children are orphans, and are reaped in silence.
    commands: HashSet<i32>,
}

impl Init<'_> {
    fn serve(&mut self, request: Request, stdio: Vec<OwnedFd>) -> io::Result<()> {
        match request {
            Request::Spawn(command) => {
                let result = self.spawn(command, stdio).map_err(|error| error.to_string());
                self.commands.extend(result.as_ref().ok());
                self.channel.send(&Reply::Spawned(result), &[])
            }
            Request::Signal { group, signal } => {
                // The group may have ended by now.
                killpg(Pid::from_raw(group), Signal::try_from(signal)?).ok();
                Ok(())
            }
        }
    }

    fn spawn(&self, command: Command, stdio: Vec<OwnedFd>) -> io::Result<i32> {
        let Command { mut arguments, mut env, directory, user, terminal } = command;
        if let Some((uid, gid)) = user {
            let helper = [runtime::AS_USER.into(), uid.to_string(), gid.to_string()];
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
            setsid()?;
            if terminal {
                ioctl_tiocsctty(rustix::stdio::stdin())?;
            }
            // The child would otherwise inherit the init's blocked SIGCHLD.
            Ok(SigSet::empty().thread_set_mask()?)
        };
        // SAFETY: the init has one thread, so its child may do anything before `exec`.
        Ok(unsafe { child.pre_exec(prepare) }.spawn()?.id().cast_signed())
    }

    fn reap(&mut self) -> io::Result<()> {
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            let exit = status.exit_status().map(Exit::Code).or(status.terminating_signal().map(Exit::Signal));
            if let Some(exit) = exit
                && self.commands.remove(&pid.as_raw_pid())
            {
                self.channel.send(&Reply::Exited(pid.as_raw_pid(), exit), &[])?;
            }
        }
        Ok(())
    }
}
