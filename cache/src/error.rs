//! What can go wrong in the store.

use std::io;
use std::path::{Path, PathBuf};

use repro_model::{Digest, RecordError};
use rusqlite::ffi::{SQLITE_FULL, SQLITE_IOERR_SHMSIZE};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Reading or writing the store's own files failed.
    #[error("{}", describe_io(.0))]
    Io(#[from] io::Error),
    /// Reading or writing a file of the user's or of a step's failed: the source of a capture, the target of a
    /// restore, or a bundle.
    #[error("{}", describe_io(.0))]
    File(#[source] io::Error),
    #[error("{}: {}", if is_full(.0) { "the disk is full" } else { "the store's index failed" }, .0)]
    Index(#[from] rusqlite::Error),
    #[error("{what} has format {found}, and this repro reads up to format {known}")]
    NewerFormat { what: String, found: u32, known: u32 },
    #[error("{} is not the format file of a repro store", .0.display())]
    NotAStore(PathBuf),
    #[error("the object {0} is missing from the store")]
    Missing(Digest),
    #[error("the object {0} is damaged")]
    Damaged(Digest),
    #[error("invalid tree: {0}")]
    InvalidTree(String),
    #[error("the store's index is damaged: {0}")]
    DamagedIndex(#[from] serde_json::Error),
    #[error("{} {cause}", .path.display())]
    InvalidBundle { path: PathBuf, cause: String },
    #[error("run {0} did not get far enough to record its inputs")]
    NoInputs(repro_model::RunId),
    #[error("run {0} came in a thin bundle, and what that left out has not been fetched")]
    Thin(repro_model::RunId),
    #[error("the server {server} failed: {cause}")]
    Remote { server: String, status: Option<u16>, cause: String },
    #[error("interrupted")]
    Interrupted,
    #[error(transparent)]
    Record(#[from] RecordError),
}

impl Error {
    pub fn is_disk_full(&self) -> bool {
        match self {
            Self::Index(error) => is_full(error),
            Self::Io(error) | Self::File(error) => lacks_room(error),
            _ => false,
        }
    }
}

pub fn lacks_room(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

/// Whether a program's output has the C library's words for a full disk or a full quota, in any letter case.
pub fn says_no_room(output: &str) -> bool {
    let output = output.to_lowercase();
    ["no space left on device", "disk quota exceeded"].iter().any(|phrase| output.contains(phrase))
}

/// SQLite has a code of its own for a shared-memory file that cannot grow.
fn is_full(error: &rusqlite::Error) -> bool {
    matches!(error.sqlite_extended_error_code(), Some(SQLITE_FULL | SQLITE_IOERR_SHMSIZE))
}

/// The text of an I/O error, which says so first if the disk is full.
pub fn describe_io(error: &io::Error) -> String {
    if lacks_room(error) { format!("the disk is full: {error}") } else { error.to_string() }
}

/// Adds `path` to the message of an error from a raw system call, and keeps its kind.
pub(crate) fn with_path<E: Into<io::Error>>(path: &Path) -> impl Fn(E) -> io::Error {
    move |error| {
        let error = error.into();
        io::Error::new(error.kind(), format!("{}: {error}", path.display()))
    }
}
