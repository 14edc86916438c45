//! The errors of a request, and of the server itself.

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Unauthorized(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    NotFound(String),
    #[error("the request's body stalled")]
    Stalled,
    /// The client can send what is missing, and try again.
    #[error("the server lacks some of the content")]
    Incomplete,
    #[error("{0}")]
    TooLarge(String),
    #[error("the storage is over twice its limit, until the next collections have made room")]
    Full,
    #[error("the storage has {0}, and this repro reads up to format 1")]
    NewerFormat(String),
    #[error("the storage failed: {0}")]
    Storage(String),
    #[error("an issuer's keys cannot be fetched: {0}")]
    Issuer(String),
    #[error("the replica's working files failed: {0}")]
    Scratch(#[from] rusqlite::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        Self::Storage(error.to_string())
    }
}

impl From<postcard::Error> for Error {
    fn from(error: postcard::Error) -> Self {
        Self::Storage(format!("a part of the log is damaged: {error}"))
    }
}

impl Error {
    pub(crate) fn invalid(cause: impl ToString) -> Self {
        Self::Invalid(cause.to_string())
    }
}
