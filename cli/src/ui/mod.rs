//! What the user reads. Colour shows only on a terminal, and never with `NO_COLOR`.

pub mod differences;
mod forecast;
pub mod github;
mod paths;
mod snippet;
mod summary;
mod table;

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;

use anstyle::{AnsiColor, Style};
use serde::Serialize;

pub use self::forecast::forecast;
pub use self::snippet::diagnostic;
pub use self::summary::{
    duration, failure_log_tails, moment, outcome, results_table, run_summary, shortened,
};
pub use self::table::{table, titled_table};

pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const GREEN: Style = AnsiColor::Green.on_default().bold();
pub const RED: Style = AnsiColor::Red.on_default().bold();
pub const YELLOW: Style = AnsiColor::Yellow.on_default().bold();
pub const CYAN: Style = AnsiColor::Cyan.on_default().bold();

/// The first failure to write standard output.
static WRITE_FAULT: OnceLock<io::Error> = OnceLock::new();

pub fn write_fault() -> Option<&'static io::Error> {
    WRITE_FAULT.get()
}

/// Remembers a failed write. A reader that has gone away, as `head` does, is not a failure.
fn note_fault(result: io::Result<()>) {
    if let Some(error) = result.err().filter(|error| error.kind() != io::ErrorKind::BrokenPipe) {
        WRITE_FAULT.get_or_init(|| error);
    }
}

/// A stream to print to. A failed write does not stop a run: [`write_fault`] reports it at the end.
#[derive(Clone, Copy)]
pub enum Out {
    Stdout,
    Stderr,
}

impl Out {
    /// Returns the stream for text that people read. With `--json`, standard output holds only the document.
    pub fn human(json: bool) -> Self {
        if json { Self::Stderr } else { Self::Stdout }
    }

    pub fn line(self, text: impl Display) {
        let line = format!("{text}\n");
        if github::is_guarded() {
            return self.raw(&anstream::adapter::strip_bytes(line.as_bytes()).into_vec());
        }
        match self {
            Self::Stdout => note_fault(anstream::stdout().write_all(line.as_bytes())),
            Self::Stderr => drop(anstream::stderr().write_all(line.as_bytes())),
        }
    }

    /// Prints a step's bytes with their colours, and adds no line break.
    pub fn raw(self, bytes: &[u8]) {
        github::guarded(self, bytes, |bytes| self.verbatim(bytes));
    }

    /// Prints a step's output. On a terminal, the places in it lead into the working tree.
    pub fn output(self, bytes: &[u8]) {
        self.raw(&self.localised(bytes));
    }

    pub fn localised(self, bytes: &[u8]) -> Cow<'_, [u8]> {
        let is_terminal = match self {
            Self::Stdout => io::stdout().is_terminal(),
            Self::Stderr => io::stderr().is_terminal(),
        };
        if is_terminal { paths::localised(bytes) } else { bytes.into() }
    }

    fn verbatim(self, bytes: &[u8]) {
        match self {
            Self::Stdout => note_fault(io::stdout().write_all(bytes).and_then(|()| io::stdout().flush())),
            Self::Stderr => drop(io::stderr().write_all(bytes)),
        }
    }

    pub fn json(self, document: &impl Serialize) {
        let text = serde_json::to_string_pretty(document).unwrap_or_default() + "\n";
        // GitHub's runner would take `##[` for a command. In JSON it occurs only within a string, so it can be escaped.
        self.verbatim(text.replace("##[", "##\\u005b").as_bytes());
    }
}

/// Prints a command's result, for a script or for a person.
pub fn answer(as_json: bool, document: &impl Serialize, text: &str) {
    if as_json { Out::Stdout.json(document) } else { Out::Stdout.line(text) }
}

/// Styles text, and keeps any control characters in it from reaching the terminal.
pub fn paint(style: Style, text: &str) -> String {
    format!("{style}{}{style:#}", text.replace(|letter: char| letter.is_control() && letter != '\n', " "))
}

/// Makes text from a user or a workflow safe to print on a terminal.
pub fn plain(text: &str) -> String {
    paint(Style::new(), text)
}

fn message(style: Style, label: &str, text: &str) {
    Out::Stderr.line(format!("{} {}", paint(style, label), plain(text)));
}

pub fn error(text: &str, advice: Option<&str>) {
    message(RED, "error:", text);
    if let Some(advice) = advice {
        hint(advice);
    }
}

pub fn warning(text: &str) {
    message(YELLOW, "warning:", text);
}

pub fn note(text: &str) {
    message(DIM, "note:", text);
}

pub fn hint(text: &str) {
    message(CYAN, "hint:", text);
}
