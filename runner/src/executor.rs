//! Where the cells of a build run.

use repro_core::{CellResult, Error, Result};

use crate::planned::PlannedJob;

pub trait Executor: Sync {
    /// Takes one cell to its end. Several threads may call this at once.
    fn run(&self, job: PlannedJob) -> Attempt;
}

pub enum Attempt {
    /// The cell has a result, which may be a failure.
    Ran(Box<CellResult>),
    /// The cell needs another machine, or something that is not supported.
    Refused(Error),
    Broke(Error),
}

impl From<Result<CellResult>> for Attempt {
    fn from(ran: Result<CellResult>) -> Self {
        ran.map_or_else(Self::Broke, |result| Self::Ran(result.into()))
    }
}

/// Runs cells on this machine.
pub struct Local;

impl Executor for Local {
    fn run(&self, job: PlannedJob) -> Attempt {
        job.build().into()
    }
}
