//! The host's handle on a running sandbox.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{self, Child};
use std::time::Duration;

pub use nix::sys::signal::Signal;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt};
use serde::{Deserialize, Serialize};

use crate::protocol::{Channel, Reply, Request};
use crate::{Command, Desk, Error, Files, Gateway, Processes, Spec, runtime};

/// Dropping it ends every process inside, and returns once they are gone.
pub struct Sandbox {
    // Fields drop in this order: the mounts are let go, the init exits, the launcher is awaited.
    files: Files,
    channel: Channel,
    launcher: Launcher,
    exits: HashMap<i32, Exit>,
    is_stopped: bool,
    /// For the caller to take and serve.
    pub gateway: Option<Gateway>,
    /// For the caller to attend, or to drop.
    pub desk: Option<Desk>,
}

struct Launcher(Child);

impl Drop for Launcher {
    fn drop(&mut self) {
        self.0.wait().ok();
    }
}

/// A command that was started. It leads a session and a process group of its own.
#[derive(Debug, Clone, Copy)]
pub struct Process(i32);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

impl Exit {
    /// The status as a shell reports it.
    pub fn code(self) -> i32 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 + signal,
        }
    }
}

/// A command's standard input, output and error. It can reopen them, so pass no file of the user's.
pub type Stdio<'a> = [BorrowedFd<'a>; 3];

/// The process that will become a sandbox. It loads while the caller makes the sandbox's folders.
pub struct Standby {
    // Fields drop in this order: the launcher is dismissed, then awaited.
    channel: Channel,
    launcher: Launcher,
}

impl Standby {
    pub fn launch() -> Result<Self, Error> {
        let (ours, theirs) = UnixStream::pair()?;
        let launcher = process::Command::new("/proc/self/exe")
            .arg0("repro-init")
            .arg(runtime::LAUNCHER)
            .env_clear()
            .current_dir("/")
            // Keeps the terminal's Ctrl-C away from it.
            .process_group(0)
            .stdin(OwnedFd::from(theirs))
            .stdout(process::Stdio::null())
            .stderr(process::Stdio::null())
            .spawn()
            .map(Launcher)?;
        Ok(Self { channel: Channel(ours), launcher })
    }

    pub fn start(self, spec: &Spec) -> Result<Sandbox, Error> {
        self.channel.send(spec, &[])?;
        match self.channel.receive()? {
            (Reply::Ready, mut descriptors) if descriptors.len() >= 2 => {
                let (root, desk) = (descriptors.remove(0), Some(Desk(descriptors.remove(0).into())));
                let gateway = Gateway::from_descriptors(descriptors);
                Ok(Sandbox {
                    files: Files::from(root),
                    channel: self.channel,
                    launcher: self.launcher,
                    exits: HashMap::new(),
                    is_stopped: false,
                    gateway,
                    desk,
                })
            }
            (Reply::Failed(failure), _) => Err(Error::Setup { stage: failure.stage, cause: failure.cause }),
            (other, _) => Err(unexpected(&other)),
        }
    }
}

impl Sandbox {
    pub fn start(spec: &Spec) -> Result<Self, Error> {
        Standby::launch()?.start(spec)
    }

    /// Ends every process and lets go of the mounts, as dropping it would.
    pub fn stop(&mut self) {
        if let Ok(nothing) = std::fs::File::open("/dev/null") {
            self.files = Files::from(OwnedFd::from(nothing));
        }
        self.channel.0.shutdown(std::net::Shutdown::Both).ok();
        self.launcher.0.wait().ok();
        self.is_stopped = true;
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    /// The filesystem as commands see it.
    pub fn files(&self) -> &Files {
        &self.files
    }

    pub fn spawn(&mut self, command: &Command, stdio: Stdio) -> Result<Process, Error> {
        self.channel.send(&Request::Spawn(command.clone()), &stdio)?;
        loop {
            match self.channel.receive()?.0 {
                Reply::Exited(pid, exit) => self.exits.insert(pid, exit),
                Reply::Spawned(result) => {
                    let program = command.arguments.first().cloned().unwrap_or_default();
                    return result.map(Process).map_err(|cause| Error::Spawn { program, cause });
                }
                other => return Err(unexpected(&other)),
            };
        }
    }

    pub fn processes(&self) -> io::Result<Processes> {
        Processes::of(&self.files)
    }

    /// Whether any process but the init is alive.
    pub fn is_busy(&self) -> io::Result<bool> {
        let entries = self.files.list("/proc".as_ref())?;
        Ok(entries.iter().any(|(name, _)| {
            name.to_str().and_then(|name| name.parse::<u32>().ok()).is_some_and(|pid| pid > 1)
        }))
    }

    /// Signals the process and its group.
    pub fn signal(&self, process: Process, signal: Signal) -> Result<(), Error> {
        Ok(self.channel.send(&Request::Signal { group: process.0, signal: signal as i32 }, &[])?)
    }

    /// How the process ended, if it does so within about `patience`.
    pub fn wait(&mut self, process: Process, patience: Duration) -> Result<Option<Exit>, Error> {
        let patience = Timespec::try_from(patience).ok();
        while !self.exits.contains_key(&process.0) {
            match poll(&mut [PollFd::new(&self.channel, PollFlags::IN)], patience.as_ref()) {
                Ok(0) | Err(rustix::io::Errno::INTR) => break,
                ready => ready.map_err(io::Error::from)?,
            };
            match self.channel.receive()?.0 {
                Reply::Exited(pid, exit) => self.exits.insert(pid, exit),
                other => return Err(unexpected(&other)),
            };
        }
        Ok(self.exits.remove(&process.0))
    }

    /// A new terminal of the sandbox's own: the controlling end, and the end for a command.
    pub fn open_terminal(&self) -> io::Result<(OwnedFd, OwnedFd)> {
        let controller = self.files.resolve("/dev/pts/ptmx".as_ref(), OFlags::RDWR | OFlags::NOCTTY)?;
        unlockpt(&controller)?;
        let terminal =
            ioctl_tiocgptpeer(&controller, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
        Ok((controller, terminal))
    }
}

/// Becomes readable when [`Sandbox::wait`] has news.
impl AsFd for Sandbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

fn unexpected(reply: &Reply) -> Error {
    io::Error::other(format!("unexpected message {reply:?}")).into()
}
