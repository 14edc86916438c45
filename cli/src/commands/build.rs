//! `repro build`

use repro_model::Outcome;
use repro_runner::{CellResult, Options, Plan, PlannedCell, Result, Runner};
use serde_json::json;

use crate::args::{Build, Global};
use crate::failure::{Exit, FAILED, INTERRUPTED, SUCCESS};
use crate::ui::{self, BOLD, DIM, Live, Out, paint};
use crate::{json, settings, signals};

pub fn run(global: &Global, arguments: &Build) -> Exit {
    let plan = super::plan(global, &arguments.situation)?;
    let selected = super::select(&plan, |plan| choose(plan, arguments))?;
    let Build { force, no_needs, all, .. } = *arguments;
    let options = Options { force, no_needs, all, ..super::run_options(&plan, &arguments.steps)? };
    let (store, interrupt, out) = (settings::store()?, signals::watch()?, Out::human(global.json));
    let reporter = &Live::new(Some(out));
    let results =
        Runner { plan: &plan, store: &store, options: &options, reporter, interrupt }.build(&selected)?;

    if results.len() > 1 {
        out.line(format!("\n{}", ui::results_table(&results)));
    }
    if let Some(commands) = next_commands(&plan, &results, &arguments.shell_options(global)) {
        out.line(format!("\n{}\n{commands}", paint(BOLD, "Next:")));
    }
    if global.json {
        Out::Stdout.json(&json!({"cells": results.iter().map(json::result).collect::<Vec<_>>()}));
    }
    Ok(match results.iter().any(CellResult::fails_the_run) {
        _ if interrupt.is_cancelled() => INTERRUPTED,
        true => FAILED,
        false => SUCCESS,
    })
}

fn choose<'a>(plan: &'a Plan, arguments: &Build) -> Result<Vec<&'a PlannedCell>> {
    let mut chosen = Vec::new();
    for selector in &arguments.cells {
        chosen.extend(if arguments.all { plan.select(selector)? } else { vec![plan.select_one(selector)?] });
    }
    let is_chosen =
        |cell: &&PlannedCell| chosen.is_empty() || chosen.iter().any(|one| one.cell.id == cell.cell.id);
    Ok(plan.cells.iter().filter(is_chosen).collect())
}

/// What to try on the first cell that failed, else on the last that ran.
fn next_commands(plan: &Plan, results: &[CellResult], options: &[String]) -> Option<String> {
    let mut started = results.iter().filter_map(|result| Some((result, result.record.as_ref()?)));
    let (result, record) =
        started.clone().find(|(result, _)| result.result == Outcome::Failure).or(started.next_back())?;

    let row = |words: Vec<&str>, flag, step: Option<&str>, purpose| {
        let words = words.into_iter().chain(step.into_iter().flat_map(|step| [flag, step]));
        vec![shlex::try_join(words).unwrap_or_default(), paint(DIM, purpose)]
    };
    let step = result.failed_step.as_deref();
    let mut rows =
        vec![row(vec!["repro", "logs", record.id.as_str()], "--step", step, "# read the output again")];
    // A cell of a matrix that `needs` gave cannot be selected.
    if plan.cells.iter().any(|planned| planned.cell.id == result.cell.id) {
        let shell =
            ["repro", "shell", "--cell", &record.cell].into_iter().chain(options.iter().map(String::as_str));
        let purpose = if step.is_some() {
            "# stop just before the step, in a shell"
        } else {
            "# look around in the cell"
        };
        rows.push(row(shell.collect(), "--before", step, purpose));
    }
    Some(ui::table(&rows, "  "))
}
