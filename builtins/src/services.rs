//! The operations that a job performs on behalf of a built-in action.

use std::path::{Path, PathBuf};

use repro_cache::{Artifact, IfPresent, Screen, Tree};
use repro_containers::{Build, BuiltImage, Login};
use repro_core::{RequestSite, StepResult};
use repro_envs::Environment;
use repro_model::{CheckoutOptions, Digest, TestReport, TestResult};
use repro_sandbox::{Access, Files};

use crate::{CacheQuery, Collector, Withheld};

pub trait JobServices {
    /// Returns the sandbox's filesystem.
    fn files(&self) -> &Files;

    /// Fails if the steps' user would be refused this at any of the paths.
    fn check_access(&self, access: Access, paths: &[PathBuf]) -> StepResult;

    /// Gives a tree that has been written into `folder` to the steps' user.
    fn hand_over(&self, folder: &Path, tree: &Tree) -> StepResult;

    /// Returns the screen that finds the job's secrets in files.
    fn screen(&self) -> Screen;

    /// Returns a variable as the step's processes would see it, including what this step has set. An empty variable
    /// gives `None`.
    fn variable(&self, name: &str) -> Option<String>;

    /// Returns a property of the `github` context.
    fn github(&self, property: &str) -> String;

    /// Evaluates `hashFiles` for the patterns, one on each line.
    fn hash_files(&self, patterns: &str) -> StepResult<String>;

    fn print(&mut self, line: &str) -> StepResult;

    fn warn(&mut self, message: &str) -> StepResult;

    /// Does what a line in `$GITHUB_ENV`, `$GITHUB_PATH` or `$GITHUB_OUTPUT` does.
    fn pass_on(&mut self, value: Passed) -> StepResult;

    /// Puts a test's result into the step's record.
    fn add_test(&mut self, test: TestResult);

    /// Prints the totals of the step's tests and the first failures. The returned report has only the totals.
    fn close_tests(&mut self) -> StepResult<TestReport>;

    /// Runs a command in the workspace, as a part of this step.
    fn run(&mut self, arguments: Vec<String>) -> StepResult;

    /// Passes on to later steps the variables that a bash script sets.
    fn keep_variables_of(&mut self, script: &str) -> StepResult;

    /// Calls `add` to add layers, and mounts them in the sandbox. If solving fails, the error points at `sites`.
    fn add_layers(
        &mut self,
        sites: &[RequestSite],
        add: &mut dyn FnMut(&mut Environment) -> repro_envs::Result<()>,
    ) -> StepResult;

    /// Checks a repository out, and sets the outputs `ref` and `commit`.
    fn check_out(&mut self, request: &CheckoutRequest) -> StepResult;

    /// Restores a cache entry, and returns its key if one was found.
    fn restore_cache(&mut self, query: &CacheQuery, lookup_only: bool) -> StepResult<Option<String>>;

    fn save_cache(&mut self, query: &CacheQuery) -> StepResult;

    /// Lists the artifacts of the build with that `github.run_id`, or of this build.
    fn artifacts(&mut self, run_id: Option<u32>) -> StepResult<Vec<AvailableArtifact>>;

    /// Reads an artifact: its tree, and the files that the tree lacks because they hold a secret.
    fn open_artifact(&mut self, artifact: &AvailableArtifact) -> StepResult<(Tree, Withheld)>;

    /// Publishes an upload and returns the stored artifact, or `None` if artifacts last only for this job.
    fn publish_artifact(&mut self, upload: Upload) -> StepResult<Option<Artifact>>;

    fn delete_artifact(&mut self, artifact: &AvailableArtifact) -> StepResult;

    /// Returns the name under which an artifact is stored. That name holds no secret.
    fn artifact_name(&self, name: &str) -> String;

    /// Takes the files that an upload has kept out of the store because they hold a secret.
    fn withheld(&self, collector: &Collector) -> Withheld;

    fn build_image(&mut self, build: Build) -> StepResult<BuiltImage>;

    /// Sets the login for later pulls from the registry and pushes to it.
    fn log_in(&mut self, registry: &str, login: Login);
}

/// A value that a step passes on to later steps.
#[derive(Clone, Copy)]
pub enum Passed<'p> {
    Variable {
        name: &'p str,
        value: &'p str,
    },
    Output {
        name: &'p str,
        value: &'p str,
    },
    /// A folder for the front of `PATH`.
    Path(&'p str),
}

pub struct CheckoutRequest {
    /// The repository on `server`, as `OWNER/NAME`.
    pub repository: String,
    pub server: String,
    pub token: Option<String>,
    /// The input `ref`. An empty one means the event's own, or the default branch of another repository.
    pub git_ref: String,
    pub options: CheckoutOptions,
    /// The folder to check out into, relative to the home folder.
    pub destination: PathBuf,
    /// Whether to delete the files of an earlier checkout in that folder.
    pub is_clean: bool,
}

#[derive(Clone)]
pub struct AvailableArtifact {
    /// The artifact's id in the store. An artifact that lasts only for the job has none.
    pub id: Option<i64>,
    pub name: String,
    /// The artifact's files. The job's lease keeps this tree in the store.
    pub tree: Digest,
    /// The files that are missing from `tree`: they held a secret, so only the build that uploaded them had them.
    pub lacking: Vec<String>,
    /// Whether this build uploaded the artifact, and so still has the files that are missing from `tree`.
    pub is_own: bool,
}

pub struct Upload {
    pub name: String,
    /// The artifact's files. The job's lease keeps this tree in the store.
    pub tree: Digest,
    pub withheld: Withheld,
    pub if_present: IfPresent,
    /// How many days to keep the artifact, or 0 for the default.
    pub retention_days: u32,
}
