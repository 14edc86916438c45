//! Why an environment could not be built.

use std::io;

use repro_model::Digest;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot download {url}: {cause}")]
    Download { url: String, cause: crate::NetworkError },
    #[error("cannot pull {name}: {cause}")]
    Image { name: String, cause: crate::NetworkError },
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
    #[error(transparent)]
    Store(#[from] repro_cache::Error),
    #[error(transparent)]
    Sandbox(#[from] repro_sandbox::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Store(error.into())
    }
}
