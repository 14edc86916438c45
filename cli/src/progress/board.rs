//! Shows cells that run side by side: a line for each on a terminal, else their output under their ids.

use std::collections::{HashMap, HashSet};
use std::io::{self, IsTerminal};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use repro_core::{Event, Reporter};
use repro_envs::Progress;

use super::can_redraw;
use crate::failure;
use crate::ui::{self, BOLD, CYAN, Out, outcome, paint, run_summary};

/// An unfinished line is printed once it is longer than this.
const MAX_LINE_BYTES: usize = 64 << 10;
/// Labels the events that belong to no cell.
const NO_CELL: &str = "repro";

pub struct Board {
    out: Out,
    /// The cells' status lines, which only a terminal gets.
    bars: Option<MultiProgress>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    rows: HashMap<String, Row>,
    /// The messages shown so far, so that one which many cells report is shown once.
    said: HashSet<String>,
}

#[derive(Default)]
struct Row {
    bar: Option<ProgressBar>,
    step: String,
    /// The output since the last line break.
    open: Vec<u8>,
}

impl Board {
    pub fn new(out: Out) -> Self {
        let is_terminal = can_redraw() && (matches!(out, Out::Stderr) || io::stdout().is_terminal());
        Self { out, bars: is_terminal.then(MultiProgress::new), state: Mutex::default() }
    }

    fn above_bars(&self, print: impl FnOnce()) {
        match &self.bars {
            Some(bars) => bars.suspend(print),
            None => print(),
        }
    }

    /// Shows what the cell is doing now.
    fn status(&self, cell: &str, row: &mut Row, text: &str) {
        let Some(bars) = &self.bars else {
            return self.out.line(format!("[{cell}] {} {}", paint(CYAN, "==>"), paint(BOLD, text)));
        };
        let new = || {
            let style = ProgressStyle::with_template("{spinner} {elapsed:>4} {prefix:.bold}  {wide_msg}")
                .expect("the template is valid");
            let bar = bars.add(ProgressBar::new_spinner().with_style(style).with_prefix(cell.to_owned()));
            bar.enable_steady_tick(Duration::from_millis(200));
            bar
        };
        row.step = ui::plain(text);
        row.bar.get_or_insert_with(new).set_message(row.step.clone());
    }

    fn output(&self, cell: &str, row: &mut Row, bytes: &[u8]) {
        row.open.extend_from_slice(bytes);
        let whole = row.open.iter().rposition(|byte| *byte == b'\n').map(|last| last + 1);
        let Some(end) = whole.or((row.open.len() > MAX_LINE_BYTES).then_some(row.open.len())) else { return };
        let ended: Vec<u8> = row.open.drain(..end).collect();
        let mut lines = ended.strip_suffix(b"\n").unwrap_or(&ended).split(|byte| *byte == b'\n');
        match &row.bar {
            Some(bar) => {
                let last = anstream::adapter::strip_bytes(lines.next_back().unwrap_or_default()).into_vec();
                bar.set_message(format!("{}: {}", row.step, ui::plain(&String::from_utf8_lossy(&last))));
            }
            None => self.out.output(
                &lines
                    .flat_map(|line| [b"[", cell.as_bytes(), b"] ", line, b"\n"])
                    .collect::<Vec<_>>()
                    .concat(),
            ),
        }
    }
}

impl Reporter for Board {
    fn report(&self, event: Event) {
        self.report_of(NO_CELL, event);
    }

    fn report_of(&self, cell: &str, event: Event) {
        let State { rows, said } = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let row = rows.entry(cell.into()).or_default();
        if !matches!(event, Event::Output(_) | Event::Progress(_) | Event::Group(_) | Event::Mask(_))
            && !row.open.is_empty()
        {
            self.output(cell, row, b"\n");
        }
        let mut once = |text: &str, print: &dyn Fn()| {
            if said.insert(text.into()) {
                self.above_bars(print);
            }
        };
        match event {
            Event::Diagnostic(file, fault) => {
                once(&format!("{} {fault:?}", file.path), &|| ui::diagnostic(file, fault))
            }
            Event::Note(text) => once(text, &|| ui::note(text)),
            Event::Warning(text) => once(text, &|| ui::warning(text)),
            Event::Progress(Progress::Note(text)) => once(&text, &|| ui::note(&text)),
            Event::Progress(Progress::Warning(text)) => once(&text, &|| ui::warning(&text)),
            Event::Progress(Progress::Task { title, .. }) => self.status(cell, row, &title),
            Event::CellStarted(record) => self.status(cell, row, &format!("Starting run {}", record.id)),
            Event::StepStarted(name) => self.status(cell, row, name),
            Event::Output(bytes) => self.output(cell, row, bytes),
            Event::TaskEnded => {
                if cell == NO_CELL
                    && let Some(bar) = row.bar.take()
                {
                    bar.finish_and_clear();
                }
            }
            Event::Progress(Progress::Bytes(_))
            | Event::StepFinished(_)
            | Event::Group(_)
            | Event::Mask(_) => {}
            Event::CellFinished(result) => {
                if let Some((bars, bar)) =
                    self.bars.as_ref().zip(rows.remove(cell).and_then(|mut row| row.bar.take()))
                {
                    bar.finish_and_clear();
                    bars.remove(&bar);
                }
                if let Some(fault) = &result.fault {
                    once(&fault.to_string(), &|| drop(failure::show(fault)));
                }
                let text = match result.record.as_ref().filter(|_| self.bars.is_none()) {
                    Some(record) => run_summary(record)
                        .lines()
                        .map(|line| format!("[{cell}] {line}"))
                        .collect::<Vec<_>>()
                        .join("\n"),
                    None => {
                        let why =
                            result.reason.as_ref().filter(|_| result.is_lost()).map(|why| format!(": {why}"));
                        format!(
                            "[{cell}] {}{}",
                            outcome(Some(result.result)),
                            ui::plain(&why.unwrap_or_default())
                        )
                    }
                };
                self.above_bars(|| self.out.line(text));
            }
        }
    }
}

impl Drop for Row {
    fn drop(&mut self) {
        if let Some(bar) = &self.bar {
            bar.finish_and_clear();
        }
    }
}
