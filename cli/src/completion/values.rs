//! Finds the cells, steps and runs to offer. It asks no server, and reads no bundle.

use std::collections::HashSet;

use repro_cache::RunQuery;
use repro_core::{Error, Result};
use repro_model::{Outcome, RunRecord};
use repro_plan::{Plan, PlannedCell, display_name, with_matrix};

use super::request::{Kind, Request};
use crate::args::{Global, Situation};
use crate::{history, settings, setup, ui};

/// As many as `repro runs` lists.
const RUNS: u32 = 20;

/// Returns each value once, with a few words about it.
pub fn find(request: &Request) -> Result<Vec<(String, String)>> {
    if let Some(directory) = request.values_of("directory").last() {
        std::env::set_current_dir(directory)
            .map_err(|fault| Error::input(format!("-C {directory}: {fault}")))?;
    }
    let workflows = request.values_of("workflows").map(Into::into).collect();
    let global = Global { directory: None, workflows, json: false, remote: None, verbose: 0 };
    let plan = || setup::plan(&global, &Situation::default());
    let mut values = match (request.kind, request.earlier(Kind::Run).next()) {
        (Kind::Cell, _) => {
            plan()?.cells.iter().map(|it| (it.cell.id.to_string(), it.cell.name.clone())).collect()
        }
        (Kind::Run, _) => runs(&request.typed)?,
        (Kind::Step, Some(run)) if run == "last" || run.bytes().all(|byte| byte.is_ascii_hexdigit()) => {
            steps_of_run(&history::find(&global, &settings::store()?, run)?)
        }
        (Kind::Step, _) => steps_of_cells(&plan()?, request)?,
    };
    let mut seen = HashSet::new();
    values.retain(|(value, _)| !value.is_empty() && seen.insert(value.clone()));
    Ok(values)
}

fn runs(start: &str) -> Result<Vec<(String, String)>> {
    let project = setup::project()?.id;
    let runs =
        settings::store()?.runs(RunQuery { project: Some(&project), id_prefix: start, limit: RUNS })?;
    let describe = |run: &RunRecord| {
        let result = run.result.map_or("running", Outcome::as_str);
        (run.id.to_string(), format!("{} {result} {}", ui::moment(run.started), run.cell))
    };
    Ok([("last".into(), "the latest run".into())].into_iter().chain(runs.iter().map(describe)).collect())
}

fn steps_of_run(run: &RunRecord) -> Vec<(String, String)> {
    let steps = run.steps.iter().enumerate();
    steps.flat_map(|(position, step)| names(position, step.id.clone(), step.name.clone())).collect()
}

/// Lists the steps of the cells that the line has selected so far, or else of all cells.
fn steps_of_cells(plan: &Plan, request: &Request) -> Result<Vec<(String, String)>> {
    let selected =
        request.earlier(Kind::Cell).map(|selector| plan.select(selector)).collect::<Result<Vec<_>>>()?;
    let of_cell = |cell: &PlannedCell| {
        let context = with_matrix(&plan.context(&cell.workflow), &cell.cell);
        let steps = cell.steps().iter().enumerate();
        Vec::from_iter(
            steps.flat_map(|(position, step)| names(position, step.id.clone(), display_name(step, &context))),
        )
    };
    let cells = if selected.is_empty() { plan.select_all() } else { selected.concat() };
    Ok(cells.into_iter().flat_map(of_cell).collect())
}

fn names(position: usize, id: Option<String>, name: String) -> impl Iterator<Item = (String, String)> {
    [name].into_iter().chain(id).map(move |value| (value, format!("step {}", position + 1)))
}
