//! Shows a run as it happens.

use std::collections::HashSet;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use indicatif::{HumanBytes, ProgressBar};
use repro_core::{Event, Reporter};
use repro_envs::Progress;

use super::{can_redraw, style};
use crate::failure;
use crate::ui::{self, BOLD, CYAN, DIM, Out, paint, run_summary};

pub struct Live {
    /// The stream that steps are shown on. Without one, only warnings and the building of layers are shown.
    steps: Option<Out>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    bar: Option<ProgressBar>,
    /// Whether the last output left its line unfinished.
    line_is_open: bool,
    notes: HashSet<String>,
}

impl Live {
    pub fn new(steps: Option<Out>) -> Self {
        Self { steps, state: Mutex::default() }
    }
}

impl Reporter for Live {
    fn report(&self, event: Event) {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let say = |text: String| {
            if let Some(out) = self.steps {
                out.line(text);
            }
        };
        if !matches!(event, Event::Output(_) | Event::Group(_) | Event::Mask(_) | Event::TaskEnded)
            && std::mem::take(&mut state.line_is_open)
        {
            say(String::new());
        }
        match event {
            Event::Diagnostic(file, diagnostic) => ui::diagnostic(file, diagnostic),
            Event::Note(text) => ui::note(text),
            Event::Warning(text) => ui::warning(text),
            Event::Progress(progress) => state.progress(progress),
            Event::TaskEnded => state.clear(),
            Event::CellStarted(record) => {
                say(format!(
                    "{} {}",
                    paint(BOLD, &record.name),
                    paint(DIM, &format!("({}, run {})", record.cell, record.id))
                ));
            }
            Event::StepStarted(name) => say(format!("{} {}", paint(CYAN, "==>"), paint(BOLD, name))),
            Event::Output(bytes) => {
                if let Some(out) = self.steps {
                    out.output(bytes);
                }
                state.line_is_open = !bytes.ends_with(b"\n");
            }
            Event::StepFinished(_) | Event::Group(_) | Event::Mask(_) => {}
            Event::CellFinished(result) => {
                state.clear();
                match (&result.record, &result.fault) {
                    (Some(record), _) => say(format!("\n{}", run_summary(record))),
                    (_, Some(fault)) => drop(failure::show(fault)),
                    _ if result.is_lost() => ui::error(result.reason.as_deref().unwrap_or_default(), None),
                    _ => ui::note(&format!("skipping {}", result.cell.id)),
                }
            }
        }
    }
}

impl State {
    fn progress(&mut self, progress: Progress) {
        match (progress, &self.bar) {
            (Progress::Task { title, bytes }, _) => self.begin(title, bytes),
            (Progress::Bytes(count), Some(bar)) => {
                bar.set_position(bar.position().saturating_add_signed(count))
            }
            (Progress::Bytes(_), None) => {}
            // Each cell of a command may give the same note about its layers.
            (Progress::Note(text), _) if !self.notes.insert(text.clone()) => {}
            (Progress::Note(text), Some(bar)) => bar.suspend(|| ui::note(&text)),
            (Progress::Note(text), None) => ui::note(&text),
            (Progress::Warning(text), Some(bar)) => bar.suspend(|| ui::warning(&text)),
            (Progress::Warning(text), None) => ui::warning(&text),
        }
    }

    /// Starts showing a task. A terminal gets one line that is redrawn, and a pipe gets a line for each task.
    fn begin(&mut self, title: String, bytes: Option<u64>) {
        self.clear();
        if !can_redraw() {
            let size = bytes.map(|bytes| format!(" ({})", HumanBytes(bytes))).unwrap_or_default();
            return Out::Stderr.line(format!("{title}{size}"));
        }
        let bar = ProgressBar::new(bytes.unwrap_or(0)).with_style(style(bytes.is_some())).with_message(title);
        bar.enable_steady_tick(Duration::from_millis(100));
        self.bar = Some(bar);
    }

    fn clear(&mut self) {
        if let Some(bar) = self.bar.take() {
            bar.finish_and_clear();
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.clear();
    }
}
