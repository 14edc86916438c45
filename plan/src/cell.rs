//! A workflow under one event, and its cells.

use std::sync::{Arc, Mutex, PoisonError};

use repro_builtins::ActionLocation;
use repro_cache::Store;
use repro_core::{Result, Secrets, SourceFile};
use repro_model::{Deviations, RunId};
use repro_workflow::expr::Context;
use repro_workflow::{
    Arch, Cell, Diagnostic, Job, JobBody, Object, Origin, Step, Workflow, WorkflowCall, cells_of,
    why_not_runnable,
};

use crate::{CachePolicy, Trigger};

/// A valid workflow, and the event as it sees it.
pub struct PlannedWorkflow {
    pub file: Arc<SourceFile>,
    /// The prefix of the ids of the workflow's cells.
    pub short_name: String,
    pub trigger: Arc<Trigger>,
    /// The id of the build's first run, and the build's number. All cells share them, as jobs do on GitHub.
    pub(crate) build: Arc<Mutex<Option<(RunId, u64)>>>,
    pub caller: Option<Caller>,
}

#[derive(Clone)]
pub struct PlannedCell {
    pub cell: Cell,
    pub workflow: Arc<PlannedWorkflow>,
    /// How the decision to run the cell differed from the one that CI would make, as with `--force`.
    pub deviations: Deviations,
}

/// The call that started a reusable workflow.
pub struct Caller {
    pub cell: PlannedCell,
    /// The contexts of the calling cell.
    pub contexts: Object,
    pub inputs: Object,
    /// The repository and the ref that the called file is in, unless it is the project's.
    pub home: Option<(String, String)>,
}

impl PlannedWorkflow {
    /// Returns this workflow, the one that calls it, and so on up to the one that the event started.
    pub fn lineage(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |workflow| Some(&*workflow.caller.as_ref()?.cell.workflow))
    }

    /// Returns the id and the number of the build. The first call begins the build, with the id that `new_id` gives.
    pub fn begin_build(
        &self,
        store: &Store,
        project: &str,
        new_id: impl FnOnce() -> RunId,
    ) -> Result<(RunId, u64)> {
        let mut build = self.build.lock().unwrap_or_else(PoisonError::into_inner);
        let begun = match build.clone() {
            Some(begun) => begun,
            None => (new_id(), store.count_build(project)?),
        };
        Ok(build.insert(begun).clone())
    }

    /// Returns the id and the number of the build, if it has begun.
    pub fn build(&self) -> Option<(RunId, u64)> {
        self.build.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Makes the workflow a part of a build that another process has begun.
    pub fn join_build(&self, build: (RunId, u64)) {
        *self.build.lock().unwrap_or_else(PoisonError::into_inner) = Some(build);
    }

    /// Returns the repository and the ref that the workflow's file is in, unless it is the project's.
    pub fn home(&self) -> Option<&(String, String)> {
        self.caller.as_ref()?.home.as_ref()
    }

    /// Returns the secrets that the workflow sees, or `None` if it sees exactly those that the user gave.
    pub fn passed_secrets(&self, given: &Secrets) -> Result<Option<Secrets>> {
        let Some(Caller { cell, contexts, .. }) = &self.caller else { return Ok(None) };
        let outer = cell.workflow.passed_secrets(given)?;
        let passed = cell.call().and_then(|call| call.secrets.as_ref());
        // The only literal that `secrets` can be is `inherit`.
        if passed.is_some_and(|passed| passed.literal().is_some()) {
            return Ok(outer);
        }
        let context =
            Context::new(contexts.clone()).with("secrets", outer.as_ref().unwrap_or(given).context());
        let pairs = passed
            .map(|passed| passed.pairs(&context))
            .transpose()
            .map_err(|fault| cell.file().error(fault))?;
        Ok(Some(given.passing(pairs.unwrap_or_default())))
    }

    pub fn position_of(&self, job: &str) -> usize {
        self.model()
            .jobs
            .iter()
            .position(|one| one.id.value.eq_ignore_ascii_case(job))
            .expect("`needs` was checked")
    }

    /// Returns the prefix of the ids of the job's cells.
    pub fn id_of(&self, job: &Job) -> String {
        format!("{}/{}", self.short_name, job.id.value)
    }

    pub fn model(&self) -> &Workflow {
        self.file.workflow.as_ref().expect("only valid workflows are planned")
    }

    /// Returns the job's cells. In a called workflow, each name starts with the caller's name.
    pub fn cells(self: &Arc<Self>, job: &Job, context: &Context) -> Result<Vec<PlannedCell>, Diagnostic> {
        let planned = |mut cell: Cell| {
            if let Some(caller) = &self.caller {
                cell.name.insert_str(0, &format!("{} / ", caller.cell.cell.name));
            }
            PlannedCell { cell, workflow: self.clone(), deviations: Deviations::new() }
        };
        Ok(cells_of(&self.short_name, job, context)?.into_iter().map(planned).collect())
    }
}

impl PlannedCell {
    pub fn call(&self) -> Option<&WorkflowCall> {
        if let JobBody::Call(call) = &self.job().body { Some(call) } else { None }
    }

    /// Returns where the called workflow is. The location's folder is the path of the file itself.
    pub fn called_place(&self, call: &WorkflowCall) -> Result<ActionLocation> {
        let uses = &call.uses.value;
        let home = self.workflow.home();
        match (uses.strip_prefix("./").or(uses.strip_prefix("$/")), home, uses.split_once('@')) {
            (Some(path), None, _) => Ok(ActionLocation::Beside(path.into())),
            (Some(path), Some((repository, git_ref)), _) => {
                Ok(ActionLocation::remote(&format!("{repository}/{path}"), git_ref))
            }
            (None, _, Some((name, git_ref))) => Ok(ActionLocation::remote(name, git_ref)),
            _ => Err(self.file().error(
                Diagnostic::error(call.uses.span, format!("`{uses}` names no workflow")).hint(
                    "write `./.github/workflows/FILE` or `owner/repository/.github/workflows/FILE@ref`",
                ),
            )),
        }
    }

    /// Returns the job's steps. A job that calls a workflow has none.
    pub fn steps(&self) -> &[Step] {
        if let JobBody::Steps(body) = &self.job().body { &body.steps } else { &[] }
    }

    /// Returns this cell, the one that calls its workflow, and so on upward.
    pub fn with_callers(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |cell| Some(&cell.workflow.caller.as_ref()?.cell))
    }

    /// The nearest `cache-mode`: the job's, its workflow's, or a caller's.
    pub fn cache_mode(&self) -> Option<String> {
        self.with_callers()
            .find_map(|cell| cell.job().cache_mode.clone().or(cell.workflow.model().cache_mode.clone()))
    }

    pub fn file(&self) -> &Arc<SourceFile> {
        &self.workflow.file
    }

    /// Why this machine's operating system or processor rules the cell out.
    pub fn why_not_runnable(&self) -> Option<String> {
        why_not_runnable(&self.cell.runs_on, Arch::HOST)
    }

    /// The refs whose caches the cell may read, in order.
    pub fn cache_scopes(&self) -> Vec<String> {
        let trigger = &self.workflow.trigger;
        CachePolicy::new(&trigger.git_ref, &trigger.payload, &[], None).scopes
    }

    /// Whether `id` names this cell, or a cell that it stands in for. See [`PlannedCell::is_stand_in`].
    pub fn covers(&self, id: &str) -> bool {
        self.cell.id.as_str() == id || self.is_stand_in() && is_below(id, self.cell.id.as_str())
    }

    /// Returns the cell's deviations, together with those of the calls that lead to it.
    pub fn inherited(&self) -> Deviations {
        self.with_callers().flat_map(|cell| cell.deviations.iter().copied()).collect()
    }

    /// The workflow that the event starts.
    pub fn root(&self) -> &PlannedWorkflow {
        self.workflow.lineage().last().unwrap_or(&self.workflow)
    }

    /// Whether the cell stands in for cells that are not known yet: those of a matrix that comes from `needs`, or
    /// those of a workflow that it calls.
    pub fn is_stand_in(&self) -> bool {
        self.cell.origin == Origin::AwaitsNeeds || self.call().is_some()
    }

    pub fn job(&self) -> &Job {
        self.workflow.model().job(&self.cell.job).expect("a cell comes from a job of its workflow")
    }
}

/// Whether `id` is `start` followed by further parts.
pub fn is_below(id: &str, start: &str) -> bool {
    id.strip_prefix(start).is_some_and(|rest| rest.starts_with('/'))
}

/// Whether the selection includes the cell or job with this id, wholly or in part.
pub fn is_selected(selected: &[&PlannedCell], id: &str) -> bool {
    selected.iter().any(|cell| cell.covers(id) || is_below(cell.cell.id.as_str(), id))
}

/// Tells for each job whether it is wanted. If `with_needs` is set, the jobs that those need count too.
pub fn due_jobs(workflow: &PlannedWorkflow, is_wanted: impl Fn(&Job) -> bool, with_needs: bool) -> Vec<bool> {
    let jobs = &workflow.model().jobs;
    let mut due = vec![false; jobs.len()];
    let mut pending: Vec<&Job> = jobs.iter().filter(|job| is_wanted(job)).collect();
    while let Some(job) = pending.pop() {
        if !std::mem::replace(&mut due[workflow.position_of(&job.id.value)], true) && with_needs {
            pending.extend(job.needs.iter().map(|need| &jobs[workflow.position_of(&need.value)]));
        }
    }
    due
}

/// Adds the cell's `matrix` and `strategy` to its workflow's contexts.
pub fn with_matrix(context: &Context, cell: &Cell) -> Context<'static> {
    Context::new(context.values.clone())
        .with("matrix", cell.matrix.clone())
        .with("strategy", cell.strategy.clone())
}
