//! Why a request fails. Clients match on Docker's statuses and on some of its words, so messages keep those.

use hyper::StatusCode;
use repro_core::StepError;

pub type Outcome<T = ()> = Result<T, Fault>;

#[derive(Debug)]
pub struct Fault {
    pub status: StatusCode,
    pub message: String,
}

impl Fault {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string() }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn forbidden(message: impl ToString) -> Self {
        Self::new(StatusCode::FORBIDDEN, message)
    }

    pub fn absent(message: impl ToString) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn conflict(message: impl ToString) -> Self {
        Self::new(StatusCode::CONFLICT, message)
    }

    pub fn failed(message: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub fn unsupported(what: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, format!("{what} is not supported by repro"))
    }
}

impl From<std::io::Error> for Fault {
    fn from(error: std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::FileTooLarge => Self::new(StatusCode::PAYLOAD_TOO_LARGE, error),
            _ => Self::failed(error),
        }
    }
}

impl From<repro_sandbox::Error> for Fault {
    fn from(error: repro_sandbox::Error) -> Self {
        Self::failed(error)
    }
}

impl From<StepError> for Fault {
    fn from(error: StepError) -> Self {
        match error {
            StepError::Stopped(_) => Self::failed("the job has stopped this"),
            other => Self::failed(other.into_error()),
        }
    }
}

/// Checks the name of a container or a volume.
pub fn check_name(kind: &str, name: &str) -> Outcome {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "_.-".contains(letter);
    let is_valid = name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.len() <= 255
        && name.chars().all(is_allowed);
    is_valid.then_some(()).ok_or_else(|| {
        Fault::invalid(format!(
            "Invalid {kind} name ({name:.300}), only [a-zA-Z0-9][a-zA-Z0-9_.-] are allowed"
        ))
    })
}
