//! How `build`, `replay` and `resume` end: with the commands to try next, and an exit code.

use repro_core::CellResult;
use repro_model::Outcome;

use crate::args::Global;
use crate::failure::{self, Exit, FAILED, INTERRUPTED, SUCCESS};
use crate::signals;
use crate::ui::{self, BOLD, DIM, Out, paint};

/// Prints `document` if the user asked for JSON, and returns the exit code for the results.
pub fn conclude(global: &Global, results: &[CellResult], document: &serde_json::Value) -> Exit {
    if global.json {
        Out::Stdout.json(document);
    }
    if signals::watch()?.is_cancelled() {
        return Ok(INTERRUPTED);
    }
    if !results.iter().any(CellResult::fails_the_run) {
        return Ok(SUCCESS);
    }
    let faults = results.iter().filter_map(|result| result.fault.as_ref());
    Ok(faults.map(failure::code_of).max().unwrap_or(FAILED))
}

/// Prints the commands to try on the first cell that failed, or else on the last that ran. `run_options` go
/// on the commands that name its run, and `cell_options` on the one that names the cell.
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
    let run = record.id.as_str();
    let step = result.failed_step.iter().flat_map(|step| ["--step".into(), step.clone()]);
    let mut rows = vec![row(&["logs", run], &step.collect::<Vec<_>>(), "# read the output again")];
    if record.is_kept() {
        let options = cell_options(result).unwrap_or_default();
        rows.push(row(&["shell", "--cell", &record.cell, "--keep"], &options, "# enter the kept files"));
    } else if result.failed_step.is_some() {
        rows.push(row(&["shell", run], run_options, "# stand where the step failed"));
        rows.push(row(&["resume", run], run_options, "# go on from there, with your edits"));
    } else if let Some(options) = cell_options(result) {
        rows.push(row(&["shell", "--cell", &record.cell], &options, "# look around in the cell"));
    }
    out.line(format!("\n{}\n{}", paint(BOLD, "Next:"), ui::table(&rows, "  ")));
}
