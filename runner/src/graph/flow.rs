//! One run of a workflow: which of its jobs wait, go on and have ended.

use std::sync::Arc;

use repro_core::{Event, Interrupt, Result};
use repro_model::{Deviation, Deviations, Outcome};
use repro_plan::{PlannedCell, PlannedWorkflow, due_jobs, is_selected};
use repro_workflow::expr::{Context, Status};
use repro_workflow::{Diagnostic, Job, Object, Value};

use super::ended::{Ended, worst};
use super::schedule::{Schedule, Ticket};
use crate::runner::Runner;

pub struct Flow {
    workflow: Arc<PlannedWorkflow>,
    /// The state of each job, in the workflow's order.
    jobs: Vec<State>,
    interrupt: Interrupt,
}

enum State {
    /// Nothing asks for the job. To a job that needs it, it counts as a success.
    Unwanted,
    Waiting,
    Running(RunningJob),
    Ended(Ended),
}

struct RunningJob {
    contexts: Object,
    upstream: Outcome,
    units: Vec<Unit>,
    fails_fast: bool,
    at_once: usize,
    /// Stops this job's cells alone.
    interrupt: Interrupt,
}

/// One cell of a running job.
enum Unit {
    Ready(Box<PlannedCell>),
    Running(Ticket),
    Call(Flow),
    Ended(Ended),
}

/// Whether GitHub started the job, after it had run those before it and judged its `if`.
fn is_driven(runner: &Runner) -> bool {
    runner.plan.event.real.is_some() && runner.options.needs.is_some()
}

impl Flow {
    pub fn new(
        workflow: &Arc<PlannedWorkflow>,
        runner: &Runner,
        is_wanted: impl Fn(&Job) -> bool,
        interrupt: &Interrupt,
    ) -> Self {
        let due = due_jobs(workflow, is_wanted, !runner.options.no_needs);
        let jobs =
            due.into_iter().map(|is_due| if is_due { State::Waiting } else { State::Unwanted }).collect();
        Self { workflow: workflow.clone(), jobs, interrupt: interrupt.clone() }
    }

    pub fn of_selected(
        workflow: &Arc<PlannedWorkflow>,
        runner: &Runner,
        selected: &[&PlannedCell],
        interrupt: &Interrupt,
    ) -> Self {
        Self::new(workflow, runner, |job| is_selected(selected, &workflow.id_of(job)), interrupt)
    }

    fn ended(&self, job: &str, runner: &Runner) -> Option<Ended> {
        match &self.jobs[self.workflow.position_of(job)] {
            State::Ended(ended) => Some(ended.clone()),
            State::Unwanted => {
                let given = runner
                    .options
                    .needs
                    .clone()
                    .filter(|_| self.workflow.caller.is_none())
                    .map(Value::from)
                    .unwrap_or_default();
                let mut ended = Ended::new(
                    serde_json::from_value(given.get(job).get("result").text().into())
                        .unwrap_or(Outcome::Success),
                );
                if let Value::Object(outputs) = given.get(job).get("outputs") {
                    ended.outputs = Object::clone(outputs);
                }
                // Only in a real run do the given results come from jobs that ran on this commit.
                ended.is_clean = is_driven(runner) && given.get(job).get("clean").text() != "false";
                Some(ended)
            }
            State::Waiting | State::Running(_) => None,
        }
    }

    fn needs<'j>(&self, job: &'j Job, runner: &Runner) -> impl Iterator<Item = (&'j String, Ended)> {
        job.needs.iter().filter_map(|need| Some((&need.value, self.ended(&need.value, runner)?)))
    }

    fn upstream(&self, job: &Job, runner: &Runner) -> Outcome {
        worst(self.needs(job, runner).map(|(_, ended)| ended.upstream)).unwrap_or(Outcome::Success)
    }

    pub fn context_of(&self, job: &Job, runner: &Runner) -> Context<'static> {
        let needs: Object = self.needs(job, runner).map(|(id, ended)| (id, ended.context())).collect();
        let status = match self.upstream(job, runner) {
            Outcome::Success => Status::Success,
            // `cancelled()` is of the whole run, and after that no job begins.
            Outcome::Skipped | Outcome::Cancelled => Status::Skipped,
            Outcome::Failure => Status::Failure,
        };
        Context { status, ..runner.plan.context(&self.workflow).with("needs", needs) }
    }

    /// Does all that can be done now, and says whether every job has ended.
    pub fn advance(&mut self, schedule: &mut Schedule) -> Result<bool> {
        let workflow = self.workflow.clone();
        let mut next = 0;
        while let Some(job) = workflow.model().jobs.get(next) {
            let is_ready = || self.needs(job, schedule.runner).count() == job.needs.len();
            if matches!(self.jobs[next], State::Waiting) && is_ready() {
                self.jobs[next] = self.begin(job, schedule)?;
            } else if let State::Running(running) = &mut self.jobs[next]
                && let Some(ended) = running.advance(schedule)?
            {
                self.jobs[next] = State::Ended(ended);
            } else {
                next += 1;
                continue;
            }
            // An earlier job may have waited for this one.
            next = if matches!(self.jobs[next], State::Ended(_)) { 0 } else { next };
        }
        Ok(self.jobs.iter().all(|state| matches!(state, State::Unwanted | State::Ended(_))))
    }

    fn begin(&self, job: &Job, schedule: &mut Schedule) -> Result<State> {
        let runner = schedule.runner;
        let file = &self.workflow.file;
        let id = self.workflow.id_of(job);
        let context = self.context_of(job, runner);
        let upstream = self.upstream(job, runner);
        let is_chosen = is_selected(schedule.selected, &id);
        let has_clean_needs = self.needs(job, runner).all(|(_, ended)| ended.is_clean);
        let end = |result| {
            State::Ended(Ended {
                upstream: worst([upstream, result].into_iter()).unwrap_or(result),
                is_clean: has_clean_needs,
                ..Ended::new(result)
            })
        };
        let left_out: Vec<String> = self.needs(job, runner).flat_map(|(_, ended)| ended.left_out).collect();
        let cells = match job
            .condition
            .holds(&context)
            .map(|holds| holds || is_chosen && runner.options.force)
        {
            _ if self.interrupt.is_cancelled() => {
                return schedule.pass_job(&id, Outcome::Cancelled, None).map(|()| end(Outcome::Cancelled));
            }
            Ok(false) => {
                let cause = (file, why_skipped(job, upstream, &left_out, &self.workflow));
                return schedule.pass_job(&id, Outcome::Skipped, Some(cause)).map(|()| end(Outcome::Skipped));
            }
            holds => holds.and_then(|_| self.workflow.cells(job, &context)),
        };
        let mut cells = match cells {
            Ok(cells) => cells,
            Err(fault) => {
                return schedule
                    .pass_job(&id, Outcome::Failure, Some((file, fault)))
                    .map(|()| end(Outcome::Failure));
            }
        };
        if !left_out.is_empty() {
            let list: String = left_out.iter().map(|cell| format!("\n  {cell}")).collect();
            runner.report(Event::Warning(&format!(
                "job `{}` runs without these cells that it needs:{list}",
                job.id.value
            )));
        }
        let unselected =
            cells.extract_if(.., |cell| is_chosen && !is_selected(schedule.selected, cell.cell.id.as_str()));
        let unselected: Vec<String> = unselected.map(|cell| cell.cell.id.to_string()).collect();
        schedule.unselected.extend(unselected);
        let is_forced = !is_driven(runner) && job.condition.holds(&context) == Ok(false);
        let deviations =
            [(!has_clean_needs).then_some(Deviation::Needs), is_forced.then_some(Deviation::Forced)];
        let deviations: Deviations = deviations.into_iter().flatten().collect();
        cells.iter_mut().for_each(|cell| cell.deviations.clone_from(&deviations));
        let strategy = cells.first().map(|first| first.cell.strategy.clone()).unwrap_or_default();
        Ok(State::Running(RunningJob {
            contexts: context.values,
            upstream,
            units: cells.into_iter().map(|cell| Unit::Ready(cell.into())).collect(),
            fails_fast: strategy.get("fail-fast").text() != "false" && !runner.options.no_fail_fast,
            at_once: (strategy.get("max-parallel").number() as usize).max(1),
            interrupt: self.interrupt.child(),
        }))
    }

    /// A called workflow's end, as its caller sees it.
    fn conclude(&self, schedule: &Schedule) -> Result<Ended> {
        let runner = schedule.runner;
        let model = self.workflow.model();
        let ran = self
            .jobs
            .iter()
            .filter_map(|state| if let State::Ended(ended) = state { Some(ended) } else { None });
        let jobs = model
            .jobs
            .iter()
            .filter_map(|job| Some((&job.id.value, self.ended(&job.id.value, runner)?.context())));
        let context = runner.plan.context(&self.workflow).with("jobs", jobs.collect::<Object>());
        let declared = model.trigger("workflow_call").into_iter().flat_map(|trigger| &trigger.outputs);
        let outputs =
            declared.map(|(name, value)| Ok((name, value.text(&context)?))).collect::<Result<Object, _>>();
        Ok(Ended { outputs: outputs.map_err(|fault| self.workflow.file.error(fault))?, ..Ended::of_all(ran) })
    }
}

impl RunningJob {
    /// Returns the job's end, once it has come.
    fn advance(&mut self, schedule: &mut Schedule) -> Result<Option<Ended>> {
        // What has ended counts before anything starts.
        for may_start in [false, true] {
            for index in 0..self.units.len() {
                while let Some(unit) = self.next_state(index, may_start, schedule)? {
                    if self.fails_fast
                        && matches!(&unit, Unit::Ended(ended) if ended.result == Outcome::Failure)
                    {
                        self.interrupt.cancel();
                    }
                    self.units[index] = unit;
                }
            }
        }
        let ended =
            self.units.iter().map(|unit| if let Unit::Ended(ended) = unit { Some(ended) } else { None });
        let whole = ended.collect::<Option<Vec<_>>>().map(|all| Ended::of_all(all.into_iter()));
        Ok(whole.map(|whole| Ended {
            upstream: worst([self.upstream, whole.result].into_iter()).unwrap_or(whole.result),
            ..whole
        }))
    }

    fn next_state(&mut self, index: usize, may_start: bool, schedule: &mut Schedule) -> Result<Option<Unit>> {
        let busy = self.units.iter().filter(|unit| matches!(unit, Unit::Running(_) | Unit::Call(_))).count();
        Ok(match &mut self.units[index] {
            Unit::Ready(cell) if self.interrupt.is_cancelled() => {
                Some(Unit::Ended(schedule.pass(cell, Outcome::Cancelled, None)?))
            }
            Unit::Ready(cell) if may_start && busy < self.at_once && schedule.has_room() => {
                let runner = schedule.runner;
                let context = Context::new(self.contexts.clone());
                Some(
                    match cell
                        .call()
                        .map(|call| runner.planner().called(schedule.source.lease, cell, call, &context))
                    {
                        None => match schedule.reuse(cell)? {
                            Some(ended) => Unit::Ended(ended),
                            None => Unit::Running(schedule.start(cell, context.values, &self.interrupt)),
                        },
                        Some(Ok(called)) if is_selected(schedule.selected, cell.cell.id.as_str()) => {
                            let jobs = called.model().jobs.iter().map(|job| called.id_of(job));
                            let selected = schedule.selected;
                            schedule.unselected.extend(jobs.filter(|id| !is_selected(selected, id)));
                            Unit::Call(Flow::of_selected(&called, runner, schedule.selected, &self.interrupt))
                        }
                        Some(Ok(called)) => Unit::Call(Flow::new(&called, runner, |_| true, &self.interrupt)),
                        Some(Err(fault)) => {
                            Unit::Ended(schedule.pass(cell, Outcome::Failure, Some(fault))?)
                        }
                    },
                )
            }
            Unit::Running(ticket) => schedule.take(*ticket)?.map(Unit::Ended),
            Unit::Call(flow) => {
                flow.advance(schedule)?.then(|| flow.conclude(schedule).map(Unit::Ended)).transpose()?
            }
            Unit::Ready(_) | Unit::Ended(_) => None,
        })
    }
}

fn why_skipped(job: &Job, upstream: Outcome, left_out: &[String], workflow: &PlannedWorkflow) -> Diagnostic {
    let id = &job.id.value;
    let trigger = &workflow.trigger;
    match job.needs.first().filter(|_| upstream != Outcome::Success) {
        Some(need) => {
            let which =
                Some(left_out.join(", ")).filter(|cells| upstream == Outcome::Skipped && !cells.is_empty());
            let which = which.map(|cells| format!(": {cells}")).unwrap_or_default();
            let message = format!(
                "job `{id}` does not run, because a job before it ended as {}{which}",
                upstream.as_str()
            );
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
