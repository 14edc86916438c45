//! The processes that a job has started, and the one loop that waits for anything to happen.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use repro_containers::{ContainerId, Containers, Launch};
use repro_core::{Limits, Log, Result, Stop, Stream};
use repro_model::Usage;
use repro_recorder::{LocalRequest, Recorder};
use repro_sandbox::{Exit, Files, Process, Sandbox, Signal, ToolClient, ToolRequest};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::effects::Effects;

/// How often timeouts and interrupts are looked at.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
/// The tick while a JavaScript action may be waiting for an answer, since no descriptor tells of its requests.
const QUICK_TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };
/// As on GitHub: the signals that stop a step, and when each is sent.
const ESCALATION: [(Duration, Signal); 3] = [
    (Duration::ZERO, Signal::SIGINT),
    (Duration::from_millis(7500), Signal::SIGTERM),
    (Duration::from_secs(10), Signal::SIGKILL),
];
/// How long a process's output may stay open after it has ended, as for a `tee`, before whatever holds it counts as a
/// background process.
const LINGER: Duration = Duration::from_millis(250);
const CHUNK: usize = 64 << 10;
/// The most that a process can make a pipe hold.
const MAX_PIPE_BYTES: usize = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ProcessId(usize);

pub enum Event {
    /// The pipe of this process can be read.
    Output(ProcessId),
    /// The process has ended, and all that it wrote has been read.
    Finished(ProcessId),
    /// A client waits at a Docker socket that nobody serves yet.
    DockerClient,
    /// The Docker engine has a request.
    EngineRequest,
    /// A process has called the stub of a tool.
    ToolCall(ToolRequest, ToolClient),
    /// The build of an image has a request.
    BuildRequest,
    /// A JavaScript action asks for a cache or an artifact.
    ToolkitRequest(Box<LocalRequest>),
    /// Nothing has happened for a tick.
    Idle,
}

/// The sandboxes that processes run in.
pub struct Sandboxes<'s, 'a> {
    pub own: &'s mut Sandbox,
    pub containers: &'s mut Containers<'a>,
}

impl Sandboxes<'_, '_> {
    fn get(&mut self, container: Option<ContainerId>) -> &mut Sandbox {
        container.and_then(|id| self.containers.sandbox(id)).unwrap_or(self.own)
    }
}

/// Where events come from, apart from the pipes of processes.
pub struct Sources<'s, 'a> {
    pub sandboxes: Sandboxes<'s, 'a>,
    /// The descriptors that tell of a build's requests, and of the engine's.
    pub build: Option<BorrowedFd<'s>>,
    pub engine: Option<BorrowedFd<'s>>,
    pub recorder: Option<&'s Recorder<'s>>,
    /// An action has been told where to ask for caches and artifacts.
    pub expects_toolkit: bool,
}

/// How a process ended.
pub struct Ended {
    pub exit: Exit,
    /// Why it was told to stop, if it was.
    pub stop: Option<Stop>,
    pub time: Instant,
    pub container: Option<ContainerId>,
}

#[derive(Default)]
pub struct Processes<'a> {
    running: BTreeMap<ProcessId, Running<'a>>,
    /// A pipe outlives its process while a child of that holds it.
    pipes: BTreeMap<ProcessId, Pipe>,
    background: Vec<BackgroundProcess>,
    events: VecDeque<Event>,
    started: usize,
}

struct Running<'a> {
    process: Process,
    container: Option<ContainerId>,
    limits: Limits<'a>,
    /// A `cancel` step has named it, or the client of its build has gone.
    is_cancelled: bool,
    stopping: Option<Stopping>,
    exit: Option<(Exit, Instant)>,
    usage: Option<Usage>,
    is_finished: bool,
}

struct Stopping {
    cause: Stop,
    since: Instant,
    /// How many signals of [`ESCALATION`] have been sent.
    sent: usize,
}

struct Pipe {
    reader: PipeReader,
    stream: Stream,
    /// Identifies the step that owns this pipe. Workflow commands in a pipe without one pass nothing on.
    owner: Option<String>,
    /// How much of what the process wrote before it ended is yet to be read.
    owed: u64,
}

/// The process of a `background` step that no step has waited for yet.
struct BackgroundProcess {
    position: usize,
    id: ProcessId,
    /// The step has these until it has been started in full.
    effects: Option<Effects>,
}

impl<'a> Processes<'a> {
    /// Starts a process whose output goes to the log of the step at `position`.
    pub fn spawn(
        &mut self,
        launch: &Launch,
        sandboxes: Sandboxes,
        limits: Limits<'a>,
        position: usize,
        owner: Option<String>,
    ) -> Result<ProcessId> {
        let (nothing, _) = io::pipe()?;
        // Output and errors share a pipe, so that they stay in order.
        let (reader, writer) = io::pipe()?;
        let id =
            self.spawn_with(launch, sandboxes, limits, [nothing.as_fd(), writer.as_fd(), writer.as_fd()])?;
        self.pipes.insert(id, Pipe { reader, stream: Stream::new(position), owner, owed: 0 });
        Ok(id)
    }

    pub fn spawn_with(
        &mut self,
        launch: &Launch,
        mut sandboxes: Sandboxes,
        limits: Limits<'a>,
        stdio: [BorrowedFd; 3],
    ) -> Result<ProcessId> {
        let container = launch.container;
        let process = sandboxes.get(container).spawn(&launch.command, stdio)?;
        self.started += 1;
        let id = ProcessId(self.started);
        tracing::debug!(process = id.0, container = container.is_some(), "started");
        let running = Running {
            process,
            container,
            limits,
            is_cancelled: false,
            stopping: None,
            exit: None,
            usage: None,
            is_finished: false,
        };
        self.running.insert(id, running);
        Ok(id)
    }

    /// Waits at most one tick for something to happen. Whoever handles the event must not call this.
    pub fn next_event(&mut self, sources: Sources) -> Result<Event> {
        if self.events.is_empty() {
            self.note_finished();
        }
        if self.events.is_empty() {
            self.poll(sources)?;
        }
        Ok(self.events.pop_front().unwrap_or(Event::Idle))
    }

    fn poll(
        &mut self,
        Sources { mut sandboxes, build, engine, recorder, expects_toolkit }: Sources,
    ) -> Result<()> {
        let socket = sandboxes.own.docker_socket.as_ref().map(AsFd::as_fd);
        let pipes = self.pipes.values().map(|pipe| pipe.reader.as_fd());
        let answered =
            pipes.chain(build).chain(engine).chain(socket).chain([sandboxes.own.tool_socket.as_fd()]);
        // A sandbox is readable when one of its processes has ended. All processes are looked at anyway.
        let all = answered.chain([sandboxes.own.as_fd()]).chain(sandboxes.containers.descriptors());
        let mut all: Vec<PollFd> = all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let timeout = if expects_toolkit { &QUICK_TICK } else { &TICK };
        rustix::io::retry_on_intr(|| poll(&mut all, Some(timeout))).map_err(io::Error::from)?;

        let mut ready = all.iter().map(|source| !source.revents().is_empty());
        for id in self.pipes.keys().filter(|_| ready.next() == Some(true)) {
            self.events.push_back(Event::Output(*id));
        }
        for (source, event) in
            [(build, Event::BuildRequest), (engine, Event::EngineRequest), (socket, Event::DockerClient)]
        {
            if source.is_some() && ready.next() == Some(true) {
                self.events.push_back(event);
            }
        }
        if ready.next() == Some(true) {
            self.events.extend(
                sandboxes.own.tool_socket.next().map(|(request, client)| Event::ToolCall(request, client)),
            );
        }
        let calls = std::iter::from_fn(|| recorder?.take_local_request());
        self.events.extend(calls.map(|call| Event::ToolkitRequest(call.into())));

        for (id, running) in self.running.iter_mut().filter(|(_, running)| running.exit.is_none()) {
            running.watch(sandboxes.get(running.container))?;
            // All that the process itself wrote is read, however slow the user's terminal is.
            if let Some(pipe) = self.pipes.get_mut(id).filter(|_| running.exit.is_some()) {
                pipe.owed = rustix::io::ioctl_fionread(&pipe.reader).map_err(io::Error::from)?;
            }
        }
        self.note_finished();
        Ok(())
    }

    fn note_finished(&mut self) {
        for (id, running) in self.running.iter_mut().filter(|(_, running)| !running.is_finished) {
            let Some((exit, time)) = running.exit else { continue };
            if self.pipes.get(id).is_none_or(|pipe| pipe.owed == 0 && time.elapsed() >= LINGER) {
                tracing::debug!(process = id.0, code = exit.code(), "ended");
                running.is_finished = true;
                self.events.push_back(Event::Finished(*id));
            }
        }
    }

    /// Passes on what is waiting in the pipe of a process. `current` has the effects of the step in the foreground.
    pub fn read_output(
        &mut self,
        id: ProcessId,
        current: &mut Effects,
        log: &mut Log,
        files: &Files,
    ) -> Result<()> {
        let Some(pipe) = self.pipes.get_mut(&id) else { return Ok(()) };
        // Commands affect a step only while it runs.
        let mut live = self.background.iter_mut().filter_map(|step| step.effects.as_mut()).chain([current]);
        let mut dropped = Effects::new(pipe.stream.step);
        let effects = live.find(|effects| pipe.owner == Some(effects.tag())).unwrap_or(&mut dropped);
        if !pipe.read(log, effects, files)? {
            self.pipes.remove(&id);
        }
        Ok(())
    }

    pub fn is_finished(&self, id: ProcessId) -> bool {
        self.running.get(&id).is_some_and(|running| running.is_finished)
    }

    /// Forgets a process that has finished, and returns how it ended. Its usage counts for `effects`, and so
    /// does a last line without an end.
    pub fn take(
        &mut self,
        id: ProcessId,
        effects: &mut Effects,
        log: &mut Log,
        files: &Files,
    ) -> Result<Ended> {
        if let Some(pipe) = self.pipes.get_mut(&id) {
            pipe.stream.finish(log, &mut |command, log| effects.command(command, log, files))?;
        }
        let running = self.running.remove(&id).expect("a process is taken once");
        let (exit, time) = running.exit.expect("a process is taken when it has finished");
        effects.usage = Usage::total(effects.usage, running.usage);
        Ok(Ended {
            exit,
            time,
            stop: running.stopping.map(|stopping| stopping.cause),
            container: running.container,
        })
    }

    pub fn cancel(&mut self, id: ProcessId) {
        if let Some(running) = self.running.get_mut(&id) {
            running.is_cancelled = true;
        }
    }

    pub fn limits_of(&self, id: ProcessId) -> Option<Limits<'a>> {
        self.running.get(&id).map(|running| running.limits)
    }

    /// How many have been started and have not ended.
    pub fn alive(&self) -> usize {
        self.running.values().filter(|running| running.exit.is_none()).count()
    }

    /// Makes a process that of the background step at `position`.
    pub fn move_to_background(&mut self, id: ProcessId, position: usize) {
        self.background.push(BackgroundProcess { position, id, effects: None });
    }

    /// From now on the output of that step's process adds to these effects.
    pub fn attach_effects(&mut self, effects: Effects) {
        if let Some(step) = self.background.iter_mut().find(|step| step.position == effects.step) {
            step.effects = Some(effects);
        }
    }

    /// The process of the background step at `position`.
    pub fn of_background(&self, position: usize) -> Option<ProcessId> {
        self.background.iter().find(|step| step.position == position).map(|step| step.id)
    }

    /// Returns the effects of a background step, whose process a step is about to wait for.
    pub fn move_to_foreground(&mut self, id: ProcessId) -> Effects {
        let step = self.background.extract_if(.., |step| step.id == id).next();
        step.and_then(|step| step.effects).unwrap_or_default()
    }

    /// The position of the first background step that has not been waited for.
    pub fn first_background(&self) -> Option<usize> {
        self.background.first().map(|step| step.position)
    }

    /// How many background steps are still running.
    pub fn running_in_background(&self) -> usize {
        let is_running = |id| self.running.get(id).is_some_and(|running| running.exit.is_none());
        self.background.iter().filter(|step| is_running(&step.id)).count()
    }

    /// Keeps background processes from blocking on their output, which is lost from now on.
    pub fn discard_output(&mut self) {
        for mut pipe in std::mem::take(&mut self.pipes).into_values() {
            std::thread::spawn(move || io::copy(&mut pipe.reader, &mut io::sink()));
        }
    }

    /// Logs the last output of the processes that the end of the sandbox has killed.
    pub fn drain_output(&mut self, log: &mut Log, files: &Files) -> io::Result<()> {
        for mut pipe in std::mem::take(&mut self.pipes).into_values() {
            // A step may have passed its output to a process outside, so the end may never come.
            rustix::io::ioctl_fionbio(&pipe.reader, true)?;
            let mut effects = Effects::new(pipe.stream.step);
            for _ in 0..MAX_PIPE_BYTES / CHUNK {
                if !pipe.read(log, &mut effects, files)? {
                    break;
                }
            }
        }
        Ok(())
    }
}

impl Running<'_> {
    /// Notes the end of the process, or sends it the signal that is due.
    fn watch(&mut self, sandbox: &mut Sandbox) -> Result<()> {
        let stop = self.limits.stop().or(self.is_cancelled.then_some(Stop::Cancelled));
        let ended = sandbox.wait_with_usage(self.process, Duration::ZERO)?;
        self.exit = ended.map(|(exit, _)| (exit, Instant::now()));
        self.usage = ended.map(|(_, usage)| usage);
        let signal = match (self.exit, stop) {
            // Nothing in a container outlives its command.
            (Some(_), _) if self.container.is_some() => {
                sandbox.stop();
                None
            }
            // The children of a process that was stopped end with it.
            (Some(_), _) => self.stopping.as_ref().map(|_| Signal::SIGKILL),
            (None, Some(cause)) => {
                self.stopping.get_or_insert(Stopping { cause, since: Instant::now(), sent: 0 }).next(cause)
            }
            (None, None) => None,
        };
        Ok(signal.map_or(Ok(()), |signal| sandbox.signal(self.process, signal))?)
    }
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
            Ok(count) if count > 0 => {
                self.owed = self.owed.saturating_sub(count as u64);
                self.stream.feed(&buffer[..count], log, &mut on_command)?;
                Ok(true)
            }
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
            _ => self.stream.finish(log, &mut on_command).map(|()| false),
        }
    }
}
