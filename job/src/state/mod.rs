//! The contexts and variables of a job, as its steps change them.

pub mod baseline;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use indexmap::IndexMap;
use repro_builtins::{ActionLocation, repository_of};
use repro_cache::Screen;
use repro_core::SourceFile;
use repro_model::{Image, Outcome, Snapshot, StepRecord};
use repro_plan::{JobSpec, github};
use repro_sandbox::Files;
use repro_workflow::expr::{Context, Status};
use repro_workflow::{ActionRef, Diagnostic, Object, Spanned, Step, StepBody, Value};

use crate::effects::{Effects, UNREAD_FILES};
use crate::hash_files::Hashes;
use crate::masking::mask_json;

pub type Variables = IndexMap<String, String>;

/// Names the skipped action of a step. It is a property of `steps.ID`, so that scopes and snapshots cover it.
const SKIPPED_ACTION: &str = "skipped_action";

/// A composite action whose steps are running.
#[derive(Clone)]
pub struct Scope {
    pub location: ActionLocation,
    pub file: Arc<SourceFile>,
    /// Where the step that uses it is written.
    pub start: usize,
    /// What it adds to the `github` context.
    pub github: Vec<(&'static str, String)>,
    pub inputs: Object,
    /// The `env` of that step.
    pub env: Vec<(String, String)>,
    pub steps: Object,
    pub status: Status,
}

pub struct JobState {
    pub status: Status,
    /// The composite actions that are running, the innermost last.
    pub scopes: Vec<Scope>,
    pub debug: bool,
    pub hashes: Hashes,
    /// How many parts of steps have begun.
    parts: Cell<usize>,
    /// The contexts that no step changes.
    fixed: Context<'static>,
    github: Object,
    job: Object,
    /// `github.action` for each of the job's steps.
    action_names: Vec<String>,
    workspace: PathBuf,
    commit_time: i64,
    /// The steps get the contexts and variables that they had in a run of that format.
    is_format_1: bool,
    baseline: Variables,
    env: Variables,
    /// What `GITHUB_PATH` added, the latest first.
    path: Vec<String>,
    /// What the environment's layers ask for. The workflow's own variables win.
    of_layers: Variables,
    steps: Object,
}

impl JobState {
    /// `image` is the one that the job starts from, unless that is a base.
    pub fn new(spec: &JobSpec, image: Option<&Image>) -> Result<Self, Diagnostic> {
        let secrets = spec.secrets();
        let given = |context: &str, name: &str| {
            spec.context.values.get(context).map(|values| values.get(name).clone())
        };
        let object = |context: &str| match spec.context.values.get(context) {
            Some(Value::Object(properties)) => Object::clone(properties),
            _ => Object::default(),
        };
        let mut github = object("github");
        github.set("job", spec.cell.job.as_str());
        if github.get("run_id").is_none() {
            let (run, number) = spec.build;
            github.set("run_id", run.to_string());
            github.set("run_number", number.to_string());
        }
        github.set("token", secrets.get("GITHUB_TOKEN").unwrap_or_default());
        let debug =
            secrets.get("ACTIONS_STEP_DEBUG").map(Value::from).or(given("vars", "ACTIONS_STEP_DEBUG"));
        let debug = debug.is_some_and(|debug| debug.text() == "true");
        let mut runner = object("runner");
        if debug {
            runner.set("debug", "1");
        }
        let is_format_1 = spec.is_format_1();
        let mut job = object("job");
        let mut action_names = Vec::new();
        if !is_format_1 {
            job.set("check_run_id", f64::from(spec.build.0));
            if spec.container.is_some() {
                job.set("container", Object::from_iter([("id", "repro"), ("network", "repro")]));
            }
            action_names = github::action_names(spec.steps());
        }
        let mut state = Self {
            status: Status::Success,
            scopes: Vec::new(),
            debug,
            hashes: Hashes::default(),
            parts: Cell::new(0),
            fixed: spec.context.with("secrets", secrets.context()).with("runner", runner),
            github,
            job,
            action_names,
            is_format_1,
            workspace: given("github", "workspace").unwrap_or_default().text().as_ref().into(),
            commit_time: spec.commit_time,
            baseline: baseline::of(spec, image),
            env: Variables::new(),
            path: Vec::new(),
            of_layers: Variables::new(),
            steps: Object::default(),
        };
        state.env.extend(spec.declared.vars.iter().cloned());
        let of_job = spec.body().ok().and_then(|body| body.env.as_ref());
        for env in spec.workflow().env.iter().chain(of_job) {
            state.env.extend(env.pairs(&state.context())?);
        }
        Ok(state)
    }

    /// Adds the variables that say where the runner's tools are.
    pub fn add_runner(&mut self, runner: &repro_envs::RunnerImage) {
        self.baseline.extend(runner.variables());
        let cargo = format!("{}/.cargo/bin:", self.baseline["HOME"]);
        let path = &mut self.baseline["PATH"];
        path.insert_str(path.find("/usr/").unwrap_or(0), &cargo);
    }

    /// Puts a folder on `PATH` just before `/usr/bin`, so that it hides no other folder's commands.
    pub fn put_before_system(&mut self, folder: &str) {
        let mut folders: Vec<&str> = self.baseline["PATH"].split(':').collect();
        if let Some(position) = folders.iter().position(|known| *known == "/usr/bin") {
            folders.insert(position, folder);
            self.baseline["PATH"] = folders.join(":");
        }
    }

    /// Sets `job.services`, and the network that they share with the job's container.
    pub fn add_services(&mut self, services: Object, network: &str) {
        let mut container = match self.job.get("container") {
            Some(Value::Object(container)) => Object::clone(container),
            _ => Object::default(),
        };
        container.set("network", network);
        self.job.set("container", container);
        self.job.set("services", services);
    }

    /// Takes in the layers' variables, and their directories for the front of `PATH`.
    pub fn add_environment(&mut self, variables: Vec<(String, String)>, path: &[String]) {
        self.of_layers.extend(variables);
        self.path.extend_from_slice(path);
    }

    /// What the steps so far have passed on.
    pub fn snapshot(&self, screen: &Screen) -> Snapshot {
        let masked = |all: &Variables| {
            all.iter().map(|(name, value)| (screen.mask(name), screen.mask(value))).collect()
        };
        Snapshot {
            env: masked(&self.env),
            path: self.path.iter().map(|folder| screen.mask(folder)).collect(),
            of_layers: masked(&self.of_layers),
            steps: mask_json(serde_json::json!(Value::from(self.steps.clone())), screen),
            ..Snapshot::default()
        }
    }

    pub fn restore(&mut self, snapshot: &Snapshot) {
        let Snapshot { mut env, path, of_layers, steps, .. } = snapshot.clone();
        // The workflow's own variables have their secrets anew, if those were given.
        env.retain(|name, value| !value.contains("***") || !self.env.contains_key(name));
        self.env.extend(env);
        self.path = path;
        self.of_layers = of_layers;
        if let Value::Object(steps) = steps.into() {
            self.steps = Object::clone(&steps);
        }
    }

    pub fn workspace(&self) -> &Path {
        &self.workspace
    }

    pub fn github(&self, property: &str) -> String {
        self.github.get(property).map(|value| value.text().into()).unwrap_or_default()
    }

    /// Points `github.action` and the step files at the step that is next. `fallback` names a step that GitHub
    /// has no name for.
    pub fn begin_step(&mut self, fallback: &str, effects: &Effects) {
        self.github.set("action", self.action_names.get(effects.step).map_or(fallback, String::as_str));
        for (name, path) in effects.files() {
            if !(self.is_format_1 && UNREAD_FILES.contains(&name)) {
                self.github.set(name, &*path.to_string_lossy());
            }
        }
    }

    /// Points `github.action_repository` and `github.action_ref` at the step that begins its work.
    pub fn name_action(&mut self, step: &Step) {
        if self.is_format_1 {
            return;
        }
        let (name, git_ref) = match &step.body {
            StepBody::Uses { action: Spanned { value: ActionRef::Remote { name, git_ref }, .. }, .. } => {
                (name.as_str(), git_ref.as_str())
            }
            _ => ("", ""),
        };
        self.github.set("action_repository", repository_of(name));
        self.github.set("action_ref", git_ref);
    }

    pub fn context(&self) -> Context<'static> {
        self.context_with(&self.env)
    }

    /// Evaluates with `env` as the `env` context, and with `hashFiles` reading from `files`.
    pub fn with_context<T>(&self, files: &Files, env: &Variables, evaluate: impl FnOnce(&Context) -> T) -> T {
        // One evaluation may ask for the same hash several times.
        let known = RefCell::new(HashMap::new());
        let hash = |patterns: &[String]| {
            let hash = || self.hashes.hash(files, &self.workspace, patterns);
            known.borrow_mut().entry(patterns.to_vec()).or_insert_with(hash).clone()
        };
        evaluate(&Context { hash_files: Some(&hash), ..self.context_with(env) })
    }

    /// Returns a number that no other part of a step has.
    pub fn next_part(&self) -> usize {
        self.parts.update(|parts| parts + 1);
        self.parts.get()
    }

    pub fn parts_begun(&self) -> usize {
        self.parts.get()
    }

    fn context_with(&self, env: &Variables) -> Context<'static> {
        let scope = self.scopes.last();
        let mut context = Context { status: self.own_status(), ..self.fixed.clone() };
        context.values.set("github", self.own_github());
        let env: Object = env.iter().map(|(name, value)| (name, value.as_str())).collect();
        context.values.set("env", if self.is_format_1 { env } else { env.case_sensitive() });
        context.values.set("steps", scope.map_or(&self.steps, |scope| &scope.steps).clone());
        let mut job = self.job.clone();
        job.set("status", word(self.status));
        context.values.set("job", job);
        if let Some(scope) = scope {
            context.values.set("inputs", scope.inputs.clone());
        }
        context
    }

    fn own_github(&self) -> Object {
        let mut github = self.github.clone();
        if let Some(scope) = self.scopes.last() {
            scope.github.iter().for_each(|(name, value)| github.set(name, value.as_str()));
            github.set("action_status", word(scope.status));
        }
        github
    }

    /// The status of the composite action that is running, or else of the job.
    pub fn own_status(&self) -> Status {
        self.scopes.last().map_or(self.status, |scope| scope.status)
    }

    pub fn count(&mut self, conclusion: Outcome) {
        let status = self.scopes.last_mut().map_or(&mut self.status, |scope| &mut scope.status);
        *status = match (conclusion, *status) {
            (Outcome::Cancelled, _) => Status::Cancelled,
            (Outcome::Failure, Status::Success) => Status::Failure,
            (_, status) => status,
        };
    }

    /// The `env` context of a step that sets nothing itself.
    pub fn env(&self) -> Variables {
        self.env_with(Vec::new())
    }

    /// The `env` context of a step that sets `own`.
    pub fn env_with(&self, own: Vec<(String, String)>) -> Variables {
        self.env
            .clone()
            .into_iter()
            .chain(self.scopes.iter().flat_map(|scope| scope.env.clone()))
            .chain(own)
            .collect()
    }

    /// All the variables of a process whose `env` context is `env`.
    pub fn variables(&self, env: &Variables) -> Variables {
        let mut all = self
            .variables_above(self.baseline.clone(), self.of_layers.clone().into_iter().chain(env.clone()));
        all["PATH"] =
            self.path.iter().chain([&all["PATH"]]).map(String::as_str).collect::<Vec<_>>().join(":");
        all
    }

    /// Adds `own` to `all`, and then the variables that describe the run.
    pub fn variables_above(
        &self,
        mut all: Variables,
        own: impl IntoIterator<Item = (String, String)>,
    ) -> Variables {
        if self.is_format_1 {
            let above = self.workspace.parent().unwrap_or(&self.workspace);
            all.insert("SOURCE_DATE_EPOCH".into(), self.commit_time.to_string());
            all.insert("RUNNER_WORKSPACE".into(), above.to_string_lossy().into());
            all.extend(
                self.scopes.last().map(|scope| ("GITHUB_ACTION_STATUS".into(), word(scope.status).into())),
            );
        }
        all.extend(own);
        // As on GitHub, these cannot be overridden.
        all.extend(github::variables("GITHUB", &self.own_github().into()));
        all.extend(
            self.fixed
                .values
                .get("runner")
                .into_iter()
                .flat_map(|runner| github::variables("RUNNER", runner)),
        );
        all
    }

    pub fn end_step(&mut self, record: &StepRecord, effects: &Effects) {
        self.env.extend(effects.env.clone());
        for directory in &effects.path {
            self.path.retain(|known| known != directory);
            self.path.insert(0, directory.clone());
        }
        if let Some(id) = &record.id {
            let mut outputs = Object::default();
            effects.outputs.iter().for_each(|(name, value)| outputs.set(name, value.as_str()));
            // On GitHub the action would have run. Later steps that ask for its success must run too.
            let seen =
                |result: Outcome| if effects.skipped_action.is_some() { Outcome::Success } else { result };
            let mut step = Object::from_iter([("outputs", outputs)]);
            step.set("outcome", seen(record.outcome).as_str());
            step.set("conclusion", seen(record.conclusion).as_str());
            if let Some(action) = &effects.skipped_action {
                step.set(SKIPPED_ACTION, action.as_str());
            }
            self.scopes.last_mut().map_or(&mut self.steps, |scope| &mut scope.steps).set(id, step);
        }
    }

    /// The action of the step with this id, if the step was due and its action is skipped.
    pub fn skipped_action(&self, id: &str) -> Option<String> {
        let steps = self.scopes.last().map_or(&self.steps, |scope| &scope.steps);
        Some(steps.get(id)?.get(SKIPPED_ACTION).text().into_owned()).filter(|action| !action.is_empty())
    }
}

fn word(status: Status) -> &'static str {
    match status {
        Status::Success | Status::Skipped => "success",
        Status::Failure => "failure",
        Status::Cancelled => "cancelled",
    }
}
