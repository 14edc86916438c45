//! The routes that carry a process's input and output: logs, attach and exec.

use std::io::{self, BufWriter, Read, Write};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use bollard_stubs::models::{ExecConfig, ExecStartConfig};
use hyper::StatusCode;
use jiff::Timestamp;
use serde_json::json;

use crate::container::Container;
use crate::daemon::{Daemon, Exec};
use crate::fault::{Fault, Outcome};
use crate::http::{Answer, Call, Sink};
use crate::locked;
use crate::output::{Piece, Pieces};
use crate::process::{Stream, Terminal};

/// How often a stream that is silent looks whether its client is still there.
const TICK: Duration = Duration::from_millis(500);

/// Says which output a client gets, and in which form.
#[derive(Clone, Copy, Default)]
struct Format {
    with_output: bool,
    with_errors: bool,
    /// A terminal has only one stream, so it needs no frames.
    is_raw: bool,
    with_times: bool,
    since: Option<Timestamp>,
    until: Option<Timestamp>,
}

impl Format {
    fn of(call: &Call, container: &Container) -> Self {
        Self {
            with_output: call.flag("stdout"),
            with_errors: call.flag("stderr"),
            is_raw: container.has_terminal(),
            ..Self::default()
        }
    }

    fn content_type(self) -> &'static str {
        if self.is_raw {
            "application/vnd.docker.raw-stream"
        } else {
            "application/vnd.docker.multiplexed-stream"
        }
    }

    fn write(self, out: &mut impl Write, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        match if stream == Stream::Output { self.with_output } else { self.with_errors } {
            false => Ok(()),
            true if self.is_raw => out.write_all(bytes),
            true => out.write_all(
                &[&[stream as u8, 0, 0, 0], &(bytes.len() as u32).to_be_bytes()[..], bytes].concat(),
            ),
        }
    }

    fn write_piece(
        self,
        out: &mut impl Write,
        Piece { stream, starts_line, time, bytes }: &Piece,
    ) -> io::Result<()> {
        if self.since.is_some_and(|since| *time < since) || self.until.is_some_and(|until| *time > until) {
            Ok(())
        } else if self.with_times && *starts_line {
            self.write(out, *stream, &[format!("{time:.9} ").as_bytes(), bytes].concat())
        } else {
            self.write(out, *stream, bytes)
        }
    }

    fn write_all(
        self,
        sink: &mut Sink,
        pieces: impl Iterator<Item = impl std::borrow::Borrow<Piece>>,
    ) -> io::Result<()> {
        let mut buffered = BufWriter::with_capacity(64 << 10, sink);
        pieces.into_iter().try_for_each(|piece| self.write_piece(&mut buffered, piece.borrow()))?;
        buffered.flush()
    }

    fn follow(self, sink: &mut Sink, new: &Receiver<Pieces>) -> io::Result<()> {
        while self.until.is_none_or(|until| Timestamp::now() <= until) {
            match new.recv_timeout(TICK) {
                Ok(pieces) => self.write_all(sink, pieces.iter())?,
                Err(RecvTimeoutError::Timeout) if !sink.is_closed() => {}
                Err(_) => break,
            }
        }
        Ok(())
    }
}

pub fn logs(container: Arc<Container>, call: &Call) -> Outcome<Answer> {
    let format = Format {
        with_times: call.flag("timestamps"),
        since: call.time("since")?,
        until: call.time("until")?,
        ..Format::of(call, &container)
    };
    if !format.with_output && !format.with_errors {
        return Err(Fault::invalid("Bad parameters: you must choose at least one stream"));
    }
    let lines = call.get("tail").parse().ok();
    // The follower is added first, so the end of a run that is seen here is still to come.
    let (history, new) = container.output.follow();
    let new = Some(new).filter(|_| call.flag("follow") && container.state().run.is_some());
    Ok(Answer::stream(format.content_type(), move |sink| {
        format.write_all(sink, history.tail(lines))?;
        new.map_or(Ok(()), |new| format.follow(sink, &new))
    }))
}

/// A client attaches before it starts the container, so that it misses nothing.
pub fn attach(container: Arc<Container>, call: &Call) -> Outcome<Answer> {
    let format = Format::of(call, &container);
    let (history, new) = container.output.follow();
    let history = Some(history).filter(|_| call.flag("logs"));
    let (exits, has_ended) = {
        let state = container.state();
        (state.exits, state.is_removed || history.is_some() && state.exits > 0 && !state.status.is_running())
    };
    let new = Some(new).filter(|_| call.flag("stream") && !has_ended);
    let has_input = call.flag("stdin") && container.config.open_stdin == Some(true);
    Ok(Answer::duplex(format.content_type(), move |sink| {
        if let Some(input) = sink.input().filter(|_| has_input) {
            std::thread::spawn(move || pass_input(&container, exits, input));
        }
        format.write_all(sink, history.into_iter().flat_map(|history| history.tail(None)))?;
        new.map_or(Ok(()), |new| format.follow(sink, &new))
    }))
}

fn pass_input(container: &Container, exits: usize, mut input: impl Read) -> Option<()> {
    container.wait_until(Duration::from_secs(3600), |state| {
        state.run.is_some() || state.exits > exits || state.is_removed
    });
    let run = container.run().ok()?;
    let pipe = locked(&run.input).clone()?;
    io::copy(&mut input, &mut &*pipe).ok();
    locked(&run.input)
        .take_if(|_| container.config.stdin_once == Some(true) && !container.has_terminal())
        .map(drop)
}

pub fn resize(terminal: Option<&Terminal>, call: &Call) -> Outcome<Answer> {
    let (rows, columns) = call
        .get("h")
        .parse()
        .ok()
        .zip(call.get("w").parse().ok())
        .ok_or(Fault::invalid("`h` and `w` must be numbers"))?;
    terminal.inspect(|terminal| terminal.resize(rows, columns));
    Ok(Answer::empty(StatusCode::OK))
}

pub fn create_exec(daemon: &Daemon, container: Arc<Container>, mut call: Call) -> Outcome<Answer> {
    Ok(Answer::created(json!({"Id": daemon.create_exec(container, call.json()?)?})))
}

pub fn start_exec(exec: Arc<Exec>, mut call: Call) -> Outcome<Answer> {
    let ExecStartConfig { detach, tty, .. } = call.json()?;
    let run = exec.claim()?;
    if detach == Some(true) {
        std::thread::spawn(move || exec.run(&run, None::<io::Empty>, |_, _| {}));
        return Ok(Answer::empty(StatusCode::OK));
    }
    let format = Format {
        with_output: exec.config.attach_stdout == Some(true),
        with_errors: exec.config.attach_stderr == Some(true),
        is_raw: tty == Some(true),
        ..Format::default()
    };
    Ok(Answer::duplex(format.content_type(), move |sink| {
        // As with Docker, the command goes on when its client has gone.
        exec.run(&run, sink.input(), |stream, bytes| _ = format.write(sink, stream, bytes));
        Ok(())
    }))
}

pub fn inspect_exec(exec: &Exec) -> Answer {
    let ExecConfig {
        attach_stdin,
        attach_stdout,
        attach_stderr,
        tty,
        cmd,
        user,
        privileged,
        detach_keys,
        ..
    } = &exec.config;
    let mut words = cmd.iter().flatten();
    let [input, output, errors, tty, privileged] =
        [attach_stdin, attach_stdout, attach_stderr, tty, privileged].map(|flag| *flag == Some(true));
    Answer::json(json!({
        "ID": exec.id, "ContainerID": exec.container.id, "Running": exec.is_running(), "ExitCode": exec.exit_code.get(), "Pid": 0,
        "OpenStdin": input, "OpenStdout": output, "OpenStderr": errors, "CanRemove": false, "DetachKeys": detach_keys.as_deref().unwrap_or_default(),
        "ProcessConfig": {"entrypoint": words.next(), "arguments": words.collect::<Vec<_>>(), "tty": tty, "user": user, "privileged": privileged},
    }))
}
