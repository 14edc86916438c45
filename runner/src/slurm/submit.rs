//! Makes a Slurm job of a cell.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::PoisonError;

use fs_err as fs;
use fs_err::os::unix::fs::OpenOptionsExt;
use jiff::Timestamp;
use repro_builtins::Served;
use repro_cache::{Content, random_run_id};
use repro_core::{Error, Gpus, Result};
use repro_git::SharedEdits;
use repro_model::RunId;
use repro_plan::{EventOptions, PlannedCell, is_below};
use repro_workflow::Object;
use serde_json::json;

use super::follow::Submitted;
use super::order::{FORMAT, Link};
use super::{COMMAND, Cluster, ORDER, OUTPUT, Order, VARIABLES, queue};
use crate::planned::PlannedJob;

/// The time that a job gets beyond its `timeout-minutes`, to build its environment and to hand its run back.
const EXTRA_MINUTES: f64 = 30.0;

fn quoted(text: &str) -> Result<String> {
    shlex::try_quote(text)
        .map(String::from)
        .map_err(|_| Error::input("a NUL cannot be passed to a Slurm job"))
}

fn write_private(path: &Path, content: &[u8]) -> Result<()> {
    let mut file = fs::OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
    file.write_all(content)?;
    Ok(file.sync_data()?)
}

impl Cluster {
    pub(super) fn submit<'a>(&'a self, planned: &'a PlannedJob) -> Result<Submitted<'a>> {
        let folder = tempfile::Builder::new().prefix("cell-").tempdir_in(&self.folder)?.keep();
        let options = self.options(planned, &folder)?;
        let order = self.order(planned)?;
        let names = order.artifacts.iter().map(|(name, _)| name);
        planned.runner.plan.withheld.send(&order.build.0, names, &folder.join(super::WITHHELD_IN))?;
        write_private(&folder.join(ORDER), json!(order).to_string().as_bytes())?;
        let variables = self
            .settings
            .variables
            .iter()
            .map(|(name, value)| Ok(format!("export {name}={}\n", quoted(value)?)));
        write_private(&folder.join(VARIABLES), variables.collect::<Result<String>>()?.as_bytes())?;

        let script = self.script(&folder)?;
        // Jobs are submitted one at a time, to spare the controller.
        let mut submitted = self.submitted.lock().unwrap_or_else(PoisonError::into_inner);
        if planned.runner.interrupt.is_cancelled() {
            return Err(Error::Interrupted);
        }
        let is_needed = |(cell, _): &&(String, String)| needs(&planned.cell, cell);
        let needed: String = submitted.iter().filter(is_needed).map(|(_, job)| format!(":{job}")).collect();
        // It is `afterany`, because the cell's `if` has already decided whether a failure holds it back.
        let dependency = (!needed.is_empty()).then(|| format!("--dependency=afterany{needed}"));
        let options: Vec<String> =
            options.into_iter().chain(dependency).chain(self.settings.sbatch.clone()).collect();
        let answer = queue::call("sbatch", &options, &script)?;
        let id = answer
            .lines()
            .next_back()
            .and_then(|line| line.split(';').next())
            .filter(|id| id.parse::<u64>().is_ok());
        let id = id.ok_or_else(|| Error::Machine(format!("`sbatch` gave no job id, but: {answer}")))?;
        submitted.push((planned.cell.cell.id.to_string(), id.into()));
        Ok(Submitted::new(self, planned, id.into(), folder))
    }

    fn options(&self, planned: &PlannedJob, folder: &Path) -> Result<Vec<String>> {
        let timeout = planned
            .spec
            .body()?
            .timeout_minutes
            .as_ref()
            .map(|minutes| minutes.number(&planned.spec.context));
        let timeout =
            timeout.transpose().map_err(|fault| planned.spec.error(fault))?.filter(|minutes| *minutes > 0.0);
        let minutes =
            self.settings.minutes.or(timeout.map(|minutes| (minutes + EXTRA_MINUTES).ceil() as u32));
        let gpus = match &planned.runner.options.gpus {
            Some(Gpus::All) => Some(asked_gpus(planned).unwrap_or(1)),
            Some(Gpus::These(numbers)) => Some(numbers.len()),
            None if planned.spec.wants_gpus() => {
                let id = &planned.cell.cell.id;
                return Err(Error::NoGpus(format!("{id} asks for GPUs, which only --gpus all grants")));
            }
            Some(Gpus::None) | None => None,
        };
        let fixed =
            ["--parsable", "--export=NONE", "--no-requeue", "--nodes=1", "--chdir=/"].map(String::from);
        let own = [
            Some(format!("--job-name={}", planned.cell.cell.id)),
            Some(format!("--output={}", folder.join(OUTPUT).to_string_lossy().replace('%', "%%"))),
            self.settings.partition.as_ref().map(|name| format!("--partition={name}")),
            minutes.map(|minutes| format!("--time={minutes}")),
            gpus.map(|count| format!("--gres=gpu:{count}")),
        ];
        Ok(fixed.into_iter().chain(own.into_iter().flatten()).collect())
    }

    /// Returns the batch script. Slurm keeps a copy, so secrets go in a file that the script reads and deletes.
    /// Background work is turned off, since Slurm would kill it as the job ends.
    fn script(&self, folder: &Path) -> Result<String> {
        let path = |path: &Path| quoted(&path.to_string_lossy());
        let variables = path(&folder.join(VARIABLES))?;
        let program = path(&self.settings.program)?;
        let store = self.settings.node_store.split("%N").map(quoted).collect::<Result<Vec<_>>>()?;
        let store = store.join(r#""$SLURMD_NODENAME""#);
        let folder = path(folder)?;
        Ok(format!(
            "#!/bin/sh\nset -e\n. {variables}\nrm {variables}\nREPRO_HOME={store}\nexport REPRO_HOME REPRO_NO_BACKGROUND=1\nexec {program} {COMMAND} {folder}\n"
        ))
    }

    fn order(&self, planned: &PlannedJob) -> Result<Order> {
        let PlannedJob { runner, cell, .. } = planned;
        let link = |cell: &PlannedCell, contexts: &Object| {
            let of_job = contexts.iter().filter(|(name, _)| !["matrix", "strategy", "runner"].contains(name));
            let contexts = of_job.map(|(name, value)| (name, json!(value))).collect();
            Link { job: cell.cell.job.clone(), cell: cell.cell.id.to_string(), contexts }
        };
        let callers = cell.workflow.lineage().filter_map(|workflow| workflow.caller.as_ref());
        let mut lineage = vec![link(cell, &planned.spec.context.values)];
        lineage.extend(callers.map(|caller| link(&caller.cell, &caller.contexts)));
        lineage.reverse();
        let build = cell.workflow.begin_build(runner.store, &runner.plan.project.id, random_run_id)?;
        let lock = runner.options.pins.lock();
        let mut held = Vec::new();
        for layer in lock.layers.values().filter_map(|layer| layer.digest) {
            if planned.source.lease.hold(Content::Tree(layer.0))? {
                held.push(layer.0);
            }
        }
        Ok(Order {
            format: FORMAT,
            held,
            directory: std::env::current_dir()?,
            arguments: self.settings.arguments.clone(),
            event: EventOptions { edits: self.share_edits(planned)?, ..runner.plan.event.clone() },
            secrets: runner.options.secrets.clone(),
            lock: lock.render(),
            sha: planned.source.revision.sha.clone(),
            workflow: cell.root().file.path.clone(),
            lineage,
            deviations: cell.inherited(),
            artifacts: self.lay_out_artifacts(planned, &build.0)?,
            build,
        })
    }

    /// Copies the commit of the edits to where the node can read it.
    fn share_edits(&self, planned: &PlannedJob) -> Result<Option<SharedEdits>> {
        // No job may start on a copy that another thread is still making.
        let _alone = self.laid_out.lock().unwrap_or_else(PoisonError::into_inner);
        planned.source.revision.share_edits(&self.folder.path().join("git-objects"))
    }

    /// Copies the build's artifacts to where the node can read them, if any step may ask for one.
    fn lay_out_artifacts(&self, planned: &PlannedJob, build: &RunId) -> Result<Vec<(String, PathBuf)>> {
        let may_ask = |step: &repro_workflow::Step| match (&step.body, planned.spec.served(step)) {
            (_, Some(Served::Files(_))) => true,
            (repro_workflow::StepBody::Uses { action, .. }, _) => {
                action.value.to_string().contains("-artifact")
            }
            _ => false,
        };
        let lease = planned.source.lease;
        let mut folders = Vec::new();
        let artifacts =
            if planned.spec.body()?.steps.iter().any(may_ask) { lease.artifacts(build)? } else { Vec::new() };
        let mut laid_out = self.laid_out.lock().unwrap_or_else(PoisonError::into_inner);
        for artifact in artifacts {
            let folder = self.folder.path().join(format!("artifact-{}", artifact.tree.hex()));
            if !laid_out.contains(&artifact.tree) {
                fs::create_dir(&folder)?;
                lease.copy_tree(artifact.tree, &folder, Timestamp::now().into())?;
                laid_out.insert(artifact.tree);
            }
            folders.push((artifact.name, folder));
        }
        Ok(folders)
    }
}

/// Whether the cell with this id belongs to a job that `cell`, or one of its callers, needs.
fn needs(cell: &PlannedCell, id: &str) -> bool {
    cell.with_callers().any(|cell| {
        let needed = cell.job().needs.iter().filter_map(|need| cell.workflow.model().job(&need.value));
        needed.map(|job| cell.workflow.id_of(job)).any(|job| id == job || is_below(id, &job))
    })
}

/// Returns the count in the `--gpus` option of the job's container, if it has one.
fn asked_gpus(planned: &PlannedJob) -> Option<usize> {
    let options =
        planned.spec.body().ok()?.container.as_ref()?.get("options")?.text(&planned.spec.context).ok()?;
    options
        .split([' ', '=', '\n', '"', '\''])
        .filter(|word| !word.is_empty())
        .skip_while(|word| *word != "--gpus")
        .nth(1)?
        .parse()
        .ok()
}
