//! `repro cells`

use repro_plan::{Plan, PlannedCell};
use repro_workflow::Origin;

use crate::args::{Global, Situation};
use crate::failure::{BAD_INPUT, Exit, SUCCESS};
use crate::ui::{self, DIM, Out, paint, plain};
use crate::{json, setup};

pub fn run(global: &Global, situation: &Situation) -> Exit {
    let plan = setup::plan(global, situation)?;
    for file in &plan.files {
        for diagnostic in &file.diagnostics {
            ui::diagnostic(file, diagnostic);
        }
    }
    for (file, fault) in &plan.job_faults {
        ui::diagnostic(file, fault);
    }
    if global.json {
        Out::Stdout.json(&plan.cells.iter().map(|cell| json::cell(&plan, cell)).collect::<Vec<_>>());
    } else if !plan.cells.is_empty() {
        let rows = plan.cells.iter().map(|cell| row(&plan, cell));
        Out::Stdout.line(ui::titled_table(&["CELL", "NAME", "RUNS ON"], rows));
    }
    Ok(if is_bad_input(&plan, !global.workflows.is_empty()) { BAD_INPUT } else { SUCCESS })
}

fn row(plan: &Plan, planned: &PlannedCell) -> Vec<String> {
    let cell = &planned.cell;
    let note = match plan.why_left_out(planned) {
        Some(reason) => format!("cannot run here: {reason}"),
        None if cell.origin == Origin::AwaitsNeeds => "its matrix comes from the jobs that it needs".into(),
        None if planned.is_stand_in() => "its cells are known when the workflow that it calls is run".into(),
        None => String::new(),
    };
    vec![cell.id.to_string(), plain(&cell.name), plain(&cell.runs_on.join(", ")), paint(DIM, &note)]
}

/// Whether the command fails. A broken workflow does not block sound ones, unless the user named it.
fn is_bad_input(plan: &Plan, were_named: bool) -> bool {
    let mut broken = plan.files.iter().map(|file| plan.faults().any(|(faulty, _)| faulty.path == file.path));
    if were_named { broken.any(|is_broken| is_broken) } else { broken.all(|is_broken| is_broken) }
}
