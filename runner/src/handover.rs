//! Joins a build whose other cells run on other machines.

use std::path::Path;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use repro_cache::{Choice, IfPresent, Lease, Place, Stamps};
use repro_model::{Digest, RunId};
use repro_workflow::{Object, Origin, Value};
use serde_json::Value as Json;

use crate::plan::PlannedWorkflow;
use crate::{Error, Plan, PlannedCell, Result};

/// How long the store keeps an artifact that it was only handed.
const KEPT: SignedDuration = SignedDuration::from_hours(24);

impl PlannedWorkflow {
    /// Its build's id and number, which are taken now if no cell has run yet.
    pub(crate) fn begin_build(&self, lease: &Lease, project: &str) -> Result<(RunId, u64)> {
        let _one_at_a_time = lease.store().lock("builds")?;
        match self.build.get() {
            Some(build) => Ok(build.clone()),
            None => {
                let new = (repro_cache::random_run_id(), lease.store().count_build(project)?);
                Ok(self.build.get_or_init(|| new).clone())
            }
        }
    }
}

impl PlannedCell {
    /// Makes a copy of the folder an artifact of the cell's build.
    pub fn receive_artifact(&self, lease: &Lease, project: &str, name: &str, folder: &Path) -> Result<()> {
        let (build, _) = self.workflow.begin_build(lease, project)?;
        let (owner, tree) = ((project, &build, &build), store_folder(lease, folder)?);
        lease.add_artifact_of(owner, name, tree, Timestamp::now() + KEPT, IfPresent::Merge)?;
        Ok(())
    }
}

fn store_folder(lease: &Lease, folder: &Path) -> Result<Digest> {
    let mut capture = lease.capture(Stamps::default(), &())?;
    capture.with_mtimes = false;
    let directory = fs_err::File::open(folder)?.into_parts().0.into();
    let place = Place { directory, name: ".".into(), shown: folder.into() };
    capture.add(&place, "".as_ref(), &|_, _| Choice { keep: true, descend: true })?;
    Ok(capture.finish()?.tree)
}

impl Plan {
    /// Works out the matrices that come from `needs`, for the jobs whose needed jobs are all among these.
    pub fn expand(&mut self, needs: &Json) {
        let needs = Value::from(needs.clone());
        let expanded = |cell: &PlannedCell| {
            let is_given = |job: &str| *needs.get(job) != Value::Null;
            let is_due = cell.cell.origin == Origin::AwaitsNeeds
                && cell.workflow.caller.is_none()
                && cell.job().needs.iter().all(|need| is_given(&need.value));
            let context = || self.context(&cell.workflow, &self.revision.sha).with("needs", needs.clone());
            // The build reports a fault, if the job is selected.
            let cells = is_due.then(|| cell.workflow.cells(cell.job(), &context()).ok()).flatten();
            cells.unwrap_or_else(|| vec![cell.clone()])
        };
        self.cells = self.cells.iter().flat_map(expanded).collect();
    }

    /// The cell of a job that has these matrix values.
    pub fn cell_with(&self, job: &str, matrix: &Json) -> Result<&PlannedCell> {
        let wanted = Value::from(matrix.clone());
        let is_its = |cell: &&PlannedCell| cell.workflow.caller.is_none() && cell.cell.job == job;
        let mut cells = self.cells.iter().filter(is_its);
        // A stand-in's matrix has a fault, which its build then shows.
        let found = cells.find(|cell| cell.is_stand_in() || is_same(&cell.cell.matrix, &wanted));
        found.ok_or_else(|| {
            Error::with_hint(
                format!("the workflow has no job `{job}` with the matrix values {matrix}"),
                "the driver is out of date: run `repro ci init`, and commit the result",
            )
        })
    }

    /// Gives the cells of a reusable workflow the ids that they have under the call, among those of `whole`,
    /// that passes these inputs. The lock pins their steps under those ids.
    pub fn take_callers_name(&mut self, whole: &Self) {
        let (Some(inputs), [own]) = (&self.event.call_inputs, &self.workflows[..]) else { return };
        let inputs = Value::from(Json::Object(inputs.clone()));
        let is_call = |called: &&Arc<PlannedWorkflow>| {
            let passes_them = |given: &Object| is_same(&given.clone().into(), &inputs);
            called.file.path == own.file.path
                && called.caller.as_ref().is_some_and(|caller| passes_them(&caller.inputs))
        };
        if let Some(called) = whole.cells.iter().map(|cell| &cell.workflow).find(is_call) {
            let (file, trigger, short_name) =
                (own.file.clone(), own.trigger.clone(), called.short_name.clone());
            let renamed =
                Arc::new(PlannedWorkflow { file, trigger, short_name, build: Arc::default(), caller: None });
            self.cells.clear();
            self.add_cells(&renamed);
            self.workflows = vec![renamed];
        }
    }
}

/// Whatever the order of keys, and however a number is written. No matrix is the same as an empty one.
fn is_same(left: &Value, right: &Value) -> bool {
    match (left, right) {
        (Value::Object(one), Value::Object(other)) => {
            one.iter().chain(other.iter()).all(|(name, _)| is_same(left.get(name), right.get(name)))
        }
        (Value::Array(one), Value::Array(other)) => {
            one.len() == other.len() && one.iter().zip(other.iter()).all(|(one, other)| is_same(one, other))
        }
        (Value::Null, Value::Object(object)) | (Value::Object(object), Value::Null) => object.is_empty(),
        _ => left.is_scalar() && right.is_scalar() && left.text() == right.text(),
    }
}
