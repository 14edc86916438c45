//! `repro flake`

use repro_core::{CellResult, Result};
use repro_runner::{FlakeOptions, FlakeOutcome, Options, Rate, Runner, Tally, Try};
use serde_json::{Value, json};

use super::recorded::{Granted, with_recorded};
use crate::args::{Flake, Global};
use crate::conclusion::suggest;
use crate::failure::{Exit, FAILED, INTERRUPTED, SUCCESS};
use crate::progress::{Live, Tries};
use crate::ui::{self, BOLD, DIM, GREEN, Out, RED, paint, plain};
use crate::{json, settings, setup, signals};

/// How many tests that failed are printed. The JSON has all tests.
const LISTED_TESTS: usize = 40;

pub fn run(global: &Global, arguments: &Flake) -> Exit {
    let out = Out::human(global.json);
    let run_options = arguments.steps.grants.resume_options(global, &arguments.steps.secrets);
    let tally = match make_tries(global, arguments, out)? {
        FlakeOutcome::Tried(tally) => tally,
        FlakeOutcome::SetupFailed(result) => return setup_failed(global, *result, &run_options),
    };
    out.line(summary(&tally));
    if let Some(failed) = tally.tries.iter().find(|ended| ended.has_failed()) {
        if tally.failed() == tally.tries.len() && tally.tries.len() > 1 {
            let advice = if tally.first_step > 0 { ". If a build passes, try --from 1" } else { "" };
            ui::hint(&format!("every try failed, so this is no matter of chance{advice}"));
        }
        out.line(next_commands(failed, &run_options));
    }
    if global.json {
        Out::Stdout.json(&document(&tally));
    }
    Ok(match tally.failed() {
        _ if signals::watch()?.is_cancelled() => INTERRUPTED,
        0 => SUCCESS,
        _ => FAILED,
    })
}

fn make_tries(global: &Global, arguments: &Flake, out: Out) -> Result<FlakeOutcome> {
    let steps = &arguments.steps;
    let reporter = &Live::new(Some(out));
    let wanted = &FlakeOptions {
        count: arguments.count,
        jobs: arguments.jobs.into(),
        from: arguments.from.as_deref(),
        first_seed: arguments.seed.unwrap_or_else(|| repro_cache::random_run_id().number()),
        reporter: &Tries::new(out, arguments.count),
    };
    if let Some(run) = &arguments.run {
        let granted = Granted {
            secrets: &steps.secrets,
            grants: &steps.grants,
            offline: steps.offline,
            online: arguments.online,
        };
        return with_recorded(global, run, granted, reporter, |host, recorded| recorded.flake(host, wanted));
    }
    let plan = &setup::plan(global, &arguments.situation)?;
    let cell = setup::select(plan, |plan| plan.select_one(arguments.cell.as_deref().unwrap_or_default()))?;
    let pins = plan.pins(setup::policy(steps), true)?;
    let options = &Options { force: true, no_needs: arguments.no_needs, ..setup::options(steps, pins)? };
    let store = &settings::shared_store(global, &plan.project.id, steps.offline)?;
    Runner { plan, store, options, reporter, interrupt: signals::watch()? }.flake(cell, wanted)
}

fn setup_failed(global: &Global, result: CellResult, run_options: &[String]) -> Exit {
    let advice = result.failed_step.as_ref().and_then(|step| shlex::try_quote(step).ok());
    let advice = advice.map(|step| format!("if that step is the flaky one, pass --from {step}"));
    ui::error("the setup failed, so nothing was tried", advice.as_deref());
    if global.json {
        Out::Stdout.json(&json!({"cells": [], "flake": null, "setup": json::result(&result)}));
    }
    suggest(Out::human(global.json), &[result], run_options, |_| None);
    Ok(FAILED)
}

fn rate_row(rate: &Rate, name: &str, note: &str) -> Vec<String> {
    let Rate { tries, failed, run } = rate;
    let share =
        if *tries == 0 { String::new() } else { format!("{:.1}%", 100.0 * *failed as f64 / *tries as f64) };
    vec![
        paint(if *failed == 0 { DIM } else { RED }, &format!("{failed} of {tries}")),
        share,
        run.as_ref().map(ToString::to_string).unwrap_or_default(),
        plain(name),
        paint(DIM, &ui::shortened(note.lines().next().unwrap_or_default())),
    ]
}

fn summary(tally: &Tally) -> String {
    let steps = tally.steps().into_iter().map(|step| rate_row(&step.rate, &ui::shortened(&step.name), ""));
    let mut parts = vec![ui::titled_table(&["Failed", "Rate", "Run", "Step"], steps)];
    let tests = tally.tests();
    let failing = tests.iter().take_while(|test| test.rate.failed > 0).count();
    if failing > 0 {
        let rows = tests.iter().take(failing.min(LISTED_TESTS)).map(|test| {
            let name = if test.suite.is_empty() {
                test.name.clone()
            } else {
                format!("{}: {}", test.suite, test.name)
            };
            rate_row(&test.rate, &name, test.message.as_deref().unwrap_or_default())
        });
        let more = (failing > LISTED_TESTS)
            .then(|| format!("\nand {} more, which --json lists", failing - LISTED_TESTS));
        parts.push(ui::titled_table(&["Failed", "Rate", "Run", "Test"], rows) + &more.unwrap_or_default());
    }
    let style = if tally.failed() == 0 { GREEN } else { RED };
    let verdict = paint(style, &format!("{} of {} tries failed", tally.failed(), tally.tries.len()));
    let of_tests = (!tests.is_empty()).then(|| format!(", and {failing} of {} tests", tests.len()));
    parts.push(verdict + &of_tests.unwrap_or_default());
    format!("\n{}", parts.join("\n\n"))
}

fn next_commands(failed: &Try, options: &[String]) -> String {
    let run = failed.record.id.as_str();
    let row = |command: &str, options: &[String], purpose| {
        let words = ["repro", command, run].into_iter().chain(options.iter().map(String::as_str));
        vec![shlex::try_join(words).unwrap_or_default(), paint(DIM, purpose)]
    };
    let step: Vec<String> =
        failed.failed_step.iter().flat_map(|step| ["--step".into(), step.clone()]).collect();
    let rows = [
        row("logs", &step, "# read the output of a try that failed"),
        row("shell", options, "# stand where it failed, with its seed"),
        row("resume", options, "# go on from there, with your edits"),
    ];
    format!("\n{}\n{}", paint(BOLD, "Next:"), ui::table(&rows, "  "))
}

fn document(tally: &Tally) -> Value {
    let cell = |ended: &Try| {
        let mut cell = json::run(&ended.record);
        cell["run"] = json!(ended.kept_run());
        cell["cores"] = json!(ended.cores);
        cell
    };
    json!({
        "cells": tally.tries.iter().map(cell).collect::<Value>(),
        "flake": {
            "from": tally.first_step + 1, "tries": tally.tries.len(), "failed": tally.failed(),
            "steps": tally.steps(), "tests": tally.tests(),
        },
    })
}
