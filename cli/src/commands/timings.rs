//! `repro show --timings`

use repro_cache::{LegacyRunExaminer, Store, size};
use repro_core::Result;
use repro_model::{Exchange, Outcome, RunRecord, StepRecord, Usage};
use serde::Serialize;
use serde_json::json;

use crate::args::Global;
use crate::failure::{Exit, SUCCESS};
use crate::ui::{self, BOLD, DIM, Out, paint, plain};
use crate::{history, json, settings};

/// What a step or a whole run took. A figure is `None` if it was not measured.
#[derive(Clone, Copy, Default, Serialize)]
struct Figures {
    duration_ms: Option<u64>,
    processor_ms: Option<u64>,
    peak_memory_bytes: Option<u64>,
    downloaded_bytes: Option<u64>,
}

struct Timings {
    run: RunRecord,
    /// One for each of the run's steps.
    steps: Vec<Figures>,
    total: Figures,
}

pub fn run(global: &Global, name: &str) -> Exit {
    let store = settings::store()?;
    let run = history::find(global, &store, name)?;
    let green = history::green_runs(&store, &run).find(|green| green.started < run.started);
    let green = green.map(|green| Timings::of(&store, green)).transpose()?;
    let own = Timings::of(&store, history::with_deviations(&store, run, &LegacyRunExaminer::default()))?;
    let in_green = |position| {
        let green = green.as_ref()?;
        Some(green.steps[counterpart(&own.run.steps, position, &green.run.steps)?])
    };
    let steps = own.run.steps.iter().zip(&own.steps).enumerate();
    let green_total = green.as_ref().map(|green| green.total);

    if global.json {
        let steps: Vec<_> = steps
            .map(|(position, (step, figures))| json!({"name": step.name, "run": figures, "green": in_green(position)}))
            .collect();
        let timings = json!({
            "green_run": green.as_ref().map(|green| &green.run.id), "steps": steps,
            "total": {"run": own.total, "green": green_total},
        });
        Out::Stdout.json(&json!({"cells": [json::run(&own.run)], "timings": timings}));
        return Ok(SUCCESS);
    }

    let mut rows: Vec<_> = steps
        .map(|(position, (step, figures))| row(plain(&title(step)), *figures, in_green(position)))
        .collect();
    rows.push(row(paint(DIM, "Outside the steps"), own.rest(), green.as_ref().map(Timings::rest)));
    rows.push(row(paint(BOLD, "Total"), own.total, green_total));
    let beside = match &green {
        Some(green) => {
            format!("In brackets: the last green run, {} of {}", green.run.id, ui::moment(green.run.started))
        }
        None => "No earlier run of this cell was clean and green".into(),
    };
    Out::Stdout.line(format!(
        "{}: {}, run {}\n{beside}\n\n{}",
        paint(BOLD, &own.run.name),
        ui::outcome(own.run.result),
        own.run.id,
        ui::titled_table(&["STEP", "TIME", "PROCESSOR", "PEAK MEMORY", "DOWNLOADS"], rows)
    ));
    Ok(SUCCESS)
}

impl Timings {
    fn of(store: &Store, run: RunRecord) -> Result<Self> {
        // A run has no inputs until it ends, and no tape if it used the host's network.
        let inputs = store.lease()?.inputs_to_read(&run).ok().filter(|_| run.is_replayable || run.is_trial());
        let tape = inputs.map(|inputs| inputs.exchanges);
        let of_step = |(position, step): (usize, &StepRecord)| {
            if step.outcome == Outcome::Skipped {
                return Figures::default();
            }
            // The tape also has what a stored step fetched when it really ran.
            let is_own = |exchange: &&Exchange| exchange.step == position && step.saved_ms.is_none();
            let sizes =
                tape.as_ref().map(|tape| tape.iter().filter(is_own).filter_map(|exchange| exchange.body));
            Figures::new(
                Some(step.duration_ms),
                step.usage,
                sizes.map(|sizes| sum(sizes.map(|(_, size)| size))),
            )
        };
        let steps: Vec<Figures> = run.steps.iter().enumerate().map(of_step).collect();
        let usage = run.steps.iter().map(|step| step.usage).fold(None, Usage::total);
        let downloaded = tape.map(|_| sum(steps.iter().filter_map(|step| step.downloaded_bytes)));
        let total = Figures::new(run.result.map(|_| run.duration_ms), usage, downloaded);
        Ok(Self { run, steps, total })
    }

    /// The time for layers, the sandbox and the record. Steps in the background overlap, and can hide it.
    fn rest(&self) -> Figures {
        let in_steps = sum(self.steps.iter().filter_map(|step| step.duration_ms));
        Figures::new(self.total.duration_ms.and_then(|all| all.checked_sub(in_steps)), None, None)
    }
}

impl Figures {
    fn new(duration_ms: Option<u64>, usage: Option<Usage>, downloaded_bytes: Option<u64>) -> Self {
        Self {
            duration_ms,
            processor_ms: usage.map(|usage| usage.processor_ms),
            peak_memory_bytes: usage.map(|usage| usage.peak_memory_bytes),
            downloaded_bytes,
        }
    }

    fn columns(self) -> [Option<String>; 4] {
        [
            self.duration_ms.map(ui::duration),
            self.processor_ms.map(ui::duration),
            self.peak_memory_bytes.map(size),
            self.downloaded_bytes.filter(|bytes| *bytes > 0).map(size),
        ]
    }
}

/// A bundle's record may hold any numbers.
fn sum(numbers: impl Iterator<Item = u64>) -> u64 {
    numbers.fold(0, u64::saturating_add)
}

fn title(step: &StepRecord) -> String {
    let mark = match step.outcome {
        Outcome::Success if step.saved_ms.is_some() => ", cached".into(),
        Outcome::Success => String::new(),
        other => format!(", {}", other.as_str()),
    };
    ui::shortened(&step.name) + &mark
}

fn row(title: String, own: Figures, green: Option<Figures>) -> Vec<String> {
    let cell = |(own, green): (Option<String>, Option<String>)| {
        let beside = green.map(|green| paint(DIM, &format!(" ({green})")));
        own.unwrap_or("-".into()) + &beside.unwrap_or_default()
    };
    let cells = own.columns().into_iter().zip(green.unwrap_or_default().columns()).map(cell);
    [title].into_iter().chain(cells).collect()
}

/// Finds the step at `position` among another run's, whose workflow may have had more steps or fewer. Steps with one
/// name pair up in order.
fn counterpart(own: &[StepRecord], position: usize, others: &[StepRecord]) -> Option<usize> {
    let has_name = |step: &StepRecord| step.name == own[position].name;
    let earlier = own[..position].iter().filter(|step| has_name(step)).count();
    (0..others.len()).filter(|other| has_name(&others[*other])).nth(earlier)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_pair_up_by_name_and_then_by_order() {
        let steps = |names: &str| {
            names.split(' ').map(|name| StepRecord::skipped(None, name.into())).collect::<Vec<_>>()
        };
        let own = steps("new make test make make");
        let paired: Vec<_> =
            (0..own.len()).map(|position| counterpart(&own, position, &steps("make make test"))).collect();
        assert_eq!(paired, [None, Some(0), Some(2), Some(1), None]);
    }
}
