//! What a built-in action may see and do.

use std::path::Path;

use indexmap::IndexMap;
use jiff::Timestamp;
use repro_cache::Lease;
use repro_envs::Environment;
use repro_model::{Digest, Level, Outcome, TestReport, TestResult};
use repro_sandbox::Files;
use repro_workflow::{ActionRef, Spanned, Step, StepBody};

use super::effects::Effects;
use super::limits::Limits;
use super::state::Variables;
use super::{Job, Request, StepError, StepResult};
use crate::actions::{Release, unsupported};
use crate::containers::{Build, Login};
use crate::error::{Origin, blame};
use crate::glob::absent_as_none;
use crate::{Event, WorkflowFile};

/// How many of a step's failed tests get an annotation.
const MAX_TEST_ANNOTATIONS: usize = 10;

/// A step's `with`, by lower-case name, with values trimmed.
#[derive(Default)]
pub struct Inputs {
    values: IndexMap<String, String>,
    /// The step's place in the workflow, and its `env` context.
    place: String,
    env: Variables,
    /// The action's name, its ref, and the release that the ref names.
    action: String,
    git_ref: String,
    release: Option<Release>,
    /// The expressions in the input `key`, and its literal text, with their values.
    pub(super) key_parts: Vec<(Option<String>, String)>,
}

impl Inputs {
    pub fn new(given: Vec<(String, String)>) -> Self {
        let values =
            given.into_iter().map(|(name, value)| (name.to_lowercase(), value.trim().into())).collect();
        Self { values, ..Self::default() }
    }

    pub(super) fn at(
        self,
        file: &WorkflowFile,
        step: &Step,
        env: Variables,
        key_parts: Vec<(Option<String>, String)>,
    ) -> Self {
        let (action, git_ref) = match &step.body {
            StepBody::Uses { action: Spanned { value: ActionRef::Remote { name, git_ref }, .. }, .. } => {
                (name.clone(), git_ref.clone())
            }
            _ => Default::default(),
        };
        let release = Release::of(step, file);
        Self { place: file.place(step.span), env, action, git_ref, release, key_parts, ..self }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    /// The inputs that ask for something, and are not among `known`.
    pub fn beyond(&self, known: &[&str]) -> impl Iterator<Item = &String> {
        let asks = |value: &str| !value.is_empty() && !value.eq_ignore_ascii_case("false");
        self.values
            .iter()
            .filter(move |(name, value)| asks(value) && !known.contains(&name.as_str()))
            .map(|(name, _)| name)
    }
}

pub struct ActionStep<'s, 'a> {
    pub(super) job: &'s mut Job<'a>,
    pub(super) inputs: &'s Inputs,
    pub(super) effects: &'s mut Effects,
    pub(super) limits: Limits<'a>,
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
        self.inputs.get(name).unwrap_or_default()
    }

    /// The input, or `default` if it is empty.
    pub fn input_or<'d>(&self, name: &str, default: &'d str) -> &'d str
    where
        's: 'd,
    {
        Some(self.input(name)).filter(|given| !given.is_empty()).unwrap_or(default)
    }

    /// Tells an empty input from one that is not given.
    pub fn given(&self, name: &str) -> Option<&'s str> {
        self.inputs.get(name)
    }

    /// Warns that the input has no effect, unless it is empty or has one of the `harmless` values.
    pub fn ignore_unless(&mut self, name: &str, harmless: &[&str]) -> StepResult {
        match self.input(name) {
            value if value.is_empty() || harmless.iter().any(|known| known.eq_ignore_ascii_case(value)) => {
                Ok(())
            }
            value => self.warn(&format!("the input `{name}: {value}` cannot be honoured, and is ignored")),
        }
    }

    /// Fails as unsupported, unless the input is empty or has one of the `harmless` values.
    pub fn refuse_unless(&mut self, name: &str, harmless: &[&str]) -> StepResult {
        match self.input(name) {
            value if value.is_empty() || harmless.iter().any(|known| known.eq_ignore_ascii_case(value)) => {
                Ok(())
            }
            value => self.refuse(&format!("the input `{name}: {value}` cannot be honoured")),
        }
    }

    /// Fails as unsupported. A run of format 1 went on with a warning, so its repeats do.
    pub fn refuse(&mut self, why: &str) -> StepResult {
        if self.request().repeats_format_1() {
            return self.warn(&format!("{why}, and is ignored"));
        }
        Err(self.unsupported(why))
    }

    /// The error of a step that cannot do what the real action would.
    pub fn unsupported(&self, why: &str) -> StepError {
        StepError::Failed(unsupported(&self.inputs.action, why))
    }

    pub fn flag(&self, name: &str, default: bool) -> StepResult<bool> {
        match self.input(name).to_lowercase().as_str() {
            "" => Ok(default),
            text => text
                .parse()
                .map_err(|_| StepError::failed(format!("`{name}` must be true or false, not `{text}`"))),
        }
    }

    /// The ref after `@`.
    pub fn git_ref(&self) -> &'s str {
        &self.inputs.git_ref
    }

    /// Whether the action's ref names a release before this one. For a commit, the comment after it may.
    pub fn is_before(&self, (major, minor): (u32, u32)) -> bool {
        self.inputs.release.is_some_and(|release| release < Release(major, minor))
    }

    /// A variable that the step's processes would have, with what this step has set.
    pub fn variable(&self, name: &str) -> Option<String> {
        let earlier = || self.job.state.variables(&self.inputs.env).swap_remove(name);
        self.effects.env.get(name).cloned().or_else(earlier).filter(|value| !value.is_empty())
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

    /// Puts a test's result into the step's record.
    pub fn add_test(&mut self, mut test: TestResult) {
        for text in [&mut test.suite, &mut test.name].into_iter().chain(&mut test.message) {
            // Masking comes first, or the start of a secret could be left.
            let masked = self.job.log.masker.mask(text);
            *text = masked[..masked.floor_char_boundary(TestResult::MAX_TEXT_BYTES)].to_owned();
        }
        self.effects.tests.get_or_insert_default().add(test);
    }

    /// Shows the totals of the step's tests and the first that failed. Returns the totals, without the tests.
    pub fn close_tests(&mut self) -> StepResult<TestReport> {
        let tests = self.effects.tests.get_or_insert_default();
        let failed = tests.cases.iter().filter(|test| test.outcome == Outcome::Failure);
        let headings: Vec<String> = failed.take(MAX_TEST_ANNOTATIONS).map(TestResult::heading).collect();
        let totals = TestReport { cases: Vec::new(), ..*tests };
        for heading in headings {
            self.effects.annotate(Level::Error, &heading, None, &mut self.job.log)?;
        }
        self.print(&format!("Tests: {}", totals.totals()))?;
        Ok(totals)
    }

    /// The sandbox's filesystem.
    pub fn files(&self) -> &Files {
        self.job.machine.sandbox.files()
    }

    /// A text file, by its path from the workspace, if it exists.
    pub fn read_if_there(&self, path: &str) -> StepResult<Option<String>> {
        let file = absent_as_none(self.files().open(&self.workspace().join(path)))?;
        Ok(file.map(|file| crate::project::decode(file, path.as_ref(), 8 << 20)).transpose()?)
    }

    pub fn read(&self, path: &str) -> StepResult<String> {
        self.read_if_there(path)?
            .ok_or_else(|| StepError::failed(format!("there is no file {path} in the workspace")))
    }

    pub fn environment(&self) -> &Environment<'a> {
        &self.job.environment
    }

    /// Says that this step asked for `what`.
    pub fn origin(&self, what: &str) -> Origin {
        (what.into(), self.inputs.place.clone())
    }

    /// Lets `add` add layers, and makes them part of the sandbox.
    pub fn add_layers<T>(
        &mut self,
        origins: &[Origin],
        add: impl FnOnce(&mut Environment<'a>) -> repro_envs::Result<T>,
    ) -> StepResult<T> {
        let before = self.job.environment.layers.len();
        let added = add(&mut self.job.environment);
        self.job.request.runner.report(Event::TaskEnded);
        let added = added.map_err(|error| blame(error, origins))?;
        self.job.machine.add_layers(
            self.job.lease,
            &self.job.environment.layers[before..],
            self.job.background.is_empty(),
        )?;
        self.job.attach_recorder()?;
        self.job.note_layers();
        Ok(added)
    }

    /// Runs a bash script with arguments in the workspace, as part of this step.
    pub fn run(&mut self, script: &str, arguments: &[&str]) -> StepResult {
        self.run_by("bash", script, arguments)
    }

    pub fn run_by(&mut self, shell: &str, script: &str, arguments: &[&str]) -> StepResult {
        let arguments =
            [shell, "-ec", script, "action"].iter().chain(arguments).map(|word| (*word).into()).collect();
        let command = self.job.command(arguments, self.workspace(), &self.inputs.env);
        self.job.script(&command.into(), self.limits, self.effects)
    }

    /// Returns the image's id and its digest.
    pub fn build_image(&mut self, build: Build) -> StepResult<[Digest; 2]> {
        self.job.build_image(build, self.limits, self.effects.step)
    }

    pub fn log_in(&mut self, registry: &str, login: Login) {
        self.job.images.log_in(registry, login);
    }

    /// Passes on to later steps the variables that a bash script sets.
    pub fn keep_variables_of(&mut self, script: &str) -> StepResult {
        let changed = self.job.variables_after(script, &self.inputs.env, self.limits, self.effects)?;
        let before = self.job.state.variables(&self.inputs.env);
        for (name, value) in
            changed.ok_or_else(|| StepError::failed("the environment could not be activated"))?
        {
            if name == "PATH" {
                let mut added = value
                    .rsplit(':')
                    .filter(|folder| !before["PATH"].split(':').any(|known| known == *folder));
                added.try_for_each(|folder| self.add_path(folder))?;
            } else {
                self.set_env(&name, &value)?;
            }
        }
        Ok(())
    }

    pub fn set_env(&mut self, name: &str, value: &str) -> StepResult {
        self.effects.set("env", name, value).map_err(StepError::Failed)
    }

    pub fn add_path(&mut self, folder: &str) -> StepResult {
        self.effects.set("path", "", folder).map_err(StepError::Failed)
    }

    pub fn set_output(&mut self, name: &str, value: &str) -> StepResult {
        self.effects.set("output", name, value).map_err(StepError::Failed)
    }
}
