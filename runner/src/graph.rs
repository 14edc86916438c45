//! Runs the selected cells one by one, each after the jobs that it needs.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use repro_cache::Store;
use repro_envs::{Pins, Sources};
use repro_model::{Outcome, RunRecord};
use repro_workflow::expr::{Context, Status};
use repro_workflow::{Cell, Diagnostic, Job, Object, Origin, Value, cells_of, nearest};

use crate::git::Source;
use crate::job::{self, Request, Shell};
use crate::plan::PlannedWorkflow;
use crate::{Error, Event, Interrupt, Plan, PlannedCell, Reporter, Result, Secrets};

pub struct Options {
    pub secrets: Secrets,
    pub sources: Sources,
    pub pins: Pins,
    /// Ignore the `if` of the selected jobs, and whether their workflow has the event.
    pub force: bool,
    pub no_needs: bool,
    /// Ids or names of steps to leave out.
    pub skip: Vec<String>,
    /// The selection is broad, so a cell that cannot run is skipped rather than an error.
    pub all: bool,
    pub network: NetworkOptions,
}

#[derive(Default)]
pub struct NetworkOptions {
    /// Steps share the host's network, and nothing is recorded.
    pub is_hosts: bool,
    pub allow_writes: bool,
    /// Names whose requests go to an `ADDRESS:PORT`.
    pub hosts: HashMap<String, String>,
}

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
}

impl CellResult {
    pub fn fails_the_run(&self) -> bool {
        self.result == Outcome::Cancelled || self.result == Outcome::Failure && !self.tolerated
    }
}

impl Runner<'_> {
    /// Runs `selected`. It is an error if nothing of it would run.
    pub fn build(&self, selected: &[&PlannedCell]) -> Result<Vec<CellResult>> {
        let selected = self.vet(selected)?;
        let lease = self.store.lease()?;
        let source = Source::new(self.plan, &lease)?;
        let mut walk = Walk::new(self, &source, &selected);
        for cell in &selected {
            walk.job(&cell.workflow, cell.job())?;
        }
        match walk.first_skip {
            Some(cause) if !walk.selected_ran && !walk.results.iter().any(CellResult::fails_the_run) => {
                Err(cause)
            }
            _ => Ok(walk.results),
        }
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
        let mut walk = Walk::new(self, &source, &[]);
        // Earlier steps may read what the needed jobs put out.
        let context =
            walk.context_of(&cell.workflow, cell.job(), before.is_some() && !self.options.no_needs)?.0;
        let request = Request::new(self, &source, cell.clone(), &context)?;
        request.check_runnable()?;
        job::shell(&request, before.map(|name| request.position_of(name)).transpose()?, session)
    }

    /// Pins the environments of those of `cells` that can run here, and returns their ids.
    pub fn lock(&self, cells: &[&PlannedCell]) -> Result<BTreeSet<String>> {
        let lease = self.store.lease()?;
        let source = Source::new(self.plan, &lease)?;
        self.warn_about_config();
        let mut pinned = BTreeSet::new();
        for cell in cells {
            let context = Walk::new(self, &source, &[]).context_of(&cell.workflow, cell.job(), false)?.0;
            let request = Request::new(self, &source, (*cell).clone(), &context)?;
            match request.check_runnable() {
                Ok(()) => {
                    job::pin(&request)?;
                    pinned.insert(cell.cell.id.to_string());
                }
                Err(cause) if self.options.all => {
                    self.report(Event::Note(&format!("skipping {}: {cause}", cell.cell.id)))
                }
                Err(cause) => return Err(cause),
            }
        }
        Ok(pinned)
    }

    fn warn_about_config(&self) {
        let file = &self.plan.config.file;
        file.diagnostics.iter().for_each(|doubt| self.report(Event::Diagnostic(file, doubt)));
    }

    /// Makes the checks that need nothing to have run, and says what is doubtful in the workflows.
    fn vet<'c>(&self, selected: &[&'c PlannedCell]) -> Result<Vec<&'c PlannedCell>> {
        let event = self.plan.event.name.as_deref().filter(|_| !self.options.force);
        let starts =
            |cell: &&PlannedCell| event.is_none_or(|event| cell.workflow.model().trigger(event).is_some());
        let (started, unstarted): (Vec<_>, Vec<_>) = selected.iter().copied().partition(starts);
        if let Some(cell) = unstarted.first().filter(|_| started.is_empty() || !self.options.all) {
            let events: Vec<&str> =
                cell.workflow.model().triggers.iter().map(|on| on.event.as_str()).collect();
            let message = format!("{} does not start on `{}`", cell.file().path, event.unwrap_or_default());
            return Err(Error::with_hint(
                message,
                format!("pass --force, or one of its events: {}", events.join(", ")),
            ));
        }
        self.warn_about_config();
        let mut workflows: Vec<_> = started.iter().map(|cell| &cell.workflow).collect();
        workflows.dedup_by_key(|workflow| Arc::as_ptr(workflow));
        for workflow in &workflows {
            workflow
                .file
                .diagnostics
                .iter()
                .for_each(|doubt| self.report(Event::Diagnostic(&workflow.file, doubt)));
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
                .filter(|cell| workflows.iter().any(|one| Arc::ptr_eq(one, &cell.workflow)));
            let names: Vec<String> =
                related.flat_map(|cell| job::step_names(self.plan, cell)).flatten().collect();
            if !names.contains(wanted) {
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

/// How a job ended, as those that need it see it.
#[derive(Clone)]
struct Ended {
    result: Outcome,
    /// The worst result of this job and all before it.
    upstream: Outcome,
    outputs: Object,
}

impl Default for Ended {
    fn default() -> Self {
        Self { result: Outcome::Success, upstream: Outcome::Success, outputs: Object::default() }
    }
}

impl Ended {
    fn context(&self) -> Object {
        Object::from_iter([
            ("result", Value::from(self.result.as_str())),
            ("outputs", self.outputs.clone().into()),
        ])
    }
}

fn worst(outcomes: impl Iterator<Item = Outcome>) -> Outcome {
    let order = [Outcome::Success, Outcome::Skipped, Outcome::Cancelled, Outcome::Failure];
    outcomes.max_by_key(|outcome| order.iter().position(|known| known == outcome)).unwrap_or(Outcome::Success)
}

struct Walk<'a> {
    runner: &'a Runner<'a>,
    source: &'a Source<'a>,
    selected: &'a [&'a PlannedCell],
    /// By workflow path and job id.
    ended: HashMap<(String, String), Ended>,
    results: Vec<CellResult>,
    selected_ran: bool,
    /// Why the first selected cell that did not run did not.
    first_skip: Option<Error>,
}

impl<'a> Walk<'a> {
    fn new(runner: &'a Runner, source: &'a Source, selected: &'a [&'a PlannedCell]) -> Self {
        let (ended, results) = Default::default();
        Self { runner, source, selected, ended, results, selected_ran: false, first_skip: None }
    }

    fn job(&mut self, workflow: &Arc<PlannedWorkflow>, job: &Job) -> Result<Ended> {
        let key = (workflow.file.path.clone(), job.id.value.clone());
        if let Some(ended) = self.ended.get(&key) {
            return Ok(ended.clone());
        }
        let of_job =
            |cell: &&&PlannedCell| Arc::ptr_eq(&cell.workflow, workflow) && cell.cell.job == job.id.value;
        let chosen: Vec<&Cell> = self.selected.iter().filter(of_job).map(|planned| &planned.cell).collect();
        let (context, upstream) = self.context_of(workflow, job, !self.runner.options.no_needs)?;
        let fault = |diagnostic| workflow.file.error(diagnostic);
        let forced = self.runner.options.force && !chosen.is_empty();
        let first = self.results.len();
        let mut ended = Ended { result: Outcome::Skipped, ..Ended::default() };
        if forced || job.condition.holds(&context).map_err(fault)? {
            let is_chosen =
                |cell: &Cell| chosen.iter().any(|one| one.id == cell.id || one.origin == Origin::AwaitsNeeds);
            for cell in cells_of(&workflow.short_name, job, &context).map_err(fault)? {
                if chosen.is_empty() || is_chosen(&cell) {
                    self.cell(
                        PlannedCell { cell, workflow: workflow.clone() },
                        &context,
                        !chosen.is_empty(),
                    )?;
                }
            }
            ended = summarise(&self.results[first..]);
        } else {
            let cause = why_skipped(job, upstream, workflow);
            if chosen.is_empty() {
                self.runner.report(Event::Note(&cause.message));
            }
            for cell in chosen {
                self.skip(cell.clone(), fault(cause.clone()), true);
            }
        }
        ended.upstream = worst([upstream, ended.result].into_iter());
        self.ended.insert(key, ended.clone());
        Ok(ended)
    }

    /// The job's contexts, and the worst result before it. Jobs that are not run count as successes.
    fn context_of(
        &mut self,
        workflow: &Arc<PlannedWorkflow>,
        job: &Job,
        run_needs: bool,
    ) -> Result<(Context<'static>, Outcome)> {
        let mut needs = Vec::new();
        for need in job.needs.iter().filter_map(|need| workflow.model().job(&need.value)) {
            let ended = if !run_needs { Ended::default() } else { self.job(workflow, need)? };
            needs.push((&need.id.value, ended));
        }
        let upstream = worst(needs.iter().map(|(_, ended)| ended.upstream));
        let needs: Object = needs.iter().map(|(id, ended)| (*id, ended.context())).collect();
        let mut context = self.runner.plan.context(workflow, &self.source.revision.sha).with("needs", needs);
        context.status = match upstream {
            Outcome::Success => Status::Success,
            Outcome::Skipped => Status::Skipped,
            Outcome::Cancelled => Status::Cancelled,
            Outcome::Failure => Status::Failure,
        };
        Ok((context, upstream))
    }

    fn cell(&mut self, cell: PlannedCell, context: &Context, is_selected: bool) -> Result<()> {
        if self.runner.interrupt.is_cancelled() {
            return Ok(());
        }
        let request = Request::new(self.runner, self.source, cell, context)?;
        match request.check_runnable() {
            Ok(()) => {
                self.selected_ran |= is_selected;
                self.results.push(job::run(&request)?);
                self.runner.report(Event::CellFinished(&self.results[self.results.len() - 1]));
            }
            Err(cause) if is_selected && !self.runner.options.all => return Err(cause),
            Err(cause) => self.skip(request.cell.cell, cause, is_selected),
        }
        Ok(())
    }

    fn skip(&mut self, cell: Cell, cause: Error, is_selected: bool) {
        let reason = Some(cause.to_string());
        let result = CellResult {
            cell,
            result: Outcome::Skipped,
            tolerated: false,
            record: None,
            reason,
            failed_step: None,
        };
        self.runner.report(Event::CellFinished(&result));
        self.results.push(result);
        if is_selected {
            self.first_skip.get_or_insert(cause);
        }
    }
}

/// The end of a job whose condition held. Cells that cannot run here do not count, unless none ran.
fn summarise(cells: &[CellResult]) -> Ended {
    let none_ran = cells.iter().all(|cell| cell.record.is_none()).then_some(Outcome::Skipped);
    let outputs = cells.iter().flat_map(|cell| &cell.record).flat_map(|record| &record.outputs);
    Ended {
        result: worst(
            cells.iter().filter(|cell| cell.fails_the_run()).map(|cell| cell.result).chain(none_ran),
        ),
        outputs: outputs
            .filter(|(_, value)| !value.is_empty())
            .map(|(name, value)| (name, value.as_str()))
            .collect(),
        ..Ended::default()
    }
}

fn why_skipped(job: &Job, upstream: Outcome, workflow: &PlannedWorkflow) -> Diagnostic {
    let (id, trigger) = (&job.id.value, &workflow.trigger);
    match job.needs.first().filter(|_| upstream != Outcome::Success) {
        Some(need) => {
            let message =
                format!("job `{id}` does not run, because a job before it ended as {}", upstream.as_str());
            Diagnostic::error(need.span, message).hint("pass --no-needs to run it alone")
        }
        None => {
            let message = format!("job `{id}` does not run on `{}` at {}", trigger.name, trigger.git_ref);
            Diagnostic::error(job.condition.span().unwrap_or(job.id.span), message)
                .label("this is false")
                .hint("pass --force, or change the event with --event, --ref or --payload")
        }
    }
}
