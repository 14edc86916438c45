//! What `--dry-run` prints.

use repro_plan::{CellForecast, DryRun, StepForecast, Would};

use super::{BOLD, DIM, GREEN, RED, YELLOW, paint, plain, table};

fn word(would: Would) -> String {
    match would {
        Would::Run => paint(GREEN, "run"),
        Would::Depend => paint(YELLOW, "maybe"),
        Would::Recover => paint(YELLOW, "on failure"),
        Would::Skip => paint(DIM, "skip"),
    }
}

fn step_rows(steps: &[StepForecast], depth: usize, rows: &mut Vec<Vec<String>>) {
    for step in steps {
        let name = "  ".repeat(depth) + &plain(&super::summary::shortened(&step.name));
        rows.push(vec![word(step.would), name, paint(DIM, step.reason.as_deref().unwrap_or_default())]);
        step_rows(&step.steps, depth + 1, rows);
    }
}

fn cell(cell: &CellForecast) -> String {
    let reason = cell.reason.as_ref().map(|reason| format!(": {}", plain(reason))).unwrap_or_default();
    let mut lines = vec![format!("{}  {}{reason}", paint(BOLD, &cell.id), word(cell.would))];
    let mut rows = Vec::new();
    if cell.would != Would::Skip {
        step_rows(&cell.steps, 0, &mut rows);
        if !rows.is_empty() {
            lines.push(table(&rows, "  "));
        }
        for what in &cell.unsupported {
            lines.push(format!("  {} {}", paint(RED, "not supported:"), plain(what)));
        }
    }
    lines.join("\n")
}

fn list<'a>(title: &str, items: impl IntoIterator<Item = (&'a String, &'a String)>) -> Option<String> {
    let rows: Vec<_> = items.into_iter().map(|(name, how)| vec![plain(name), paint(DIM, how)]).collect();
    (!rows.is_empty()).then(|| format!("{}\n{}", paint(BOLD, title), table(&rows, "  ")))
}

pub fn forecast(found: &DryRun) -> String {
    let count = |would| found.cells.iter().filter(|cell| cell.would == would).count();
    let total = format!(
        "Cells: {} in all, {} would run, {} might, {} would not",
        found.cells.len(),
        count(Would::Run),
        count(Would::Depend) + count(Would::Recover),
        count(Would::Skip)
    );
    let lists = [
        list("Actions:", &found.actions),
        list("Images:", &found.images),
        list("Secrets:", &found.secrets),
        Some(total),
    ];
    found.cells.iter().map(cell).chain(lists.into_iter().flatten()).collect::<Vec<_>>().join("\n\n")
}
