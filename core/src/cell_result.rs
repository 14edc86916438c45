//! How one cell of a build ended.

use repro_model::{Outcome, RunRecord};
use repro_workflow::Cell;

use crate::Error;

pub struct CellResult {
    pub cell: Cell,
    pub result: Outcome,
    /// The job has `continue-on-error`, so its failure does not fail the run.
    pub tolerated: bool,
    /// The run's record. A cell that did not start has none, and `reason` says why.
    pub record: Option<RunRecord>,
    pub reason: Option<String>,
    /// The id, the name or the number by which a user can refer to the first step that failed.
    pub failed_step: Option<String>,
    /// The error that kept the cell from running, if it does not end the whole build.
    pub fault: Option<Error>,
}

impl CellResult {
    /// Returns a result that has no record, reason or error yet.
    pub fn new(cell: &Cell, result: Outcome) -> Self {
        Self {
            cell: cell.clone(),
            result,
            tolerated: false,
            record: None,
            reason: None,
            failed_step: None,
            fault: None,
        }
    }

    /// Whether the cell failed with no result of its own, as when its node goes down.
    pub fn is_lost(&self) -> bool {
        self.result == Outcome::Failure && self.reason.is_some() && self.fault.is_none()
    }

    pub fn fails_the_run(&self) -> bool {
        self.result == Outcome::Cancelled || self.result == Outcome::Failure && !self.tolerated
    }
}
