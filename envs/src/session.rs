//! What the caller supplies: a lease, a network, the lock, and an observer of progress.

use std::io::Read;
use std::time::Duration;

use repro_cache::{Lease, Lock, Meter, Ownership, Totals};
use tracing::{debug, debug_span, info};
use url::Url;

use crate::{Error, NetworkError, Pins, Result, Sources};

#[derive(Clone, Copy)]
pub struct Session<'a> {
    pub lease: &'a Lease<'a>,
    pub network: &'a dyn Network,
    pub observer: &'a dyn Observer,
    pub sources: &'a Sources,
    pub pins: &'a Pins,
    /// The owners with which the layers will be mounted. Reading a layer then needs no second checkout of it.
    pub ownership: Ownership<'static>,
}

pub trait Network: Sync {
    /// Requests `url`, follows any redirects, and returns the body.
    fn get(&self, url: &Url) -> Result<Box<dyn Read>, NetworkError>;

    /// Fails unless `url` is served. It gives up after a few seconds.
    fn probe(&self, url: &Url) -> Result<(), NetworkError> {
        self.get(url).map(drop)
    }

    /// Calls `work` once, while a server on loopback answers for the session's Python indexes.
    fn relay(&self, session: &Session, work: &mut dyn FnMut(Relay)) -> Result<()>;
}

/// A server on loopback that forwards requests to the user's Python indexes and adds their logins.
pub struct Relay<'a> {
    /// The server's address for each index, in the order of the indexes.
    pub roots: &'a [Url],
    /// A network that reaches the server directly, even if the host has a proxy.
    pub network: &'a dyn Network,
}

pub trait Observer: Sync {
    fn progress(&self, progress: Progress);
    /// Whether the user has interrupted the run. It is polled often, and work then stops with
    /// [`Error::Interrupted`].
    fn is_interrupted(&self) -> bool;
}

#[derive(Debug, Clone, PartialEq)]
pub enum Progress {
    /// A task begins, and ends the one before. A download knows its size in bytes.
    Task {
        title: String,
        bytes: Option<u64>,
    },
    /// Bytes arrived. A negative count takes back those of a failed attempt.
    Bytes(i64),
    Note(String),
    Warning(String),
}

/// How long work may go on before it looks for an interruption.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Reports the progress of a fetch from the team's server.
pub(crate) struct ServerMeter<'a> {
    observer: &'a dyn Observer,
    title: String,
}

impl Meter for ServerMeter<'_> {
    fn begin(&self, work: Totals) {
        debug!(bytes = work.bytes, "fetching from the server");
        self.observer.progress(Progress::Task { title: self.title.clone(), bytes: Some(work.bytes) });
    }

    fn advance(&self, bytes: u64) {
        self.observer.progress(Progress::Bytes(bytes.cast_signed()));
    }

    fn should_stop(&self) -> bool {
        self.observer.is_interrupted()
    }
}

impl Session<'_> {
    pub(crate) fn server_meter(&self, what: &str) -> ServerMeter<'_> {
        ServerMeter { observer: self.observer, title: format!("Taking {what} from the server") }
    }

    /// Gives `work` a session whose Python indexes need no login. Resolving runs the code of source packages, which
    /// must not see one.
    pub(crate) fn without_logins<T>(&self, work: impl Fn(&Session) -> Result<T>) -> Result<T> {
        if self.sources.indexes.python.all.is_empty() || self.pins.policy.offline {
            return work(self);
        }
        let mut result = Err(Error::Interrupted);
        self.network.relay(self, &mut |Relay { roots, network }| {
            let mut sources = self.sources.clone();
            for (index, root) in sources.indexes.python.all.iter_mut().zip(roots) {
                index.root = root.clone();
                index.login = None;
            }
            result = work(&Session { network, sources: &sources, ..*self });
        })?;
        result
    }

    /// Reports that a task begins. Fails if the run was interrupted.
    pub(crate) fn task(&self, title: impl Into<String>) -> Result<()> {
        self.observer.progress(Progress::Task { title: title.into(), bytes: None });
        self.check_interrupt()
    }

    pub(crate) fn note(&self, message: String) {
        self.observer.progress(Progress::Note(message));
    }

    pub(crate) fn require_network(&self, what: impl Into<String>) -> Result<()> {
        if self.pins.policy.offline { Err(Error::Offline(what.into())) } else { Ok(()) }
    }

    /// Waits for a lock of the store, so that one process does a piece of work and the others find it done.
    pub(crate) fn exclusively(&self, name: &str, what: &str) -> Result<Lock> {
        // The name may hold an address with a login, so only `what` is logged.
        let _span = debug_span!("lock", what).entered();
        let mut is_waiting = false;
        loop {
            if let Some(lock) = self.lease.store().try_lock(name)? {
                debug!("took the lock");
                return Ok(lock);
            }
            if !is_waiting {
                is_waiting = true;
                info!("waiting for another cell to prepare {what}");
                self.task(format!("Waiting for another cell to prepare {what}"))?;
            }
            std::thread::sleep(POLL_INTERVAL);
            self.check_interrupt()?;
        }
    }

    pub(crate) fn warn(&self, message: String) {
        self.observer.progress(Progress::Warning(message));
    }

    pub(crate) fn check_interrupt(&self) -> Result<()> {
        if self.observer.is_interrupted() { Err(Error::Interrupted) } else { Ok(()) }
    }
}
