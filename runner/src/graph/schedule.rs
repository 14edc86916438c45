//! Starts cells as there is room for them, and gathers their results.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::thread::Scope;

use repro_core::{CellResult, Error, Event, Interrupt, Reporter, Result, SourceFile};
use repro_git::Source;
use repro_model::Outcome;
use repro_plan::{PlannedCell, is_below, is_selected};
use repro_workflow::expr::Context;
use repro_workflow::{Diagnostic, Object};

use super::ended::Ended;
use crate::executor::{Attempt, Executor};
use crate::planned::PlannedJob;
use crate::runner::Runner;

/// A cell's thread gets as much stack as the main thread has.
pub const STACK_BYTES: usize = 8 << 20;

/// Identifies a cell that has been started.
pub type Ticket = usize;

pub struct Schedule<'s, 'a> {
    pub runner: &'a Runner<'a>,
    pub source: &'a Source<'a>,
    pub selected: &'a [&'a PlannedCell],
    executor: &'a dyn Executor,
    scope: &'s Scope<'s, 'a>,
    sender: mpsc::Sender<(Ticket, Attempt)>,
    receiver: mpsc::Receiver<(Ticket, Attempt)>,
    /// The cell of each ticket.
    started: Vec<PlannedCell>,
    /// The ends that their jobs have not taken yet.
    attempts: HashMap<Ticket, Attempt>,
    running: Vec<(Ticket, Interrupt)>,
    results: Vec<CellResult>,
    /// How many results there were at the last wait.
    seen: usize,
    /// The reason of the first selected cell that did not run.
    first_skip: Option<Error>,
    /// The cells and the called jobs that turned up beside the selected ones.
    pub unselected: Vec<String>,
}

/// Says which cell each event is of.
struct CellReporter<'a> {
    cell: &'a str,
    outer: &'a dyn Reporter,
}

impl Reporter for CellReporter<'_> {
    fn report(&self, event: Event) {
        self.outer.report_of(self.cell, event);
    }
}

fn attempt(
    runner: &Runner,
    executor: &dyn Executor,
    source: &Source,
    cell: &PlannedCell,
    contexts: Object,
    interrupt: &Interrupt,
) -> Attempt {
    let reporter = &CellReporter { cell: cell.cell.id.as_str(), outer: runner.reporter };
    let job = match PlannedJob::new(
        Runner { reporter, interrupt, ..*runner },
        source,
        cell.clone(),
        &Context::new(contexts),
    ) {
        Ok(job) => job,
        Err(fault) => return Attempt::Broke(fault),
    };
    match job.spec.check_runnable() {
        Ok(()) => executor.run(job),
        Err(cause) => Attempt::Refused(cause),
    }
}

impl<'s, 'a> Schedule<'s, 'a> {
    pub fn new(
        runner: &'a Runner,
        executor: &'a dyn Executor,
        source: &'a Source,
        selected: &'a [&'a PlannedCell],
        scope: &'s Scope<'s, 'a>,
    ) -> Self {
        let (sender, receiver) = mpsc::channel();
        Self {
            runner,
            source,
            selected,
            executor,
            scope,
            sender,
            receiver,
            started: Vec::new(),
            attempts: HashMap::new(),
            running: Vec::new(),
            results: Vec::new(),
            seen: 0,
            first_skip: None,
            unselected: Vec::new(),
        }
    }

    /// Returns when a job may be able to do more.
    pub fn wait(&mut self) {
        // An end that was taken since the last wait may have made room for a job that had its turn before that.
        if std::mem::replace(&mut self.seen, self.results.len()) < self.results.len() {
            return;
        }
        tracing::debug!(running = self.running.len(), "waiting for a cell to end");
        let (ticket, attempt) = self.receiver.recv().expect("the schedule has a sender");
        self.running.retain(|(other, _)| *other != ticket);
        self.attempts.insert(ticket, attempt);
    }

    pub fn cancel_running(&self) {
        for (_, interrupt) in &self.running {
            interrupt.cancel();
        }
    }

    /// It is an error if nothing of the selection has run, or if a presumed cell did not turn up.
    pub fn finish(self) -> Result<Vec<CellResult>> {
        let Self { mut results, selected, runner, first_skip, unselected, .. } = self;
        let counts = |result: &CellResult| {
            result.fails_the_run()
                || result.record.is_some() && is_selected(selected, result.cell.id.as_str())
        };
        if let Some(cause) = first_skip.filter(|_| !results.iter().any(counts)) {
            return Err(cause);
        }
        let is_missing = |wanted: &&PlannedCell| {
            selected.iter().any(|one| one.cell.id == wanted.cell.id)
                && !runner.interrupt.is_cancelled()
                && !results
                    .iter()
                    .any(|result| result.fails_the_run() || wanted.covers(result.cell.id.as_str()))
        };
        if let Some(missing) = runner.plan.presumed.iter().find(is_missing) {
            let listed: String = unselected.iter().map(|id| format!("\n  {id}")).collect();
            let others = if listed.is_empty() { listed } else { format!(". There were:{listed}") };
            return Err(Error::input(format!("the run led to no cell `{}`{others}", missing.cell.id)));
        }
        if runner.options.jobs > 1 {
            let index = |result: &CellResult| result.cell.strategy.get("job-index").number() as usize;
            results.sort_by_cached_key(|result| {
                (
                    runner.plan.cells.iter().position(|cell| cell.covers(result.cell.id.as_str())),
                    index(result),
                )
            });
        }
        Ok(results)
    }

    pub fn has_room(&self) -> bool {
        // A cell whose end is yet to be looked at may stop those that would start.
        self.running.len() < self.runner.options.jobs && self.attempts.is_empty()
    }

    pub fn start(&mut self, cell: &PlannedCell, contexts: Object, interrupt: &Interrupt) -> Ticket {
        let Self { runner, executor, source, .. } = *self;
        let ticket = self.started.len();
        self.started.push(cell.clone());
        if runner.options.jobs == 1 {
            self.attempts.insert(ticket, attempt(runner, executor, source, cell, contexts, interrupt));
            return ticket;
        }
        let cell = cell.clone();
        let own = interrupt.clone();
        let sender = self.sender.clone();
        let work = move || {
            // Without an answer, the schedule would wait for ever.
            let ended =
                catch_unwind(AssertUnwindSafe(|| attempt(runner, executor, source, &cell, contexts, &own)));
            let ended = ended.unwrap_or_else(|_| Attempt::Broke(Error::Machine("repro has a bug".into())));
            sender.send((ticket, ended)).ok();
        };
        match std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(self.scope, work) {
            Ok(_) => self.running.push((ticket, interrupt.clone())),
            Err(fault) => {
                self.attempts.insert(
                    ticket,
                    Attempt::Broke(Error::Machine(format!("cannot start a thread: {fault}"))),
                );
            }
        }
        ticket
    }

    /// Returns how the cell's last green run ended, if that is to stand for it. A cell that cannot run here has none, and
    /// is passed over as in any build.
    pub fn reuse(&self, cell: &PlannedCell) -> Result<Option<Ended>> {
        if !self.runner.options.reuse_needs
            || is_selected(self.selected, cell.cell.id.as_str())
            || self.runner.plan.why_left_out(cell).is_some()
        {
            return Ok(None);
        }
        let run = self.runner.reuse_last_green(self.source.lease, cell)?;
        let outputs = run.outputs.iter().map(|(name, value)| (name, value.as_str())).collect();
        Ok(Some(Ended { outputs, is_clean: false, ..Ended::new(Outcome::Success) }))
    }

    /// Returns how the cell ended, if it has.
    pub fn take(&mut self, ticket: Ticket) -> Result<Option<Ended>> {
        let Some(attempt) = self.attempts.remove(&ticket) else { return Ok(None) };
        let cell = self.started[ticket].clone();
        match attempt {
            Attempt::Ran(result) => {
                let outputs = result
                    .record
                    .iter()
                    .flat_map(|record| &record.outputs)
                    .map(|(name, value)| (name, value.as_str()));
                let mut ended =
                    Ended::new(if result.fails_the_run() { result.result } else { Outcome::Success });
                ended.outputs = outputs.collect();
                ended.is_clean = result.record.as_ref().is_none_or(|record| record.is_clean());
                self.add(*result);
                Ok(Some(ended))
            }
            Attempt::Refused(cause) if self.is_named(&cell) => Err(cause),
            Attempt::Refused(cause) => {
                let id = cell.cell.id.as_str();
                let text = cause.to_string();
                let mut ended = self.pass(&cell, Outcome::Skipped, Some(cause))?;
                ended.left_out.push(if text.starts_with(id) { text } else { format!("{id}: {text}") });
                Ok(Some(ended))
            }
            Attempt::Broke(fault) => self.pass(&cell, Outcome::Failure, Some(fault)).map(Some),
        }
    }

    /// Whether the user asked for this very cell.
    fn is_named(&self, cell: &PlannedCell) -> bool {
        !self.runner.options.all && self.selected.iter().any(|one| one.cell.id == cell.cell.id)
    }

    fn add(&mut self, result: CellResult) {
        self.runner.reporter.report_of(result.cell.id.as_str(), Event::CellFinished(&result));
        self.results.push(result);
    }

    /// Notes a cell that did not run. A fault ends the build, unless the build is of many cells.
    pub fn pass(&mut self, cell: &PlannedCell, result: Outcome, cause: Option<Error>) -> Result<Ended> {
        let usual = if self.runner.interrupt.is_cancelled() {
            "interrupted"
        } else {
            "another cell failed, and `fail-fast` is on"
        };
        let reason = Some(cause.as_ref().map_or(usual.into(), Error::to_string));
        let mut fault = None;
        match cause {
            Some(Error::Interrupted) => return self.pass(cell, Outcome::Cancelled, None),
            Some(cause)
                if result == Outcome::Failure && (!self.runner.options.all || self.selected.len() < 2) =>
            {
                return Err(cause);
            }
            Some(cause) if result == Outcome::Failure => fault = Some(cause),
            Some(cause) if is_selected(self.selected, cell.cell.id.as_str()) => {
                _ = self.first_skip.get_or_insert(cause)
            }
            _ => {}
        }
        self.add(CellResult { reason, fault, ..CellResult::new(&cell.cell, result) });
        Ok(Ended::new(result))
    }

    /// The same for the selected cells of a job.
    pub fn pass_job(
        &mut self,
        job: &str,
        result: Outcome,
        cause: Option<(&Arc<SourceFile>, Diagnostic)>,
    ) -> Result<()> {
        let is_its =
            |cell: &&&PlannedCell| cell.cell.id.as_str() == job || is_below(cell.cell.id.as_str(), job);
        let mut cells = self.selected.iter().filter(is_its).peekable();
        let error = || cause.clone().map(|(file, fault)| file.error(fault));
        match error() {
            Some(cause) if cells.peek().is_none() && result == Outcome::Failure => Err(cause),
            Some(cause) if cells.peek().is_none() => {
                self.runner.report(Event::Note(&cause.to_string()));
                self.first_skip = self.first_skip.take().or(is_selected(self.selected, job).then_some(cause));
                Ok(())
            }
            _ => cells.try_for_each(|cell| self.pass(cell, result, error()).map(drop)),
        }
    }
}
