//! What a built-in action may see and do.

use std::path::Path;

use indexmap::IndexMap;
use jiff::Timestamp;
use repro_cache::Lease;
use repro_model::Level;
use repro_sandbox::Files;

use super::effects::Effects;
use super::limits::Limits;
use super::{Job, Request, StepError, StepResult};

/// A step's `with`, by lower-case name, with values trimmed.
#[derive(Default)]
pub struct Inputs(IndexMap<String, String>);

impl Inputs {
    pub fn new(given: Vec<(String, String)>) -> Self {
        Self(given.into_iter().map(|(name, value)| (name.to_lowercase(), value.trim().into())).collect())
    }

    /// The inputs that ask for something, and are not among `known`.
    pub fn beyond(&self, known: &[&str]) -> impl Iterator<Item = &String> {
        let asks = |value: &str| !value.is_empty() && !value.eq_ignore_ascii_case("false");
        self.0
            .iter()
            .filter(move |(name, value)| asks(value) && !known.contains(&name.as_str()))
            .map(|(name, _)| name)
    }
}

pub struct ActionStep<'s, 'a> {
    job: &'s mut Job<'a>,
    inputs: &'s Inputs,
    effects: &'s mut Effects,
    limits: Limits<'a>,
}

impl<'s, 'a> ActionStep<'s, 'a> {
    pub(super) fn new(
        job: &'s mut Job<'a>,
        inputs: &'s Inputs,
        effects: &'s mut Effects,
        limits: Limits<'a>,
    ) -> Self {
        Self { job, inputs, effects, limits }
    }

    /// Empty if it is not given.
    pub fn input(&self, name: &str) -> &'s str {
        self.inputs.0.get(name).map_or("", String::as_str)
    }

    pub fn flag(&self, name: &str, default: bool) -> StepResult<bool> {
        match self.input(name).to_lowercase().as_str() {
            "" => Ok(default),
            text => text
                .parse()
                .map_err(|_| StepError::failed(format!("`{name}` must be true or false, not `{text}`"))),
        }
    }

    /// A property of the `github` context.
    pub fn github(&self, property: &str) -> String {
        self.job.state.github(property)
    }

    pub fn request(&self) -> &'a Request<'a> {
        self.job.request
    }

    pub fn lease(&self) -> &'a Lease<'a> {
        self.job.lease
    }

    pub fn limits(&self) -> Limits<'a> {
        self.limits
    }

    /// When the run began.
    pub fn started(&self) -> Timestamp {
        self.job.record.started
    }

    pub fn workspace(&self) -> &Path {
        self.job.state.workspace()
    }

    /// The home folder, on the same mount as the lease's directories.
    pub fn home(&self) -> &Files {
        &self.job.machine.home
    }

    pub fn origin_directory(&self) -> &Path {
        &self.job.machine.origin
    }

    pub fn print(&mut self, line: &str) -> StepResult {
        Ok(self.job.log.line(self.effects.step, line)?)
    }

    pub fn warn(&mut self, message: &str) -> StepResult {
        Ok(self.effects.annotate(Level::Warning, message, None, &mut self.job.log)?)
    }

    pub fn set_output(&mut self, name: &str, value: &str) -> StepResult {
        self.effects.set("output", name, value).map_err(StepError::Failed)
    }
}
