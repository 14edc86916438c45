//! `repro build`

use std::path::Path;

use repro_cache::Store;
use repro_core::{CellResult, Error, Reporter, Result};
use repro_model::{Aspect, Lock, Outcome, RunRecord};
use repro_plan::{Plan, PlannedCell};
use repro_runner::{Executor, Keep, Local, Options, Recorded, Runner};
use serde_json::json;

use crate::args::{self, Build, Global};
use crate::conclusion::{conclude, suggest};
use crate::failure::{self, BAD_INPUT, Exit, SUCCESS};
use crate::progress::{Board, Live};
use crate::report::github::{self, RunCommands, Summary};
use crate::report::junit;
use crate::ui::github::GithubReporter;
use crate::ui::{self, BOLD, DIM, Out, differences, paint};
use crate::{choice, history, json, settings, setup, sharing, signals};

/// How many differences from the last green run a failed build prints.
const BRIEF: usize = 6;
/// How many cells a cluster is given at a time, unless the user says.
const DEFAULT_CLUSTER_JOBS: u16 = 256;

/// A build that has ended.
pub struct FinishedBuild {
    pub store: Store,
    pub results: Vec<CellResult>,
    /// The address of each result's run on the server, if it was pushed.
    pub urls: Vec<Option<String>>,
    was_pushed: bool,
    /// Whether untracked files kept a run from being pushed.
    was_refused: bool,
    lock_before: Lock,
    lock_after: Lock,
}

pub fn run(global: &Global, arguments: &Build) -> Exit {
    let work = || {
        let mut plan = setup::plan(global, &arguments.situation)?;
        arguments.cells.iter().for_each(|selector| plan.presume(selector));
        let selected = setup::select(&plan, |plan| choose(plan, arguments))?;
        if arguments.dry_run {
            forecast(global, arguments, &plan, &selected)?;
            return Ok(None);
        }
        let built = perform(global, arguments, &plan, &selected, false)?;
        Ok(Some((built, plan)))
    };
    let Some((built, plan)) = reporting_errors(global, arguments.junit.as_deref(), work)? else {
        return Ok(SUCCESS);
    };
    if ui::github::is_guarded() {
        built.report_to_github(
            &plan,
            built.urls.iter().map(|url| url.as_deref().map(RunCommands::at).unwrap_or_default()),
        )?;
    }
    built.conclude(global)
}

/// Runs `work`. If it fails, the error also goes into the JUnit report and to GitHub's runner.
pub fn reporting_errors<T>(
    global: &Global,
    junit: Option<&Path>,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    if let Some(path) = junit {
        junit::prepare(path)?;
    }
    let result = work();
    if let Err(fault) = &result {
        let mut reports = Vec::new();
        if let Some(path) = junit {
            reports.push(junit::write_fault(path, &fault.to_string()));
        }
        if ui::github::is_guarded() && !matches!(fault, Error::Interrupted) {
            reports.push(github::report_error(Out::human(global.json), fault));
        }
        for cause in reports.into_iter().filter_map(Result::err) {
            ui::warning(&cause.to_string());
        }
    }
    result
}

fn options(arguments: &Build, plan: &Plan, keeps_lock: bool) -> Result<Options> {
    let &Build { force, no_fail_fast, reuse_needs, .. } = arguments;
    let all = arguments.all || arguments.failed;
    let steps = &arguments.steps;
    let needs = arguments.needs.as_deref().map(Options::read_needs).transpose()?;
    let basic = setup::options(steps, plan.pins(setup::policy(steps), keeps_lock || steps.as_of.is_some())?)?;
    let no_needs = arguments.no_needs || needs.is_some();
    let is_on_cluster = arguments.placement.executor != args::Executor::Local;
    let jobs = arguments.jobs.unwrap_or(if is_on_cluster { DEFAULT_CLUSTER_JOBS } else { 1 }).into();
    Ok(Options { force, no_needs, needs, reuse_needs, all, no_fail_fast, jobs, ..basic })
}

fn forecast(global: &Global, arguments: &Build, plan: &Plan, selected: &[&PlannedCell]) -> Result<()> {
    let options = &options(arguments, plan, true)?;
    super::cluster::check(arguments)?;
    let store = &settings::shared_store(global, &plan.project.id, true)?;
    let interrupt = signals::watch()?;
    let reporter = &Live::new(Some(Out::human(global.json)));
    let found = Runner { plan, store, options, reporter, interrupt }.planner().dry_run(selected)?;
    ui::answer(global.json, &found, &ui::forecast(&found));
    Ok(())
}

/// Runs the cells, shows how they ended, and pushes them. With `keeps_lock`, new pins go only into their records.
pub fn perform(
    global: &Global,
    arguments: &Build,
    plan: &Plan,
    selected: &[&PlannedCell],
    keeps_lock: bool,
) -> Result<FinishedBuild> {
    // A missing server is reported before the build, not after it.
    if arguments.push {
        settings::required_server(global)?;
    }
    let cells = selected.iter().map(|cell| cell.cell.id.to_string()).collect();
    let keep = Keep { cells, is_on: arguments.keep, is_fresh: arguments.fresh };
    let options = &Options { keep, ..options(arguments, plan, keeps_lock)? };
    let cluster = super::cluster::cluster(global, arguments)?;
    let executor = cluster.as_ref().map_or(&Local as &dyn Executor, |cluster| cluster);
    let is_unattended = cluster.is_some() || ui::github::is_guarded();
    let open = if is_unattended { settings::patient_store } else { settings::shared_store };
    let store = open(global, &plan.project.id, arguments.steps.offline)?;
    let lock_before = options.pins.lock();
    let interrupt = signals::watch()?;
    let out = Out::human(global.json);
    let live = Live::new(Some(out));
    let board = (options.jobs > 1).then(|| Board::new(out));
    let shown = board.as_ref().map_or(&live as &dyn Reporter, |board| board);
    let on_github = ui::github::is_guarded().then(|| GithubReporter::new(shown, out, board.is_none()));
    let reporter = on_github.as_ref().map_or(shown, |on_github| on_github);
    let results = Runner { plan, store: &store, options, reporter, interrupt }.build(selected, executor)?;

    if results.len() > 1 || board.is_some() {
        out.line(format!("\n{}", ui::results_table(&results)));
        for tail in ui::failure_log_tails(&store, &results) {
            out.line(String::from_utf8_lossy(&out.localised(tail.as_bytes())));
        }
    }
    let red = results
        .iter()
        .filter(|result| result.result == Outcome::Failure)
        .find_map(|result| result.record.as_ref());
    // A run among kept files has not met what its skipped steps installed, so all of that would seem to be gone.
    if let Some(changes) = red.filter(|red| !red.is_kept()).and_then(|red| since_green(&store, red)) {
        out.line(format!("\n{changes}"));
    }
    // A cell of a matrix that `needs` gave cannot be selected.
    let cell_options = |result: &CellResult| {
        (plan.cells.iter().any(|planned| planned.cell.id == result.cell.id))
            .then(|| arguments.shell_options(global))
    };
    // Nobody can type a command on a runner.
    if on_github.is_none() {
        suggest(
            out,
            &results,
            &arguments.steps.grants.resume_options(global, &arguments.steps.secrets),
            cell_options,
        );
    }
    let mut refusal = None;
    let mut urls = vec![None; results.len()];
    for (result, url) in results.iter().zip(&mut urls) {
        let should_push = arguments.push && !interrupt.is_cancelled() && !result.is_lost();
        let Some(record) = result.record.as_ref().filter(|_| should_push) else { continue };
        match sharing::push_built(&store, record, arguments.consent()) {
            Ok(Some(address)) => {
                out.line(ui::plain(&format!("Pushed {}: {address}", result.cell.id)));
                *url = Some(address);
            }
            Ok(None) => {}
            Err(error) => refusal = Some(error),
        }
    }
    if let Some(error) = &refusal {
        failure::show(error);
    }
    if let Some(path) = &arguments.junit {
        junit::write(path, &store, results.iter().zip(urls.iter().map(Option::as_deref)))?;
    }
    Ok(FinishedBuild {
        store,
        results,
        urls,
        was_pushed: arguments.push,
        was_refused: refusal.is_some(),
        lock_before,
        lock_after: options.pins.lock(),
    })
}

impl FinishedBuild {
    /// Sets the step's outputs and its summary. `commands` has one item for each result.
    pub fn report_to_github(
        &self,
        plan: &Plan,
        commands: impl IntoIterator<Item = RunCommands>,
    ) -> Result<()> {
        let mut summary = Summary::default();
        for (result, commands_of_run) in self.results.iter().zip(commands) {
            let id = result.cell.id.as_str();
            let refs = plan.cells.iter().find(|cell| cell.covers(id)).map(PlannedCell::cache_scopes);
            let adds_pins = self.lock_before.cells.get(id) != self.lock_after.cells.get(id);
            summary.add(&self.store, result, &refs.unwrap_or_default(), &commands_of_run, adds_pins);
            let outputs = result.record.iter().flat_map(|record| &record.outputs);
            for (name, value) in outputs.filter(|(_, value)| !value.is_empty()) {
                github::set_output(name, value)?;
            }
        }
        summary.write()
    }

    pub fn conclude(&self, global: &Global) -> Exit {
        let mut cells: Vec<_> = self.results.iter().map(json::result).collect();
        if self.was_pushed {
            for (cell, url) in cells.iter_mut().zip(&self.urls) {
                cell["url"] = json!(url);
            }
        }
        let code = conclude(global, &self.results, &json!({"cells": cells}))?;
        Ok(if self.was_refused { code.max(BAD_INPUT) } else { code })
    }
}

/// Returns a short `repro diff` against the cell's last green run, unless the store has lost parts of that
/// run.
fn since_green(store: &Store, red: &RunRecord) -> Option<String> {
    let lease = store.lease().ok()?;
    let green = Recorded::load(&lease, history::last_green(store, red)?).ok()?;
    let differences = Recorded::load(&lease, red.clone()).ok()?.differences_from(&green, store).ok()?;
    let heading =
        paint(BOLD, &format!("Since the last green run (repro diff {} {}):", green.record.id, red.id));
    let body = if differences.is_empty() {
        "  nothing that is recorded has changed".into()
    } else if differences.iter().any(|difference| difference.kind <= Aspect::Download) {
        let advice = format!("`repro bisect {} {}` finds the one that matters", green.record.id, red.id);
        format!("{}\n  {}", differences::lines(&differences, BRIEF), paint(DIM, &advice))
    } else {
        differences::lines(&differences, BRIEF)
    };
    Some(format!("{heading}\n{body}"))
}

fn choose<'a>(plan: &'a Plan, arguments: &Build) -> Result<Vec<&'a PlannedCell>> {
    if arguments.failed {
        return choice::last_red(plan, &arguments.cells);
    } else if arguments.cells.is_empty() {
        return if arguments.all { Ok(plan.select_all()) } else { choice::ask(plan) };
    }
    let mut chosen = Vec::new();
    for selector in &arguments.cells {
        chosen.extend(if arguments.all { plan.select(selector)? } else { vec![plan.select_one(selector)?] });
    }
    let is_chosen = |cell: &&PlannedCell| chosen.iter().any(|one| one.cell.id == cell.cell.id);
    Ok(plan.selectable().filter(is_chosen).collect())
}
