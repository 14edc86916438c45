//! The socket through which the sandbox's `docker` command sends its command line to the host, and waits for
//! the result.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};

use crate::protocol::Channel;

const SOCKET: &str = "/run/repro/docker-command";
/// The host drops a client that stalls for this long.
const TIMEOUT: Duration = Duration::from_secs(5);

/// The listening end of the socket, which the host holds.
pub struct DockerSocket(pub(crate) UnixListener);

/// One call of `docker` in the sandbox.
#[derive(Serialize, Deserialize)]
pub struct DockerRequest {
    pub arguments: Vec<String>,
    pub env: Vec<(String, String)>,
    pub directory: String,
}

/// Tells the `docker` command what to print, and which code to exit with.
#[derive(Default, Serialize, Deserialize)]
pub struct DockerResponse {
    pub output: String,
    pub errors: String,
    pub code: u8,
}

/// A `docker` command that is waiting for its response.
pub struct DockerClient {
    channel: Channel,
    /// The command's standard input, output and error.
    pub stdio: [OwnedFd; 3],
}

/// Creates the socket. The init calls this inside the sandbox, and passes the result to the host.
pub(crate) fn open() -> io::Result<OwnedFd> {
    Ok(crate::runtime::listen(SOCKET)?.into())
}

impl DockerSocket {
    /// Accepts the next client. Returns `None` if no client is waiting, or if its request is malformed.
    pub fn next(&self) -> Option<(DockerRequest, DockerClient)> {
        let (stream, _) = self.0.accept().ok()?;
        stream.set_read_timeout(Some(TIMEOUT)).ok()?;
        stream.set_write_timeout(Some(TIMEOUT)).ok()?;
        let channel = Channel(stream);
        let (request, stdio) = channel.receive().ok()?;
        Some((request, DockerClient { channel, stdio: stdio.try_into().ok()? }))
    }
}

impl AsFd for DockerSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl DockerClient {
    /// Reports whether the command has exited.
    pub fn is_gone(&self) -> bool {
        // A client sends nothing after its request, so a readable socket is a closed one.
        poll(&mut [PollFd::new(&self.channel, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    pub fn answer(self, response: &DockerResponse) {
        self.channel.send(response, &[]).ok();
    }
}

/// Acts as the sandbox's `docker` command, and returns its exit code.
pub(crate) fn run_client(arguments: &[OsString]) -> io::Result<u8> {
    let text = |word: &std::ffi::OsStr| word.to_string_lossy().into_owned();
    let request = DockerRequest {
        arguments: arguments.iter().map(|word| text(word)).collect(),
        env: std::env::vars_os().map(|(name, value)| (text(&name), text(&value))).collect(),
        directory: text(std::env::current_dir()?.as_os_str()),
    };
    let not_served = |_| {
        io::Error::other(
            "it works only in the steps of a job that has no container, and not in `repro shell`",
        )
    };
    let channel = Channel(UnixStream::connect(SOCKET).map_err(not_served)?);
    channel.send(&request, &[io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()])?;
    let (DockerResponse { output, errors, code }, _) = channel.receive()?;
    io::stdout().write_all(output.as_bytes())?;
    io::stderr().write_all(errors.as_bytes())?;
    Ok(code)
}
