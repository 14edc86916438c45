//! The ways in which a step does not succeed.

use std::io;
use std::sync::Arc;

use repro_sandbox::Exit;
use repro_workflow::Diagnostic;

use crate::{Error, Limits, Result, SourceFile, Stop};

pub type StepResult<T = ()> = Result<T, StepError>;

/// Why a step did not succeed.
#[derive(Debug)]
pub enum StepError {
    Exited(Exit),
    Failed(String),
    /// The workflow's text is at fault.
    Workflow(Box<Diagnostic>),
    /// The step was interrupted or timed out. [`StepError::stopped_by`] fills in which.
    Stopped(Option<Stop>),
    /// The machine is at fault, and the run cannot go on.
    Fatal(Error),
}

impl StepError {
    pub fn failed(message: impl Into<String>) -> Self {
        Self::Failed(message.into())
    }

    /// Attaches a diagnostic to its file. Call it on leaving an action, whose spans mean nothing in the caller's file.
    pub fn written_in(self, file: &Arc<SourceFile>) -> Self {
        if let Self::Workflow(fault) = self { file.error(*fault).into() } else { self }
    }

    /// Turns the failure into an error, for work that belongs to no step.
    pub fn into_error(self) -> Error {
        match self {
            Self::Fatal(error) => error,
            Self::Stopped(_) => Error::Interrupted,
            Self::Failed(message) => Error::Machine(message),
            Self::Workflow(fault) => Error::Machine(fault.message),
            Self::Exited(exit) => Error::Machine(format!("a process ended with the code {}", exit.code())),
        }
    }

    /// Adds the reason for a stop from the step's limits, since work in the store only learns that it must stop.
    pub fn stopped_by(self, limits: Limits) -> Self {
        if matches!(self, Self::Stopped(None)) { Self::Stopped(limits.stop()) } else { self }
    }
}

impl From<Diagnostic> for StepError {
    fn from(fault: Diagnostic) -> Self {
        Self::Workflow(fault.into())
    }
}

impl From<Error> for StepError {
    fn from(error: Error) -> Self {
        match error {
            Error::Interrupted => Self::Stopped(None),
            Error::Input { message, hint: Some(hint) } => Self::Failed(format!("{message}: {hint}")),
            // A step can make any file unreadable or unwritable, so only a full disk is the machine's fault.
            Error::Io(cause) | Error::Store(repro_cache::Error::Io(cause))
                if cause.kind() != io::ErrorKind::StorageFull =>
            {
                Self::Failed(cause.to_string())
            }
            Error::Input { .. } | Error::Git { .. } | Error::Sandbox(repro_sandbox::Error::Spawn { .. }) => {
                Self::Failed(error.to_string())
            }
            other => Self::Fatal(other),
        }
    }
}

impl From<repro_cache::Error> for StepError {
    fn from(error: repro_cache::Error) -> Self {
        Error::from(error).into()
    }
}

impl From<repro_envs::Error> for StepError {
    fn from(error: repro_envs::Error) -> Self {
        Error::from(error).into()
    }
}

impl From<io::Error> for StepError {
    fn from(error: io::Error) -> Self {
        Error::from(error).into()
    }
}
