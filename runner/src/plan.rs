//! The cells of a project's workflows under one event, and the choice among them.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use repro_envs::{LOCK_FILE, Pins, Policy};
use repro_model::{Deviations, RunId};
use repro_workflow::expr::Context;
use repro_workflow::{
    Arch, Cell, Diagnostic, Job, Object, Origin, Selector, Workflow, cells_of, nearest, slug,
    why_not_runnable,
};

use crate::actions::Place;
use crate::call::Caller;
use crate::commits::Commits;
use crate::config::{Config, LEFT_OUT, in_job};
use crate::git::{Quarantine, Revision, Tested};
use crate::glob::absent_as_none;
use crate::trigger::Trigger;
use crate::withheld::WithheldFiles;
use crate::{Error, EventOptions, Project, Result, WorkflowFile, github};

/// How many cells a message lists.
const MAX_LISTED: usize = 30;
/// Past this many, a call stands for its cells until it is run.
const MAX_CELLS: usize = 10_000;

pub struct Plan {
    pub project: Project,
    pub files: Vec<Arc<WorkflowFile>>,
    /// In the order of files, then jobs, then matrices.
    pub cells: Vec<PlannedCell>,
    /// Jobs whose cells cannot be worked out. They do not block the others.
    pub job_faults: Vec<(Arc<WorkflowFile>, Diagnostic)>,
    /// The calls of reusable workflows whose cells are among `cells`.
    pub(crate) calls: Vec<PlannedCell>,
    /// The workflows that the event starts.
    pub(crate) workflows: Vec<Arc<PlannedWorkflow>>,
    pub(crate) config: Config,
    pub(crate) revision: Revision,
    pub(crate) event: EventOptions,
    /// What the store lacks of the artifacts that its cells upload.
    pub withheld: WithheldFiles,
}

/// A valid workflow, and the event as it sees it.
pub(crate) struct PlannedWorkflow {
    pub file: Arc<WorkflowFile>,
    /// What its cells' ids start with.
    pub short_name: String,
    pub trigger: Arc<Trigger>,
    /// Its first run, and the number of this build. All of its cells share them, as jobs do on GitHub.
    pub build: Arc<OnceLock<(RunId, u64)>>,
    pub caller: Option<Caller>,
}

#[derive(Clone)]
pub struct PlannedCell {
    pub cell: Cell,
    pub(crate) workflow: Arc<PlannedWorkflow>,
    /// How the way to its job differed from the one that CI takes.
    pub(crate) deviations: Deviations,
}

impl PlannedWorkflow {
    pub fn model(&self) -> &Workflow {
        self.file.workflow.as_ref().expect("only valid workflows are planned")
    }

    /// The job's cells. Those of a called workflow have their callers' names before their own.
    pub fn cells(self: &Arc<Self>, job: &Job, context: &Context) -> Result<Vec<PlannedCell>, Diagnostic> {
        let planned = |mut cell: Cell| {
            self.caller
                .iter()
                .for_each(|caller| cell.name.insert_str(0, &format!("{} / ", caller.cell.cell.name)));
            PlannedCell { cell, workflow: self.clone(), deviations: Deviations::new() }
        };
        Ok(cells_of(&self.short_name, job, context)?.into_iter().map(planned).collect())
    }
}

impl PlannedCell {
    pub fn file(&self) -> &Arc<WorkflowFile> {
        &self.workflow.file
    }

    /// Why this machine's operating system or processor rules the cell out.
    pub fn why_not_runnable(&self) -> Option<String> {
        why_not_runnable(&self.cell.runs_on, Arch::HOST)
    }

    /// The refs whose caches the cell may read, in order.
    pub fn cache_scopes(&self) -> Vec<String> {
        self.workflow.trigger.cache_scopes()
    }

    /// Whether `id` is this cell's, or that of one which it stands for: of a matrix that `needs` gives, or of a
    /// workflow that it calls.
    pub fn covers(&self, id: &str) -> bool {
        self.cell.id.as_str() == id || self.is_stand_in() && is_below(id, self.cell.id.as_str())
    }

    /// Its own deviations, and those of the calls that lead to it.
    pub(crate) fn inherited(&self) -> Deviations {
        let callers = self.workflow.lineage().filter_map(|workflow| Some(&workflow.caller.as_ref()?.cell));
        callers.chain([self]).flat_map(|cell| cell.deviations.iter().copied()).collect()
    }

    /// The workflow that the event starts.
    pub(crate) fn root(&self) -> &PlannedWorkflow {
        self.workflow.lineage().last().unwrap_or(&self.workflow)
    }

    pub fn is_stand_in(&self) -> bool {
        self.cell.origin == Origin::AwaitsNeeds || self.call().is_some()
    }

    pub(crate) fn job(&self) -> &Job {
        self.workflow.model().job(&self.cell.job).expect("a cell comes from a job of its workflow")
    }
}

pub(crate) fn is_below(id: &str, start: &str) -> bool {
    id.strip_prefix(start).is_some_and(|rest| rest.starts_with('/'))
}

impl Plan {
    /// Reads the `chosen` workflows, or all, from the working tree or at `rev`. `home` finds the store, in which
    /// the commit of the edits and a pull request's merge are made.
    pub fn new(
        project: Project,
        chosen: &[PathBuf],
        rev: Option<&str>,
        event: EventOptions,
        home: fn() -> Result<PathBuf>,
    ) -> Result<Self> {
        let mut revision = Revision::of(&project, rev)?;
        match &event.edits {
            Some(shared) => revision.take_edits(&project, Quarantine::new(home), shared)?,
            None => revision.commit_edits(&project, Quarantine::new(home))?,
        }
        let commits = Commits::new(&event, &revision);
        let common = commits.tested_at(event.name.as_deref().unwrap_or("push"))?;
        let mut files = project.workflows_in(chosen, &revision, &common)?;
        let mut started = Vec::new();
        for file in &mut files {
            let Some(name) = file.workflow.as_ref().map(|model| event.name_for(model)) else { continue };
            let tested = commits.tested_at(&name)?;
            if !Arc::ptr_eq(&tested, &common) {
                *file = project.reread(file.clone(), &revision, &tested);
            }
            if let Some(model) = &file.workflow {
                started
                    .push((file.clone(), Trigger::new(&commits, model, &repository_name(&project, &event))?));
            }
        }
        let mut each: Vec<&Arc<Tested>> = started.iter().map(|(_, trigger)| &trigger.tested).collect();
        each.dedup_by(|one, other| Arc::ptr_eq(one, other));
        revision.tested = if let [only] = each[..] { only.clone() } else { common };

        let mut plan = Self {
            config: Config::read(&project, &revision)?,
            project,
            files,
            cells: Vec::new(),
            calls: Vec::new(),
            workflows: Vec::new(),
            job_faults: Vec::new(),
            revision,
            event,
            withheld: WithheldFiles::default(),
        };
        for (file, trigger) in started {
            let trigger = trigger.into();
            let (short_name, build) = (plan.short_name(&file), Arc::default());
            let workflow = Arc::new(PlannedWorkflow { short_name, file, trigger, build, caller: None });
            plan.add_cells(&workflow);
            plan.workflows.push(workflow);
        }
        Ok(plan)
    }

    pub(crate) fn add_cells(&mut self, workflow: &Arc<PlannedWorkflow>) {
        let context = self.context(workflow, &self.revision.sha);
        for job in &workflow.model().jobs {
            let cells = workflow
                .cells(job, &context)
                .map_err(|fault| self.job_faults.push((workflow.file.clone(), fault)));
            for cell in cells.unwrap_or_default() {
                match self.known_callee(&cell, &context) {
                    Ok(Some(called)) if self.cells.len() < MAX_CELLS => {
                        self.calls.push(cell);
                        self.add_cells(&called);
                    }
                    Err(Error::Workflow(file, fault)) => self.job_faults.push((file, *fault)),
                    _ => self.cells.push(cell),
                }
            }
        }
    }

    /// The workflow that the cell calls, if that is the project's, and its cells do not wait for the caller's `needs`.
    pub(crate) fn known_callee(
        &self,
        cell: &PlannedCell,
        context: &Context,
    ) -> Result<Option<Arc<PlannedWorkflow>>> {
        let Some(call) = cell.call().filter(|_| cell.cell.origin == Origin::Known) else { return Ok(None) };
        if !matches!(cell.called_place(call)?, Place::Beside(_)) {
            return Ok(None);
        }
        let called = self.called((cell, call), context, &|_, _, _| Ok(None));
        let shapes_cells = |job: &Job| job.strategy.as_ref().is_some_and(|strategy| strategy.reads("inputs"));
        match called {
            _ if call.with.as_ref().is_none_or(|with| !with.reads("needs")) => called.map(Some),
            called => Ok(called.ok().filter(|called| !called.model().jobs.iter().any(shapes_cells))),
        }
    }

    /// The file's stem, or its whole name where two files share a stem.
    fn short_name(&self, file: &WorkflowFile) -> String {
        let stem =
            |file: &WorkflowFile| Path::new(&file.path).file_stem().map(std::ffi::OsStr::to_ascii_lowercase);
        let is_shared = self.files.iter().filter(|other| stem(other) == stem(file)).count() > 1;
        let name = if is_shared { Path::new(&file.path).file_name().map(Into::into) } else { stem(file) };
        slug(&name.unwrap_or_default().to_string_lossy())
    }

    /// The contexts that all of a workflow sees: `github`, `inputs` and `vars`.
    pub(crate) fn context(&self, workflow: &PlannedWorkflow, _sha: &str) -> Context<'static> {
        let root = workflow.lineage().last().unwrap_or(workflow);
        let (path, inputs) = (
            &root.file.path,
            workflow.caller.as_ref().map_or(&workflow.trigger.inputs, |caller| &caller.inputs),
        );
        let name = root.model().name.as_ref().unwrap_or(path);
        let repository = repository_name(&self.project, &self.event);
        let mut github =
            github::context(&workflow.trigger, &repository, &workflow.trigger.tested.sha, path, name);
        self.event.real.iter().for_each(|real| real.correct(&mut github));
        Context::new(Object::from_iter([
            ("github", github),
            ("inputs", inputs.clone()),
            ("vars", self.event.vars.iter().cloned().collect()),
        ]))
    }

    /// The lock. It stays as it is if `read_only` is set, or if a fixed commit is built.
    pub fn pins(&self, policy: Policy, read_only: bool) -> Result<Pins> {
        if !read_only && !self.revision.is_fixed {
            return Ok(Pins::open(&self.project.root, policy)?);
        }
        let in_tree = || std::fs::read(self.project.root.join(LOCK_FILE));
        let own = self.project.file_in(LOCK_FILE.as_ref(), &self.revision, &Tested::head_of(&self.revision));
        let bytes = absent_as_none(own.or_else(|_| in_tree()))?;
        Ok(Pins::detached(bytes.as_deref().map(String::from_utf8_lossy).as_deref(), policy)?)
    }

    /// Why the cell does not run here: this machine rules it out, or `repro.toml` does.
    pub fn why_left_out(&self, cell: &PlannedCell) -> Option<String> {
        let context = crate::job::with_matrix(&self.context(&cell.workflow, &self.revision.sha), cell);
        let unknown = |path: &[&str]| path[0] == "matrix" && cell.cell.origin == Origin::AwaitsNeeds;
        let is_native = cell.call().is_none()
            && self.config.is_native(&in_job(&context, &cell.cell.job), &unknown) == Some(true);
        cell.why_not_runnable().or(is_native.then(|| LEFT_OUT.into()))
    }

    /// Every error that kept cells out of the plan.
    pub fn faults(&self) -> impl Iterator<Item = (&Arc<WorkflowFile>, &Diagnostic)> {
        let in_files =
            self.files.iter().flat_map(|file| file.diagnostics.iter().map(move |fault| (file, fault)));
        in_files
            .filter(|(_, fault)| fault.is_error())
            .chain(self.job_faults.iter().map(|(file, fault)| (file, fault)))
    }

    /// All cells, but for those of workflows that only a call starts, unless there are no others.
    pub fn select_all(&self) -> Vec<&PlannedCell> {
        let is_started = |cell: &&PlannedCell| {
            self.event.name.is_some()
                || cell.root().model().triggers.iter().any(|on| on.event != "workflow_call")
        };
        let started: Vec<_> = self.cells.iter().filter(is_started).collect();
        if started.is_empty() { self.cells.iter().collect() } else { started }
    }

    /// The one cell that `selector` names.
    pub fn select_one(&self, selector: &str) -> Result<&PlannedCell> {
        match self.select(selector)?.as_slice() {
            [cell] => Ok(cell),
            many => Err(Error::with_hint(
                format!("`{selector}` matches {} cells:{}", many.len(), listed(many.iter().copied())),
                "name one of them, or add --all",
            )),
        }
    }

    /// The cells that `selector` matches, of which there is at least one.
    pub fn select(&self, selector: &str) -> Result<Vec<&PlannedCell>> {
        // A call's own name and matrix values select the cells that it leads to.
        let all: Vec<&PlannedCell> = self.calls.iter().chain(&self.cells).collect();
        let named = Selector(selector).select(&all, |planned| &planned.cell);
        let found: Vec<_> = self
            .cells
            .iter()
            .filter(|cell| named.iter().any(|one| one.covers(cell.cell.id.as_str())))
            .collect();
        if !found.is_empty() {
            return Ok(found);
        }
        for file in &self.files {
            if let Some(cause) =
                file.workflow.as_ref().and_then(|workflow| Selector(selector).lost_zero(workflow))
            {
                return Err(file.error(cause));
            }
        }
        let names = self
            .cells
            .iter()
            .flat_map(|planned| [planned.cell.id.as_str(), &planned.cell.name, &planned.cell.job]);
        let hint = nearest(selector, names).map(|name| format!("did you mean `{name}`?"));
        let others = if self.cells.is_empty() {
            String::new()
        } else {
            format!(". The cells are:{}", listed(&self.cells))
        };
        Err(Error::Input { message: format!("no cell matches `{selector}`{others}"), hint })
    }
}

/// `owner/name`, as in `github.repository`.
fn repository_name(project: &Project, event: &EventOptions) -> String {
    let real = event.real.as_ref().and_then(|real| real.fact("repository"));
    real.map_or_else(|| project.full_name(), String::from)
}

fn listed<'a>(cells: impl IntoIterator<Item = &'a PlannedCell>) -> String {
    let cells: Vec<&Cell> = cells.into_iter().map(|planned| &planned.cell).collect();
    let width = cells.iter().take(MAX_LISTED).map(|cell| cell.id.as_str().len()).max().unwrap_or(0);
    let lines = cells.iter().take(MAX_LISTED).map(|cell| format!("\n  {:width$}  {}", cell.id, cell.name));
    let more = (cells.len() > MAX_LISTED).then(|| format!("\n  and {} more", cells.len() - MAX_LISTED));
    lines.chain(more).collect()
}
