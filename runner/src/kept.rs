//! `--keep` and `--fresh`: which cells work among kept files, and what a command can take out of those.

use repro_cache::Lease;
use repro_core::{Error, Result};
use repro_job::{KeptFiles, Refusal, SourceChange};
use repro_plan::Plan;

use crate::boundary;
use crate::planned::PlannedJob;
use crate::runner::Keep;

/// A cell's kept files after a shell has ended in them.
pub struct KeptShell<'a> {
    pub(crate) files: &'a KeptFiles,
    pub(crate) lease: &'a Lease<'a>,
    pub(crate) plan: &'a Plan,
}

impl KeptShell<'_> {
    /// Lists the project's files that the shell has changed.
    pub fn changes(&self) -> Result<Vec<SourceChange>> {
        self.files.changes(self.lease)
    }

    /// Makes the same change in the working tree.
    pub fn write_back(&self, change: &SourceChange) -> Result<Result<(), Refusal>> {
        let Plan { project, revision, .. } = self.plan;
        let is_committed = project.repository.is_some()
            && !revision.edits.changed.contains(&project.root.join(&change.path));
        // The command may only have renamed the file, and its new name is not copied.
        if change.is_deletion() && !is_committed {
            return Ok(Err(Refusal::Uncommitted));
        }
        self.files.write_back(self.lease, change, &project.root)
    }
}

impl PlannedJob<'_> {
    /// Drops or takes the cell's kept files, as the options say. It waits for any other command that is using them.
    pub(crate) fn open_kept(&mut self, lease: &Lease) -> Result<()> {
        let Keep { cells, is_on, is_fresh } = &self.runner.options.keep;
        let plan = self.runner.plan;
        let id = self.spec.id();
        let mut selected =
            plan.selectable().filter(|cell| cells.iter().any(|it| it == cell.cell.id.as_str()));
        if !(*is_on || *is_fresh) || !selected.any(|cell| cell.covers(id)) {
            return Ok(());
        }
        let host = self.runner.host();
        if *is_on && !host.secrets.names().is_empty() {
            return Err(Error::with_hint(
                "a run with secrets cannot keep its files, since a step may write a secret into them",
                "leave out the secrets, or --keep",
            ));
        }
        let files = KeptFiles::open(&host, lease, &plan.project.root, id, boundary::first_test(&self.spec))?;
        if *is_fresh {
            files.clear(lease)?;
        }
        self.kept = is_on.then_some(files);
        Ok(())
    }
}
