//! Plays Docker's daemon for one job: it serves the Engine API, and runs the job's `services`.
//!
//! Each request and each running container has threads of its own. They hand all that needs the store or the recorder
//! to the job's event loop, as an [`EngineRequest`]. The event loop never waits for them.
//!
//! A program that uses this crate must call [`run_helper`] first in `main`.

mod api;
mod archive;
mod buildx;
mod container;
mod daemon;
mod events;
mod fault;
mod filters;
mod http;
mod job;
mod networks;
mod output;
mod ports;
mod process;
mod services;

use std::io;
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use repro_containers::Requests;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use crate::daemon::Daemon;
pub use crate::daemon::{Guest, Settings};
pub use crate::job::{ClientBuild, EngineRequest, unless_fatal};
pub use crate::services::{NETWORK as SERVICE_NETWORK, RunningService, Services};

/// Dropping it ends all its containers, and returns once they are gone.
pub struct Engine {
    daemon: Arc<Daemon>,
    /// It is `None` once the engine has stopped.
    requests: Option<Requests<EngineRequest>>,
    calls: Arc<AtomicUsize>,
    /// Accepts the clients of the current sandbox.
    listening: JoinSet<()>,
    runtime: Option<Runtime>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Engine {
    pub fn new(settings: Settings) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let (job, requests) = repro_containers::channel()?;
        let daemon = Daemon::new(settings, job::Job(job), runtime.handle().clone()).into();
        Ok(Self {
            daemon,
            requests: Some(requests),
            calls: Arc::default(),
            listening: JoinSet::new(),
            runtime: Some(runtime),
        })
    }

    /// Serves this socket, in place of any earlier one.
    pub fn listen(&mut self, socket: UnixListener) -> io::Result<()> {
        let daemon = self.daemon.clone();
        let calls = self.calls.clone();
        let answer = move |call| {
            calls.fetch_add(1, Ordering::SeqCst);
            api::answer(&daemon, call)
        };
        self.listening = http::serve(&self.daemon.runtime, socket, Arc::new(answer))?;
        Ok(())
    }

    /// The job's event loop must serve these.
    pub fn requests(&self) -> Option<&Requests<EngineRequest>> {
        self.requests.as_ref()
    }

    /// How many requests clients have made.
    pub fn calls(&self) -> usize {
        self.calls.load(Ordering::SeqCst)
    }

    /// Ends all containers. Their logs stay.
    pub fn stop(&mut self) {
        // This also ends the wait of every thread that has asked the job for something.
        self.requests = None;
        self.listening.abort_all();
        self.daemon.stop_all();
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.stop();
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// Runs one of the programs that this crate has within a sandbox, if that is what the arguments ask for.
///
/// `None` means that this is an ordinary start. Otherwise it is an exit code, or a message for standard error.
pub fn run_helper() -> Option<Result<u8, String>> {
    let words: Vec<String> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into()).collect();
    let (role, arguments) = words.split_first()?;
    match role.as_str() {
        repro_sandbox::AS_BUILDX => Some(buildx::run(arguments).map_err(|cause| format!("ERROR: {cause}"))),
        archive::ROLE => {
            Some(archive::run(arguments).map(|()| 0).map_err(|cause| repro_model::root_cause(&cause)))
        }
        _ => None,
    }
}
