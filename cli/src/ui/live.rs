//! Shows a run as it happens.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use repro_envs::Progress;
use repro_runner::{Event, Reporter};

use super::{BOLD, CYAN, DIM, Out, paint, run_summary};

pub struct Live {
    /// Where steps are shown. Without it, only warnings and the building of layers are.
    steps: Option<Out>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    bar: Option<ProgressBar>,
    /// The last output did not end its line.
    line_is_open: bool,
}

impl Live {
    pub fn new(steps: Option<Out>) -> Self {
        Self { steps, state: Mutex::default() }
    }
}

impl Reporter for Live {
    fn report(&self, event: Event) {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let say = |text: String| self.steps.inspect(|out| out.line(&text));
        if !matches!(event, Event::Output(_) | Event::Group(_) | Event::Mask(_))
            && std::mem::take(&mut state.line_is_open)
        {
            say(String::new());
        }
        match event {
            Event::Diagnostic(file, diagnostic) => super::diagnostic(file, diagnostic),
            Event::Note(text) => super::note(text),
            Event::Warning(text) => super::warning(text),
            Event::Progress(progress) => state.progress(progress),
            Event::TaskEnded => state.clear(),
            Event::CellStarted(record) => {
                say(format!(
                    "{} {}",
                    paint(BOLD, &record.name),
                    paint(DIM, &format!("({}, run {})", record.cell, record.id))
                ));
            }
            Event::StepStarted(name) => drop(say(format!("{} {}", paint(CYAN, "==>"), paint(BOLD, name)))),
            Event::Output(bytes) => {
                self.steps.inspect(|out| out.raw(bytes));
                state.line_is_open = !bytes.ends_with(b"\n");
            }
            Event::StepFinished(_) | Event::Group(_) | Event::Mask(_) => {}
            Event::CellFinished(result) => {
                state.clear();
                match (&result.record, &result.fault) {
                    (Some(record), _) => drop(say(format!("\n{}", run_summary(record)))),
                    (_, Some(fault)) => drop(crate::failure::show(fault)),
                    _ if result.is_lost() => super::error(result.reason.as_deref().unwrap_or_default(), None),
                    _ => super::note(&format!("skipping {}", result.cell.id)),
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
            (Progress::Note(text), Some(bar)) => bar.suspend(|| super::note(&text)),
            (Progress::Note(text), None) => super::note(&text),
            (Progress::Warning(text), Some(bar)) => bar.suspend(|| super::warning(&text)),
            (Progress::Warning(text), None) => super::warning(&text),
        }
    }

    /// A terminal gets one line that is redrawn. A pipe gets a line for each task.
    fn begin(&mut self, title: String, bytes: Option<u64>) {
        self.clear();
        if !super::can_redraw() {
            let size = bytes.map(|bytes| format!(" ({})", HumanBytes(bytes))).unwrap_or_default();
            return Out::Stderr.line(format!("{title}{size}"));
        }
        let bar = ProgressBar::new(bytes.unwrap_or(0)).with_style(style(bytes.is_some())).with_message(title);
        bar.enable_steady_tick(Duration::from_millis(100));
        self.bar = Some(bar);
    }

    fn clear(&mut self) {
        self.bar.take().inspect(ProgressBar::finish_and_clear);
    }
}

pub(super) fn style(has_size: bool) -> ProgressStyle {
    let template =
        if has_size { "{msg} [{bar:30}] {bytes}/{total_bytes}" } else { "{spinner} {msg} ({elapsed})" };
    ProgressStyle::with_template(template).expect("the template is valid").progress_chars("=> ")
}

impl Drop for State {
    fn drop(&mut self) {
        self.clear();
    }
}
