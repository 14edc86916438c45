//! Runs the cells of a project's workflows. It emits [`Event`]s and prints nothing.
//!
//! A [`Project`] has workflow files. A [`Plan`] lists their cells under one event, and selects among
//! them. A [`Runner`] takes each selected cell, after the jobs that it needs, through its steps.

mod actions;
mod caching;
mod call;
mod commits;
mod config;
mod containers;
pub mod driver;
mod error;
mod events;
mod fetch;
mod git;
mod github;
mod glob;
pub mod gpus;
mod graph;
mod handover;
mod hash_files;
mod host;
mod installs;
mod job;
mod named;
mod network;
mod output;
mod pinning;
mod plan;
mod project;
mod real_run;
mod recommit;
mod recorded;
mod secrets;
pub mod slurm;
mod trigger;
mod withheld;

pub use caching::{HostCache, Restored, Saved, new_place};
pub use error::{Error, Result};
pub use events::{Event, Interrupt, Reporter};
pub use graph::{
    CellForecast, CellResult, DryRun, Locked, NetworkOptions, Options, Runner, StepForecast, Would,
};
pub use job::Shell;
pub use plan::{Plan, PlannedCell};
pub use project::{Project, WorkflowFile};
pub use real_run::RealRun;
pub use recorded::{Recorded, Verdict};
pub use secrets::Secrets;
pub use trigger::EventOptions;
pub use withheld::lacking_files;
