//! A sandbox that several threads use, and the processes that they start in it.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use repro_sandbox::{AS_USER, Command, Exit, Files, Process, RunningProcess, Sandbox};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{Winsize, tcsetwinsize};

use crate::fault::{Fault, Outcome};
use crate::locked;

/// Another thread may take the message that a process has ended, so no wait is longer than this.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
/// How a process ends that goes with its sandbox.
pub const KILLED: Exit = Exit::Signal(9);

/// The numbers are those of Docker's frames.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stream {
    Output = 1,
    Errors = 2,
}

pub struct SharedSandbox {
    // Fields drop in this order. The sandbox would not end while this copy of its socket is open.
    socket: OwnedFd,
    sandbox: Mutex<Sandbox>,
}

/// A process that has started, with the host's ends of its input and output.
pub struct Child {
    pub process: Process,
    pub input: Option<File>,
    pub outputs: Outputs,
    pub terminal: Option<Terminal>,
}

pub struct Outputs(Vec<(Stream, File)>);

pub struct Terminal(OwnedFd);

impl Terminal {
    pub fn resize(&self, rows: u16, columns: u16) {
        tcsetwinsize(&self.0, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 }).ok();
    }
}

impl SharedSandbox {
    pub fn new(sandbox: Sandbox) -> io::Result<Self> {
        Ok(Self { socket: sandbox.as_fd().try_clone_to_owned()?, sandbox: sandbox.into() })
    }

    pub fn lock(&self) -> MutexGuard<'_, Sandbox> {
        locked(&self.sandbox)
    }

    pub fn spawn(&self, command: &Command, has_input: bool) -> Outcome<Child> {
        let mut sandbox = self.lock();
        check_program(sandbox.files(), command)?;
        let file = |end: OwnedFd| File::from(end);
        if command.terminal {
            let (controller, terminal) = sandbox.open_terminal()?;
            return Ok(Child {
                process: sandbox.spawn(command, [terminal.as_fd(); 3])?,
                input: has_input.then(|| controller.try_clone().map(file)).transpose()?,
                outputs: Outputs(vec![(Stream::Output, file(controller.try_clone()?))]),
                terminal: Some(Terminal(controller)),
            });
        }
        let (input, to_input) = io::pipe()?;
        let (from_output, output) = io::pipe()?;
        let (from_errors, errors) = io::pipe()?;
        Ok(Child {
            process: sandbox.spawn(command, [input.as_fd(), output.as_fd(), errors.as_fd()])?,
            input: has_input.then(|| file(to_input.into())),
            outputs: Outputs(vec![
                (Stream::Output, file(from_output.into())),
                (Stream::Errors, file(from_errors.into())),
            ]),
            terminal: None,
        })
    }

    /// Waits until the helper that takes a user's ids has become the command, as a client expects of a start.
    pub fn await_command(&self) {
        let Ok(processes) = self.lock().processes() else { return };
        let clock = Instant::now();
        let is_helper = |process: &RunningProcess| process.arguments.iter().any(|word| word == AS_USER);
        while processes.list().iter().any(is_helper) && clock.elapsed() < Duration::from_secs(1) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Returns how a process has ended, but only once.
    pub fn try_wait(&self, process: Process) -> Option<Exit> {
        self.lock().wait(process, Duration::ZERO).unwrap_or(Some(KILLED))
    }

    /// Returns how the process ends, or `None` once `gives_up` says so.
    pub fn wait_unless(&self, process: Process, gives_up: impl Fn() -> bool) -> Option<Exit> {
        loop {
            match self.try_wait(process) {
                None if !gives_up() => _ = poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&TICK)),
                exit => return exit,
            }
        }
    }

    pub fn wait(&self, process: Process) -> Exit {
        self.wait_unless(process, || false).unwrap_or(KILLED)
    }
}

impl Outputs {
    /// Passes on all that is written until the last writer has gone, or `gives_up` says so. That is asked before each
    /// read, with whether the last tick was silent.
    pub fn pump(mut self, mut gives_up: impl FnMut(bool) -> bool, mut write: impl FnMut(Stream, &[u8])) {
        let mut buffer = vec![0; 64 << 10];
        while !self.0.is_empty() {
            let mut sources: Vec<_> =
                self.0.iter().map(|(_, file)| PollFd::new(file, PollFlags::IN)).collect();
            if gives_up(poll(&mut sources, Some(&TICK)) == Ok(0)) {
                return;
            }
            let mut ready =
                sources.iter().map(|source| !source.revents().is_empty()).collect::<Vec<_>>().into_iter();
            // A terminal's end shows as an error.
            let mut is_open = |(stream, file): &mut (Stream, File)| {
                file.read(&mut buffer)
                    .ok()
                    .filter(|count| *count > 0)
                    .map(|count| write(*stream, &buffer[..count]))
                    .is_some()
            };
            self.0.retain_mut(|source| ready.next() != Some(true) || is_open(source));
        }
    }
}

/// The helper that takes the user's ids starts first, so without this a missing program would look like one that failed.
fn check_program(files: &Files, command: &Command) -> Outcome {
    let program = command.arguments.first().map_or("", String::as_str);
    let refuse = |cause: &str| {
        Fault::invalid(format!("unable to start container process: exec: {program:?}: {cause}"))
    };
    let is_program = |found: std::fs::Metadata| found.is_file() && found.permissions().mode() & 0o111 != 0;
    let directory = Path::new(&command.directory);
    if !program.contains('/') {
        let path = command.env.iter().rfind(|(name, _)| name == "PATH").map_or("", |(_, path)| path);
        let is_found = path
            .split(':')
            .any(|folder| files.metadata(&directory.join(folder).join(program)).is_ok_and(is_program));
        return is_found.then_some(()).ok_or_else(|| refuse("executable file not found in $PATH"));
    }
    match files.metadata(&directory.join(program)).map(is_program) {
        Ok(false) => Err(refuse("permission denied")),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Err(refuse("no such file or directory")),
        _ => Ok(()),
    }
}

/// Returns the code with which a shell would report that a process could not start.
pub fn code_of(fault: &Fault) -> i32 {
    match &fault.message {
        message
            if message.ends_with("not found in $PATH") || message.ends_with("no such file or directory") =>
        {
            127
        }
        message if message.ends_with("permission denied") => 126,
        _ => 128,
    }
}
