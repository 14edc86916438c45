//! `repro flake`: runs a job's setup once, and its remaining steps many times from that state.
//!
//! Each try is a run that starts from a snapshot, as a resumed one does, and that has a seed.

mod of_cell;
mod of_run;
mod setup;
mod subject;
mod tally;
mod tries;

pub use self::subject::{FlakeOptions, FlakeOutcome, FlakeReporter};
pub use self::tally::{Rate, StepRate, Tally, TestRate, Try};
