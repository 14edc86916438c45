//! What the caller supplies: a lease, a network, the lock, and someone to tell.

use std::io::Read;
use std::time::Duration;

use repro_cache::{Lease, Lock, Meter, Totals};
use url::Url;

use crate::{Error, Pins, Result, Sources};

#[derive(Clone, Copy)]
pub struct Session<'a> {
    pub lease: &'a Lease<'a>,
    pub network: &'a dyn Network,
    pub observer: &'a dyn Observer,
    pub sources: &'a Sources,
    pub pins: &'a Pins,
}

pub trait Network: Sync {
    /// The body at `url`, after any redirects.
    fn get(&self, url: &Url) -> Result<Box<dyn Read>, NetworkError>;

    /// Calls `work` once, while a server on loopback answers for the session's Python indexes.
    fn relay(&self, session: &Session, work: &mut dyn FnMut(Relay)) -> Result<()>;
}

pub struct Relay<'a> {
    /// What the server calls each index, in their order.
    pub roots: &'a [Url],
    /// It reaches that server, whatever the host's proxy.
    pub network: &'a dyn Network,
}

#[derive(Debug, thiserror::Error)]
pub enum NetworkError {
    #[error("the server answered with status {0}")]
    Status(u16),
    /// No connection, or one that was cut.
    #[error("{0}")]
    Connection(String),
    #[error("it is larger than {0} bytes")]
    TooLarge(u64),
    /// Another try would fare no better.
    #[error("{0}")]
    Refused(String),
}

impl NetworkError {
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Connection(_) | Self::Status(408 | 429 | 500..))
    }
}

pub trait Observer: Sync {
    fn progress(&self, progress: Progress);
    /// Asked often. Once it is true, work stops with [`Error::Interrupted`].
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
pub(crate) const PATIENCE: Duration = Duration::from_millis(50);

/// Shows what comes from the team's server.
pub(crate) struct Fetching<'a>(&'a dyn Observer, String);

impl Meter for Fetching<'_> {
    fn begin(&self, work: Totals) {
        self.0.progress(Progress::Task { title: self.1.clone(), bytes: Some(work.bytes) });
    }

    fn advance(&self, bytes: u64) {
        self.0.progress(Progress::Bytes(bytes.cast_signed()));
    }

    fn should_stop(&self) -> bool {
        self.0.is_interrupted()
    }
}

impl Session<'_> {
    pub(crate) fn fetching(&self, what: &str) -> Fetching<'_> {
        Fetching(self.observer, format!("Taking {what} from the server"))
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
        let mut waiting = false;
        loop {
            if let Some(lock) = self.lease.store().try_lock(name)? {
                return Ok(lock);
            }
            if !std::mem::replace(&mut waiting, true) {
                self.task(format!("Waiting for another cell to prepare {what}"))?;
            }
            self.pause(PATIENCE)?;
        }
    }

    pub(crate) fn warn(&self, message: String) {
        self.observer.progress(Progress::Warning(message));
    }

    pub(crate) fn check_interrupt(&self) -> Result<()> {
        if self.observer.is_interrupted() { Err(Error::Interrupted) } else { Ok(()) }
    }

    pub(crate) fn pause(&self, duration: Duration) -> Result<()> {
        (0..duration.as_millis().div_ceil(PATIENCE.as_millis())).try_for_each(|_| {
            std::thread::sleep(PATIENCE);
            self.check_interrupt()
        })
    }
}
