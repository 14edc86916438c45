//! How a command in the sandbox has the host do what it cannot: the sandbox's `docker` asks at a socket, and waits.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};

use crate::protocol::Channel;

const SOCKET: &str = "/run/repro/desk";
/// A caller that stalls for this long is dropped.
const PATIENCE: Duration = Duration::from_secs(5);

/// The host's end.
pub struct Desk(pub(crate) UnixListener);

#[derive(Serialize, Deserialize)]
pub struct Question {
    pub arguments: Vec<String>,
    pub env: Vec<(String, String)>,
    pub directory: String,
}

/// What the caller prints, and exits with.
#[derive(Default, Serialize, Deserialize)]
pub struct Answer {
    pub output: String,
    pub errors: String,
    pub code: u8,
}

pub struct Caller {
    channel: Channel,
    /// Its standard input, output and error.
    pub stdio: [OwnedFd; 3],
}

/// Runs in the sandbox.
pub(crate) fn open() -> io::Result<OwnedFd> {
    let listener = UnixListener::bind(SOCKET)?;
    listener.set_nonblocking(true).map(|()| listener.into())
}

impl Desk {
    /// The next caller, if one is waiting and makes sense.
    pub fn next(&self) -> Option<(Question, Caller)> {
        let (stream, _) = self.0.accept().ok()?;
        stream
            .set_read_timeout(Some(PATIENCE))
            .and_then(|()| stream.set_write_timeout(Some(PATIENCE)))
            .ok()?;
        let channel = Channel(stream);
        let (question, stdio) = channel.receive().ok()?;
        Some((question, Caller { channel, stdio: stdio.try_into().ok()? }))
    }
}

impl AsFd for Desk {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Caller {
    pub fn is_gone(&self) -> bool {
        poll(&mut [PollFd::new(&self.channel, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    pub fn answer(self, answer: &Answer) {
        self.channel.send(answer, &[]).ok();
    }
}

pub(crate) fn ask(arguments: &[OsString]) -> io::Result<u8> {
    let text = |word: &std::ffi::OsStr| word.to_string_lossy().into_owned();
    let question = Question {
        arguments: arguments.iter().map(|word| text(word)).collect(),
        env: std::env::vars_os().map(|(name, value)| (text(&name), text(&value))).collect(),
        directory: text(std::env::current_dir()?.as_os_str()),
    };
    let unattended = |_| {
        io::Error::other(
            "it works only in the steps of a job that has no container, and not in `repro shell`",
        )
    };
    let channel = Channel(UnixStream::connect(SOCKET).map_err(unattended)?);
    channel.send(&question, &[io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()])?;
    let (Answer { output, errors, code }, _) = channel.receive()?;
    io::stdout().write_all(output.as_bytes())?;
    io::stderr().write_all(errors.as_bytes()).map(|()| code)
}
