//! Shows the tries of `repro flake` as they end. Their output is not shown, since the runs that are kept have it.

use std::collections::HashSet;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use repro_core::{Event, Reporter};
use repro_envs::Progress;
use repro_model::{Level, Outcome};
use repro_runner::{FlakeReporter, Try};

use super::can_redraw;
use crate::ui::{self, BOLD, DIM, Out, paint, plain};

pub struct Tries {
    out: Out,
    count: u32,
    /// It is drawn only on a terminal, which then gets no line for a try that passes.
    bar: ProgressBar,
    /// The warnings shown so far, so that one which every try gives is shown once.
    said: Mutex<HashSet<String>>,
}

impl Tries {
    pub fn new(out: Out, count: u32) -> Self {
        let style = ProgressStyle::with_template("Trying [{bar:30}] {pos}/{len}, {eta} left");
        let bar =
            ProgressBar::hidden().with_style(style.expect("the template is valid").progress_chars("=> "));
        bar.set_length(count.into());
        Self { out, count, bar, said: Mutex::default() }
    }

    fn warn_once(&self, text: &str) {
        if self.said.lock().unwrap_or_else(PoisonError::into_inner).insert(text.into()) {
            self.bar.suspend(|| ui::warning(text));
        }
    }
}

impl Reporter for Tries {
    fn report(&self, event: Event) {
        match event {
            Event::Warning(text) => self.warn_once(text),
            Event::Progress(Progress::Warning(text)) => self.warn_once(&text),
            Event::StepFinished(step) => {
                let warnings = step.annotations.iter().filter(|it| it.level == Level::Warning);
                let escapes = warnings.filter(|it| it.message.contains(repro_job::ESCAPE_WARNING));
                escapes.for_each(|warning| self.warn_once(&warning.message));
            }
            _ => {}
        }
    }
}

impl FlakeReporter for Tries {
    fn tries_begin(&self, position: usize, step: &str) {
        let heading = format!("Each try begins at step {} ({step})", position + 1);
        let setup = if position == 0 { "." } else { ", from the state that the steps before it left." };
        self.out.line(format!(
            "\n{}{setup} {}",
            paint(BOLD, &heading),
            paint(DIM, "--from STEP chooses another.")
        ));
        if can_redraw() {
            self.bar.set_draw_target(ProgressDrawTarget::stderr());
            self.bar.reset();
            self.bar.enable_steady_tick(Duration::from_millis(200));
        }
    }

    fn try_ended(&self, ended: &Try) {
        self.bar.inc(1);
        if can_redraw() && !ended.has_failed() {
            return;
        }
        let Try { seed, cores, record, .. } = ended;
        let outcome = ui::outcome(Some(if ended.has_failed() { Outcome::Failure } else { Outcome::Success }));
        let cause =
            record.first_failure().map(|position| record.steps[position].failure()).or(record.error.clone());
        let cause = cause.as_deref().and_then(|cause| cause.lines().next()).unwrap_or_default();
        let kept = ended.kept_run().map(|run| plain(&format!(", run {run}: {cause}"))).unwrap_or_default();
        let cores = if *cores == 1 { "1 core".into() } else { format!("{cores} cores") };
        let conditions = paint(DIM, &format!("(seed {seed}, {cores}, load {})", record.conditions.load));
        let time = ui::duration(record.duration_ms);
        let line = format!("[{}/{}] {outcome} in {time} {conditions}{kept}", self.bar.position(), self.count);
        self.bar.suspend(|| self.out.line(line));
    }
}

impl Drop for Tries {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
