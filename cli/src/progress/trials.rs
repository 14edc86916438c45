//! Shows a search as it goes: one line for each trial.

use repro_core::{Event, Reporter};
use repro_envs::Progress;
use repro_runner::bisect::{News, Verdict};

use super::{Live, can_redraw};
use crate::ui::{self, BOLD, DIM, GREEN, Out, RED, YELLOW, paint, plain};

pub struct TrialLog {
    out: Out,
    live: Live,
}

impl TrialLog {
    pub fn new(out: Out) -> Self {
        Self { out, live: Live::new(None) }
    }

    pub fn tell(&self, news: News) {
        self.live.report(Event::TaskEnded);
        match news {
            News::Stage(text) => self.out.line(paint(BOLD, text)),
            News::Tried { label, verdict, run, is_earlier } => {
                let (style, word, why) = match verdict {
                    Verdict::Green => (GREEN, "green", String::new()),
                    Verdict::Red => (RED, "red", String::new()),
                    Verdict::Untestable { why, .. } => {
                        (YELLOW, "untestable", format!(": {}", why.lines().next().unwrap_or_default()))
                    }
                };
                let run = run.map(|run| {
                    let time = if is_earlier { "earlier".into() } else { ui::duration(run.duration_ms) };
                    paint(DIM, &format!("  (run {}, {time})", run.id))
                });
                let word = paint(style, &format!("{word:10}"));
                self.out.line(format!(
                    "  {word}  {}{}",
                    plain(&format!("{label}{why}")),
                    run.unwrap_or_default()
                ));
            }
        }
    }
}

impl Reporter for TrialLog {
    fn report(&self, event: Event) {
        // In a file, a line for each task of each trial would bury the verdicts.
        if can_redraw() || !matches!(event, Event::Progress(Progress::Task { .. })) {
            self.live.report(event);
        }
    }
}
