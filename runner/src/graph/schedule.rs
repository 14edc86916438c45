//! Starts cells as there is room for them, and gathers their results.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::thread::Scope;

use repro_model::Outcome;
use repro_workflow::expr::Context;
use repro_workflow::{Diagnostic, Object};

use super::flow::{Ended, Flow, is_selected};
use crate::git::Source;
use crate::job::{self, Request};
use crate::plan::is_below;
use crate::{CellResult, Error, Event, Interrupt, PlannedCell, Reporter, Result, Runner, WorkflowFile};

/// As much as the main thread has.
const STACK_BYTES: usize = 8 << 20;

pub type Ticket = usize;

enum Attempt {
    Ran(Box<CellResult>),
    /// It cannot run here.
    Refused(Error),
    Broke(Error),
}

pub struct Schedule<'s, 'a> {
    pub runner: &'a Runner<'a>,
    pub source: &'a Source<'a>,
    pub selected: &'a [&'a PlannedCell],
    scope: &'s Scope<'s, 'a>,
    sender: mpsc::Sender<(Ticket, Attempt)>,
    /// By ticket.
    started: Vec<PlannedCell>,
    attempts: HashMap<Ticket, Attempt>,
    running: Vec<(Ticket, Interrupt)>,
    results: Vec<CellResult>,
    seen: usize,
    /// Why the first selected cell that did not run did not.
    first_skip: Option<Error>,
}

/// Says which cell each event is of.
struct OfCell<'a>(&'a str, &'a dyn Reporter);

impl Reporter for OfCell<'_> {
    fn report(&self, event: Event) {
        self.1.report_of(self.0, event);
    }
}

fn attempt(
    runner: &Runner,
    source: &Source,
    cell: &PlannedCell,
    contexts: Object,
    interrupt: &Interrupt,
) -> Attempt {
    let runner = Runner { reporter: &OfCell(cell.cell.id.as_str(), runner.reporter), interrupt, ..*runner };
    let request = match Request::new(&runner, source, cell.clone(), &Context::new(contexts)) {
        Ok(request) => request,
        Err(fault) => return Attempt::Broke(fault),
    };
    let ran = match &runner.options.cluster {
        Some(cluster) => request.check_runnable().and_then(|()| cluster.run(&request)),
        None => request.check_runnable().map(|()| job::run(&request)),
    };
    match ran {
        Ok(ran) => ran.map_or_else(Attempt::Broke, |result| Attempt::Ran(result.into())),
        Err(cause) => Attempt::Refused(cause),
    }
}

impl<'a> Schedule<'_, 'a> {
    pub fn run(
        runner: &'a Runner,
        source: &'a Source,
        selected: &'a [&'a PlannedCell],
        flows: &mut [Flow],
    ) -> Result<Vec<CellResult>> {
        std::thread::scope(|scope| {
            let ((sender, finished), (started, attempts, running, results, seen, first_skip)) =
                (mpsc::channel(), Default::default());
            let mut schedule = Schedule {
                runner,
                source,
                selected,
                scope,
                sender,
                started,
                attempts,
                running,
                results,
                seen,
                first_skip,
            };
            loop {
                match flows
                    .iter_mut()
                    .try_fold(true, |is_over, flow| Ok(flow.advance(&mut schedule)? && is_over))
                {
                    Ok(true) => return schedule.finish(),
                    Ok(false) if schedule.has_news() => continue,
                    Ok(false) => {}
                    Err(fault) => {
                        schedule.running.iter().for_each(|(_, interrupt)| interrupt.cancel());
                        return Err(fault);
                    }
                }
                let (ticket, attempt) = finished.recv().expect("the schedule has a sender");
                schedule.running.retain(|(other, _)| *other != ticket);
                schedule.attempts.insert(ticket, attempt);
            }
        })
    }

    fn finish(self) -> Result<Vec<CellResult>> {
        let Self { mut results, selected, runner, first_skip, .. } = self;
        let counts = |result: &CellResult| {
            result.fails_the_run()
                || result.record.is_some() && is_selected(selected, result.cell.id.as_str())
        };
        if let Some(cause) = first_skip.filter(|_| !results.iter().any(counts)) {
            return Err(cause);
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

    /// Whether an end was looked at since the last call. Jobs that were passed over before it may now have room.
    fn has_news(&mut self) -> bool {
        std::mem::replace(&mut self.seen, self.results.len()) < self.results.len()
    }

    pub fn start(&mut self, cell: &PlannedCell, contexts: Object, interrupt: &Interrupt) -> Ticket {
        let (ticket, runner, source) = (self.started.len(), self.runner, self.source);
        self.started.push(cell.clone());
        if runner.options.jobs == 1 {
            self.attempts.insert(ticket, attempt(runner, source, cell, contexts, interrupt));
            return ticket;
        }
        let (cell, own, sender) = (cell.clone(), interrupt.clone(), self.sender.clone());
        let work = move || {
            let ended = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                attempt(runner, source, &cell, contexts, &own)
            }));
            sender
                .send((
                    ticket,
                    ended.unwrap_or_else(|_| Attempt::Broke(Error::Machine("repro has a bug".into()))),
                ))
                .ok();
        };
        match std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(self.scope, work) {
            Ok(_) => self.running.push((ticket, interrupt.clone())),
            Err(fault) => _ = self.attempts.insert(ticket, Attempt::Broke(fault.into())),
        }
        ticket
    }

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
                let (id, text) = (cell.cell.id.as_str(), cause.to_string());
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

    /// Notes a cell that did not run. A fault ends the build, unless that is of many cells.
    pub fn pass(&mut self, cell: &PlannedCell, result: Outcome, cause: Option<Error>) -> Result<Ended> {
        let usual = if self.runner.interrupt.is_cancelled() {
            "interrupted"
        } else {
            "another cell failed, and `fail-fast` is on"
        };
        let (reason, mut fault) = (Some(cause.as_ref().map_or(usual.into(), Error::to_string)), None);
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
        self.add(CellResult {
            cell: cell.cell.clone(),
            result,
            tolerated: false,
            record: None,
            reason,
            failed_step: None,
            fault,
        });
        Ok(Ended::new(result))
    }

    /// The same for the selected cells of a job.
    pub fn pass_job(
        &mut self,
        job: &str,
        result: Outcome,
        cause: Option<(&Arc<WorkflowFile>, Diagnostic)>,
    ) -> Result<()> {
        let is_its =
            |cell: &&&PlannedCell| cell.cell.id.as_str() == job || is_below(cell.cell.id.as_str(), job);
        let (mut cells, error) = (self.selected.iter().filter(is_its).peekable(), || {
            cause.clone().map(|(file, fault)| file.error(fault))
        });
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
