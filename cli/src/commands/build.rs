//! `repro build`

use std::path::Path;

use repro_cache::Store;
use repro_model::{Lock, Outcome};
use repro_runner::{CellResult, Error, Options, Plan, PlannedCell, Reporter, Result, Runner};
use serde_json::json;

use crate::args::{Build, Global};
use crate::failure::{self, BAD_INPUT, Exit, FAILED, INTERRUPTED, SUCCESS};
use crate::report::github::{self, Reach, Summary};
use crate::report::junit;
use crate::ui::github::Upward;
use crate::ui::{self, BOLD, Board, DIM, Live, Out, paint};
use crate::{json, settings, signals};

/// How many cells a cluster is given at a time, unless the user says.
const SUBMITTED: u16 = 256;

/// A build that has ended.
pub struct Built {
    pub store: Store,
    pub results: Vec<CellResult>,
    /// For each result, where its run was pushed to.
    pub urls: Vec<Option<String>>,
    was_pushed: bool,
    /// A run was not pushed, because of its untracked files.
    was_refused: bool,
    /// The lock as the build found it, and as it left it.
    locks: [Lock; 2],
}

pub fn run(global: &Global, arguments: &Build) -> Exit {
    let work = || {
        let plan = super::plan(global, &arguments.situation)?;
        let selected = super::select(&plan, |plan| choose(plan, arguments))?;
        let built = match arguments.dry_run {
            true => forecast(global, arguments, &plan, &selected).map(|()| None),
            false => perform(global, arguments, (&plan, &selected), false).map(Some),
        };
        built.map(|built| (built, plan))
    };
    let (Some(built), plan) = telling_faults(global, arguments.junit.as_deref(), work)? else {
        return Ok(SUCCESS);
    };
    if ui::github::is_guarded() {
        built.tell_github(
            &plan,
            built.urls.iter().map(|url| url.as_deref().map(Reach::at).unwrap_or_default()),
        )?;
    }
    built.conclude(global)
}

/// If `work` fails, the CI system that runs it hears of that too.
pub fn telling_faults<T>(
    global: &Global,
    junit: Option<&Path>,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    junit.map(junit::prepare).transpose()?;
    work().inspect_err(|fault| {
        let is_upward = ui::github::is_guarded() && !matches!(fault, Error::Interrupted);
        let told = [
            junit.map(|path| junit::write_fault(path, &fault.to_string())),
            is_upward.then(|| github::tell_fault(Out::human(global.json), fault)),
        ];
        told.into_iter().flatten().filter_map(Result::err).for_each(|cause| ui::warning(&cause.to_string()));
    })
}

fn options(global: &Global, arguments: &Build, plan: &Plan, keeps_lock: bool) -> Result<Options> {
    let (&Build { force, all, no_fail_fast, .. }, steps) = (arguments, &arguments.steps);
    let needs = arguments.needs.as_deref().map(Options::read_needs).transpose()?;
    let basic = super::options(steps, plan.pins(super::policy(steps), keeps_lock || steps.as_of.is_some())?)?;
    let (no_needs, cluster) =
        (arguments.no_needs || needs.is_some(), super::cluster::cluster(global, arguments)?);
    let jobs = arguments.jobs.unwrap_or(if cluster.is_some() { SUBMITTED } else { 1 }).into();
    Ok(Options { force, no_needs, needs, all, no_fail_fast, jobs, cluster, ..basic })
}

fn forecast(global: &Global, arguments: &Build, plan: &Plan, selected: &[&PlannedCell]) -> Result<()> {
    let options = &options(global, arguments, plan, true)?;
    let (store, interrupt) = (&settings::shared_store(global, &plan.project.id, true)?, signals::watch()?);
    let reporter = &Live::new(Some(Out::human(global.json)));
    let found = Runner { plan, store, options, reporter, interrupt }.dry_run(selected)?;
    ui::answer(global.json, &found, &ui::forecast(&found));
    Ok(())
}

/// Runs the cells, shows how they ended, and pushes them. With `keeps_lock`, new pins go only into their records.
pub fn perform(
    global: &Global,
    arguments: &Build,
    (plan, selected): (&Plan, &[&PlannedCell]),
    keeps_lock: bool,
) -> Result<Built> {
    arguments.push.then(|| super::share::server(global)).transpose()?;
    let options = &options(global, arguments, plan, keeps_lock)?;
    let is_unattended = options.cluster.is_some() || ui::github::is_guarded();
    let open = if is_unattended { settings::patient_store } else { settings::shared_store };
    let (store, lock) = (open(global, &plan.project.id, arguments.steps.offline)?, options.pins.lock());
    let (interrupt, out) = (signals::watch()?, Out::human(global.json));
    let (live, board) = (Live::new(Some(out)), (options.jobs > 1).then(|| Board::new(out)));
    let shown = board.as_ref().map_or(&live as &dyn Reporter, |board| board);
    let upward = ui::github::is_guarded().then(|| Upward::new(shown, out, board.is_none()));
    let reporter = upward.as_ref().map_or(shown, |upward| upward);
    let results = Runner { plan, store: &store, options, reporter, interrupt }.build(selected)?;

    if results.len() > 1 || board.is_some() {
        out.line(format!("\n{}", ui::results_table(&results)));
        ui::ends_of_failures(&store, &results).for_each(|end| out.line(end));
    }
    let red = results
        .iter()
        .filter(|result| result.result == Outcome::Failure)
        .find_map(|result| result.record.as_ref());
    red.and_then(|red| super::recorded::since_green(&store, red))
        .inspect(|changes| out.line(format!("\n{changes}")));
    // A cell of a matrix that `needs` gave cannot be selected.
    let cell_options = |result: &CellResult| {
        (plan.cells.iter().any(|planned| planned.cell.id == result.cell.id))
            .then(|| arguments.shell_options(global))
    };
    // Nobody can type a command on a runner.
    if upward.is_none() {
        suggest(
            out,
            &results,
            &arguments.steps.grants.options_to_go_on(global, &arguments.steps.secrets),
            cell_options,
        );
    }
    let mut refusal = None;
    let push = |result: &CellResult| {
        let record = result
            .record
            .as_ref()
            .filter(|_| arguments.push && !interrupt.is_cancelled() && !result.is_lost());
        let url = super::share::push_built(&store, record?, arguments.consent());
        let url = url.map_err(|error| refusal = Some(error)).ok()?;
        url.inspect(|url| out.line(ui::plain(&format!("Pushed {}: {url}", result.cell.id))))
    };
    let urls: Vec<_> = results.iter().map(push).collect();
    let was_refused = refusal.as_ref().map(failure::show).is_some();
    let with_urls = results.iter().zip(urls.iter().map(Option::as_deref));
    arguments.junit.as_deref().map(|path| junit::write(path, &store, with_urls)).transpose()?;
    Ok(Built {
        store,
        results,
        urls,
        was_pushed: arguments.push,
        was_refused,
        locks: [lock, options.pins.lock()],
    })
}

impl Built {
    /// Sets the step's outputs and its summary. Each result has one of `reaches`.
    pub fn tell_github(&self, plan: &Plan, reaches: impl IntoIterator<Item = Reach>) -> Result<()> {
        let mut summary = Summary::default();
        for (result, reach) in self.results.iter().zip(reaches) {
            let id = result.cell.id.as_str();
            let refs = plan.cells.iter().find(|cell| cell.covers(id)).map(PlannedCell::cache_scopes);
            let [before, after] = self.locks.each_ref().map(|lock| lock.cells.get(id));
            summary.add(&self.store, result, &refs.unwrap_or_default(), &reach, before != after);
            let outputs = result.record.iter().flat_map(|record| &record.outputs);
            outputs
                .filter(|(_, value)| !value.is_empty())
                .try_for_each(|(name, value)| github::set_output(name, value))?;
        }
        summary.write()
    }

    pub fn conclude(&self, global: &Global) -> Exit {
        let mut cells: Vec<_> = self.results.iter().map(json::result).collect();
        cells
            .iter_mut()
            .zip(&self.urls)
            .filter(|_| self.was_pushed)
            .for_each(|(cell, url)| cell["url"] = json!(url));
        conclude(global, &self.results, &json!({"cells": cells}))
            .map(|code| if self.was_refused { code.max(BAD_INPUT) } else { code })
    }
}

pub fn conclude(global: &Global, results: &[CellResult], document: &serde_json::Value) -> Exit {
    if global.json {
        Out::Stdout.json(document);
    }
    Ok(match results.iter().any(CellResult::fails_the_run) {
        _ if signals::watch()?.is_cancelled() => INTERRUPTED,
        true => results
            .iter()
            .filter_map(|result| result.fault.as_ref().map(crate::failure::code_of))
            .max()
            .unwrap_or(FAILED),
        false => SUCCESS,
    })
}

fn choose<'a>(plan: &'a Plan, arguments: &Build) -> Result<Vec<&'a PlannedCell>> {
    if arguments.cells.is_empty() {
        return Ok(plan.select_all());
    }
    let mut chosen = Vec::new();
    for selector in &arguments.cells {
        chosen.extend(if arguments.all { plan.select(selector)? } else { vec![plan.select_one(selector)?] });
    }
    let is_chosen = |cell: &&PlannedCell| chosen.iter().any(|one| one.cell.id == cell.cell.id);
    Ok(plan.cells.iter().filter(is_chosen).collect())
}

/// Says what to try on the first cell that failed, else on the last that ran.
pub fn suggest(
    out: Out,
    results: &[CellResult],
    run_options: &[String],
    cell_options: impl Fn(&CellResult) -> Option<Vec<String>>,
) {
    let mut started = results.iter().filter_map(|result| Some((result, result.record.as_ref()?)));
    let chosen =
        started.clone().find(|(result, _)| result.result == Outcome::Failure).or(started.next_back());
    let Some((result, record)) = chosen else { return };
    let row = |words: &[&str], options: &[String], purpose| {
        let words = ["repro"].iter().chain(words).copied().chain(options.iter().map(String::as_str));
        vec![shlex::try_join(words).unwrap_or_default(), paint(DIM, purpose)]
    };
    let (run, step) =
        (record.id.as_str(), result.failed_step.iter().flat_map(|step| ["--step".into(), step.clone()]));
    let mut rows = vec![row(&["logs", run], &step.collect::<Vec<_>>(), "# read the output again")];
    if result.failed_step.is_some() {
        rows.push(row(&["shell", run], run_options, "# stand where the step failed"));
        rows.push(row(&["resume", run], run_options, "# go on from there, with your edits"));
    } else if let Some(options) = cell_options(result) {
        rows.push(row(&["shell", "--cell", &record.cell], &options, "# look around in the cell"));
    }
    out.line(format!("\n{}\n{}", paint(BOLD, "Next:"), ui::table(&rows, "  ")));
}
