//! Finds the one cell that a driver's job stands for, from what GitHub tells that job.

use std::sync::Arc;

use repro_core::{Error, Result};
use repro_workflow::{Object, Origin, Value};
use serde_json::Value as Json;

use super::Plan;
use crate::{PlannedCell, PlannedWorkflow};

impl Plan {
    /// Expands the matrices that come from `needs`, for each job whose needed jobs are all in this `needs` context.
    pub fn expand(&mut self, needs: &Json) {
        let needs = Value::from(needs.clone());
        let expanded = |cell: &PlannedCell| {
            let is_given = |job: &str| *needs.get(job) != Value::Null;
            let is_due = cell.cell.origin == Origin::AwaitsNeeds
                && cell.workflow.caller.is_none()
                && cell.job().needs.iter().all(|need| is_given(&need.value));
            let context = || self.context(&cell.workflow).with("needs", needs.clone());
            // A fault is dropped here, since the build reports it if the job is selected.
            let cells = is_due.then(|| cell.workflow.cells(cell.job(), &context()).ok()).flatten();
            cells.unwrap_or_else(|| vec![cell.clone()])
        };
        self.cells = self.cells.iter().flat_map(expanded).collect();
    }

    /// Finds the cell of a job that has these matrix values.
    pub fn cell_with(&self, job: &str, matrix: &Json) -> Result<&PlannedCell> {
        let wanted = Value::from(matrix.clone());
        let is_its = |cell: &&PlannedCell| cell.workflow.caller.is_none() && cell.cell.job == job;
        let mut cells = self.cells.iter().filter(is_its);
        // If a stand-in is left, its matrix could not be expanded, and building it will show why.
        let found = cells.find(|cell| cell.is_stand_in() || is_same(&cell.cell.matrix, &wanted));
        found.ok_or_else(|| {
            Error::with_hint(
                format!("the workflow has no job `{job}` with the matrix values {matrix}"),
                "the driver is out of date: run `repro ci init`, and commit the result",
            )
        })
    }

    /// Renames the cells of a reusable workflow to the ids that they have in `whole`, under the call that passes the
    /// same inputs. The lock pins their steps under those ids.
    pub fn adopt_caller_ids(&mut self, whole: &Self) {
        let Some(inputs) = &self.event.call_inputs else { return };
        let [own] = &self.workflows[..] else { return };
        let inputs = Value::from(Json::Object(inputs.clone()));
        let is_call = |called: &&Arc<PlannedWorkflow>| {
            let passes_them = |given: &Object| is_same(&given.clone().into(), &inputs);
            called.file.path == own.file.path
                && called.caller.as_ref().is_some_and(|caller| passes_them(&caller.inputs))
        };
        if let Some(called) = whole.cells.iter().map(|cell| &cell.workflow).find(is_call) {
            let renamed = Arc::new(PlannedWorkflow {
                file: own.file.clone(),
                short_name: called.short_name.clone(),
                trigger: own.trigger.clone(),
                build: Arc::default(),
                caller: None,
            });
            self.cells.clear();
            self.add_cells(&renamed);
            self.workflows = vec![renamed];
        }
    }
}

/// Compares values, ignoring the order of keys and how numbers are written. A missing matrix equals an empty one.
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
