//! What the user reads. Colour shows only on a terminal, and never with `NO_COLOR`.

mod live;
mod snippet;
mod summary;
mod table;

use std::fmt::Display;
use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use serde::Serialize;

pub use self::live::Live;
pub use self::snippet::diagnostic;
pub use self::summary::{duration, outcome, results_table, run_summary};
pub use self::table::table;

pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const GREEN: Style = AnsiColor::Green.on_default().bold();
pub const RED: Style = AnsiColor::Red.on_default().bold();
pub const YELLOW: Style = AnsiColor::Yellow.on_default().bold();
pub const CYAN: Style = AnsiColor::Cyan.on_default().bold();

/// A reader that has gone away, as `head` does, is no reason to fail a run. So writes cannot fail.
#[derive(Clone, Copy)]
pub enum Out {
    Stdout,
    Stderr,
}

impl Out {
    /// Where text for people goes.
    pub fn human(json: bool) -> Self {
        if json { Self::Stderr } else { Self::Stdout }
    }

    pub fn line(self, text: impl Display) {
        let line = format!("{text}\n");
        match self {
            Self::Stdout => anstream::stdout().write_all(line.as_bytes()).ok(),
            Self::Stderr => anstream::stderr().write_all(line.as_bytes()).ok(),
        };
    }

    /// Passes on a step's bytes as they are.
    pub fn raw(self, bytes: &[u8]) {
        match self {
            Self::Stdout => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()).ok(),
            Self::Stderr => io::stderr().write_all(bytes).ok(),
        };
    }

    pub fn json(self, document: &impl Serialize) {
        self.raw(format!("{}\n", serde_json::to_string_pretty(document).unwrap_or_default()).as_bytes());
    }
}

/// Styles text, and keeps any control characters in it from reaching the terminal.
pub fn paint(style: Style, text: &str) -> String {
    format!("{style}{}{style:#}", text.replace(|letter: char| letter.is_control() && letter != '\n', " "))
}

fn message(style: Style, label: &str, text: &str) {
    Out::Stderr.line(format!("{} {}", paint(style, label), paint(Style::new(), text)));
}

pub fn error(text: &str, advice: Option<&str>) {
    message(RED, "error:", text);
    advice.inspect(|advice| hint(advice));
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
