//! Runs a step's process, and passes on what it and any background processes print.

use std::io::{self, PipeReader, Read};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use repro_sandbox::{Command, Exit, Process, Signal};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::effects::Effects;
use super::limits::{Limits, Stop};
use super::machine::Machine;
use crate::Result;
use crate::output::{Log, Stream};

/// How often timeouts and interrupts are looked at.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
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
}

impl Machine {
    /// Runs `command` as the step that `effects` is for. Also says why it was stopped, if it was.
    pub fn run(
        &mut self,
        command: &Command,
        limits: Limits,
        log: &mut Log,
        effects: &mut Effects,
    ) -> Result<(Exit, Option<Stop>)> {
        // Output and errors share a pipe, so that they stay in order.
        let ((nothing, _), (reader, writer)) = (io::pipe()?, io::pipe()?);
        let process = self.sandbox.spawn(command, [nothing.as_fd(), writer.as_fd(), writer.as_fd()])?;
        drop(writer);
        self.pipes.push(Pipe { reader, stream: Stream::new(effects.step) });

        let mut stopping: Option<Stopping> = None;
        let exit = loop {
            self.pump(&TICK, log, effects)?;
            if let Some(exit) = self.sandbox.wait(process, Duration::ZERO)? {
                break exit;
            }
            if let Some(stop) = limits.stop() {
                let stopping =
                    stopping.get_or_insert(Stopping { cause: stop, since: Instant::now(), sent: 0 });
                self.escalate(process, stopping, stop)?;
            }
        };
        if stopping.is_some() {
            self.sandbox.signal(process, Signal::SIGKILL)?;
        }
        // What the process itself wrote is all read, however slow the user's terminal is.
        let step = effects.step;
        let own = |pipes: &[Pipe]| pipes.iter().position(|pipe| pipe.stream.step == step);
        let unread = own(&self.pipes).map(|index| rustix::io::ioctl_fionread(&self.pipes[index].reader));
        let mut rounds = unread.transpose().map_err(io::Error::from)?.unwrap_or(0).div_ceil(CHUNK as u64);
        let ended = Instant::now();
        while own(&self.pipes).is_some() && (rounds > 0 || ended.elapsed() < LINGER) {
            self.pump(&TICK, log, effects)?;
            rounds = rounds.saturating_sub(1);
        }
        if let Some(index) = own(&self.pipes) {
            self.pipes[index].stream.finish(log, &mut |command, log| effects.command(command, log))?;
        }
        Ok((exit, stopping.map(|stopping| stopping.cause)))
    }

    fn escalate(&self, process: Process, stopping: &mut Stopping, now: Stop) -> Result<()> {
        if now == Stop::Aborted {
            stopping.cause = now;
            return Ok(self.sandbox.signal(process, Signal::SIGKILL)?);
        }
        if let Some((_, signal)) =
            ESCALATION.get(stopping.sent).filter(|(delay, _)| stopping.since.elapsed() >= *delay)
        {
            self.sandbox.signal(process, *signal)?;
            stopping.sent += 1;
        }
        Ok(())
    }

    /// Waits for output or for a process to end, and reads once from each pipe that is ready.
    fn pump(&mut self, patience: &Timespec, log: &mut Log, effects: &mut Effects) -> io::Result<()> {
        let sources = self.pipes.iter().map(|pipe| pipe.reader.as_fd()).chain([self.sandbox.as_fd()]);
        let mut sources: Vec<PollFd> =
            sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| poll(&mut sources, Some(patience)))?;
        let ready: Vec<bool> = sources.iter().map(|source| !source.revents().is_empty()).collect();
        for index in (0..self.pipes.len()).rev().filter(|index| ready[*index]) {
            if !self.pipes[index].read(log, effects)? {
                self.pipes.remove(index);
            }
        }
        Ok(())
    }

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
                if !pipe.read(log, &mut effects)? {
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

impl Pipe {
    /// Reads once, and says whether more may come. Commands affect a step only while it runs.
    fn read(&mut self, log: &mut Log, current: &mut Effects) -> io::Result<bool> {
        let mut late = Effects::new(self.stream.step);
        let effects = if current.step == self.stream.step { current } else { &mut late };
        let mut on_command = |command, log: &mut Log| effects.command(command, log);
        let mut buffer = [0; CHUNK];
        match self.reader.read(&mut buffer) {
            Ok(count) if count > 0 => self.stream.feed(&buffer[..count], log, &mut on_command).map(|()| true),
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
            _ => self.stream.finish(log, &mut on_command).map(|()| false),
        }
    }
}
