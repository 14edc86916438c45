//! What a run tells its user.

use repro_envs::Progress;
use repro_model::{RunRecord, StepRecord};
use repro_workflow::Diagnostic;

use crate::{CellResult, SourceFile};

/// Secrets are masked in every event but [`Event::Mask`].
pub enum Event<'a> {
    Diagnostic(&'a SourceFile, &'a Diagnostic),
    Note(&'a str),
    Warning(&'a str),
    CellStarted(&'a RunRecord),
    Progress(Progress),
    /// The most recent task has ended.
    TaskEnded,
    StepStarted(&'a str),
    /// A step printed these bytes, which need not be whole lines.
    Output(&'a [u8]),
    /// A step opens a group of lines, whose title is also the next output. `None` closes the group.
    Group(Option<&'a str>),
    /// A step asks to hide this text. No other event holds a secret.
    Mask(&'a str),
    StepFinished(&'a StepRecord),
    CellFinished(&'a CellResult),
}

pub trait Reporter: Sync {
    fn report(&self, event: Event);

    /// Reports an event of the cell with this id, while other cells may be running.
    fn report_of(&self, _cell: &str, event: Event) {
        self.report(event);
    }
}
