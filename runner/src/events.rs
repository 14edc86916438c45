//! What a run tells its user, and how the user stops it.

use std::sync::atomic::{AtomicBool, Ordering};

use repro_envs::Progress;
use repro_model::{RunRecord, StepRecord};
use repro_workflow::Diagnostic;

use crate::{CellResult, WorkflowFile};

/// Secrets are masked in all of these.
pub enum Event<'a> {
    Diagnostic(&'a WorkflowFile, &'a Diagnostic),
    Note(&'a str),
    Warning(&'a str),
    CellStarted(&'a RunRecord),
    Progress(Progress),
    /// The root filesystem is there, and the steps begin.
    EnvironmentReady,
    StepStarted(&'a str),
    /// Any bytes, not only whole lines.
    Output(&'a [u8]),
    StepFinished(&'a StepRecord),
    CellFinished(&'a CellResult),
}

pub trait Reporter: Sync {
    fn report(&self, event: Event);
}

/// A request to stop, which another thread may make at any time.
#[derive(Debug, Default)]
pub struct Interrupt {
    cancelled: AtomicBool,
    aborted: AtomicBool,
}

impl Interrupt {
    pub const fn new() -> Self {
        Self { cancelled: AtomicBool::new(false), aborted: AtomicBool::new(false) }
    }

    /// Cancels as GitHub does: `always()` steps and post steps still run.
    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }

    /// Ends everything at once.
    pub fn abort(&self) {
        self.cancel();
        self.aborted.store(true, Ordering::Relaxed);
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Relaxed)
    }

    pub fn is_aborted(&self) -> bool {
        self.aborted.load(Ordering::Relaxed)
    }
}
