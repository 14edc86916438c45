//! What a build would do, worked out with no network and no sandbox.

mod steps;

use std::collections::BTreeMap;
use std::sync::Arc;

use indexmap::IndexMap;
use repro_workflow::expr::{Context, Status};
use repro_workflow::{Forecast, Job, Object, Origin, Value};
use serde::Serialize;

use self::steps::Walk;
use super::filters::why_not_started;
use super::flow::{due_jobs, is_selected};
use crate::actions::Place;
use crate::git::Source;
use crate::job::Request;
use crate::plan::PlannedWorkflow;
use crate::{Event, PlannedCell, Result, Runner, containers, fetch};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Would {
    Run,
    /// It turns on what only a run can tell.
    Depend,
    /// Only after a failure or a cancellation.
    Recover,
    Skip,
}

#[derive(Default, Serialize)]
pub struct DryRun {
    pub cells: Vec<CellForecast>,
    /// How each is served. These three have only what a step that may run needs.
    pub actions: IndexMap<String, String>,
    pub images: IndexMap<String, String>,
    pub secrets: BTreeMap<String, String>,
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
pub struct CellForecast {
    pub id: String,
    pub name: String,
    pub would: Would,
    pub reason: Option<String>,
    /// What in it would be refused, or fail if it is reached.
    pub unsupported: Vec<String>,
    pub steps: Vec<StepForecast>,
}

#[derive(Serialize)]
pub struct StepForecast {
    pub id: Option<String>,
    pub name: String,
    pub would: Would,
    pub reason: Option<String>,
    /// Those of a composite action.
    pub steps: Vec<StepForecast>,
}

type Verdict = (Would, Option<String>);

fn verdict(forecast: Forecast) -> Verdict {
    match forecast {
        Forecast::Holds => (Would::Run, None),
        Forecast::Depends(part) => (Would::Depend, Some(format!("if `{part}`"))),
        Forecast::OnlyAfterTrouble(part) => (Would::Recover, Some(format!("only if `{part}`"))),
        Forecast::Never(part) => (Would::Skip, Some(format!("`{part}` is false"))),
    }
}

struct Planner<'a> {
    runner: &'a Runner<'a>,
    source: &'a Source<'a>,
    selected: &'a [&'a PlannedCell],
    found: DryRun,
}

impl Runner<'_> {
    pub fn dry_run(&self, selected: &[&PlannedCell]) -> Result<DryRun> {
        let lease = self.store.lease()?;
        let mut planner = Planner {
            runner: self,
            source: &Source::recorded(self.plan, &lease, None)?,
            selected,
            found: DryRun::default(),
        };
        self.warn_about_config();
        for workflow in
            self.plan.workflows.iter().filter(|workflow| is_selected(selected, &workflow.short_name))
        {
            let (file, event) = (&workflow.file, &workflow.trigger.name);
            let of_event =
                why_not_started(self.plan, workflow).into_iter().chain(workflow.trigger.input_fault.clone());
            for mut doubt in file.diagnostics.iter().cloned().chain(of_event) {
                doubt.severity = repro_workflow::Severity::Warning;
                self.report(Event::Diagnostic(file, &doubt));
                planner.found.warnings.push(format!("{}: {doubt}", file.place(doubt.span)));
            }
            let starts = self.options.force
                || self.plan.event.name.is_none()
                || workflow.model().trigger(event).is_some();
            if let Some(refusal) = workflow.trigger.refusal.as_ref().filter(|_| starts) {
                return Err(refusal.error());
            }
            let unstarted = (Would::Skip, Some(format!("the workflow does not start on `{event}`")));
            planner.workflow(workflow, if starts { (Would::Run, None) } else { unstarted }, false);
        }
        Ok(planner.found)
    }
}

impl Planner<'_> {
    /// `outer` is the verdict on its call, or on the event. With `is_needed`, all its jobs are due.
    fn workflow(&mut self, workflow: &Arc<PlannedWorkflow>, outer: Verdict, is_needed: bool) {
        let (jobs, selected) = (&workflow.model().jobs, self.selected);
        let is_chosen =
            |job: &Job| is_selected(selected, &format!("{}/{}", workflow.short_name, job.id.value));
        let due = due_jobs(workflow, |job| is_needed || is_chosen(job), !self.runner.options.no_needs);
        // For each job that has been planned, whether it and all before it would run.
        let mut runs: Vec<Option<bool>> = due.iter().map(|is_due| (!is_due).then_some(true)).collect();
        let is_ready = |runs: &[Option<bool>], job: &Job| {
            job.needs.iter().all(|need| runs[workflow.position_of(&need.value)].is_some())
        };
        while let Some(index) =
            (0..jobs.len()).find(|index| runs[*index].is_none() && is_ready(&runs, &jobs[*index]))
        {
            let job = &jobs[index];
            let lacking =
                job.needs.iter().find(|need| runs[workflow.position_of(&need.value)] == Some(false));
            let context = self.runner.plan.context(workflow, &self.source.revision.sha);
            let context = Context {
                status: if lacking.is_some() { Status::Skipped } else { Status::Success },
                ..context
            };
            let own = match (
                job.condition.forecast(&context, &|path| is_unknown(workflow, &context, path)),
                lacking,
            ) {
                _ if self.runner.options.force && is_chosen(job) => (Would::Run, None),
                (Forecast::Never(part), Some(need)) if part == "success()" => {
                    let is_direct = jobs[workflow.position_of(&need.value)]
                        .needs
                        .iter()
                        .all(|above| runs[workflow.position_of(&above.value)] == Some(true));
                    let which = if is_direct { "which" } else { "and a job before that" };
                    (Would::Skip, Some(format!("it needs `{}`, {which} would not run", need.value)))
                }
                (forecast, _) => verdict(forecast),
            };
            let (whole, first) = (if own.0 > outer.0 { own } else { outer.clone() }, self.found.cells.len());
            for cell in workflow.cells(job, &context).unwrap_or_default() {
                if !is_chosen(job) || is_selected(selected, cell.cell.id.as_str()) {
                    self.cell(&cell, &context, whole.clone());
                }
            }
            runs[index] = Some(
                lacking.is_none() && self.found.cells[first..].iter().any(|cell| cell.would <= Would::Depend),
            );
        }
    }

    fn cell(&mut self, cell: &PlannedCell, context: &Context, (would, reason): Verdict) {
        let (id, name) = (cell.cell.id.to_string(), cell.cell.name.clone());
        let mut forecast =
            CellForecast { id, name, would, reason, unsupported: Vec::new(), steps: Vec::new() };
        match self.fill(cell, context, &mut forecast) {
            Ok(Some(called)) => {
                let is_needed = !is_selected(self.selected, &forecast.id);
                return self.workflow(&called, (forecast.would, forecast.reason), is_needed);
            }
            Ok(None) => {}
            Err(cause) => {
                forecast.unsupported.push(cause.to_string());
                (forecast.would, forecast.reason) = (
                    Would::Skip,
                    forecast.reason.filter(|_| would == Would::Skip).or(Some(cause.to_string())),
                );
            }
        }
        self.found.cells.push(forecast);
    }

    /// Returns the workflow that the cell calls, if that can be read.
    fn fill(
        &mut self,
        cell: &PlannedCell,
        context: &Context,
        forecast: &mut CellForecast,
    ) -> Result<Option<Arc<PlannedWorkflow>>> {
        let (runner, is_live) = (self.runner, forecast.would < Would::Skip);
        let mut open = |what: &str| {
            forecast.reason = forecast.reason.take().or(Some(what.into()));
        };
        if let Some(why) = runner.plan.why_left_out(cell) {
            (forecast.would, forecast.reason) = (Would::Skip, Some(why));
            return Ok(None);
        }
        if let Some(call) = cell.call() {
            self.note_secrets(
                call.secrets.iter().filter(|_| is_live).flat_map(|passed| passed.properties_of("secrets")),
            );
            if let Place::Remote { repository, git_ref, folder } = cell.called_place(call)? {
                self.found.actions.extend(
                    is_live.then(|| (call.uses.value.clone(), how_fetched(runner, &repository, &git_ref))),
                );
                let tree = runner
                    .options
                    .pins
                    .action(&fetch::name_of(&repository, &git_ref))
                    .map(|pin| runner.store.read_tree(pin.digest));
                if let Some(Ok(tree)) = tree.filter(|_| cell.cell.origin == Origin::Known) {
                    return runner
                        .plan
                        .called((cell, call), context, &|_, _, _| {
                            fetch::file_in(runner.store, &tree, "", &folder)
                        })
                        .map(Some);
                }
            }
            open("the cells of its workflow are known only when it runs");
            return runner.plan.known_callee(cell, context).inspect(|called| {
                forecast.reason.take_if(|_| called.is_some() && forecast.would == Would::Run);
            });
        }
        let request = Request::new(runner, self.source, cell.clone(), context)?;
        let body = request.body()?;
        for warning in request.refused_by_github()? {
            let text = format!("{}: {warning}", cell.file().place(warning.span));
            if !self.found.warnings.contains(&text) {
                runner.report(Event::Diagnostic(cell.file(), &warning));
                self.found.warnings.push(text);
            }
        }
        let may_wait = !cell.job().needs.is_empty() || cell.workflow.caller.is_some();
        if cell.cell.runs_on.is_empty() && may_wait {
            open("its matrix or its machine comes from the jobs that it needs");
        } else {
            let own = request
                .container
                .iter()
                .map(|own| (own.image.to_string(), containers::describe(runner, &own.image)));
            let services = request.services()?.into_iter().map(|[_, image]| (image, "not supported".into()));
            self.found.images.extend(own.chain(services).filter(|_| is_live));
            request.check_runnable()?;
        }
        let context =
            request.context.without(if cell.cell.origin == Origin::AwaitsNeeds { &["matrix"] } else { &[] });
        let envs = cell.workflow.model().env.iter().chain(&body.env);
        let known = envs.clone().flat_map(|env| {
            let is_fixed = |(name, _): &(String, String)| {
                env.get(name).is_some_and(|value| !["secrets", "needs"].iter().any(|it| value.reads(it)))
            };
            env.pairs(&context).unwrap_or_default().into_iter().filter(is_fixed)
        });
        let context = context.with("env", known.collect::<Object>());
        if is_live && request.passed_secrets.is_none() {
            self.note_secrets(
                envs.flat_map(|env| env.properties_of("secrets")).chain(body.secrets.iter().cloned()),
            );
        }
        let mut walk = Walk {
            planner: self,
            request: &request,
            is_live,
            unsupported: Vec::new(),
            within: Vec::new(),
            built: Vec::new(),
        };
        (forecast.steps, forecast.unsupported) = (walk.steps(&body.steps, &context), walk.unsupported);
        Ok(None)
    }

    fn note_secrets(&mut self, names: impl Iterator<Item = repro_workflow::Spanned<String>>) {
        for name in names.map(|name| name.value.to_uppercase()) {
            let how = self
                .runner
                .options
                .secrets
                .get(&name)
                .map_or(format!("empty: pass --secret {name}"), |_| "given".into());
            self.found.secrets.insert(name, how);
        }
    }
}

/// Whether only a run can tell this value.
fn is_unknown(workflow: &PlannedWorkflow, context: &Context, path: &[&str]) -> bool {
    let passed = || workflow.caller.as_ref()?.cell.call()?.with.as_ref();
    match (context.values.get(path[0]), path) {
        (None, _) | (_, ["env"] | ["job", ..]) => true,
        (Some(env), ["env", name, ..]) => *env.get(name) == Value::Null,
        (_, ["inputs", name, ..]) => {
            passed().and_then(|with| with.get(name)).is_some_and(|value| value.reads("needs"))
        }
        _ => false,
    }
}

fn how_fetched(runner: &Runner, repository: &str, git_ref: &str) -> String {
    let pin = runner.options.pins.action(&fetch::name_of(repository, git_ref));
    pin.map_or("fetched, and then pinned".into(), |pin| format!("pinned at {:.10}", pin.commit))
}
