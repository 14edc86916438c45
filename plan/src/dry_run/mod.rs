//! What a build would do, worked out with no network and no sandbox.

mod steps;

use std::collections::BTreeMap;
use std::sync::Arc;

use indexmap::IndexMap;
use repro_builtins::ActionLocation;
use repro_containers::ImageSource;
use repro_core::{Error, Event, Result};
use repro_envs::image::ImageName;
use repro_workflow::expr::{Context, Status};
use repro_workflow::{Forecast, Job, Object, Origin, Value};
use serde::Serialize;

use self::steps::StepForecaster;
use crate::{PlannedCell, PlannedWorkflow, Planner, due_jobs, fetch, is_selected, why_not_started};

/// Whether a cell or a step would run. The variants go from the most likely to the least.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Would {
    Run,
    /// Whether it runs depends on a value that only a run can tell.
    Depend,
    /// It runs only after a failure or a cancellation.
    Recover,
    Skip,
}

#[derive(Default, Serialize)]
pub struct DryRun {
    pub cells: Vec<CellForecast>,
    /// Tells how each action is served. This map and the next two list only what steps that may run need.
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
    /// The parts of the cell that would be refused, or would fail if they were reached.
    pub unsupported: Vec<String>,
    pub steps: Vec<StepForecast>,
}

#[derive(Serialize)]
pub struct StepForecast {
    pub id: Option<String>,
    pub name: String,
    pub would: Would,
    pub reason: Option<String>,
    /// The steps within, if this one uses a composite action.
    pub steps: Vec<StepForecast>,
}

#[derive(Clone)]
struct Verdict {
    would: Would,
    reason: Option<String>,
}

impl Verdict {
    const RUN: Self = Self { would: Would::Run, reason: None };

    fn new(would: Would, reason: String) -> Self {
        Self { would, reason: Some(reason) }
    }
}

impl From<Forecast> for Verdict {
    fn from(forecast: Forecast) -> Self {
        match forecast {
            Forecast::Holds => Self::RUN,
            Forecast::Depends(part) => Self::new(Would::Depend, format!("if `{part}`")),
            Forecast::OnlyAfterFailureOrCancel(part) => {
                Self::new(Would::Recover, format!("only if `{part}`"))
            }
            Forecast::Never(part) => Self::new(Would::Skip, format!("`{part}` is false")),
        }
    }
}

struct Forecaster<'a> {
    planner: &'a Planner<'a>,
    selected: &'a [&'a PlannedCell],
    found: DryRun,
}

impl Planner<'_> {
    pub fn dry_run(&self, selected: &[&PlannedCell]) -> Result<DryRun> {
        let mut forecaster = Forecaster { planner: self, selected, found: DryRun::default() };
        self.warn_about_config();
        for workflow in
            self.plan.workflows.iter().filter(|workflow| is_selected(selected, &workflow.short_name))
        {
            let file = &workflow.file;
            let event = &workflow.trigger.name;
            let of_event =
                why_not_started(self.plan, workflow).into_iter().chain(workflow.trigger.input_fault.clone());
            for mut warning in file.diagnostics.iter().cloned().chain(of_event) {
                warning.severity = repro_workflow::Severity::Warning;
                self.host.report(Event::Diagnostic(file, &warning));
                forecaster.found.warnings.push(format!("{}: {warning}", file.place(warning.span)));
            }
            let starts =
                self.force || self.plan.event.name.is_none() || workflow.model().trigger(event).is_some();
            if let Some(refusal) = workflow.trigger.refusal.as_ref().filter(|_| starts) {
                return Err(refusal.error());
            }
            let unstarted = Verdict::new(Would::Skip, format!("the workflow does not start on `{event}`"));
            forecaster.workflow(workflow, if starts { Verdict::RUN } else { unstarted }, false);
        }
        let is_forecast = |wanted: &&PlannedCell| {
            forecaster.found.cells.iter().any(|cell| is_selected(&[wanted], &cell.id))
        };
        match self.plan.presumed.iter().find(|wanted| !is_forecast(wanted)) {
            Some(missing) => Err(Error::input(format!("no cell matches `{}`", missing.cell.id))),
            None => Ok(forecaster.found),
        }
    }
}

impl Forecaster<'_> {
    /// Forecasts a workflow's jobs. `outer` is the verdict on its call or its event. `is_needed` makes all jobs due.
    fn workflow(&mut self, workflow: &Arc<PlannedWorkflow>, outer: Verdict, is_needed: bool) {
        let jobs = &workflow.model().jobs;
        let selected = self.selected;
        let is_chosen = |job: &Job| is_selected(selected, &workflow.id_of(job));
        let due = due_jobs(workflow, |job| is_needed || is_chosen(job), !self.planner.no_needs);
        // Tells for each job whether it and all that it needs would run. It is `None` until the job is forecast.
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
            let context = self.planner.plan.context(workflow);
            let context = Context {
                status: if lacking.is_some() { Status::Skipped } else { Status::Success },
                ..context
            };
            let own = match (
                job.condition.forecast(&context, &|path| is_unknown(workflow, &context, path)),
                lacking,
            ) {
                _ if self.planner.force && is_chosen(job) => Verdict::RUN,
                (Forecast::Never(part), Some(need)) if part == "success()" => {
                    let is_direct = jobs[workflow.position_of(&need.value)]
                        .needs
                        .iter()
                        .all(|above| runs[workflow.position_of(&above.value)] == Some(true));
                    let which = if is_direct { "which" } else { "and a job before that" };
                    Verdict::new(Would::Skip, format!("it needs `{}`, {which} would not run", need.value))
                }
                (forecast, _) => forecast.into(),
            };
            let verdict = if own.would > outer.would { own } else { outer.clone() };
            let first = self.found.cells.len();
            for cell in workflow.cells(job, &context).unwrap_or_default() {
                if !is_chosen(job) || is_selected(selected, cell.cell.id.as_str()) {
                    self.cell(&cell, &context, verdict.clone());
                }
            }
            runs[index] = Some(
                lacking.is_none() && self.found.cells[first..].iter().any(|cell| cell.would <= Would::Depend),
            );
        }
    }

    fn cell(&mut self, cell: &PlannedCell, context: &Context, verdict: Verdict) {
        let mut forecast = CellForecast {
            id: cell.cell.id.to_string(),
            name: cell.cell.name.clone(),
            would: verdict.would,
            reason: verdict.reason,
            unsupported: Vec::new(),
            steps: Vec::new(),
        };
        match self.fill(cell, context, &mut forecast) {
            Ok(Some(called)) => {
                let is_needed = !is_selected(self.selected, &forecast.id);
                return self.workflow(
                    &called,
                    Verdict { would: forecast.would, reason: forecast.reason },
                    is_needed,
                );
            }
            Ok(None) => {}
            Err(cause) => {
                forecast.unsupported.push(cause.to_string());
                // A cell that would be skipped anyway keeps that reason.
                forecast.reason =
                    forecast.reason.filter(|_| verdict.would == Would::Skip).or(Some(cause.to_string()));
                forecast.would = Would::Skip;
            }
        }
        self.found.cells.push(forecast);
    }

    /// Fills in the cell's forecast. Returns the workflow that the cell calls, if that can be read.
    fn fill(
        &mut self,
        cell: &PlannedCell,
        context: &Context,
        forecast: &mut CellForecast,
    ) -> Result<Option<Arc<PlannedWorkflow>>> {
        let planner = self.planner;
        let is_live = forecast.would < Would::Skip;
        if let Some(why) = planner.plan.why_left_out(cell) {
            forecast.would = Would::Skip;
            forecast.reason = Some(why);
            return Ok(None);
        }
        if let Some(call) = cell.call() {
            self.note_secrets(
                call.secrets.iter().filter(|_| is_live).flat_map(|passed| passed.properties_of("secrets")),
            );
            if let ActionLocation::Remote { repository, git_ref, folder } = cell.called_place(call)? {
                if is_live {
                    self.found
                        .actions
                        .insert(call.uses.value.clone(), how_fetched(planner, &repository, &git_ref));
                }
                let tree = planner
                    .host
                    .pins
                    .action(&fetch::name_of(&repository, &git_ref))
                    .map(|pin| planner.host.store.read_tree(pin.digest));
                if let Some(Ok(tree)) = tree.filter(|_| cell.cell.origin == Origin::Known) {
                    return planner
                        .plan
                        .called(cell, call, context, &|_, _, _| {
                            fetch::file_in(planner.host.store, &tree, "", &folder)
                        })
                        .map(Some);
                }
            }
            forecast.reason.get_or_insert("the cells of its workflow are known only when it runs".into());
            let called = planner.plan.known_callee(cell, context)?;
            if called.is_some() && forecast.would == Would::Run {
                forecast.reason = None;
            }
            return Ok(called);
        }
        let spec = planner.spec(cell, context)?;
        let body = spec.body()?;
        for warning in spec.refused_by_github()? {
            let text = format!("{}: {warning}", cell.file().place(warning.span));
            if !self.found.warnings.contains(&text) {
                planner.host.report(Event::Diagnostic(cell.file(), &warning));
                self.found.warnings.push(text);
            }
        }
        let may_wait = !cell.job().needs.is_empty() || cell.workflow.caller.is_some();
        if cell.cell.runs_on.is_empty() && may_wait {
            forecast
                .reason
                .get_or_insert("its matrix or its machine comes from the jobs that it needs".into());
        } else {
            let own =
                spec.container.iter().map(|own| (own.image.to_string(), how_pulled(planner, &own.image)));
            let services = spec
                .services
                .iter()
                .map(|service| (service.image.to_string(), how_pulled(planner, &service.image)));
            self.found.images.extend(own.chain(services).filter(|_| is_live));
            spec.check_runnable()?;
        }
        let context =
            spec.context.without(if cell.cell.origin == Origin::AwaitsNeeds { &["matrix"] } else { &[] });
        let envs = cell.workflow.model().env.iter().chain(&body.env);
        let known = envs.clone().flat_map(|env| {
            let is_fixed = |(name, _): &(String, String)| {
                env.get(name).is_some_and(|value| !["secrets", "needs"].iter().any(|it| value.reads(it)))
            };
            env.pairs(&context).unwrap_or_default().into_iter().filter(is_fixed)
        });
        let context = context.with("env", known.collect::<Object>());
        if is_live && spec.passed_secrets.is_none() {
            self.note_secrets(
                envs.flat_map(|env| env.properties_of("secrets")).chain(body.secrets.iter().cloned()),
            );
        }
        let mut walk = StepForecaster {
            forecaster: self,
            spec: &spec,
            workflow: &cell.workflow,
            is_live,
            unsupported: Vec::new(),
            within: Vec::new(),
            built: Vec::new(),
        };
        forecast.steps = walk.steps(&body.steps, &context);
        forecast.unsupported = walk.unsupported;
        Ok(None)
    }

    fn note_secrets(&mut self, names: impl Iterator<Item = repro_workflow::Spanned<String>>) {
        for name in names.map(|name| name.value.to_uppercase()) {
            let how = self
                .planner
                .host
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

fn how_fetched(planner: &Planner, repository: &str, git_ref: &str) -> String {
    let pin = planner.host.pins.action(&fetch::name_of(repository, git_ref));
    pin.map_or("fetched, and then pinned".into(), |pin| format!("pinned at {:.10}", pin.commit))
}

fn how_pulled(planner: &Planner, name: &ImageName) -> String {
    match ImageSource::stand_in(&planner.plan.config.images, name) {
        Some(source) => format!("replaced by {source}"),
        None => match planner.host.pins.image(&name.to_string()) {
            Some(pin) => format!("pinned at {:.12}", pin.digest.hex()),
            None => "pulled, and then pinned".into(),
        },
    }
}
