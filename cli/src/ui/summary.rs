//! The tables that end a run.

use repro_cache::Store;
use repro_core::CellResult;
use repro_model::{Outcome, RunRecord, StepRecord};

use super::{BOLD, DIM, GREEN, RED, YELLOW, paint, plain, table};

/// How many annotations a summary lists, and how many lines of a failed log.
const SHOWN: usize = 10;

/// Formats an outcome as a coloured word. `None` is a run that has not ended.
pub fn outcome(outcome: Option<Outcome>) -> String {
    match outcome {
        Some(Outcome::Success) => paint(GREEN, "ok"),
        Some(Outcome::Failure) => paint(RED, "failed"),
        Some(Outcome::Cancelled) => paint(YELLOW, "cancelled"),
        Some(Outcome::Skipped) => paint(DIM, "skipped"),
        None => paint(YELLOW, "running"),
    }
}

/// Formats a time in the user's time zone.
pub fn moment(time: jiff::Timestamp) -> String {
    time.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%Y-%m-%d %H:%M").to_string()
}

pub fn duration(milliseconds: u64) -> String {
    match milliseconds {
        ..1000 => format!("{milliseconds} ms"),
        1000..60_000 => format!("{:.1} s", milliseconds as f64 / 1000.0),
        _ => format!("{} min {} s", milliseconds / 60_000, milliseconds / 1000 % 60),
    }
}

/// Lists each step with its result and its time, and then the result of the cell.
pub fn run_summary(record: &RunRecord) -> String {
    let mut rows: Vec<_> = record.steps.iter().map(step_row).collect();
    if let Some(current) = rows.last_mut().filter(|_| record.result.is_none()) {
        *current = vec![outcome(None), current[1].clone()];
    }
    let time = record.result.map(|_| format!(" in {}", duration(record.duration_ms))).unwrap_or_default();
    let verdict =
        format!("{}: {}{time}, run {}", paint(BOLD, &record.name), outcome(record.result), record.id);
    let parts = [
        table(&rows, "  "),
        annotations(record),
        record.compiler_cache.map(|used| format!("  Compiler cache: {used}")).unwrap_or_default(),
        verdict,
        plain(record.error.as_deref().unwrap_or_default()),
    ];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}

/// Lists the first line of each annotation, the most severe first.
fn annotations(record: &RunRecord) -> String {
    let mut all: Vec<_> = record.steps.iter().flat_map(|step| &step.annotations).collect();
    all.sort_by_key(|one| std::cmp::Reverse(one.level as u8));
    let line = |one: &&repro_model::Annotation| {
        plain(&format!("  {}{}", one.heading(), one.message.lines().next().unwrap_or_default()))
    };
    let more = (all.len() > SHOWN)
        .then(|| format!("  and {} more, which `repro show {}` lists", all.len() - SHOWN, record.id));
    all.iter().take(SHOWN).map(line).chain(more).collect::<Vec<_>>().join("\n")
}

/// Returns, for each cell that failed, the last lines of its failed step.
pub fn failure_log_tails(store: &Store, results: &[CellResult]) -> impl Iterator<Item = String> {
    results.iter().filter_map(|result| {
        let record = result.record.as_ref().filter(|_| result.result == Outcome::Failure)?;
        let position = record.first_failure()?;
        let end = store.end_of_log(&record.id, position, 4096).ok()?;
        let end = anstream::adapter::strip_bytes(&end).into_vec();
        let lines: Vec<String> =
            String::from_utf8_lossy(&end).lines().map(|line| format!("\n  {}", plain(line))).collect();
        let heading = paint(BOLD, &format!("{}: {}", record.cell, record.steps[position].failure()));
        Some(format!("\n{heading}{}", lines[lines.len().saturating_sub(SHOWN)..].concat()))
    })
}

fn step_row(step: &StepRecord) -> Vec<String> {
    let code = step.exit_code.filter(|code| *code != 0 && step.outcome == Outcome::Failure);
    let cause = step.reason.as_ref().and_then(|reason| reason.lines().next()).map(String::from);
    let tolerated = (step.outcome != step.conclusion).then(|| "continue-on-error".into());
    let saved = step.saved_ms.map(|saved| format!("cached, saved {}", duration(saved)));
    let notes: Vec<String> = cause
        .or(code.map(|code| format!("exit code {code}")))
        .into_iter()
        .chain(tolerated)
        .chain(saved)
        .collect();
    let time = if step.outcome == Outcome::Skipped { String::new() } else { duration(step.duration_ms) };
    vec![outcome(Some(step.outcome)), plain(&shortened(&step.name)), time, paint(DIM, &notes.join(", "))]
}

pub fn shortened(name: &str) -> String {
    const MAX: usize = 60;
    if name.chars().count() > MAX {
        name.chars().take(MAX - 3).chain("...".chars()).collect()
    } else {
        name.into()
    }
}

/// Formats a table with one row for each cell.
pub fn results_table(results: &[CellResult]) -> String {
    let row = |result: &CellResult| {
        let (run, time) = result
            .record
            .as_ref()
            .map(|run| (run.id.to_string(), duration(run.duration_ms)))
            .unwrap_or_default();
        let tolerated =
            (result.tolerated && result.result == Outcome::Failure).then_some("continue-on-error");
        let note = result
            .reason
            .as_deref()
            .and_then(|reason| reason.lines().next())
            .or(tolerated)
            .unwrap_or_default();
        vec![outcome(Some(result.result)), result.cell.id.to_string(), run, time, paint(DIM, note)]
    };
    table(&results.iter().map(row).collect::<Vec<_>>(), "  ")
}
