//! `repro lock`: pins the environments of cells.

mod cell;

use std::collections::BTreeSet;

use repro_builtins::ActionLocation;
use repro_core::{Error, Event, Result};
use repro_git::Source;
use repro_plan::PlannedCell;

use crate::planned::PlannedJob;
use crate::runner::Runner;

/// What came of pinning several cells.
#[derive(Default)]
pub struct Locked {
    pub pinned: BTreeSet<String>,
    /// The cells that could not be pinned, each with why.
    pub faults: Vec<(String, Error)>,
}

/// Whether other cells may be pinned in spite of this fault.
fn is_cells_own(fault: &Error) -> bool {
    use repro_envs::Error as Env;
    match fault {
        Error::Environment(Env::Download { cause, .. }) => !cause.is_transient(),
        Error::Environment(Env::NotLocked(_) | Env::Lock(_) | Env::InvalidMirror(_))
        | Error::Interrupted
        | Error::Io(_)
        | Error::Store(_)
        | Error::Sandbox(_) => false,
        _ => true,
    }
}

impl Runner<'_> {
    /// Pins the environments of those of `cells` that can run here. One that fails does not stop the others.
    pub fn lock(&self, cells: &[&PlannedCell]) -> Result<Locked> {
        let lease = self.store.lease()?;
        let source = Source::new(self.plan.revision.clone(), &self.plan.project.id, &lease)?;
        let mut locked = Locked::default();
        self.planner().warn_about_config();
        for cell in cells {
            let has_needs = cell.with_callers().any(|cell| !cell.job().needs.is_empty());
            match self.pin(&source, cell, &mut locked.pinned) {
                Err(cause @ (Error::Workflow(..) | Error::Machine(_))) if has_needs => {
                    let id = &cell.cell.id;
                    self.report(Event::Warning(&format!(
                        "only a build can pin {id}, with the outputs of the jobs that it needs: {cause}"
                    )));
                }
                Err(fault) if cells.len() > 1 && is_cells_own(&fault) => {
                    locked.faults.push((cell.cell.id.to_string(), fault))
                }
                ended => ended?,
            }
        }
        Ok(locked)
    }

    fn pin(&self, source: &Source, cell: &PlannedCell, pinned: &mut BTreeSet<String>) -> Result<()> {
        let context = self.context_without_needs(cell);
        if let Some(call) = cell.call()
            && let Ok(ActionLocation::Remote { .. }) = cell.called_place(call)
        {
            let called = self.planner().called(source.lease, cell, call, &context)?;
            pinned.insert(cell.cell.id.to_string());
            for job in &called.model().jobs {
                for inner in called
                    .cells(job, &self.plan.context(&called))
                    .map_err(|fault| called.file.error(fault))?
                {
                    self.pin(source, &inner, pinned)?;
                }
            }
            return Ok(());
        }
        let job = PlannedJob::new(*self, source, cell.clone(), &context)?;
        match job.spec.check_runnable() {
            Ok(()) => {
                cell::pin(job)?;
                pinned.insert(cell.cell.id.to_string());
            }
            Err(cause) if self.options.all => {
                self.report(Event::Note(&format!("skipping {}: {cause}", cell.cell.id)))
            }
            Err(cause) => return Err(cause),
        }
        Ok(())
    }
}
