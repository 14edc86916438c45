//! The cells of a project's workflows under one event, and the choice among them.

mod call;
mod cuda;
mod driven;
mod needs;
mod select;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use repro_builtins::{ActionLocation, WithheldFiles};
use repro_core::{Error, Result, SourceFile, absent_as_none};
use repro_envs::{LOCK_FILE, Pins, Policy};
use repro_git::{Project, Quarantine, Revision, Tested};
use repro_workflow::expr::Context;
use repro_workflow::{Cell, Diagnostic, Job, Object, Origin, slug};

use crate::workflows::ProjectFiles;
use crate::{
    Commits, Config, Declared, EventOptions, LEFT_OUT, PlannedCell, PlannedWorkflow, Trigger, github, in_job,
    with_matrix,
};

/// Once a plan has this many cells, a call is no longer expanded, and stands in for its cells until it runs.
const MAX_CELLS: usize = 10_000;

pub struct Plan {
    pub project: Project,
    pub files: Vec<Arc<SourceFile>>,
    /// The cells, in the order of files, then jobs, then matrices.
    pub cells: Vec<PlannedCell>,
    /// Jobs whose cells cannot be worked out. They do not block the others.
    pub job_faults: Vec<(Arc<SourceFile>, Diagnostic)>,
    /// The calls of reusable workflows whose cells are among `cells`.
    pub calls: Vec<PlannedCell>,
    /// Cells that a user has named, and that only a run can show to exist. See [`Plan::presume`].
    pub presumed: Vec<PlannedCell>,
    /// The workflows that the event starts.
    pub workflows: Vec<Arc<PlannedWorkflow>>,
    pub config: Config,
    pub revision: Revision,
    pub event: EventOptions,
    /// The files of uploaded artifacts that are kept out of the store because they hold a secret.
    pub withheld: WithheldFiles,
}

impl Plan {
    /// Reads the `chosen` workflows, or all, from the working tree or at `rev`. `home` finds the store, in which
    /// the commit of the edits and a pull request's merge are made.
    pub fn new(
        project: Project,
        chosen: &[PathBuf],
        rev: Option<&str>,
        event: EventOptions,
        home: impl Fn() -> Result<PathBuf> + Send + Sync + 'static,
    ) -> Result<Self> {
        let mut revision = Revision::of(&project, rev)?;
        match &event.edits {
            Some(shared) => revision.take_edits(&project, Quarantine::new(home), shared)?,
            None => revision.commit_edits(&project, Quarantine::new(home))?,
        }
        let commits = Commits::new(&event, &revision);
        let common = commits.tested_at(event.name.as_deref().unwrap_or("push"))?;
        let mut files =
            ProjectFiles { project: &project, revision: &revision, tested: &common }.workflows(chosen)?;
        let mut started = Vec::new();
        for file in &mut files {
            let Some(name) = file.workflow.as_ref().map(|model| event.name_for(model)) else { continue };
            let tested = commits.tested_at(&name)?;
            if !Arc::ptr_eq(&tested, &common) {
                *file = ProjectFiles { project: &project, revision: &revision, tested: &tested }
                    .reread(file.clone());
            }
            if let Some(model) = &file.workflow {
                started
                    .push((file.clone(), Trigger::new(&commits, model, &repository_name(&project, &event))?));
            }
        }
        // `repro.toml` is read from the commit that all workflows test, or from the default one if they differ.
        let mut each: Vec<&Arc<Tested>> = started.iter().map(|(_, trigger)| &trigger.tested).collect();
        each.dedup_by(|one, other| Arc::ptr_eq(one, other));
        revision.tested = if let [only] = each[..] { only.clone() } else { common };

        let mut plan = Self {
            config: Config::read(&project, &revision)?,
            project,
            files,
            cells: Vec::new(),
            calls: Vec::new(),
            presumed: Vec::new(),
            workflows: Vec::new(),
            job_faults: Vec::new(),
            revision,
            event,
            withheld: WithheldFiles::default(),
        };
        for (file, trigger) in started {
            let workflow = Arc::new(PlannedWorkflow {
                short_name: plan.short_name(&file),
                file,
                trigger: trigger.into(),
                build: Arc::default(),
                caller: None,
            });
            plan.add_cells(&workflow);
            plan.workflows.push(workflow);
        }
        Ok(plan)
    }

    pub fn add_cells(&mut self, workflow: &Arc<PlannedWorkflow>) {
        let context = self.context(workflow);
        for job in &workflow.model().jobs {
            let cells = workflow.cells(job, &context).unwrap_or_else(|fault| {
                self.job_faults.push((workflow.file.clone(), fault));
                Vec::new()
            });
            for cell in cells {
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

    /// Returns the workflow that the cell calls, if it is in the project and its cells do not depend on `needs`.
    pub fn known_callee(
        &self,
        cell: &PlannedCell,
        context: &Context,
    ) -> Result<Option<Arc<PlannedWorkflow>>> {
        let Some(call) = cell.call().filter(|_| cell.cell.origin == Origin::Known) else { return Ok(None) };
        if !matches!(cell.called_place(call)?, ActionLocation::Beside(_)) {
            return Ok(None);
        }
        let called = self.called(cell, call, context, &|_, _, _| Ok(None));
        let shapes_cells = |job: &Job| job.strategy.as_ref().is_some_and(|strategy| strategy.reads("inputs"));
        if call.with.as_ref().is_none_or(|with| !with.reads("needs")) {
            return called.map(Some);
        }
        // The inputs are not final, so an error in them is ignored, and a matrix that reads them must wait.
        Ok(called.ok().filter(|called| !called.model().jobs.iter().any(shapes_cells)))
    }

    /// The file's stem, or its whole name where two files share a stem.
    fn short_name(&self, file: &SourceFile) -> String {
        let stem =
            |file: &SourceFile| Path::new(&file.path).file_stem().map(std::ffi::OsStr::to_ascii_lowercase);
        let is_shared = self.files.iter().filter(|other| stem(other) == stem(file)).count() > 1;
        let name = if is_shared { Path::new(&file.path).file_name().map(Into::into) } else { stem(file) };
        slug(&name.unwrap_or_default().to_string_lossy())
    }

    /// The contexts that all of a workflow sees: `github`, `inputs` and `vars`.
    pub fn context(&self, workflow: &PlannedWorkflow) -> Context<'static> {
        let root = workflow.lineage().last().unwrap_or(workflow);
        let path = &root.file.path;
        let inputs = workflow.caller.as_ref().map_or(&workflow.trigger.inputs, |caller| &caller.inputs);
        let name = root.model().name.as_ref().unwrap_or(path);
        let repository = repository_name(&self.project, &self.event);
        let mut github =
            github::context(&workflow.trigger, &repository, &workflow.trigger.tested.sha, path, name);
        if let Some(real) = &self.event.real {
            real.correct(&mut github);
        }
        Context::new(Object::from_iter([
            ("github", github),
            ("inputs", inputs.clone()),
            ("vars", self.event.vars.iter().cloned().collect()),
        ]))
    }

    /// Reads a file of the project, as the commit under test has it.
    pub fn file(&self, path: &Path) -> std::io::Result<Vec<u8>> {
        self.project.file(path, &self.revision)
    }

    /// Returns the settings of `repro.toml` for the cell. `context` must have the cell's matrix.
    pub fn declared(&self, cell: &Cell, context: &Context) -> Result<Declared> {
        self.config.declared(cell, context, &|path| self.file(path))
    }

    /// Opens the lock. Changes are not written back if `read_only` is set, or if `--rev` chose the commit.
    pub fn pins(&self, policy: Policy, read_only: bool) -> Result<Pins> {
        if !read_only && !self.revision.is_fixed {
            return Ok(Pins::open(&self.project.root, policy)?);
        }
        let in_tree = || fs_err::read(self.project.root.join(LOCK_FILE));
        let own = self.project.file_in(LOCK_FILE.as_ref(), &self.revision, &Tested::head_of(&self.revision));
        let bytes = absent_as_none(own.or_else(|_| in_tree()))?;
        Ok(Pins::detached(bytes.as_deref().map(String::from_utf8_lossy).as_deref(), policy)?)
    }

    /// Why the cell does not run here: this machine rules it out, or `repro.toml` does.
    pub fn why_left_out(&self, cell: &PlannedCell) -> Option<String> {
        let context = with_matrix(&self.context(&cell.workflow), &cell.cell);
        let unknown = |path: &[&str]| path[0] == "matrix" && cell.cell.origin == Origin::AwaitsNeeds;
        let is_native = cell.call().is_none()
            && self.config.is_native(&in_job(&context, &cell.cell.job), &unknown) == Some(true);
        cell.why_not_runnable().or(is_native.then(|| LEFT_OUT.into()))
    }

    /// Every error that kept cells out of the plan.
    pub fn faults(&self) -> impl Iterator<Item = (&Arc<SourceFile>, &Diagnostic)> {
        let in_files =
            self.files.iter().flat_map(|file| file.diagnostics.iter().map(move |fault| (file, fault)));
        in_files
            .filter(|(_, fault)| fault.is_error())
            .chain(self.job_faults.iter().map(|(file, fault)| (file, fault)))
    }
}

/// `owner/name`, as in `github.repository`.
fn repository_name(project: &Project, event: &EventOptions) -> String {
    let real = event.real.as_ref().and_then(|real| real.fact("repository"));
    real.map_or_else(|| project.full_name(), String::from)
}
