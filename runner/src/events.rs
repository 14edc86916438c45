//! What a run tells its user, and how the user stops it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use repro_envs::Progress;
use repro_model::{RunRecord, StepRecord};
use repro_workflow::Diagnostic;

use crate::{CellResult, WorkflowFile};

/// Secrets are masked in all of these but one.
pub enum Event<'a> {
    Diagnostic(&'a WorkflowFile, &'a Diagnostic),
    Note(&'a str),
    Warning(&'a str),
    CellStarted(&'a RunRecord),
    Progress(Progress),
    /// The latest task is over.
    TaskEnded,
    StepStarted(&'a str),
    /// Any bytes, not only whole lines.
    Output(&'a [u8]),
    /// A step opens a group of lines, and the next output is its title. Or it closes the group.
    Group(Option<&'a str>),
    /// A step asks that this be hidden. It is the one event that holds a secret.
    Mask(&'a str),
    StepFinished(&'a StepRecord),
    CellFinished(&'a CellResult),
}

pub trait Reporter: Sync {
    fn report(&self, event: Event);

    /// An event of the cell with this id, while others may be running.
    fn report_of(&self, _cell: &str, event: Event) {
        self.report(event);
    }
}

/// A request to stop, which another thread may make at any time. Clones are the same request.
#[derive(Debug, Default, Clone)]
pub struct Interrupt {
    level: Arc<AtomicU8>,
    /// It stops with this one.
    parent: Option<Arc<Self>>,
}

const CANCELLED: u8 = 1;
const ABORTED: u8 = 2;

impl Interrupt {
    pub(crate) fn child(&self) -> Self {
        Self { level: Arc::default(), parent: Some(self.clone().into()) }
    }

    fn level(&self) -> u8 {
        self.level.load(Ordering::Relaxed).max(self.parent.as_ref().map_or(0, |parent| parent.level()))
    }

    /// Cancels as GitHub does: `always()` steps and post steps still run.
    pub fn cancel(&self) {
        self.level.fetch_max(CANCELLED, Ordering::Relaxed);
    }

    /// Ends everything at once.
    pub fn abort(&self) {
        self.level.store(ABORTED, Ordering::Relaxed);
    }

    pub fn is_cancelled(&self) -> bool {
        self.level() >= CANCELLED
    }

    pub fn is_aborted(&self) -> bool {
        self.level() == ABORTED
    }
}
