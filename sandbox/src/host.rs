//! The host's handle on a running sandbox.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{self, Child};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

pub use nix::sys::signal::Signal;
use repro_model::Usage;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::process::Pid;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt};
use tracing::{debug, debug_span};

use crate::determinism::Interceptor;
use crate::files::about;
use crate::protocol::{Channel, Query, Reply, Request};
use crate::supervisor::Supervisor;
use crate::tool_socket::ToolSocket;
use crate::{
    Command, Destinations, Determinism, Error, Exit, Files, Gateway, ProcessTable, SandboxHandle, Spec,
    Stage, runtime,
};

/// A running sandbox. Dropping it ends every process inside, and returns once they are gone.
pub struct Sandbox {
    // Fields drop in this order: the mounts are let go, the init exits, the launcher is awaited.
    files: Files,
    channel: Channel,
    launcher: Launcher,
    queries: Arc<Mutex<Channel>>,
    /// Holds the exits that the init has reported, and that nobody has waited for yet.
    exits: HashMap<i32, (Exit, Usage)>,
    is_stopped: bool,
    destinations: Destinations,
    determinism: Option<Arc<Determinism>>,
    /// The owner takes these sockets and serves them. A sandbox that joins a network has none.
    pub gateway: Option<Gateway>,
    /// The owner serves this socket, or drops it so that Docker's clients fail at once.
    pub docker_socket: Option<UnixListener>,
    pub tool_socket: ToolSocket,
}

/// What a sandbox takes over from others.
#[derive(Default)]
pub struct Passed<'h> {
    /// The sandbox whose network it has, for [`crate::Network::Joined`].
    pub network: Option<&'h SandboxHandle>,
    /// One for each [`crate::Mount::Passed`].
    pub mounts: Vec<OwnedFd>,
}

struct Launcher(Child);

impl Drop for Launcher {
    fn drop(&mut self) {
        let _span = debug_span!("wait for the sandbox to end").entered();
        self.0.wait().ok();
    }
}

/// A command that was started. It leads a session and a process group of its own.
#[derive(Debug, Clone, Copy)]
pub struct Process(i32);

/// A command's standard input, output and error. It can reopen them, so pass no file of the user's.
pub type Stdio<'a> = [BorrowedFd<'a>; 3];

/// The process that will become a sandbox. It loads while the caller makes the sandbox's folders.
pub struct PendingSandbox {
    // Fields drop in this order: the closed channel makes the launcher exit, and then it is awaited.
    channel: Channel,
    launcher: Launcher,
}

impl PendingSandbox {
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

    pub fn start(self, spec: &Spec, passed: Passed) -> Result<Sandbox, Error> {
        let _span = debug_span!("start a sandbox", network = ?spec.network).entered();
        let launcher = Pid::from_child(&self.launcher.0);
        spec.hardware.share.confine(launcher)?;
        let namespaces = passed.network.iter().flat_map(|other| [other.users.as_fd(), other.network.as_fd()]);
        self.channel.send(spec, &namespaces.collect::<Vec<_>>())?;
        passed.mounts.into_iter().try_for_each(|mount| self.channel.send(&(), &[mount.as_fd()]))?;
        let destinations = passed.network.map(|other| other.destinations.clone()).unwrap_or_default();
        loop {
            match (self.channel.receive()?, spec.users.ids()) {
                ((Reply::Unmapped, _), Some(ids)) => {
                    let failed = |cause: io::Error| Error::Setup {
                        stage: Stage::UserNamespace,
                        cause: cause.to_string(),
                    };
                    for (file, range) in [("uid_map", ids.uids), ("gid_map", ids.gids)] {
                        let path = format!("/proc/{}/{file}", launcher.as_raw_pid());
                        fs_err::write(path, range.to_kernel_map()).map_err(failed)?;
                    }
                    self.channel.send(&(), &[])?;
                }
                ((Reply::Ready { intercepts_calls }, descriptors), _) => {
                    return Ok(self.into_sandbox(spec, intercepts_calls, descriptors, destinations)?);
                }
                ((Reply::Failed(failure), _), _) => {
                    return Err(Error::Setup { stage: failure.stage, cause: failure.cause });
                }
                ((Reply::NotDeterministic(cause), _), _) => return Err(Error::NotDeterministic(cause)),
                ((other, _), _) => return Err(unexpected(&other)),
            }
        }
    }

    fn into_sandbox(
        self,
        spec: &Spec,
        intercepts_calls: bool,
        descriptors: Vec<OwnedFd>,
        destinations: Destinations,
    ) -> io::Result<Sandbox> {
        let mut descriptors = descriptors.into_iter();
        let mut next = || descriptors.next().ok_or_else(|| io::Error::other("a descriptor did not arrive"));
        let files = Files::from(next()?);
        let docker_socket = Some(next()?.into());
        let tool_socket = ToolSocket(next()?.into());
        let queries = Arc::new(Mutex::new(Channel(next()?.into())));
        let determinism = spec.hardware.share.determinism.clone();
        if intercepts_calls {
            let supervisor = Supervisor {
                users: spec.users.clone(),
                role: spec.role,
                destinations: destinations.clone(),
                init: queries.clone(),
            };
            let interceptor =
                determinism.clone().map(|shared| Interceptor::new(shared, self.launcher.0.id()));
            supervisor.start(next()?, interceptor)?;
        }
        Ok(Sandbox {
            files,
            channel: self.channel,
            launcher: self.launcher,
            queries,
            exits: HashMap::new(),
            is_stopped: false,
            gateway: Gateway::new(descriptors, destinations.clone()),
            destinations,
            determinism,
            docker_socket,
            tool_socket,
        })
    }
}

impl Sandbox {
    pub fn start(spec: &Spec) -> Result<Self, Error> {
        PendingSandbox::launch()?.start(spec, Passed::default())
    }

    pub fn handle(&self) -> io::Result<SandboxHandle> {
        let open = |kind: &str| {
            let namespace = fs_err::File::open(format!("/proc/{}/ns/{kind}", self.launcher.0.id()))?;
            io::Result::Ok(namespace.into_parts().0.into())
        };
        Ok(SandboxHandle {
            users: open("user")?,
            network: open("net")?,
            destinations: self.destinations.clone(),
            init: self.queries.clone().into(),
        })
    }

    /// Makes the handle of an earlier sandbox, whose network this one has joined, stand for this one.
    pub fn take_over(&self, handle: &SandboxHandle) {
        *handle.init.lock().unwrap_or_else(PoisonError::into_inner) = self.queries.clone();
    }

    /// Returns the words that start this program in the sandbox, in that role.
    pub fn helper(&self, role: &str) -> io::Result<Vec<String>> {
        let words = self.files.read(runtime::INVOCATION.as_ref(), 1 << 20)?;
        Ok(String::from_utf8_lossy(&words).lines().chain([role]).map(String::from).collect())
    }

    /// Ends every process and lets go of the mounts, as dropping it would.
    pub fn stop(&mut self) {
        let _span = debug_span!("stop a sandbox").entered();
        // An open root directory would keep the mounts alive, so swap it for a descriptor that resolves nothing.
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

    /// Returns the filesystem as commands see it.
    pub fn files(&self) -> &Files {
        &self.files
    }

    pub fn spawn(&mut self, command: &Command, stdio: Stdio) -> Result<Process, Error> {
        let name =
            self.determinism.as_ref().and_then(|determinism| determinism.next_name(&command.purpose()));
        self.channel.send(&Request::Spawn(command.clone(), name), &stdio)?;
        // Earlier processes may exit before the init replies.
        loop {
            match self.channel.receive()?.0 {
                Reply::Exited(pid, exit, usage) => self.exits.insert(pid, (exit, usage)),
                Reply::Spawned(result) => {
                    let program = command.arguments.first().cloned().unwrap_or_default();
                    let pid = result.map_err(|cause| Error::Spawn { program, cause })?;
                    debug!(pid, "started a process in the sandbox");
                    return Ok(Process(pid));
                }
                other => return Err(unexpected(&other)),
            };
        }
    }

    pub fn processes(&self) -> io::Result<ProcessTable> {
        ProcessTable::of(&self.files)
    }

    /// Reports whether any process but the init is alive.
    pub fn is_busy(&self) -> io::Result<bool> {
        let entries = self.files.list("/proc".as_ref())?;
        Ok(entries.iter().any(|(name, _)| {
            name.to_str().and_then(|name| name.parse::<u32>().ok()).is_some_and(|pid| pid > 1)
        }))
    }

    /// Names the settings of the host's kernel that root has written, to no effect.
    pub fn ignored_settings(&self) -> io::Result<Vec<String>> {
        self.ask(&Query::ListIgnored)
    }

    /// Names what root has set up, beyond files, that a new sandbox would lack.
    pub fn alterations(&self) -> io::Result<Vec<String>> {
        self.ask(&Query::ListAlterations)
    }

    /// Fails if `runner` would be refused this at any of the paths.
    pub fn check_access(&self, access: crate::Access, paths: &[std::path::PathBuf]) -> io::Result<()> {
        // A message has a limit, and so many paths stay below it.
        for part in paths.chunks(10_000) {
            // A path that is not UTF-8 cannot be sent, and is taken to be open.
            let part = part.iter().filter(|path| path.to_str().is_some()).cloned().collect();
            if let Some(refusal) = self.ask(&Query::ListRefusals(access, part))?.pop() {
                return Err(io::Error::new(io::ErrorKind::PermissionDenied, refusal));
            }
        }
        Ok(())
    }

    fn ask(&self, query: &Query) -> io::Result<Vec<String>> {
        Ok(self.queries.lock().unwrap_or_else(PoisonError::into_inner).ask(query)?.0)
    }

    /// Signals the process and its group.
    pub fn signal(&self, process: Process, signal: Signal) -> Result<(), Error> {
        self.kill(-process.0, signal)
    }

    pub fn signal_alone(&self, process: Process, signal: Signal) -> Result<(), Error> {
        self.kill(process.0, signal)
    }

    /// Signals every process but the init.
    pub fn signal_all(&self, signal: Signal) -> Result<(), Error> {
        self.kill(-1, signal)
    }

    fn kill(&self, target: i32, signal: Signal) -> Result<(), Error> {
        Ok(self.channel.send(&Request::Signal { target, signal: signal as i32 }, &[])?)
    }

    /// Returns how the process ended, or `None` if it is still running after about `timeout`.
    pub fn wait(&mut self, process: Process, timeout: Duration) -> Result<Option<Exit>, Error> {
        Ok(self.wait_with_usage(process, timeout)?.map(|(exit, _)| exit))
    }

    /// Waits in the same way, and also returns what the process has used.
    pub fn wait_with_usage(
        &mut self,
        process: Process,
        timeout: Duration,
    ) -> Result<Option<(Exit, Usage)>, Error> {
        let timeout = Timespec::try_from(timeout).ok();
        while !self.exits.contains_key(&process.0) {
            match poll(&mut [PollFd::new(&self.channel, PollFlags::IN)], timeout.as_ref()) {
                Ok(0) | Err(rustix::io::Errno::INTR) => break,
                ready => ready.map_err(io::Error::from)?,
            };
            match self.channel.receive()?.0 {
                Reply::Exited(pid, exit, usage) => self.exits.insert(pid, (exit, usage)),
                other => return Err(unexpected(&other)),
            };
        }
        let exit = self.exits.remove(&process.0);
        if let Some((exit, _)) = exit {
            debug!(pid = process.0, code = exit.code(), "a process in the sandbox ended");
        }
        Ok(exit)
    }

    /// Opens a terminal inside the sandbox. Returns its controlling end, and the end for a command.
    pub fn open_terminal(&self) -> io::Result<(OwnedFd, OwnedFd)> {
        let path = "/dev/pts/ptmx".as_ref();
        let controller = self.files.resolve(path, OFlags::RDWR | OFlags::NOCTTY)?;
        unlockpt(&controller).map_err(about(path))?;
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let terminal = ioctl_tiocgptpeer(&controller, flags).map_err(about(path))?;
        Ok((controller, terminal))
    }
}

/// The descriptor becomes readable when a process has ended, which [`Sandbox::wait`] then reports.
impl AsFd for Sandbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

fn unexpected(reply: &Reply) -> Error {
    io::Error::other(format!("unexpected message {reply:?}")).into()
}
