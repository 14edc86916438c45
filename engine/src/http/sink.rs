//! The client's end of a response that is written piece by piece.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use hyper::body::{Bytes, Frame};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::sync::mpsc;

pub enum Sink {
    Body(mpsc::Sender<io::Result<Frame<Bytes>>>),
    /// The bare connection, with the input that came before it was taken over.
    Connection {
        socket: UnixStream,
        first_input: Bytes,
    },
}

impl Sink {
    pub(super) fn closed() -> Self {
        Self::Body(mpsc::channel(1).0)
    }

    pub fn is_closed(&self) -> bool {
        match self {
            Self::Body(frames) => frames.is_closed(),
            // With no events asked for, only a hang-up or an error counts, and not the end of the input.
            Self::Connection { socket, .. } => {
                poll(&mut [PollFd::new(socket, PollFlags::empty())], Some(&Timespec::default())) == Ok(1)
            }
        }
    }

    /// Returns the client's input, which ends at the latest when this is dropped.
    pub fn input(&self) -> Option<impl Read + Send + use<>> {
        let Self::Connection { socket, first_input } = self else { return None };
        Some(io::Cursor::new(first_input.clone()).chain(socket.try_clone().ok()?))
    }

    /// Writes one message of a stream of JSON.
    pub fn send(&mut self, message: serde_json::Value) -> io::Result<()> {
        self.write_all(format!("{message}\r\n").as_bytes())
    }
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Body(frames) => {
                match frames.blocking_send(Ok(Frame::data(Bytes::copy_from_slice(bytes)))) {
                    Ok(()) => Ok(bytes.len()),
                    Err(_) => Err(io::ErrorKind::BrokenPipe.into()),
                }
            }
            Self::Connection { socket, .. } => socket.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        if let Self::Connection { socket, .. } = self {
            socket.shutdown(Shutdown::Both).ok();
        }
    }
}
