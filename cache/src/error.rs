//! What can go wrong in the store.

use std::io;
use std::path::{Path, PathBuf};

use repro_model::{Digest, RecordError};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", describe(.0))]
    Io(#[from] io::Error),
    #[error("the store's index failed: {0}")]
    Index(#[from] rusqlite::Error),
    #[error("{what} has format {found}, and this repro reads up to format {known}")]
    NewerFormat { what: String, found: u32, known: u32 },
    #[error("{} is not the format file of a repro store", .0.display())]
    NotAStore(PathBuf),
    #[error("expected content with digest {expected}, but got {found}")]
    WrongDigest { expected: Digest, found: Digest },
    #[error("the object {0} is missing from the store")]
    Missing(Digest),
    #[error("the object {0} is damaged")]
    Damaged(Digest),
    #[error("invalid tree: {0}")]
    InvalidTree(String),
    #[error(transparent)]
    Record(#[from] RecordError),
}

fn describe(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => format!("the disk is full: {error}"),
        _ => error.to_string(),
    }
}

/// Adds `path` to the message of an error from a raw system call, and keeps its kind.
pub(crate) fn about(path: &Path) -> impl Fn(rustix::io::Errno) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
