//! Progress of work on the store. Work that is soon over shows none.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use indicatif::{ProgressBar, ProgressDrawTarget};
use repro_cache::{Meter, Totals, size};
use repro_core::{Interrupt, Result};

use crate::ui::Out;

/// Work shows no progress until it has taken this long.
const QUIET_MS: u64 = 1000;
/// Without a terminal, a line of progress is printed this often.
const LINE_MS: u64 = 5000;

pub struct Gauge {
    title: &'static str,
    bar: ProgressBar,
    start: Instant,
    /// When to show something next, in milliseconds from the start.
    next: AtomicU64,
    interrupt: &'static Interrupt,
}

impl Gauge {
    pub fn new(title: &'static str) -> Result<Self> {
        let bar = ProgressBar::with_draw_target(Some(0), ProgressDrawTarget::hidden());
        let bar = bar.with_style(super::style(true)).with_message(title);
        Ok(Self {
            title,
            bar,
            start: Instant::now(),
            next: QUIET_MS.into(),
            interrupt: crate::signals::watch()?,
        })
    }
}

impl Meter for Gauge {
    fn begin(&self, work: Totals) {
        self.bar.inc_length(work.bytes);
    }

    fn advance(&self, bytes: u64) {
        self.bar.inc(bytes);
        let now = self.start.elapsed().as_millis() as u64;
        // Many threads advance at once. Only the one that moves the deadline shows anything.
        let is_due = |next| (now >= next).then_some(now + LINE_MS);
        if self.next.fetch_update(Ordering::Relaxed, Ordering::Relaxed, is_due).is_err() {
            return;
        }
        match (super::can_redraw(), self.bar.length().unwrap_or(0)) {
            (true, _) if self.bar.is_hidden() => self.bar.set_draw_target(ProgressDrawTarget::stderr()),
            (true, _) => {}
            (false, 0) => Out::Stderr.line(format!("{}: listing files", self.title)),
            (false, all) => {
                Out::Stderr.line(format!("{}: {} of {}", self.title, size(self.bar.position()), size(all)))
            }
        }
    }

    fn should_stop(&self) -> bool {
        self.interrupt.is_cancelled()
    }
}

impl Drop for Gauge {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
