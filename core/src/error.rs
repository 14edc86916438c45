//! The errors that keep a run from happening. A step that fails is a result, not an error.

use std::io;
use std::sync::Arc;

use repro_workflow::Diagnostic;

use crate::SourceFile;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The user's arguments or files are at fault.
    #[error("{message}")]
    Input { message: String, hint: Option<String> },
    /// A place in a workflow is at fault.
    #[error("{1}")]
    Workflow(Arc<SourceFile>, Box<Diagnostic>),
    #[error("`git {command}` failed: {cause}")]
    Git { command: String, cause: String },
    /// The environment or the machine is at fault, and no more specific variant applies.
    #[error("{0}")]
    Machine(String),
    /// The job or the user asks for GPUs that are missing or not granted.
    #[error("{0}")]
    NoGpus(String),
    #[error("cannot fetch {repository}: {cause}")]
    Unfetched { repository: String, cause: String },
    /// What a thin bundle left out cannot be fetched. The text names each such thing.
    #[error("{0}")]
    Gone(String),
    /// The content that a pin names has changed or is gone. `name` is the argument for `repro lock --update`.
    #[error("{message}")]
    Moved { message: String, name: String },
    /// Pins may keep a step from installing what it asks for, so the cell restarts with other pins. The text says why.
    #[error("{0}")]
    StartAgain(String),
    #[error("interrupted")]
    Interrupted,
    /// A file that is not the store's could not be read or written. The text names the operation and the path.
    #[error("{}", repro_cache::describe_io(.0))]
    Io(io::Error),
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

impl SourceFile {
    /// Returns an error that points at a place in this file.
    pub fn error(self: &Arc<Self>, diagnostic: Diagnostic) -> Error {
        Error::Workflow(self.clone(), diagnostic.into())
    }
}

/// Refuses a document whose `format` is later than the `known` one.
pub fn check_format(name: &str, document: &serde_json::Value, known: u64) -> Result<()> {
    match document["format"].as_u64().filter(|format| *format > known) {
        Some(format) => Err(Error::with_hint(
            format!("{name} has format {format}, and this repro reads up to format {known}"),
            "use the repro that wrote it",
        )),
        None => Ok(()),
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<repro_cache::Error> for Error {
    fn from(error: repro_cache::Error) -> Self {
        match error {
            repro_cache::Error::Interrupted => Self::Interrupted,
            repro_cache::Error::File(cause) => Self::Io(cause),
            other => Self::Store(other),
        }
    }
}

impl From<repro_envs::Error> for Error {
    fn from(error: repro_envs::Error) -> Self {
        match error {
            repro_envs::Error::Interrupted => Self::Interrupted,
            repro_envs::Error::Invalid(message) => Self::input(message),
            repro_envs::Error::Io(error) => Self::Io(error),
            repro_envs::Error::Store(error) => error.into(),
            repro_envs::Error::Sandbox(error) => error.into(),
            other => Self::Environment(other),
        }
    }
}

/// A requested package and the line that requests it, such as `numpy=1.26` and `repro.toml:4`.
pub type RequestSite = (String, String);

/// Adds to a solver's error the lines that requested the packages which it names.
pub fn blame(mut error: repro_envs::Error, origins: &[RequestSite]) -> Error {
    if let repro_envs::Error::Unsolvable { cause, .. } | repro_envs::Error::Unavailable(cause) = &mut error {
        let words: Vec<String> = repro_envs::names_in_complaint(cause)
            .flat_map(|word| word.split('+'))
            .map(repro_model::normalised)
            .collect();
        let is_named = |(text, _): &&RequestSite| {
            !text.starts_with('-')
                && words.contains(&repro_model::normalised(repro_envs::CondaSpec::name_of(text)))
        };
        cause.extend(
            origins.iter().filter(is_named).map(|(text, place)| format!("\n{place} asks for `{text}`")),
        );
    }
    error.into()
}
