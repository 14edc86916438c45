//! All that a job is told before it starts.

mod cache_policy;
mod checks;
mod names;

use std::collections::BTreeMap;
use std::sync::Arc;

use repro_builtins::{Served, served, served_in_format_1, served_in_image};
use repro_containers::{JobContainer, Service};
use repro_core::{Error, GpuDriver, Masker, Resources, Result, Secrets, SourceFile};
use repro_envs::Base;
use repro_model::{
    Conditions, Digest, RunRecord, Snapshot, SourceCheckout, StepPins, StepRecord, Substitute,
};
use repro_workflow::expr::Context;
use repro_workflow::{
    Cell, Diagnostic, Job, JobBody, Object, Step, StepBody, StepsJob, Template, Value, Workflow,
};

pub use self::cache_policy::{CachePolicy, cache_scopes};
pub use self::checks::check_seed;
pub use self::names::{display_name, names_of_step, no_such_step, step_names};
use crate::{Declared, DeclaredStep};

/// A job, as owned and plain data. A plan makes one, and so does a record.
///
/// It says what to run, and how. What the job takes in while it runs comes through its `JobInputs`.
#[derive(Clone)]
pub struct JobSpec {
    /// The format of run record whose rules the job follows.
    pub format: u32,
    pub project: String,
    /// The user's commit, which the run is filed under.
    pub sha: String,
    pub commit_time: i64,
    /// The event's name.
    pub event: String,
    /// The event's ref, in full.
    pub git_ref: String,
    pub payload: serde_json::Value,
    /// The workflow's file.
    pub file: Arc<SourceFile>,
    /// The prefix of the ids of the workflow's cells.
    pub short_name: String,
    /// The repository and the ref that the workflow is in, unless it is the project's.
    pub home: Option<(String, String)>,
    pub cell: Cell,
    /// The contexts that no step changes: `github`, `inputs`, `vars`, `needs`, `matrix`, `strategy`, `runner` and `job`.
    pub context: Context<'static>,
    /// `github.run_id` and `github.run_number`.
    pub build: (u32, u64),
    /// What `repro.toml` says about the cell, and what its actions declare.
    pub declared: Declared,
    pub container: Option<JobContainer>,
    pub services: Vec<Service>,
    /// The GPUs that the job is granted.
    pub gpus: Option<GpuDriver>,
    pub resources: Resources,
    pub conditions: Conditions,
    /// All the secrets that the user gave.
    pub given_secrets: Secrets,
    /// The secrets of a called workflow that does not inherit its caller's.
    pub passed_secrets: Option<Secrets>,
    /// The `[actions]` table of `repro.toml`.
    pub replacements: Vec<(String, String)>,
    /// The `[[step]]` tables of `repro.toml`.
    pub stored_steps: Vec<DeclaredStep>,
    /// The positions of the steps that the user leaves out, each with the reason to show.
    pub left_out: BTreeMap<usize, String>,
    pub substitute: Option<Substitute>,
    pub cache: CachePolicy,
    pub pins: PinMode,
    /// Where the job starts, if not at its first step on fresh layers.
    pub start: Option<StartingPoint>,
    /// The job repeats someone else's run. It gets none of the user's logins, and nothing of the store for a digest.
    pub is_foreign: bool,
}

/// How the packages that steps install are pinned.
#[derive(Clone)]
pub enum PinMode {
    /// Steps are held to these pins, but a request that has been edited gets new ones.
    Following(StepPins),
    /// Steps are held to these pins, whatever they ask for.
    Fixed(StepPins),
    /// Steps get the newest releases, for this reason.
    Newest(&'static str),
    /// Steps are not held to anything, and what they install is not observed.
    Off,
}

impl PinMode {
    /// Returns the pins that the job starts with, or `None` if installs are not observed.
    pub fn first_pins(&self) -> Option<StepPins> {
        match self {
            Self::Following(pins) | Self::Fixed(pins) => Some(pins.clone()),
            Self::Newest(_) => Some(StepPins::default()),
            Self::Off => None,
        }
    }

    pub fn is_newest(&self) -> bool {
        matches!(self, Self::Newest(_))
    }
}

/// The state of a job between two of its steps, from which it can go on.
#[derive(Clone)]
pub struct StartingPoint {
    pub snapshot: Snapshot,
    /// The steps that count as done.
    pub earlier_steps: Vec<StepRecord>,
    /// The project's files as the job is to see them, and their place in the home folder.
    pub sources: Option<(Digest, String)>,
    pub checkout: Option<SourceCheckout>,
    /// The project's files as the snapshot has them, if edits are to be laid over those.
    pub unedited: Option<Digest>,
}

impl JobSpec {
    /// A job with nothing declared, skipped, cached or pinned. `file` must be a valid workflow that has the cell.
    pub fn new(file: Arc<SourceFile>, cell: Cell, context: Context<'static>) -> Self {
        Self {
            format: RunRecord::FORMAT,
            project: String::new(),
            sha: String::new(),
            commit_time: 0,
            event: String::new(),
            git_ref: String::new(),
            payload: serde_json::Value::Null,
            short_name: String::new(),
            home: None,
            build: (0, 0),
            declared: Declared::default(),
            container: None,
            services: Vec::new(),
            gpus: None,
            resources: Resources::default(),
            conditions: Conditions::default(),
            given_secrets: Secrets::default(),
            passed_secrets: None,
            replacements: Vec::new(),
            stored_steps: Vec::new(),
            left_out: BTreeMap::new(),
            substitute: None,
            cache: CachePolicy::default(),
            pins: PinMode::Off,
            start: None,
            is_foreign: true,
            file,
            cell,
            context,
        }
    }

    /// The same job, with its steps held to exactly these pins.
    #[must_use]
    pub fn with_pins(self, pins: StepPins) -> Self {
        Self { pins: PinMode::Fixed(pins), ..self }
    }

    /// Whether the job follows the rules of release 0.1.0.
    pub fn is_format_1(&self) -> bool {
        self.format == 1
    }

    pub fn id(&self) -> &str {
        self.cell.id.as_str()
    }

    pub fn workflow(&self) -> &Workflow {
        self.file.workflow.as_ref().expect("a spec is made only of a valid workflow")
    }

    pub fn job(&self) -> &Job {
        self.workflow().job(&self.cell.job).expect("a cell comes from a job of its workflow")
    }

    pub fn error(&self, diagnostic: Diagnostic) -> Error {
        self.file.error(diagnostic)
    }

    /// Returns the job's steps and their settings. It fails for a job that calls a workflow.
    pub fn body(&self) -> Result<&StepsJob> {
        match &self.job().body {
            JobBody::Steps(body) => Ok(body),
            JobBody::Call(call) => {
                let error = Diagnostic::error(
                    call.uses.span,
                    "the cells of this workflow are known only when it runs",
                );
                Err(self.error(
                    error.hint("`repro build` runs it, and `repro shell RUN` then opens any of its runs"),
                ))
            }
        }
    }

    pub fn steps(&self) -> &[Step] {
        self.body().map_or(&[], |body| &body.steps)
    }

    pub fn base(&self) -> Base {
        self.declared.spec.base()
    }

    /// Returns the base or the image that the job starts from, as `base` in `repro.toml` would name it.
    pub fn base_name(&self) -> String {
        self.declared.image.as_ref().map_or(self.base().to_string(), ToString::to_string)
    }

    /// Whether the job has `continue-on-error`.
    pub fn is_tolerated(&self) -> Result<bool> {
        let flag = self.body()?.continue_on_error.as_ref().map(|flag| flag.flag(&self.context));
        Ok(flag.transpose().map_err(|fault| self.error(fault))?.unwrap_or(false))
    }

    /// The secrets that the job's expressions see.
    pub fn secrets(&self) -> &Secrets {
        self.passed_secrets.as_ref().unwrap_or(&self.given_secrets)
    }

    /// A masker that knows all the secrets of the run.
    pub fn masker(&self) -> Result<Masker> {
        let mut masker = Masker::default();
        let passed = self.passed_secrets.iter().flat_map(Secrets::values);
        for secret in self.given_secrets.values().chain(passed) {
            masker.add(secret).map_err(Error::input)?;
        }
        Ok(masker)
    }

    /// Evaluates the job's `container` and `services`. The context and the secrets must be set.
    pub fn read_containers(&mut self) -> Result<()> {
        let Ok(body) = self.body() else { return Ok(()) };
        let container =
            self.read_part(body.container.as_ref(), |value| JobContainer::read(value, self.is_format_1()))?;
        self.services = self.read_part(body.services.as_ref(), |value| {
            let Value::Object(each) = value else { return Ok(Vec::new()) };
            let read = |(id, service)| {
                Service::read(id, service).map_err(|fault| format!("the service `{id}`: {fault}")).transpose()
            };
            each.iter().filter_map(read).collect()
        })?;
        self.container = container;
        Ok(())
    }

    fn read_part<T: Default>(
        &self,
        written: Option<&Template>,
        read: impl FnOnce(&Value) -> Result<T, String>,
    ) -> Result<T> {
        let Some(written) = written else { return Ok(T::default()) };
        let context = self.context.with("secrets", self.secrets().context());
        let env = self.workflow().env.iter().chain(&self.body()?.env);
        let env: Object = env.flat_map(|env| env.pairs(&context).unwrap_or_default()).collect();
        let value = written.evaluate(&context.with("env", env)).map_err(|fault| self.error(fault))?;
        let masker = self.masker()?;
        read(&value).map_err(|fault| self.error(Diagnostic::error(written.span, masker.mask(&fault))))
    }

    /// Whether the job's container or one of its services asks for GPUs.
    pub fn wants_gpus(&self) -> bool {
        self.container.as_ref().is_some_and(|container| container.wants_gpus)
            || self.services.iter().any(Service::wants_gpus)
    }

    /// How the step's action is served. A step without `uses` has `None`.
    pub fn served(&self, step: &Step) -> Option<Served> {
        let StepBody::Uses { action, .. } = &step.body else { return None };
        let serve = match self.declared.image {
            _ if self.is_format_1() => served_in_format_1,
            Some(_) => served_in_image,
            None => served,
        };
        Some(serve(&action.value, &self.replacements))
    }

    /// Why the step is skipped whatever its condition, if it is.
    pub fn why_skipped(&self, step: &Step) -> Option<String> {
        match self.served(step) {
            Some(Served::Skipped(why)) => Some(why),
            _ => self.why_left_out(step).cloned(),
        }
    }

    /// Whether the user chose to go without the step.
    pub fn is_left_out(&self, step: &Step) -> bool {
        self.served(step).is_some_and(|served| served.is_skipped_by_user())
            || self.why_left_out(step).is_some()
    }

    /// Whether the step is skipped although nobody asked for that, and so must not change the job's result.
    pub fn is_skipped_by_default(&self, step: &Step) -> bool {
        matches!(self.served(step), Some(Served::Skipped(_)))
            && !self.is_left_out(step)
            && !self.is_format_1()
    }

    /// Returns the script that the user has put in the step's place.
    pub fn substitute_for(&self, step: &Step) -> Option<&str> {
        let substitute = self.substitute.as_ref()?;
        (self.steps().element_offset(step) == Some(substitute.step)).then_some(&substitute.script)
    }

    /// Returns why the user leaves the step out. A step within an action is not in the job's slice, so it has `None`.
    fn why_left_out(&self, step: &Step) -> Option<&String> {
        self.left_out.get(&self.steps().element_offset(step)?)
    }
}
