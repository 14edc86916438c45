//! Notes which lines of each step's log lie in a group. The log's text cannot say, since any program may print a line
//! that looks like a title.

use std::collections::HashMap;

use repro_model::{CommitSummary, LogGroup};

/// Later groups of a step are not noted, and their lines are shown unfolded.
const MAX_GROUPS: usize = 1000;

#[derive(Default)]
pub struct Groups(HashMap<usize, OfStep>);

#[derive(Default)]
struct OfStep {
    /// How many lines of the log have ended.
    lines: u64,
    open: Option<LogGroup>,
    closed: Vec<LogGroup>,
}

impl Groups {
    pub(super) fn count(&mut self, step: usize, written: &[u8]) {
        self.0.entry(step).or_default().lines += memchr::memchr_iter(b'\n', written).count() as u64;
    }

    /// Begins a group at the line that has just ended, which is its title.
    pub(super) fn open(&mut self, step: usize, title: &str) {
        let step = self.0.entry(step).or_default();
        step.open =
            Some(LogGroup { title: CommitSummary::first_line(title), first: step.lines, last: step.lines });
    }

    pub(super) fn close(&mut self, step: usize) {
        let step = self.0.entry(step).or_default();
        if let Some(group) = step.open.take().filter(|_| step.closed.len() < MAX_GROUPS) {
            step.closed.push(LogGroup { last: step.lines, ..group });
        }
    }

    /// Returns the groups of a step that has ended.
    pub fn take(&mut self, step: usize) -> Vec<LogGroup> {
        self.close(step);
        std::mem::take(&mut self.0.entry(step).or_default().closed)
    }
}

#[cfg(test)]
mod tests {
    use crate::{Event, Log, Masker, Reporter};

    struct Silent;

    impl Reporter for Silent {
        fn report(&self, _: Event) {}
    }

    #[test]
    fn a_group_ends_at_its_end_at_the_next_group_or_with_its_step() {
        let mut log = Log::new(Masker::default(), &Silent, None);
        log.line(0, "-- only looks like a title").unwrap();
        log.group(0, Some("one")).unwrap();
        log.line(1, "of another step").unwrap();
        log.line(0, "a\nb").unwrap();
        log.group(0, Some("two")).unwrap();
        log.group(0, None).unwrap();
        log.line(0, "outside").unwrap();
        log.group(0, Some("three")).unwrap();
        log.line(0, "c").unwrap();
        let groups = log.groups.take(0);
        let shown = groups.iter().map(|group| format!("{} {}-{}", group.title, group.first, group.last));
        assert_eq!(Vec::from_iter(shown), ["one 2-4", "two 5-5", "three 7-8"]);
    }
}
