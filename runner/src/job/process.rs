//! Runs a step's process, and passes on what it and any background processes print.

use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use repro_sandbox::{Command, Exit, Files, Process, Sandbox, Signal};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Job;
use super::background::Background;
use super::effects::Effects;
use super::guest::GuestId;
use super::limits::{Limits, Stop};
use super::machine::Machine;
use crate::Result;
use crate::output::{Log, Stream};

/// How often timeouts and interrupts are looked at.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
/// The same while a JavaScript action may be waiting for an answer.
const QUICK_TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };
/// As on GitHub: the signals that stop a step, and when each is sent.
const ESCALATION: [(Duration, Signal); 3] = [
    (Duration::ZERO, Signal::SIGINT),
    (Duration::from_millis(7500), Signal::SIGTERM),
    (Duration::from_secs(10), Signal::SIGKILL),
];
/// How long a step's output may stay open after its process has ended, as for a `tee`, before
/// whatever holds it counts as a background process.
const LINGER: Duration = Duration::from_millis(250);

pub struct Pipe {
    reader: PipeReader,
    stream: Stream,
    /// That of the effects that it has.
    tag: String,
}

/// A command, for the job's own sandbox or for a guest.
pub struct Launch {
    pub command: Command,
    pub guest: Option<GuestId>,
}

impl From<Command> for Launch {
    fn from(command: Command) -> Self {
        Self { command, guest: None }
    }
}

/// A step's process.
pub struct Running<'a> {
    process: Process,
    pub guest: Option<GuestId>,
    limits: Limits<'a>,
    /// A `cancel` step has named it.
    pub is_cancelled: bool,
    stopping: Option<Stopping>,
    pub ended: Option<(Exit, Instant)>,
}

impl<'a> Job<'a> {
    /// Starts it as the step that `effects` is for.
    pub(super) fn spawn(
        &mut self,
        launch: &Launch,
        limits: Limits<'a>,
        effects: &Effects,
    ) -> Result<Running<'a>> {
        // Output and errors share a pipe, so that they stay in order.
        let ((nothing, _), (reader, writer)) = (io::pipe()?, io::pipe()?);
        let running = self.spawn_with(launch, limits, [nothing.as_fd(), writer.as_fd(), writer.as_fd()])?;
        self.machine.pipes.push(Pipe { reader, stream: Stream::new(effects.step), tag: effects.tag() });
        Ok(running)
    }

    pub(super) fn spawn_with(
        &mut self,
        launch: &Launch,
        limits: Limits<'a>,
        stdio: [BorrowedFd; 3],
    ) -> Result<Running<'a>> {
        let Launch { command, guest } = launch;
        let process = self.guests.sandbox(*guest).unwrap_or(&mut self.machine.sandbox).spawn(command, stdio);
        guest.filter(|_| process.is_err()).map(|guest| self.dismiss(guest)).transpose()?;
        Ok(Running {
            process: process?,
            guest: *guest,
            limits,
            is_cancelled: false,
            stopping: None,
            ended: None,
        })
    }

    pub(super) fn watch(&mut self, running: &mut Running) -> Result<()> {
        running.watch(self.guests.sandbox(running.guest).unwrap_or(&mut self.machine.sandbox))
    }

    /// Waits for the process and the last of its output. Also says why it was stopped, if it was.
    pub(super) fn wait_for(
        &mut self,
        mut running: Running<'a>,
        effects: &mut Effects,
    ) -> Result<(Exit, Option<Stop>)> {
        let (exit, ended) = loop {
            match running.ended {
                Some(ended) => break ended,
                None => self.turn(effects, running.limits).and_then(|()| self.watch(&mut running))?,
            }
        };
        // What the process itself wrote is all read, however slow the user's terminal is.
        let tag = effects.tag();
        let own = |pipes: &[Pipe]| pipes.iter().position(|pipe| pipe.tag == tag);
        let unread = own(&self.machine.pipes)
            .map(|index| rustix::io::ioctl_fionread(&self.machine.pipes[index].reader));
        let mut rounds = unread.transpose().map_err(io::Error::from)?.unwrap_or(0).div_ceil(CHUNK as u64);
        while own(&self.machine.pipes).is_some() && (rounds > 0 || ended.elapsed() < LINGER) {
            self.turn(effects, running.limits)?;
            rounds = rounds.saturating_sub(1);
        }
        if let Some(index) = own(&self.machine.pipes) {
            let files = self.machine.sandbox.files();
            self.machine.pipes[index]
                .stream
                .finish(&mut self.log, &mut |command, log| effects.command(command, log, files))?;
        }
        Ok((exit, running.stopping.map(|stopping| stopping.cause)))
    }

    /// Waits a little for output or for a process to end, and attends to all that is running.
    pub(super) fn turn(&mut self, current: &mut Effects, limits: Limits<'a>) -> Result<()> {
        let Machine { pipes, sandbox, .. } = &mut self.machine;
        // While a step's `docker build` is served, that step is not watched, and other callers wait.
        let own = [sandbox.as_fd()].into_iter().chain(sandbox.desk.as_ref().map(AsFd::as_fd));
        let news = own.filter(|_| !self.guests.is_serving).chain(self.guests.sources());
        let sources = pipes.iter().map(|pipe| pipe.reader.as_fd()).chain(news);
        let mut sources: Vec<PollFd> =
            sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let patience = if self.toolkit.is_offered { &QUICK_TICK } else { &TICK };
        rustix::io::retry_on_intr(|| poll(&mut sources, Some(patience))).map_err(io::Error::from)?;
        let ready: Vec<bool> = sources.iter().map(|source| !source.revents().is_empty()).collect();
        for index in (0..pipes.len()).rev().filter(|index| ready[*index]) {
            // Commands affect a step only while it runs.
            let mut running = self.background.iter_mut().map(|step| &mut step.effects).chain([&mut *current]);
            let mut late = Effects::new(pipes[index].stream.step);
            let effects = running.find(|effects| effects.tag() == pipes[index].tag).unwrap_or(&mut late);
            if !pipes[index].read(&mut self.log, effects, sandbox.files())? {
                pipes.remove(index);
            }
        }
        for Background { running, .. } in &mut self.background {
            running.watch(self.guests.sandbox(running.guest).unwrap_or(&mut self.machine.sandbox))?;
        }
        self.serve_docker(current.step, limits)?;
        self.serve_toolkit(current)
    }
}

impl Running<'_> {
    /// Notes the end of the process, or sends it the signal that is due.
    fn watch(&mut self, sandbox: &mut Sandbox) -> Result<()> {
        let stop = self.limits.stop().or(self.is_cancelled.then_some(Stop::Cancelled));
        if self.ended.is_some() {
            return Ok(());
        }
        self.ended = sandbox.wait(self.process, Duration::ZERO)?.map(|exit| (exit, Instant::now()));
        let signal = match (self.ended, stop) {
            // Nothing in a container outlives its command.
            (Some(_), _) if self.guest.is_some() => {
                sandbox.stop();
                None
            }
            (Some(_), _) => self.stopping.as_ref().map(|_| Signal::SIGKILL),
            (None, Some(cause)) => {
                self.stopping.get_or_insert(Stopping { cause, since: Instant::now(), sent: 0 }).next(cause)
            }
            (None, None) => None,
        };
        Ok(signal.map_or(Ok(()), |signal| sandbox.signal(self.process, signal))?)
    }
}

impl Machine {
    /// Keeps background processes from blocking on their output, which is lost from now on.
    pub fn discard_output(&mut self) {
        for mut pipe in self.pipes.drain(..) {
            std::thread::spawn(move || io::copy(&mut pipe.reader, &mut io::sink()));
        }
    }

    /// Ends the background processes, and logs the last of their output.
    pub fn shut_down(&mut self, log: &mut Log) -> io::Result<()> {
        self.sandbox.stop();
        for mut pipe in self.pipes.drain(..) {
            // A step may have passed its output to a process outside, so the end may never come.
            rustix::io::ioctl_fionbio(&pipe.reader, true)?;
            let mut effects = Effects::new(pipe.stream.step);
            for _ in 0..MAX_PIPE_BYTES / CHUNK {
                if !pipe.read(log, &mut effects, self.sandbox.files())? {
                    break;
                }
            }
        }
        Ok(())
    }
}

const CHUNK: usize = 64 << 10;
/// The most that a process can make a pipe hold.
const MAX_PIPE_BYTES: usize = 1 << 20;

struct Stopping {
    cause: Stop,
    since: Instant,
    /// How many signals of [`ESCALATION`].
    sent: usize,
}

impl Stopping {
    fn next(&mut self, now: Stop) -> Option<Signal> {
        if now == Stop::Aborted {
            self.cause = now;
            return Some(Signal::SIGKILL);
        }
        let (_, signal) = ESCALATION.get(self.sent).filter(|(delay, _)| self.since.elapsed() >= *delay)?;
        self.sent += 1;
        Some(*signal)
    }
}

impl Pipe {
    /// Reads once, and says whether more may come.
    fn read(&mut self, log: &mut Log, effects: &mut Effects, files: &Files) -> io::Result<bool> {
        let mut on_command = |command, log: &mut Log| effects.command(command, log, files);
        let mut buffer = [0; CHUNK];
        match self.reader.read(&mut buffer) {
            Ok(count) if count > 0 => self.stream.feed(&buffer[..count], log, &mut on_command).map(|()| true),
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
            _ => self.stream.finish(log, &mut on_command).map(|()| false),
        }
    }
}
