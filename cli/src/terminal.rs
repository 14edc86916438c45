//! Connects the user to a command in a sandbox.
//!
//! The command never gets the user's own descriptors, which it could reopen or push input into. It
//! gets pipes or a terminal of the sandbox, and we copy the bytes.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use repro_core::{Interrupt, Result};
use repro_job::{Shell, ShellMachine};
use repro_sandbox::{Process, Sandbox, Signal};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize};

use crate::io_error::cannot;
use crate::ui::Out;

/// How often the reader of the keyboard looks whether the command has ended.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// A command that has ended. Its last output arrives once its sandbox is gone.
pub struct Ended {
    code: i32,
    copiers: Vec<JoinHandle<()>>,
    _raw_mode: Option<RawMode>,
}

impl Ended {
    /// Stands for a command that was never started.
    pub fn unstarted(code: u8) -> Self {
        Self { code: code.into(), copiers: Vec::new(), _raw_mode: None }
    }

    /// Waits for the rest of the output, and returns the command's exit status.
    pub fn finish(self) -> u8 {
        for copier in self.copiers {
            copier.join().ok();
        }
        self.code as u8
    }
}

pub fn is_interactive() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal()
}

pub fn attach(shell: Shell, interrupt: &Interrupt) -> Result<Ended> {
    tracing::info!(interactive = is_interactive(), "starting the command in the sandbox");
    if is_interactive() { through_terminal(shell, interrupt) } else { through_pipes(shell, interrupt) }
}

fn through_pipes(Shell { mut machine, command, .. }: Shell, interrupt: &Interrupt) -> Result<Ended> {
    let pipe = || io::pipe().map_err(cannot("create a pipe"));
    let (input, to_input) = pipe()?;
    let (from_output, output) = pipe()?;
    let (from_error, error) = pipe()?;
    let process = machine.sandbox().spawn(&command, [input.as_fd(), output.as_fd(), error.as_fd()])?;
    // Nobody waits for this thread, since its read of our input may never return.
    copy(io::stdin(), to_input, None);
    let copiers = vec![
        copy(from_output, io::stdout(), Some(Out::Stdout)),
        copy(from_error, io::stderr(), Some(Out::Stderr)),
    ];
    Ok(Ended { code: wait(&mut *machine, process, interrupt, || ())?, copiers, _raw_mode: None })
}

fn through_terminal(Shell { mut machine, mut command, .. }: Shell, interrupt: &Interrupt) -> Result<Ended> {
    let (controller, terminal) = machine.sandbox().open_terminal()?;
    // Setting an unchanged size does nothing, so this runs on every tick instead of on SIGWINCH.
    let follow_size = || _ = tcgetwinsize(io::stdout()).and_then(|size| tcsetwinsize(&controller, size));
    follow_size();
    command.terminal = true;
    command.env.push(("TERM".into(), terminal_type(machine.sandbox())));
    let process = machine.sandbox().spawn(&command, [terminal.as_fd(); 3])?;
    // Reads of the controller end only once every copy of this end is closed.
    drop(terminal);
    let _raw_mode = Some(RawMode::enter().map_err(cannot("put the terminal in raw mode"))?);
    let end = || {
        controller
            .try_clone()
            .map(<File as From<OwnedFd>>::from)
            .map_err(cannot("duplicate the sandbox's terminal"))
    };
    let has_ended = Arc::new(AtomicBool::new(false));
    let copiers =
        vec![copy(Keyboard(has_ended.clone()), end()?, None), copy(end()?, io::stdout(), Some(Out::Stdout))];
    let code = wait(&mut *machine, process, interrupt, follow_size);
    has_ended.store(true, Ordering::Relaxed);
    Ok(Ended { code: code?, copiers, _raw_mode })
}

/// The user's keys, until the flag says that the command has ended. Any later key is for a question of ours.
struct Keyboard(Arc<AtomicBool>);

impl Read for Keyboard {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !self.0.load(Ordering::Relaxed) {
            if poll(&mut [PollFd::new(&io::stdin(), PollFlags::IN)], Some(&TICK)) == Ok(1) {
                return Ok(rustix::io::read(io::stdin(), buffer)?);
            }
        }
        Ok(0)
    }
}

/// Returns the user's `TERM` if the sandbox knows it, else one that nearly every terminal can follow.
fn terminal_type(sandbox: &Sandbox) -> String {
    let is_known = |name: &String| {
        let initial = name.get(..1).unwrap_or_default();
        sandbox.files().open(format!("/lib/terminfo/{initial}/{name}").as_ref()).is_ok()
    };
    std::env::var("TERM").ok().filter(is_known).unwrap_or("xterm-256color".into())
}

fn wait(
    machine: &mut dyn ShellMachine,
    process: Process,
    interrupt: &Interrupt,
    tick: impl Fn(),
) -> Result<i32> {
    let mut passed_on = false;
    loop {
        if let Some(exit) = machine.sandbox().wait(process, Duration::ZERO)? {
            return Ok(exit.code());
        }
        if interrupt.is_aborted() {
            return Err(repro_core::Error::Interrupted);
        }
        if interrupt.is_cancelled() && !std::mem::replace(&mut passed_on, true) {
            machine.sandbox().signal(process, Signal::SIGINT)?;
        }
        machine.serve();
        tick();
    }
}

/// Copies on a new thread until either side closes, and flushes after every read. `shown` is the user's stream that `to`
/// stands for, if it is one.
fn copy(
    mut from: impl Read + Send + 'static,
    mut to: impl Write + Send + 'static,
    shown: Option<Out>,
) -> JoinHandle<()> {
    thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(count @ 1..) = from.read(&mut buffer)
            && let bytes = shown.map_or(buffer[..count].into(), |out| out.localised(&buffer[..count]))
            && to.write_all(&bytes).and_then(|()| to.flush()).is_ok()
        {}
    })
}

/// While it lives, the user's terminal passes every key on, Ctrl-C included.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let before = tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        tcsetattr(io::stdin(), OptionalActions::Drain, &self.0).ok();
    }
}
