//! Speaks to GitHub's runner, when this process is a step of a job there.
//!
//! The runner obeys workflow commands in whatever a step prints. So any other output that looks like a
//! command gets a zero-width space inside its marker, which makes it harmless.

use std::borrow::Cow;
use std::sync::{Mutex, OnceLock, PoisonError};

use repro_core::{Event, Reporter};
use repro_model::{Annotation, Level, Outcome};

use super::Out;

const ZERO_WIDTH_SPACE: &str = "\u{200b}";

/// The current lines of standard output and standard error, indexed by [`Out`]. It is set only on GitHub.
static LINES: OnceLock<Mutex<[Line; 2]>> = OnceLock::new();

/// What is known of the line that is being printed.
#[derive(Default, Clone, Copy)]
struct Line {
    is_begun: bool,
    /// Whether the line has more than white space, and so can no longer start with `::`.
    is_text: bool,
    /// The last two bytes, since a marker may be split between writes.
    last: [u8; 2],
}

impl Line {
    fn disarm(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut safe = Vec::with_capacity(bytes.len());
        for &byte in bytes {
            let is_mark = byte == b':' && self.last[1] == b':' && !self.is_text;
            // The runner obeys the older form, `##[`, anywhere in a line.
            if is_mark || byte == b'[' && self.last == *b"##" {
                safe.extend(ZERO_WIDTH_SPACE.as_bytes());
            }
            safe.push(byte);
            let is_text = self.is_text || is_mark || byte.is_ascii_graphic() && byte != b':';
            *self = match byte {
                b'\n' => Self::default(),
                _ => Self { is_begun: true, is_text: is_text && byte != b'\r', last: [self.last[1], byte] },
            };
        }
        safe
    }
}

/// Starts disarming all output. From now on, only [`command`] can print a workflow command.
pub fn guard_output() {
    LINES.get_or_init(Mutex::default);
}

pub fn is_guarded() -> bool {
    LINES.get().is_some()
}

/// Calls `write` with the bytes, disarmed if the output is guarded. The lock is held meanwhile, so that no
/// other thread's output lands inside the line.
pub(super) fn guarded(out: Out, bytes: &[u8], write: impl FnOnce(&[u8])) {
    let Some(lines) = LINES.get() else { return write(bytes) };
    let mut lines = lines.lock().unwrap_or_else(PoisonError::into_inner);
    write(&lines[out as usize].disarm(bytes));
}

fn escaped(data: &str) -> String {
    data.replace('%', "%25").replace('\r', "%0D").replace('\n', "%0A")
}

fn command(out: Out, name: &str, properties: &[(&str, Option<Cow<str>>)], data: &str) {
    let Some(lines) = LINES.get() else { return };
    let property = |(key, value): &(&str, Option<Cow<str>>)| {
        Some(format!("{key}={}", escaped(value.as_ref()?).replace(':', "%3A").replace(',', "%2C")))
    };
    let properties = properties.iter().filter_map(property).collect::<Vec<_>>().join(",");
    let mut lines = lines.lock().unwrap_or_else(PoisonError::into_inner);
    let start = if std::mem::take(&mut lines[out as usize]).is_begun { "\n" } else { "" };
    let head = format!("{name} {properties}");
    out.verbatim(format!("{start}::{}::{}\n", head.trim_end(), escaped(data)).as_bytes());
}

/// Shows a message of repro's own on the run's page.
pub fn annotate_own(out: Out, level: Level, title: &str, message: &str) {
    let message = message.into();
    let title = Some(title.into());
    annotate(out, &Annotation { level, message, title, file: None, line: None });
}

fn annotate(out: Out, Annotation { level, message, title, file, line }: &Annotation) {
    let name = match level {
        Level::Notice => "notice",
        Level::Warning => "warning",
        Level::Error => "error",
    };
    let line = line.map(|line| line.to_string().into());
    let properties = [
        ("title", title.as_deref().map(Cow::from)),
        ("file", file.as_deref().map(Cow::from)),
        ("line", line),
    ];
    command(out, name, &properties, message);
}

/// Turns groups, annotations and masks into commands for GitHub's runner, and passes events on to `inner`.
pub struct GithubReporter<'a> {
    inner: &'a dyn Reporter,
    out: Out,
    /// This is `None` when cells run side by side, since their lines are mixed.
    groups: Option<Mutex<Groups>>,
}

/// Tracks the open log group. Each step is a group, and GitHub's groups do not nest, so a group that the step
/// opens interrupts it.
#[derive(Default)]
struct Groups {
    is_open: bool,
    step: Option<String>,
    /// Whether the next output only repeats the group's title.
    has_title: bool,
}

impl<'a> GithubReporter<'a> {
    pub fn new(inner: &'a dyn Reporter, out: Out, with_groups: bool) -> Self {
        Self { inner, out, groups: with_groups.then(Mutex::default) }
    }

    /// Opens and closes groups for the event. Returns true if that shows all of the event.
    fn group(&self, event: &Event) -> bool {
        let Some(groups) = &self.groups else { return false };
        let groups = &mut *groups.lock().unwrap_or_else(PoisonError::into_inner);
        let switch = |groups: &mut Groups, title: Option<&str>| {
            if std::mem::replace(&mut groups.is_open, title.is_some()) {
                command(self.out, "endgroup", &[], "");
            }
            if let Some(title) = title {
                command(self.out, "group", &[], title);
            }
        };
        match *event {
            Event::StepStarted(name) => {
                groups.step = Some(name.into());
                switch(groups, Some(name));
                return true;
            }
            Event::Group(title) => {
                groups.has_title = title.is_some();
                switch(groups, title);
            }
            Event::Output(_) if std::mem::take(&mut groups.has_title) => return true,
            Event::Output(_) if !groups.is_open => {
                let title = groups.step.as_ref().map(|step| format!("{step} (continued)"));
                switch(groups, title.as_deref());
            }
            Event::StepFinished(_) | Event::CellFinished(_) => {
                groups.step = None;
                switch(groups, None);
            }
            _ => {}
        }
        false
    }
}

impl Reporter for GithubReporter<'_> {
    fn report(&self, event: Event) {
        self.report_of("repro", event);
    }

    fn report_of(&self, cell: &str, event: Event) {
        if self.group(&event) {
            return;
        }
        match event {
            Event::Mask(secret) => command(self.out, "add-mask", &[], secret),
            Event::StepFinished(step) => {
                for annotation in &step.annotations {
                    annotate(self.out, annotation);
                }
                if step.conclusion == Outcome::Failure {
                    annotate_own(self.out, Level::Error, cell, &step.failure());
                }
            }
            _ => {}
        }
        self.inner.report_of(cell, event);
    }
}

impl Drop for GithubReporter<'_> {
    fn drop(&mut self) {
        self.group(&Event::Group(None));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_command_gets_through_however_the_output_is_cut() {
        let output = "::a::b\n \t::c\nstd::vector\r::d\nsee ##[e]\n\u{a0}::f";
        let expected =
            ":|:a::b\n \t:|:c\nstd::vector\r:|:d\nsee ##|[e]\n\u{a0}:|:f".replace('|', ZERO_WIDTH_SPACE);
        for size in 1..=output.len() {
            let mut line = Line::default();
            let safe: Vec<u8> = output.as_bytes().chunks(size).flat_map(|piece| line.disarm(piece)).collect();
            assert_eq!(String::from_utf8(safe).unwrap(), expected);
        }
    }
}
