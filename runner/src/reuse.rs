//! `--reuse-needs`: lets the last green run of a needed cell stand for running that cell.

use jiff::{SignedDuration, Timestamp};
use repro_builtins::left_out_of_artifact;
use repro_cache::{Content, IfPresent, Lease, RunQuery, random_run_id};
use repro_core::{Error, Event, Result, listed};
use repro_model::{Deviation, Outcome, RunRecord};
use repro_plan::PlannedCell;

use crate::runner::Runner;

/// How long the new build keeps the artifacts. The green run has them for as long as it is kept itself.
const KEPT: SignedDuration = SignedDuration::from_hours(24);

impl Runner<'_> {
    /// Finds the cell's last green run, clean or not, and gives its artifacts to the cell's build.
    pub(crate) fn reuse_last_green(&self, lease: &Lease, cell: &PlannedCell) -> Result<RunRecord> {
        let id = cell.cell.id.as_str();
        let project = &self.plan.project.id;
        let runs = self.store.runs(RunQuery { project: Some(project), id_prefix: "", limit: u32::MAX })?;
        let is_green =
            |run: &RunRecord| run.cell == id && run.result == Some(Outcome::Success) && run.is_own_build();
        let hint = "build once without --reuse-needs";
        let none = || Error::with_hint(format!("{id} has no green run on this machine to reuse"), hint);
        let run = runs.into_iter().find(is_green).ok_or_else(none)?;

        let (build, _) = cell.workflow.begin_build(self.store, project, random_run_id)?;
        let inputs = lease.inputs_to_read(&run)?;
        for (name, tree) in &run.artifacts {
            let lacking = left_out_of_artifact(&inputs, name);
            if !lacking.is_empty() {
                return Err(Error::with_hint(
                    format!(
                        "the artifact `{name}` of run {} lacks what held a secret: {}",
                        run.id,
                        listed(&lacking)
                    ),
                    format!("add `--cell {id}`, so that it runs too"),
                ));
            }
            lease.require(Content::Tree(*tree))?;
            let if_present =
                if has_replaced(lease, &run, name)? { IfPresent::Replace } else { IfPresent::Merge };
            lease.add_artifact_of(
                (project, &build, &run.id),
                name,
                *tree,
                Timestamp::now() + KEPT,
                if_present,
            )?;
        }

        let commit = match run.sha.get(..8) {
            Some(short) if run.sha != self.plan.revision.sha => format!(", of the other commit {short}"),
            _ => String::new(),
        };
        let causes = run.deviations.as_ref().and_then(Deviation::describe_all);
        let unclean = causes.map(|causes| format!(" (not clean: {causes})")).unwrap_or_default();
        self.report(Event::Note(&format!("run {} stands for {id}{commit}{unclean}", run.id)));
        Ok(run)
    }
}

/// Whether the run overwrote an artifact of that name in its own build, and did not add to it.
fn has_replaced(lease: &Lease, run: &RunRecord, name: &str) -> Result<bool> {
    let is_sole =
        lease.artifacts(&run.build)?.iter().any(|found| found.name == name && found.run == run.id.as_str());
    let uploaders = lease.store().uploaders(&run.project, name)?;
    Ok(is_sole && uploaders.iter().any(|other| other.build == run.build && other.id != run.id))
}
