//! Why an environment could not be built.

use std::io;

use repro_model::Digest;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot download {url}: {cause}")]
    Download { url: String, cause: crate::NetworkError },
    #[error("{url} has the wrong digest: expected {expected}, got {found}")]
    WrongDigest { url: String, expected: Digest, found: Digest },
    #[error("cannot trust {url}: {cause}")]
    Untrusted { url: String, cause: String },
    #[error("`{0}` is not an http or https address of a Debian mirror")]
    InvalidMirror(String),
    #[error("the package index is malformed: {0}")]
    InvalidIndex(String),
    #[error("the archive has no package for `{wanted}`, which {needed_by} needs")]
    Unsolvable { wanted: String, needed_by: String },
    #[error("cannot unpack {package}: {cause}")]
    Unpack { package: String, cause: io::Error },
    #[error("{task} failed with exit status {status}. Its output ends:\n{output}")]
    Bootstrap { task: &'static str, status: i32, output: String },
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
