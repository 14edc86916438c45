//! Why a run could not be made. A step that fails is a result, not an error.

use std::io;
use std::sync::Arc;

use repro_workflow::Diagnostic;

use crate::WorkflowFile;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The user's arguments or files are at fault.
    #[error("{message}")]
    Input { message: String, hint: Option<String> },
    /// A place in a workflow is at fault.
    #[error("{1}")]
    Workflow(Arc<WorkflowFile>, Box<Diagnostic>),
    #[error("`git {command}` failed: {cause}")]
    Git { command: String, cause: String },
    /// The environment or the machine is at fault, in a way that has no remedy of its own.
    #[error("{0}")]
    Machine(String),
    /// GPUs are asked for, and cannot be had.
    #[error("{0}")]
    NoGpus(String),
    #[error("cannot fetch {repository}: {cause}")]
    Unfetched { repository: String, cause: String },
    /// What a pin names is no longer to be had. `name` is what `repro lock --update` takes.
    #[error("{message}")]
    Moved { message: String, name: String },
    /// Pins may keep a step from installing what it asks for. The cell starts again with others, as this says.
    #[error("{0}")]
    Unfit(String),
    #[error("interrupted")]
    Interrupted,
    #[error(transparent)]
    Environment(repro_envs::Error),
    #[error(transparent)]
    Store(repro_cache::Error),
    #[error(transparent)]
    Sandbox(#[from] repro_sandbox::Error),
}

impl Error {
    pub fn input(message: impl Into<String>) -> Self {
        Self::Input { message: message.into(), hint: None }
    }

    pub fn with_hint(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::Input { message: message.into(), hint: Some(hint.into()) }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Store(error.into())
    }
}

impl From<repro_cache::Error> for Error {
    fn from(error: repro_cache::Error) -> Self {
        if matches!(error, repro_cache::Error::Interrupted) { Self::Interrupted } else { Self::Store(error) }
    }
}

impl From<repro_envs::Error> for Error {
    fn from(error: repro_envs::Error) -> Self {
        match error {
            repro_envs::Error::Interrupted => Self::Interrupted,
            repro_envs::Error::Invalid(message) => Self::input(message),
            repro_envs::Error::Store(error) => error.into(),
            repro_envs::Error::Sandbox(error) => error.into(),
            other => Self::Environment(other),
        }
    }
}

/// Something that was asked for, and where: `numpy=1.26` at `repro.toml:4`.
pub(crate) type Origin = (String, String);

/// Adds to an unsolvable request the lines that asked for the packages that it names.
pub(crate) fn blame(mut error: repro_envs::Error, origins: &[Origin]) -> Error {
    if let repro_envs::Error::Unsolvable { cause, .. } | repro_envs::Error::Unavailable(cause) = &mut error {
        let words: Vec<String> = cause
            .split(|letter: char| !letter.is_alphanumeric() && !"-_.".contains(letter))
            .map(repro_model::normalised)
            .collect();
        let is_named = |(text, _): &&Origin| {
            !text.starts_with('-')
                && words.contains(&repro_model::normalised(repro_envs::CondaSpec::name_of(text)))
        };
        cause.extend(
            origins.iter().filter(is_named).map(|(text, place)| format!("\n{place} asks for `{text}`")),
        );
    }
    error.into()
}
