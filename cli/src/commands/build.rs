//! `repro build`

use repro_model::Outcome;
use repro_runner::{CellResult, Options, Plan, PlannedCell, Reporter, Result, Runner};
use serde_json::json;

use crate::args::{Build, Global};
use crate::failure::{Exit, FAILED, INTERRUPTED, SUCCESS};
use crate::ui::{self, BOLD, Board, DIM, Live, Out, paint};
use crate::{json, settings, signals};

pub fn run(global: &Global, arguments: &Build) -> Exit {
    let plan = super::plan(global, &arguments.situation)?;
    let selected = super::select(&plan, |plan| choose(plan, arguments))?;
    let (&Build { force, all, no_fail_fast, jobs, dry_run, .. }, steps) = (arguments, &arguments.steps);
    let needs = arguments.needs.as_deref().map(Options::read_needs).transpose()?;
    let (no_needs, jobs) = (arguments.no_needs || needs.is_some(), jobs.into());
    let basic = super::options(steps, plan.pins(super::policy(steps), dry_run || steps.as_of.is_some())?)?;
    let options = Options { force, no_needs, needs, all, no_fail_fast, jobs, ..basic };
    arguments.push.then(|| super::share::server(global)).transpose()?;
    let store = settings::shared_store(global, &plan.project.id, steps.offline || dry_run)?;
    let (interrupt, out) = (signals::watch()?, Out::human(global.json));
    let (live, board) = (Live::new(Some(out)), (jobs > 1 && !dry_run).then(|| Board::new(out)));
    let reporter = board.as_ref().map_or(&live as &dyn Reporter, |board| board);
    let runner = Runner { plan: &plan, store: &store, options: &options, reporter, interrupt };
    if dry_run {
        let found = runner.dry_run(&selected)?;
        ui::answer(global.json, &found, &ui::forecast(&found));
        return Ok(SUCCESS);
    }
    let results = runner.build(&selected)?;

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
        plan.cells
            .iter()
            .any(|planned| planned.cell.id == result.cell.id)
            .then(|| arguments.shell_options(global))
    };
    suggest(out, &results, &arguments.steps.secrets.options(), cell_options);
    let mut cells: Vec<_> = results.iter().map(json::result).collect();
    for (result, cell) in results.iter().zip(&mut cells).filter(|_| arguments.push) {
        let record = result.record.as_ref().filter(|_| !interrupt.is_cancelled());
        let url = record.and_then(|record| super::share::push_built(&store, record, arguments.had_secrets));
        url.as_ref().inspect(|url| out.line(ui::plain(&format!("Pushed {}: {url}", result.cell.id))));
        cell["url"] = json!(url);
    }
    conclude(global, &results, &json!({"cells": cells}))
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
    secrets: &[String],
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
        rows.push(row(&["shell", run], secrets, "# stand where the step failed"));
        rows.push(row(&["resume", run], secrets, "# go on from there, with your edits"));
    } else if let Some(options) = cell_options(result) {
        rows.push(row(&["shell", "--cell", &record.cell], &options, "# look around in the cell"));
    }
    out.line(format!("\n{}\n{}", paint(BOLD, "Next:"), ui::table(&rows, "  ")));
}
