//! The socket through which a stub asks the host for a tool of the runner, and waits until that is in place.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::protocol::Channel;

const SOCKET: &str = "/run/repro/tool-request";
/// The host drops a client that stalls for this long.
const TIMEOUT: Duration = Duration::from_secs(5);

/// The listening end of the socket, which the host holds.
pub struct ToolSocket(pub(crate) UnixListener);

#[derive(Serialize, Deserialize)]
pub struct ToolRequest {
    pub name: String,
    /// The stub that was called. A script that asks for a tool by itself has none.
    pub stub: Option<String>,
}

pub struct ToolClient(Channel);

/// Creates the socket. The init calls this inside the sandbox, and passes the result to the host.
pub(crate) fn open() -> io::Result<OwnedFd> {
    Ok(crate::runtime::listen(SOCKET)?.into())
}

/// Returns the text of [`crate::TOOL`]. A script passes it a tool's name. As a stub's interpreter it gets `PATH NAME`,
/// and then the command line. With `-p`, bash leaves the caller's variables as they are.
pub(crate) fn script(helper: &str) -> String {
    format!(
        r#"#!/bin/bash -p
ask() (unset LD_PRELOAD LD_LIBRARY_PATH LD_AUDIT; exec {helper} "$@")
[[ $1 == /* ]] || {{ ask "$1"; exit; }}
ask "${{1#* }}" "${{1%% *}}" || exit 127
exec -a "$2" "${{1%% *}}" "${{@:3}}"
"#
    )
}

impl ToolSocket {
    /// Accepts the next client. Returns `None` if no client is waiting, or if its request is malformed.
    pub fn next(&self) -> Option<(ToolRequest, ToolClient)> {
        let (stream, _) = self.0.accept().ok()?;
        stream.set_read_timeout(Some(TIMEOUT)).ok()?;
        stream.set_write_timeout(Some(TIMEOUT)).ok()?;
        let channel = Channel(stream);
        Some((channel.receive().ok()?.0, ToolClient(channel)))
    }
}

impl AsFd for ToolSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl ToolClient {
    /// Lets the stub go on, or has it fail with this cause.
    pub fn answer(self, refusal: Option<&str>) {
        self.0.send(&refusal, &[]).ok();
    }
}

pub(crate) fn run_client(arguments: &[OsString]) -> io::Result<()> {
    let mut words = arguments.iter().map(|word| word.to_string_lossy().into_owned());
    let channel = Channel(UnixStream::connect(SOCKET)?);
    channel.send(&ToolRequest { name: words.next().unwrap_or_default(), stub: words.next() }, &[])?;
    channel.receive::<Option<String>>()?.0.map_or(Ok(()), |cause| Err(io::Error::other(cause)))
}
