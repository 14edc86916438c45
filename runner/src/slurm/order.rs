//! The order that tells a Slurm job what to do, and how its node carries that out.

use std::path::{Path, PathBuf};

use fs_err as fs;
use repro_cache::{IfPresent, Lease, Tree};
use repro_core::{CellResult, Error, Result, Secrets};
use repro_git::Source;
use repro_model::{Deviations, Digest, RunId};
use repro_plan::{EventOptions, Plan, PlannedCell};
use repro_workflow::Value;
use repro_workflow::expr::Context;
use serde::{Deserialize, Serialize};

use super::messages::End;
use crate::executor::{Attempt, Executor, Local};
use crate::handover::receive_artifact;
use crate::planned::PlannedJob;
use crate::runner::Runner;

/// The format of all the files in a job's folder. It is checked, since the program may be replaced while its jobs wait.
pub(super) const FORMAT: u64 = 2;

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub(super) format: u64,
    /// The directory that the build was started in.
    pub directory: PathBuf,
    pub arguments: Vec<String>,
    pub event: EventOptions,
    pub secrets: Secrets,
    /// The text of the lock, including what the build has pinned so far.
    pub lock: String,
    pub(super) sha: String,
    /// The path of the workflow that the event starts.
    pub(super) workflow: String,
    /// The calls that lead to the cell, and then the cell.
    pub(super) lineage: Vec<Link>,
    pub(super) deviations: Deviations,
    pub(super) build: (RunId, u64),
    /// The locked layers that the submitter has, so that the job need not send them back.
    pub(super) held: Vec<Digest>,
    /// The build's artifacts so far, each with the folder that holds it.
    pub(super) artifacts: Vec<(String, PathBuf)>,
}

/// A cell or a call, with the contexts that the node needs to plan it again.
#[derive(Serialize, Deserialize)]
pub struct Link {
    pub job: String,
    pub cell: String,
    pub contexts: serde_json::Value,
}

impl Order {
    /// Reads the order from the job's folder, and deletes the file, since it holds secrets.
    pub fn take(folder: &Path) -> Result<Self> {
        let path = folder.join(super::ORDER);
        let text = fs::read(&path)?;
        fs::remove_file(&path)?;
        let fault = |cause| Error::Machine(format!("this node's repro cannot read its order: {cause}"));
        let document = serde_json::from_slice(&text).map_err(fault)?;
        repro_core::check_format("the job's order", &document, FORMAT)?;
        serde_json::from_value(document).map_err(fault)
    }

    /// Runs the cell on this machine.
    pub fn carry_out(&self, runner: &Runner, lease: &Lease, folder: &Path) -> Result<Attempt> {
        let plan = runner.plan;
        for (name, withheld) in repro_builtins::withheld::receive(lease, &folder.join(super::WITHHELD_IN))? {
            plan.withheld.add(&self.build.0, &name, &Tree::default(), withheld, IfPresent::Replace);
        }
        let source = Source::new(plan.revision.clone(), &plan.project.id, lease)?;
        let job = self.planned_job(runner, &source)?;
        Ok(match job.spec.check_runnable() {
            Ok(()) => Local.run(job),
            Err(cause) => Attempt::Refused(cause),
        })
    }

    fn planned_job<'a>(&self, runner: &'a Runner, source: &'a Source) -> Result<PlannedJob<'a>> {
        let changed = || {
            let hint =
                "leave its commit and its workflows as they are until the jobs have started, or pass --rev";
            Error::with_hint("the project has changed since the build began", hint)
        };
        let root = runner.plan.workflows.iter().find(|workflow| workflow.file.path == self.workflow);
        let mut workflow = root.filter(|_| source.revision.sha == self.sha).ok_or_else(changed)?.clone();
        // A fetch may have moved the base of a pull request.
        if self
            .lineage
            .first()
            .is_some_and(|link| link.contexts["github"]["sha"] != *workflow.trigger.tested.sha)
        {
            return Err(changed());
        }
        workflow.join_build(self.build.clone());
        for Link { job, cell: id, contexts } in &self.lineage {
            let Value::Object(contexts) = Value::from(contexts.clone()) else { break };
            let context = Context::new((*contexts).clone());
            let job = workflow.model().job(job).ok_or_else(changed)?;
            let cells = workflow.cells(job, &context).map_err(|fault| workflow.file.error(fault))?;
            let cell: PlannedCell =
                cells.into_iter().find(|cell| cell.cell.id.as_str() == id).ok_or_else(changed)?;
            let Some(call) = cell.call() else {
                for (name, folder) in &self.artifacts {
                    receive_artifact(source.lease, &runner.plan.project.id, &cell, name, folder)?;
                }
                let cell = PlannedCell { deviations: self.deviations.clone(), ..cell };
                return PlannedJob::new(*runner, source, cell, &context);
            };
            workflow = runner.planner().called(source.lease, &cell, call, &context)?;
        }
        Err(changed())
    }

    /// Writes the run's bundle into the job's folder, without the trees that the server or the submitter has.
    pub fn deliver(
        &self,
        plan: &Plan,
        lease: &Lease,
        folder: &Path,
        result: &CellResult,
        on_server: &[Digest],
    ) -> Result<End> {
        let record = result.record.as_ref().ok_or(Error::Interrupted)?;
        let is_known = |tree: &Digest| on_server.contains(tree) || self.held.contains(tree);
        let left_out: Vec<Digest> = record.trees.iter().copied().filter(is_known).collect();
        lease.write_bundle_without(record, &left_out, &folder.join(super::BUNDLE), &())?;
        plan.withheld.send(&record.build, record.artifacts.keys(), &folder.join(super::WITHHELD_OUT))?;
        let own = lease.artifacts(&record.build)?.into_iter().filter_map(|artifact| {
            let is_as_uploaded = *record.artifacts.get(&artifact.name)? == artifact.tree;
            let replaces = is_as_uploaded && self.artifacts.iter().any(|(name, _)| *name == artifact.name);
            Some((artifact.name, artifact.expires?, replaces))
        });
        Ok(End::Ran { failed_step: result.failed_step.clone(), left_out, artifacts: own.collect() })
    }
}
