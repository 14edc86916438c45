//! Why an environment could not be built.

use std::io;
use std::path::Path;
use std::time::Duration;

use repro_model::Digest;
use repro_net::Setback;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot download {url}: {cause}")]
    Download { url: String, cause: NetworkError },
    #[error("cannot pull {name}: {cause}")]
    Image { name: String, cause: NetworkError },
    #[error("{url} has the wrong digest: expected {expected}, got {found}")]
    WrongDigest { url: String, expected: Digest, found: Digest },
    #[error("cannot trust {url}: {cause}")]
    Untrusted { url: String, cause: String },
    #[error("`{0}` is not an http or https address of a mirror")]
    InvalidMirror(String),
    #[error("the package index is malformed: {0}")]
    InvalidIndex(String),
    #[error("{what} cannot be solved:\n{cause}")]
    Unsolvable { what: &'static str, cause: String },
    /// The request is understood, but nothing can serve it.
    #[error("{0}")]
    Unavailable(String),
    #[error("the day of --as-of cannot be kept: {0}")]
    Undated(String),
    /// A file or a value of the user's is at fault.
    #[error("{0}")]
    Invalid(String),
    #[error("repro.lock has no pins for {0}")]
    NotLocked(String),
    #[error("{0} is not in the store, and the network is off")]
    Offline(String),
    #[error(transparent)]
    Lock(#[from] repro_model::LockError),
    #[error("cannot unpack {package}: {cause}")]
    Unpack { package: String, cause: io::Error },
    #[error("{task} failed with exit status {status}. Its output ends:\n{output}")]
    Task { task: String, status: i32, output: String },
    #[error("interrupted")]
    Interrupted,
    /// An operation on a file or a stream failed outside the store's own code.
    #[error("{}", repro_cache::describe_io(.0))]
    Io(#[from] io::Error),
    #[error(transparent)]
    Store(#[from] repro_cache::Error),
    #[error(transparent)]
    Sandbox(#[from] repro_sandbox::Error),
}

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
pub enum NetworkError {
    #[error("the server answered with status {0}")]
    Status(u16),
    /// The server cannot serve the request now. `reason` is what it gave, or nothing.
    #[error("the server answered with status {status}{}", explain(*.retry_after, .reason))]
    Busy { status: u16, retry_after: Option<Duration>, reason: String },
    /// No connection could be made.
    #[error("{0}")]
    Unreachable(String),
    /// The connection was cut, or fell silent.
    #[error("{0}")]
    Connection(String),
    #[error("it is larger than {0} bytes")]
    TooLarge(u64),
    /// The request failed for a reason that a retry cannot change.
    #[error("{0}")]
    Refused(String),
}

impl NetworkError {
    /// Whether the fault is transient, so that a retry may succeed.
    pub fn is_transient(&self) -> bool {
        self.setback().is_some()
    }

    pub fn setback(&self) -> Option<Setback> {
        match *self {
            Self::Busy { status, retry_after, .. } => Some(Setback::Busy { status, retry_after }),
            Self::Unreachable(_) => Some(Setback::Unreachable),
            Self::Connection(_) => Some(Setback::Broken),
            Self::Status(_) | Self::TooLarge(_) | Self::Refused(_) => None,
        }
    }

    /// Makes the error for a fault with this cause. Without a setback, it is one that lasts.
    pub fn new(setback: Option<Setback>, cause: String) -> Self {
        match setback {
            Some(Setback::Busy { status, retry_after }) => Self::Busy { status, retry_after, reason: cause },
            Some(Setback::Unreachable) => Self::Unreachable(cause),
            Some(Setback::Broken) => Self::Connection(cause),
            None => Self::Refused(cause),
        }
    }
}

fn explain(retry_after: Option<Duration>, reason: &str) -> String {
    let wait = retry_after.map(|wait| format!(", and asks to be left alone for {} s", wait.as_secs()));
    let reason = (!reason.is_empty()).then(|| format!(": {reason}"));
    wait.into_iter().chain(reason).collect()
}

/// Adds the operation and the path to the error of a call that `fs_err` does not wrap, and keeps its kind.
pub(crate) fn failed_to<E: Into<io::Error>>(operation: &str, path: &Path) -> impl FnOnce(E) -> io::Error {
    move |error| {
        let error = error.into();
        io::Error::new(error.kind(), format!("failed to {operation} `{}`: {error}", path.display()))
    }
}
