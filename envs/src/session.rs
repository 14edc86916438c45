//! What the caller supplies: a lease, a network, and someone to tell.

use std::io::Read;
use std::time::Duration;

use repro_cache::Lease;
use url::Url;

use crate::{Error, Result};

#[derive(Clone, Copy)]
pub struct Session<'a> {
    pub lease: &'a Lease<'a>,
    pub network: &'a dyn Network,
    pub observer: &'a dyn Observer,
}

pub trait Network: Sync {
    /// The body at `url`, after any redirects.
    fn get(&self, url: &Url) -> Result<Box<dyn Read>, NetworkError>;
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
    Warning(String),
}

/// How long work may go on before it looks for an interruption.
pub(crate) const PATIENCE: Duration = Duration::from_millis(50);

impl Session<'_> {
    pub(crate) fn task(&self, title: impl Into<String>) -> Result<()> {
        self.observer.progress(Progress::Task { title: title.into(), bytes: None });
        self.check_interrupt()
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
