//! What a runner does with selected cells: builds, opens, pins or only plans them.

mod dry_run;
mod filters;
mod flow;
mod schedule;

use std::collections::{BTreeSet, HashMap};

use repro_cache::{Lease, Store};
use repro_envs::{Pins, Sources};
use repro_model::{Outcome, RunRecord};
use repro_workflow::{Cell, nearest};

pub use self::dry_run::{CellForecast, DryRun, StepForecast, Would};
use self::flow::Flow;
use self::schedule::Schedule;
use crate::git::Source;
use crate::job::{self, Request, Shell};
use crate::{Error, Event, Interrupt, Plan, PlannedCell, Reporter, Result, Secrets};

pub struct Options {
    pub secrets: Secrets,
    pub sources: Sources,
    pub pins: Pins,
    /// Ignore the `if` of the selected jobs, and whether their workflow has the event.
    pub force: bool,
    pub no_needs: bool,
    /// The results and outputs of needed jobs, which then do not run.
    pub needs: Option<serde_json::Value>,
    /// How many cells run at a time.
    pub jobs: usize,
    /// Where they run, if not on this machine.
    pub cluster: Option<crate::slurm::Cluster>,
    /// Go on with a matrix after a cell of it has failed.
    pub no_fail_fast: bool,
    /// Where `owner/repository@ref` is found.
    pub actions_server: String,
    /// Ids or names of steps to leave out.
    pub skip: Vec<String>,
    pub no_step_cache: bool,
    /// The selection is broad, so a cell that cannot run is skipped rather than an error.
    pub all: bool,
    pub network: NetworkOptions,
    pub gpus: Option<crate::gpus::Gpus>,
    /// The paths of the host that containers may mount.
    pub volumes: Vec<std::path::PathBuf>,
}

impl Options {
    pub fn read_needs(path: &std::path::Path) -> Result<serde_json::Value> {
        let fault = |cause: &dyn std::fmt::Display| Error::input(format!("{}: {cause}", path.display()));
        let needs: serde_json::Value = serde_json::from_str(&crate::project::read_text(path, 8 << 20)?)
            .map_err(|cause| fault(&cause))?;
        let is_sound = |job: &serde_json::Value| {
            job.is_object() && serde_json::from_value::<Option<Outcome>>(job["result"].clone()).is_ok()
        };
        let is_sound = needs.as_object().is_some_and(|jobs| jobs.values().all(is_sound));
        is_sound
            .then_some(needs)
            .ok_or_else(|| fault(&r#"expected {"JOB": {"result": "success", "outputs": {...}}}"#))
    }
}

#[derive(Default)]
pub struct NetworkOptions {
    /// Steps share the host's network, and nothing is recorded.
    pub is_hosts: bool,
    pub allow_writes: bool,
    /// Names whose requests go to an `ADDRESS:PORT`.
    pub hosts: HashMap<String, String>,
}

#[derive(Clone, Copy)]
pub struct Runner<'a> {
    pub plan: &'a Plan,
    pub store: &'a Store,
    pub options: &'a Options,
    pub reporter: &'a dyn Reporter,
    pub interrupt: &'a Interrupt,
}

pub struct CellResult {
    pub cell: Cell,
    pub result: Outcome,
    /// The job has `continue-on-error`, so its failure does not fail the run.
    pub tolerated: bool,
    /// A cell that did not start has no record, but a reason.
    pub record: Option<RunRecord>,
    pub reason: Option<String>,
    /// What a user can call the first step that failed: its id, its name, or its number.
    pub failed_step: Option<String>,
    /// What kept it from running, where that does not end the whole build.
    pub fault: Option<Error>,
}

impl CellResult {
    /// It failed with no result of its own, as when its node goes down.
    pub fn is_lost(&self) -> bool {
        self.result == Outcome::Failure && self.reason.is_some() && self.fault.is_none()
    }

    pub fn fails_the_run(&self) -> bool {
        self.result == Outcome::Cancelled || self.result == Outcome::Failure && !self.tolerated
    }
}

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
        Error::Environment(Env::Download { cause, .. }) => !cause.may_pass(),
        Error::Environment(Env::NotLocked(_) | Env::Lock(_) | Env::InvalidMirror(_))
        | Error::Interrupted
        | Error::Store(_)
        | Error::Sandbox(_) => false,
        _ => true,
    }
}

impl Runner<'_> {
    /// Runs `selected`, each after the jobs that it needs. It is an error if nothing of it would run.
    pub fn build(&self, selected: &[&PlannedCell]) -> Result<Vec<CellResult>> {
        let (selected, lease) = (self.vet(selected)?, self.store.lease()?);
        let source = Source::new(self.plan, &lease)?;
        let mut flows: Vec<Flow> = self
            .plan
            .workflows
            .iter()
            .map(|workflow| Flow::of_selected(workflow, self, &selected, self.interrupt))
            .collect();
        Schedule::run(self, &source, &selected, &mut flows)
    }

    /// Prepares a cell's sandbox, and hands it to `session`. With `before`, the earlier steps run first.
    pub fn shell<T>(
        &self,
        cell: &PlannedCell,
        before: Option<&str>,
        session: impl FnOnce(Shell) -> T,
    ) -> Result<T> {
        self.vet(&[cell])?;
        let lease = self.store.lease()?;
        let source = Source::new(self.plan, &lease)?;
        // Earlier steps may read what the needed jobs put out.
        let needs = if before.is_some() && !self.options.no_needs { &cell.job().needs[..] } else { &[] };
        let is_needed = |job: &repro_workflow::Job| {
            needs.iter().any(|need| need.value.eq_ignore_ascii_case(&job.id.value))
        };
        let mut flows = [Flow::new(&cell.workflow, self, is_needed, self.interrupt)];
        Schedule::run(self, &source, &[], &mut flows)?;
        let request = Request::new(
            self,
            &source,
            cell.clone(),
            &flows[0].context_of(cell.job(), self, &source.revision.sha),
        )?;
        request.check_runnable()?;
        job::shell(&request, before.map(|name| request.position_of(name)).transpose()?, session)
    }

    /// Adds the cell's environment to the OCI layout in `folder`, and returns the digest of its manifest.
    pub fn export(
        &self,
        cell: &PlannedCell,
        folder: &std::path::Path,
        tag: &str,
    ) -> Result<repro_model::Digest> {
        crate::containers::parse_name(&format!("image:{tag}"))
            .ok()
            .filter(|name| name.version() == tag)
            .ok_or_else(|| {
                Error::input(format!(
                    "`{tag}` is no tag: one has at most 128 letters, digits, `_`, `.` and `-`"
                ))
            })?;
        self.vet(&[cell])?;
        let lease = self.store.lease()?;
        let source = Source::new(self.plan, &lease)?;
        let context = Flow::new(&cell.workflow, self, |_| false, self.interrupt).context_of(
            cell.job(),
            self,
            &source.revision.sha,
        );
        let request = Request::new(self, &source, cell.clone(), &context)?;
        request.check_runnable().and_then(|()| job::export(&request, folder, tag))
    }

    /// Pins the environments of those of `cells` that can run here. One that fails does not stop the others.
    pub fn lock(&self, cells: &[&PlannedCell]) -> Result<Locked> {
        let lease = self.store.lease()?;
        let source = Source::new(self.plan, &lease)?;
        let mut locked = Locked::default();
        self.warn_about_config();
        for cell in cells {
            let callers =
                cell.workflow.lineage().filter_map(|workflow| Some(&workflow.caller.as_ref()?.cell));
            let has_needs = callers.chain([*cell]).any(|cell| !cell.job().needs.is_empty());
            match self.pin(&lease, &source, cell, &mut locked.pinned) {
                Err(cause @ (Error::Workflow(..) | Error::Machine(_))) if has_needs => {
                    self.report(Event::Warning(&format!(
                        "only a build can pin {}, with the outputs of the jobs that it needs: {cause}",
                        cell.cell.id
                    )))
                }
                Err(fault) if cells.len() > 1 && is_cells_own(&fault) => {
                    locked.faults.push((cell.cell.id.to_string(), fault));
                }
                ended => ended?,
            }
        }
        Ok(locked)
    }

    fn pin(
        &self,
        lease: &Lease,
        source: &Source,
        cell: &PlannedCell,
        pinned: &mut BTreeSet<String>,
    ) -> Result<()> {
        let context_of = |workflow, job| {
            Flow::new(workflow, self, |_| false, self.interrupt).context_of(job, self, &source.revision.sha)
        };
        let context = context_of(&cell.workflow, cell.job());
        if let Some(call) = cell
            .call()
            .filter(|call| matches!(cell.called_place(call), Ok(crate::actions::Place::Remote { .. })))
        {
            let called = self.called(lease, (cell, call), &context)?;
            pinned.insert(cell.cell.id.to_string());
            for job in &called.model().jobs {
                let cells = called.cells(job, &self.plan.context(&called, &source.revision.sha));
                cells
                    .map_err(|fault| called.file.error(fault))?
                    .iter()
                    .try_for_each(|cell| self.pin(lease, source, cell, pinned))?;
            }
            return Ok(());
        }
        let request = Request::new(self, source, cell.clone(), &context)?;
        match request.check_runnable() {
            Ok(()) => job::pin(&request).map(|()| _ = pinned.insert(cell.cell.id.to_string()))?,
            Err(cause) if self.options.all => {
                self.report(Event::Note(&format!("skipping {}: {cause}", cell.cell.id)))
            }
            Err(cause) => return Err(cause),
        }
        Ok(())
    }

    fn warn_about_config(&self) {
        let file = &self.plan.config.file;
        self.plan
            .config
            .unused_steps(self.plan)
            .for_each(|doubt| self.report(Event::Diagnostic(file, &doubt)));
    }

    /// Makes the checks that need nothing to have run, and says what is doubtful in the workflows.
    fn vet<'c>(&self, selected: &[&'c PlannedCell]) -> Result<Vec<&'c PlannedCell>> {
        let event = self.plan.event.name.as_deref().filter(|_| !self.options.force);
        let starts =
            |cell: &&PlannedCell| event.is_none_or(|event| cell.root().model().trigger(event).is_some());
        let (mut started, unstarted): (Vec<_>, Vec<_>) = selected.iter().copied().partition(starts);
        if let Some(cell) = unstarted.first().filter(|_| started.is_empty() || !self.options.all) {
            let events: Vec<&str> = cell.root().model().triggers.iter().map(|on| on.event.as_str()).collect();
            let message =
                format!("{} does not start on `{}`", cell.root().file.path, event.unwrap_or_default());
            return Err(Error::with_hint(
                message,
                format!("pass --force, or one of its events: {}", events.join(", ")),
            ));
        }
        self.warn_about_config();
        let lacks_input = |cell: &&PlannedCell| cell.root().trigger.input_fault.is_some();
        if self.options.all && self.plan.event.inputs.is_empty() && !started.iter().all(lacks_input) {
            let paths: std::collections::BTreeSet<_> =
                started.extract_if(.., |cell| lacks_input(cell)).map(|cell| &cell.root().file.path).collect();
            for path in paths {
                self.report(Event::Warning(&format!("{path} is skipped, because it needs an --input")));
            }
        }
        let mut workflows: Vec<_> = started.iter().map(|cell| cell.root()).collect();
        workflows.dedup_by_key(|workflow| std::ptr::from_ref(*workflow));
        for workflow in &workflows {
            if let Some(refusal) = &workflow.trigger.refusal {
                return Err(refusal.error());
            }
            workflow
                .file
                .diagnostics
                .iter()
                .for_each(|doubt| self.report(Event::Diagnostic(&workflow.file, doubt)));
            let filtered = filters::why_not_started(self.plan, workflow).filter(|_| !self.options.force);
            filtered.inspect(|doubt| self.report(Event::Diagnostic(&workflow.file, doubt)));
            if let Some(fault) = &workflow.trigger.input_fault {
                return Err(workflow.file.error(fault.clone()));
            }
        }
        // An input or a step need only exist somewhere in the selection.
        let checks = workflows.iter().map(|workflow| workflow.trigger.check_names(&self.plan.event));
        checks.reduce(Result::or).transpose()?;
        for wanted in &self.options.skip {
            let related = self
                .plan
                .cells
                .iter()
                .filter(|cell| workflows.iter().any(|one| std::ptr::eq(*one, cell.root())));
            let names: Vec<String> =
                related.flat_map(|cell| job::step_names(self.plan, cell)).flatten().collect();
            // What a call leads to may be known only when it is run.
            if !names.contains(wanted) && !started.iter().any(|cell| cell.call().is_some()) {
                return Err(no_such_step(wanted, &names));
            }
        }
        Ok(started)
    }

    pub(crate) fn report(&self, event: Event) {
        self.reporter.report(event);
    }
}

pub(crate) fn no_such_step(wanted: &str, names: &[String]) -> Error {
    let hint =
        nearest(wanted, names.iter().map(String::as_str)).map(|name| format!("did you mean `{name}`?"));
    Error::Input { message: format!("no step has the id or name `{wanted}`"), hint }
}
