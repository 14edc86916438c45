//! Chooses the cells of a build without a selector: from a list on the terminal, or by how they last ended.

use std::collections::HashSet;
use std::io::{self, IsTerminal};

use clap::builder::Resettable;
use clap::{CommandFactory, FromArgMatches};
use dialoguer::FuzzySelect;
use dialoguer::console::Term;
use repro_cache::RunQuery;
use repro_core::{Error, Result};
use repro_model::{Outcome, RunRecord};
use repro_plan::{Plan, PlannedCell};

use crate::args::Arguments;
use crate::io_error::cannot;
use crate::{settings, signals, ui};

/// Parses the command line. `build` needs a selector only where nobody can be asked for one.
pub fn parse_arguments() -> Arguments {
    let mut command = Arguments::command();
    if can_ask() {
        command = command.mut_subcommand("build", |build| {
            build.mut_arg("cells", |cells| cells.required_unless_present(Resettable::Reset))
        });
    }
    Arguments::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit())
}

/// Some CI systems give a job a terminal at which nobody sits.
fn can_ask() -> bool {
    let is_unattended =
        std::env::var_os("CI").is_some() || std::env::var_os("TERM").is_some_and(|kind| kind == "dumb");
    io::stdin().is_terminal() && io::stderr().is_terminal() && !is_unattended
}

/// Lets the user pick one of the cells that can run here. The one that ran last comes first.
pub fn ask(plan: &Plan) -> Result<Vec<&PlannedCell>> {
    let runs = verdicts(plan)?;
    let mut cells = plan.select_all();
    cells.retain(|cell| plan.why_left_out(cell).is_none());
    if cells.is_empty() {
        return Err(Error::with_hint("no cell can run here", "`repro cells` says why"));
    }
    if let Some(last) = runs.iter().find_map(|run| cells.iter().position(|cell| cell.covers(&run.cell))) {
        cells[..=last].rotate_right(1);
    }
    let row = |cell: &&PlannedCell| {
        let state = is_red(cell, &runs).map_or("", |is_red| if is_red { "last: failed" } else { "last: ok" });
        vec![ui::plain(cell.cell.id.as_str()), ui::plain(&cell.cell.name.replace('\n', " ")), state.into()]
    };
    let table = ui::table(&cells.iter().map(row).collect::<Vec<_>>(), "");
    // Ctrl-C would otherwise end the process while the cursor is hidden.
    signals::watch()?;
    let terminal = Term::stderr();
    let list = FuzzySelect::new().with_prompt("Which cell? Type to narrow").items(table.lines()).default(0);
    let picked = list.report(false).interact_on_opt(&terminal).map_err(io::Error::from);
    terminal.show_cursor().ok();
    let cell = match picked {
        Ok(Some(position)) => cells[position],
        Err(fault) if fault.kind() != io::ErrorKind::Interrupted => {
            return Err(cannot("ask for a cell")(fault));
        }
        _ => return Err(Error::Interrupted),
    };
    ui::note(&format!("next time, `--cell {}` selects it", cell.cell.id));
    Ok(vec![cell])
}

/// Selects the cells that were last red, among those that the selectors match if there are any.
pub fn last_red<'a>(plan: &'a Plan, selectors: &[String]) -> Result<Vec<&'a PlannedCell>> {
    let matched =
        selectors.iter().map(|selector| plan.select(selector)).collect::<Result<Vec<_>>>()?.concat();
    let is_matched =
        |cell: &&PlannedCell| matched.is_empty() || matched.iter().any(|one| one.cell.id == cell.cell.id);
    let runs = verdicts(plan)?;
    let red: Vec<_> =
        plan.selectable().filter(is_matched).filter(|cell| is_red(cell, &runs) == Some(true)).collect();
    if red.is_empty() {
        let which = if matched.is_empty() { "no cell" } else { "none of these cells" };
        return Err(Error::with_hint(
            format!("{which} was red in its last run"),
            "`repro runs` lists the project's runs",
        ));
    }
    Ok(red)
}

/// Lists each cell's last build that came to a verdict, the newest first.
fn verdicts(plan: &Plan) -> Result<Vec<RunRecord>> {
    let query = RunQuery { project: Some(&plan.project.id), id_prefix: "", limit: u32::MAX };
    let mut runs = settings::store()?.runs(query)?;
    let mut seen = HashSet::new();
    runs.retain(|run| {
        let has_verdict =
            matches!(run.result, Some(Outcome::Success | Outcome::Failure)) || run.has_timed_out();
        has_verdict && run.is_own_build() && seen.insert(run.cell.clone())
    });
    Ok(runs)
}

/// Returns `None` for a cell that has no verdict yet. One that stands for several goes by their latest build alone, since
/// an earlier matrix may have had cells that will never run again.
fn is_red(cell: &PlannedCell, verdicts: &[RunRecord]) -> Option<bool> {
    let mut own = verdicts.iter().filter(|run| cell.covers(&run.cell)).peekable();
    let build = &own.peek()?.build;
    Some(own.any(|run| run.build == *build && run.result != Some(Outcome::Success)))
}
