//! How another thread asks the job's event loop for what only the job can do.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::mpsc;

use repro_core::{StepError, StepResult};

/// Carries the job's answer to one request. Dropping it unanswered tells the thread to stop.
pub struct Reply<T>(mpsc::Sender<StepResult<T>>);

impl<T> Reply<T> {
    pub fn send(self, answer: StepResult<T>) {
        // A thread that has gone needs no answer.
        self.0.send(answer).ok();
    }
}

/// The job's end of the channel. Its descriptor is readable while a request waits, so the event loop can poll it.
pub struct Requests<R> {
    requests: mpsc::Receiver<R>,
    /// Receives one byte for each request, because an `mpsc` channel cannot be polled.
    signal: UnixStream,
}

/// The other end of the channel.
pub struct Requester<R> {
    requests: mpsc::Sender<R>,
    signal: UnixStream,
}

pub fn channel<R>() -> io::Result<(Requester<R>, Requests<R>)> {
    let (sender, receiver) = mpsc::channel();
    let (writer, reader) = UnixStream::pair()?;
    Ok((Requester { requests: sender, signal: writer }, Requests { requests: receiver, signal: reader }))
}

impl<R> Requests<R> {
    /// Takes the next request, unless the other end has closed. It blocks unless the descriptor is readable.
    pub fn receive(&self) -> Option<R> {
        (&self.signal).read_exact(&mut [0]).ok().and_then(|()| self.requests.recv().ok())
    }
}

impl<R> AsFd for Requests<R> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}

impl<R> Requester<R> {
    /// Sends a request without waiting. Fails if the job no longer listens.
    pub fn send(&self, request: R) -> StepResult {
        self.requests.send(request).map_err(|_| StepError::Stopped(None))?;
        (&self.signal).write_all(&[0]).map_err(|_| StepError::Stopped(None))
    }

    /// Sends a request, and waits for the job's answer.
    pub fn ask<T>(&self, request: impl FnOnce(Reply<T>) -> R) -> StepResult<T> {
        let _span = tracing::debug_span!("wait_for_job").entered();
        let (sender, answer) = mpsc::channel();
        self.send(request(Reply(sender)))?;
        answer.recv().unwrap_or(Err(StepError::Stopped(None)))
    }
}
