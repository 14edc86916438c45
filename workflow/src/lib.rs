//! Turns the text of a GitHub Actions workflow into typed jobs, steps and cells.
//!
//! The crate is pure: it touches no file, process or network. Text goes through three stages.
//! `yaml` builds a tree with spans, `schema` checks that tree against GitHub's grammar and parses
//! its expressions into [`Template`]s, and `parse` gives the result its types. `command` and `step_file`
//! read what a step says to its runner.

mod calls;
mod cell;
mod command;
mod condition;
mod diagnostic;
pub mod expr;
mod matrix;
mod model;
mod number;
mod parse;
mod platform;
mod schema;
mod selector;
mod step_file;
mod step_outputs;
mod template;
mod value;
mod yaml;

pub use calls::check_calls;
pub use cell::{Cell, CellId, Origin, cells_of, slug};
pub use command::Command;
pub use condition::{Condition, Forecast, Unknown};
pub use diagnostic::{Diagnostic, Severity, Span, Spanned, nearest};
pub use model::*;
pub use parse::{Parsed, parse, parse_action};
pub use platform::{Arch, check_labels, why_not_runnable};
pub use selector::Selector;
pub use step_file::assignments;
pub use step_outputs::OutputRead;
pub use template::Template;
pub use value::{Object, Value};
pub use yaml::{MAX_FILE_BYTES, read_document, write_document};
