//! `repro runs`, `repro show` and `repro logs`

use std::fmt;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::PathBuf;

use fs_err::File;
use repro_cache::{LegacyRunExaminer, RunQuery};
use repro_core::{Error, Result};
use repro_model::{Deviation, Outcome, Repeats, RunRecord, StepRecord, TestReport};
use serde::{Serialize, Serializer};
use serde_json::json;

use crate::args::Global;
use crate::failure::{Exit, SUCCESS};
use crate::history::{find, with_deviations};
use crate::io_error::cannot;
use crate::ui::{self, BOLD, CYAN, DIM, Out, paint, plain};
use crate::{json, settings, setup};

pub fn list(global: &Global, limit: u32) -> Exit {
    let project = setup::project()?;
    let store = settings::store()?;
    let examiner = LegacyRunExaminer::default();
    let runs = store.runs(RunQuery { project: Some(&project.id), id_prefix: "", limit })?;
    let runs: Vec<RunRecord> = runs.into_iter().map(|run| with_deviations(&store, run, &examiner)).collect();
    if global.json {
        Out::Stdout.json(&runs.iter().map(json::run).collect::<Vec<_>>());
    } else if runs.is_empty() {
        ui::note(&format!("{} has no runs yet", project.id));
    } else {
        let row = |run: &RunRecord| {
            vec![
                run.id.to_string(),
                ui::outcome(run.result),
                ui::moment(run.started),
                ui::duration(run.duration_ms),
                run.cell.clone(),
                paint(DIM, if run.is_clean() { "yes" } else { "no" }),
            ]
        };
        Out::Stdout.line(ui::titled_table(
            &["RUN", "RESULT", "STARTED", "TIME", "CELL", "CLEAN"],
            runs.iter().map(row),
        ));
    }
    Ok(SUCCESS)
}

pub fn show(global: &Global, name: &str) -> Exit {
    let store = settings::store()?;
    let run = with_deviations(&store, find(global, &store, name)?, &LegacyRunExaminer::default());
    if global.json {
        Out::Stdout.json(&json!({"cells": [json::run(&run)]}));
        return Ok(SUCCESS);
    }
    let facts = [
        ("Cell", run.cell.clone()),
        ("Workflow", format!("{} of {}", run.workflow, run.project)),
        ("Event", format!("{} at {}", run.event, run.git_ref)),
        ("Commit", run.sha.clone()),
        ("Started", ui::moment(run.started)),
        (
            "Rootfs",
            format!("{} {}", run.base, run.rootfs.map(|rootfs| rootfs.0.to_string()).unwrap_or_default()),
        ),
    ];
    let left_out = store.lease()?.inputs_to_read(&run).map(|inputs| inputs.left_out).unwrap_or_default();
    let repeats = run.repeats.iter().map(|repeats| match repeats {
        Repeats::Flake(of) => ("Tries", format!("run {of}")),
        Repeats::Replay(of) => ("Replays", format!("run {of}")),
        Repeats::Resume(of) => ("Resumes", format!("run {of}")),
    });
    let unclean =
        run.deviations.as_ref().and_then(Deviation::describe_all).map(|causes| ("Not clean", causes));
    let facts = facts
        .into_iter()
        .chain(run.conditions.facts())
        .chain(unclean)
        .chain(repeats)
        .chain(left_out.into_iter().map(|what| ("Left out", what)));
    let outputs = run.outputs.iter().map(|(name, value)| ("Output", format!("{name}={value}")));
    let rows = facts.chain(outputs).map(|(label, text)| vec![paint(BOLD, label), plain(&text)]);
    Out::Stdout.line(format!("{}\n\n{}", ui::table(&rows.collect::<Vec<_>>(), ""), ui::run_summary(&run)));
    for step in &run.steps {
        let annotations = step.annotations.iter().map(|note| note.heading() + &note.message);
        let notes: Vec<String> =
            annotations.chain(step.tests.as_ref().map(tests)).chain(step.summary.clone()).collect();
        if !notes.is_empty() {
            let notes = plain(notes.join("\n").trim_end());
            Out::Stdout.line(format!("\n{}\n{notes}", paint(BOLD, &step.name)));
        }
    }
    Ok(SUCCESS)
}

/// Lists the totals and the first few tests. The report has the failed tests first.
fn tests(report: &TestReport) -> String {
    const SHOWN: usize = 50;
    let mut lines = vec![format!("Tests: {}", report.totals())];
    let shown = report.cases.iter().take(SHOWN);
    lines.extend(shown.map(|test| format!("  {:7}  {}", test.outcome.as_str(), test.heading())));
    if report.cases.len() > SHOWN {
        lines.push(format!("  and {} more, which --json lists", report.cases.len() - SHOWN));
    }
    lines.join("\n")
}

#[derive(Serialize)]
struct StepLog<'a> {
    id: &'a Option<String>,
    name: &'a str,
    log: LogFile,
}

pub fn logs(global: &Global, name: &str, only: Option<&str>) -> Exit {
    let store = settings::store()?;
    let run = find(global, &store, name)?;
    let is_wanted = |(index, step): &(usize, &StepRecord)| match only {
        Some(only) => step.id.as_deref() == Some(only) || step.name == only || only.parse() == Ok(index + 1),
        None => step.outcome != Outcome::Skipped,
    };
    let steps: Vec<StepLog> = (run.steps.iter().enumerate())
        .filter(is_wanted)
        .map(|(index, step)| StepLog {
            id: &step.id,
            name: &step.name,
            log: LogFile(store.log_path(&run.id, index)),
        })
        .collect();
    if let Some(only) = only.filter(|_| steps.is_empty()) {
        let message = format!("run {} has no step with the id or name `{only}`", run.id);
        return Err(Error::with_hint(message, format!("`repro show {}` lists its steps", run.id)).into());
    }
    let printed = if global.json { print_json(&steps) } else { print_plain(&steps, only.is_none()) };
    match printed {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(cannot("print the logs")(error).into())
        }
        _ => Ok(SUCCESS),
    }
}

fn print_json(steps: &[StepLog]) -> io::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    serde_json::to_writer_pretty(&mut out, steps)?;
    writeln!(out).and_then(|()| out.flush())
}

fn print_plain(steps: &[StepLog], with_names: bool) -> io::Result<()> {
    for step in steps {
        if with_names {
            Out::Stdout.line(format!("{} {}", paint(CYAN, "==>"), paint(BOLD, step.name)));
        }
        let mut line_is_open = false;
        step.log.for_each_piece(|piece| {
            line_is_open = !piece.ends_with(b"\n");
            io::stdout().write_all(&Out::Stdout.localised(piece))
        })?;
        if line_is_open && with_names {
            Out::Stdout.line("");
        }
    }
    io::stdout().flush()
}

/// A step's log, which is streamed because it can be of any size.
struct LogFile(PathBuf);

impl LogFile {
    /// Reads the log in pieces. They end at line breaks where there are any, so that no character is cut.
    fn for_each_piece(&self, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        const PIECE: u64 = 256 << 10;
        let mut file = match File::open(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            file => BufReader::new(file?),
        };
        let mut piece = Vec::new();
        while file.by_ref().take(PIECE).read_to_end(&mut piece)? > 0 {
            file.by_ref().take(PIECE).read_until(b'\n', &mut piece)?;
            take(&piece)?;
            piece.clear();
        }
        Ok(())
    }
}

impl fmt::Display for LogFile {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self
            .for_each_piece(|piece| out.write_str(&String::from_utf8_lossy(piece)).map_err(io::Error::other))
        {
            // Only the formatter's own errors may be returned, so a read error becomes part of the text.
            Err(error) if error.get_ref().is_some_and(|cause| cause.is::<fmt::Error>()) => Err(fmt::Error),
            Err(error) => write!(out, "\nerror: {error}\n"),
            Ok(()) => Ok(()),
        }
    }
}

impl Serialize for LogFile {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
