//! What a built-in action sees of its step and of its job.

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use repro_cache::{IfPresent, Lease};
use repro_core::{Limits, RequestSite, StepError, StepResult, absent_as_none, decode};
use repro_envs::{Base, Environment, RunnerImage};
use repro_model::Digest;
use repro_sandbox::Files;

use crate::{ActionInputs, CacheKey, JobServices, Passed, Release, Upload, Withheld};

const MAX_TEXT_BYTES: usize = 8 << 20;

/// The settings that all steps of a job share.
pub struct JobSettings {
    pub workspace: PathBuf,
    /// When the run began.
    pub started: Timestamp,
    /// The day as of which versions are chosen, if not today.
    pub as_of: Option<jiff::civil::Date>,
    pub base: Base,
    /// The runner whose tools the job has, unless it runs in an image.
    pub runner: Option<&'static RunnerImage>,
    /// The `X.Y` of the CUDA toolkit that the job has.
    pub cuda: Option<String>,
    /// This field and the next hold `channels` and `replace` from `repro.toml`.
    pub channels: Option<Vec<String>>,
    pub replace: Vec<(String, String)>,
    pub allows_writes: bool,
    /// Whether steps install the newest versions, whatever the lock says.
    pub takes_newest: bool,
    /// Whether the run replays a record of format 1, so that actions must behave as in release 0.1.0.
    pub is_format_1: bool,
}

/// Gives a built-in action access to its inputs and to its job.
pub struct ActionContext<'s> {
    pub inputs: &'s ActionInputs,
    pub settings: &'s JobSettings,
    pub lease: &'s Lease<'s>,
    pub limits: Limits<'s>,
    pub job: &'s mut dyn JobServices,
}

/// Formats the error for an action that repro cannot run faithfully, with a hint on how to skip it.
pub fn unsupported(name: &str, why: &str) -> String {
    format!(
        "{name} is not supported here: {why}. To go on without it, put `\"{name}\" = \"skip\"` under [actions] in repro.toml"
    )
}

impl<'s> ActionContext<'s> {
    /// Returns the input, or an empty string if it is not given.
    pub fn input(&self, name: &str) -> &'s str {
        self.inputs.get(name).unwrap_or_default()
    }

    /// Returns the input, or `default` if it is empty.
    pub fn input_or<'d>(&self, name: &str, default: &'d str) -> &'d str
    where
        's: 'd,
    {
        self.non_empty(name).unwrap_or(default)
    }

    /// Returns the input, unless it is empty or not given.
    pub(crate) fn non_empty(&self, name: &str) -> Option<&'s str> {
        self.inputs.get(name).filter(|given| !given.is_empty())
    }

    /// Returns the lines of the input, trimmed and without the blank ones.
    pub(crate) fn input_lines(&self, name: &str) -> impl Iterator<Item = &'s str> + use<'s> {
        self.input(name).lines().map(str::trim).filter(|line| !line.is_empty())
    }

    /// Returns the input even if it is empty, and `None` only if it is not given.
    pub fn given(&self, name: &str) -> Option<&'s str> {
        self.inputs.get(name)
    }

    pub fn flag(&self, name: &str, default: bool) -> StepResult<bool> {
        match self.input(name).to_lowercase().as_str() {
            "" => Ok(default),
            text => text
                .parse()
                .map_err(|_| StepError::failed(format!("`{name}` must be true or false, not `{text}`"))),
        }
    }

    /// Returns the input `key`, split into parts that can explain a miss.
    pub fn key(&self) -> CacheKey {
        let parts = self.inputs.key.clone();
        if parts.whole() == self.input("key") { parts } else { CacheKey::default().text(self.input("key")) }
    }

    /// Says that the input cannot be honoured, unless it is empty or has one of the `harmless` values.
    fn why_not_honoured(&self, name: &str, harmless: &[&str]) -> Option<String> {
        let value = self.input(name);
        let is_harmless = value.is_empty() || harmless.iter().any(|known| known.eq_ignore_ascii_case(value));
        (!is_harmless).then(|| format!("the input `{name}: {value}` cannot be honoured"))
    }

    /// Warns that the input has no effect, unless it is empty or has one of the `harmless` values.
    pub fn ignore_unless(&mut self, name: &str, harmless: &[&str]) -> StepResult {
        let Some(why) = self.why_not_honoured(name, harmless) else { return Ok(()) };
        self.warn(&format!("{why}, and is ignored"))
    }

    /// Fails as unsupported, unless the input is empty or has one of the `harmless` values.
    pub fn refuse_unless(&mut self, name: &str, harmless: &[&str]) -> StepResult {
        let Some(why) = self.why_not_honoured(name, harmless) else { return Ok(()) };
        self.refuse(&why)
    }

    /// Fails the step as unsupported. A replay of format 1 only warns, as the recorded run did.
    pub fn refuse(&mut self, why: &str) -> StepResult {
        if self.settings.is_format_1 {
            return self.warn(&format!("{why}, and is ignored"));
        }
        Err(self.unsupported(why))
    }

    /// Returns the error for a step that cannot do what the real action would.
    pub fn unsupported(&self, why: &str) -> StepError {
        StepError::Failed(unsupported(&self.inputs.action, why))
    }

    /// Returns the ref after the `@` in `uses:`.
    pub fn git_ref(&self) -> &'s str {
        &self.inputs.git_ref
    }

    /// Whether the step uses a release older than `major.minor`. If the ref is a commit, the comment after it may name
    /// the release.
    pub fn is_before(&self, (major, minor): (u32, u32)) -> bool {
        self.inputs.release.is_some_and(|release| release < Release(major, minor))
    }

    /// Attributes the request for `what` to this step, so that a solver's error can point at its line.
    pub fn origin(&self, what: &str) -> RequestSite {
        (what.into(), self.inputs.place.clone())
    }

    pub fn workspace(&self) -> &'s Path {
        &self.settings.workspace
    }

    pub fn files(&self) -> &Files {
        self.job.files()
    }

    /// Reads a text file, if it exists. A relative path starts at the workspace.
    pub fn read_if_there(&self, path: &str) -> StepResult<Option<String>> {
        let file = absent_as_none(self.files().open(&self.workspace().join(path)))?;
        Ok(file.map(|file| decode(file, path.as_ref(), MAX_TEXT_BYTES)).transpose()?)
    }

    pub fn read(&self, path: &str) -> StepResult<String> {
        self.read_if_there(path)?
            .ok_or_else(|| StepError::failed(format!("there is no file {path} in the workspace")))
    }

    pub fn print(&mut self, line: &str) -> StepResult {
        self.job.print(line)
    }

    pub fn warn(&mut self, message: &str) -> StepResult {
        self.job.warn(message)
    }

    pub fn set_env(&mut self, name: &str, value: &str) -> StepResult {
        self.job.pass_on(Passed::Variable { name, value })
    }

    pub fn add_path(&mut self, folder: &str) -> StepResult {
        self.job.pass_on(Passed::Path(folder))
    }

    pub fn set_output(&mut self, name: &str, value: &str) -> StepResult {
        self.job.pass_on(Passed::Output { name, value })
    }

    /// Runs a bash script with arguments in the workspace, as part of this step.
    pub fn run(&mut self, script: &str, arguments: &[&str]) -> StepResult {
        self.run_by("bash", script, arguments)
    }

    pub fn run_by(&mut self, shell: &str, script: &str, arguments: &[&str]) -> StepResult {
        let words = [shell, "-ec", script, "action"];
        self.job.run(words.iter().chain(arguments).map(|word| (*word).into()).collect())
    }

    /// Calls `add` to add layers to the sandbox, and returns its result.
    pub fn add_layers<T>(
        &mut self,
        sites: &[RequestSite],
        add: impl FnOnce(&mut Environment) -> repro_envs::Result<T>,
    ) -> StepResult<T> {
        // A trait object cannot have generic methods, so the closure and its result travel through options.
        let mut add = Some(add);
        let mut added = None;
        self.job.add_layers(sites, &mut |environment| {
            if let Some(add) = add.take() {
                added = Some(add(environment)?);
            }
            Ok(())
        })?;
        Ok(added.expect("a job that does not fail has called `add`"))
    }

    /// Publishes a tree that the lease holds as an artifact, keeps it for `retention-days`, and sets the step's
    /// outputs.
    pub fn publish_artifact(
        &mut self,
        name: &str,
        tree: Digest,
        withheld: Withheld,
        if_present: IfPresent,
    ) -> StepResult {
        let days = self.input_or("retention-days", "0").parse();
        let retention_days =
            days.map_err(|_| StepError::failed("`retention-days` must be a whole number of days"))?;
        let upload = Upload { name: name.into(), tree, withheld, if_present, retention_days };
        let Some(artifact) = self.job.publish_artifact(upload)? else { return Ok(()) };
        let server = self.job.github("server_url");
        let repository = self.job.github("repository");
        let run = self.job.github("run_id");
        self.set_output("artifact-id", &artifact.id.to_string())?;
        self.set_output(
            "artifact-url",
            &format!("{server}/{repository}/actions/runs/{run}/artifacts/{}", artifact.id),
        )?;
        self.set_output("artifact-digest", &artifact.tree.hex())
    }
}
