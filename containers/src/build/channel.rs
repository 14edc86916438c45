//! How a build, on a thread of its own, asks the job's event loop for what only the job can do.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::mpsc;

use repro_core::{StepError, StepResult};
use repro_envs::dockerfile::Mount;
use repro_envs::image::{ImageName, View};
use repro_model::{Digest, Image, LayerId};

/// A request from a build to its job. The build waits for the answer to each request that has a [`Reply`].
pub enum BuildRequest {
    /// A line for the step's log.
    Print(String),
    Image(ImageName, Reply<Image>),
    Run(Box<RunInstruction>, Reply<LayerId>),
    /// Runs a command in the job's own sandbox, to download what `ADD` or the context names.
    Download(Vec<String>, Reply<()>),
    /// Stores a layer under a name, unless it holds a secret.
    Keep(String, Digest, Reply<()>),
    /// The last request of every build.
    Finished(Box<StepResult<Image>>),
}

/// A `RUN` instruction, with everything that is needed to run it.
pub struct RunInstruction {
    /// The cache key, which covers everything that decides whether the command must run again.
    pub key: String,
    pub image: Image,
    pub view: View,
    pub arguments: Vec<String>,
    pub env: Vec<(String, String)>,
    pub mounts: Vec<Mount>,
    pub is_offline: bool,
    pub ignores_cache: bool,
}

/// Carries the job's answer to one request. Dropping it unanswered stops the build.
pub struct Reply<T>(mpsc::Sender<StepResult<T>>);

impl<T> Reply<T> {
    pub fn send(self, answer: StepResult<T>) {
        // A build that has gone needs no answer.
        self.0.send(answer).ok();
    }
}

/// The job's end of the channel. Its descriptor is readable while a request waits, so the event loop can poll it.
pub struct BuildRequests {
    requests: mpsc::Receiver<BuildRequest>,
    /// Receives one byte for each request, because an `mpsc` channel cannot be polled.
    signal: UnixStream,
}

/// The build's end of the channel.
pub struct Requester {
    requests: mpsc::Sender<BuildRequest>,
    signal: UnixStream,
}

pub fn channel() -> io::Result<(Requester, BuildRequests)> {
    let (sender, receiver) = mpsc::channel();
    let (writer, reader) = UnixStream::pair()?;
    Ok((Requester { requests: sender, signal: writer }, BuildRequests { requests: receiver, signal: reader }))
}

impl BuildRequests {
    /// Takes the next request. It blocks unless the descriptor is readable.
    pub fn receive(&self) -> BuildRequest {
        let request = (&self.signal).read_exact(&mut [0]).ok().and_then(|()| self.requests.recv().ok());
        // The other end closes without a last request only if its thread has panicked.
        request.unwrap_or_else(|| BuildRequest::Finished(Err(StepError::failed("repro has a bug")).into()))
    }
}

impl AsFd for BuildRequests {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}

impl Requester {
    /// Sends a request without waiting. Fails if the job no longer listens.
    pub fn send(&self, request: BuildRequest) -> StepResult {
        self.requests.send(request).map_err(|_| StepError::Stopped(None))?;
        (&self.signal).write_all(&[0]).map_err(|_| StepError::Stopped(None))
    }

    /// Sends a request, and waits for the job's answer.
    pub fn ask<T>(&self, request: impl FnOnce(Reply<T>) -> BuildRequest) -> StepResult<T> {
        let _span = tracing::debug_span!("wait_for_job").entered();
        let (sender, answer) = mpsc::channel();
        self.send(request(Reply(sender)))?;
        answer.recv().unwrap_or(Err(StepError::Stopped(None)))
    }
}
