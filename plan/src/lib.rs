//! Works out what a project's workflows would run, without running anything.
//!
//! A [`Plan`] lists the cells of a project under one event, and selects among them. A [`Planner`] makes a
//! [`JobSpec`] of a cell, which is all that a job needs to know. `analysis` looks through a spec's steps, for the
//! tools that they name, for the lock and for the shell. `dry_run` shows the same to the user.

pub mod analysis;
mod cell;
mod commits;
mod config;
mod configure;
mod definition;
mod dry_run;
mod event;
pub mod fetch;
mod filters;
pub mod github;
mod plan;
mod planner;
mod real_run;
mod spec;
#[cfg(test)]
mod tests;
mod trigger;
mod workflows;

pub use cell::{Caller, PlannedCell, PlannedWorkflow, due_jobs, is_below, is_selected, with_matrix};
pub use commits::Commits;
pub use config::{CONFIG_FILE, Config, Declared, DeclaredStep, LEFT_OUT, in_job};
pub use definition::{Definition, MAX_DEPTH};
pub use dry_run::{CellForecast, DryRun, StepForecast, Would};
pub use event::EventOptions;
pub use filters::why_not_started;
pub use plan::Plan;
pub use planner::Planner;
pub use real_run::GitHubRun;
pub use spec::{
    CachePolicy, JobSpec, PinMode, StartingPoint, cache_scopes, check_seed, display_name, no_such_step,
    step_names,
};
pub use trigger::Trigger;
pub use workflows::{DRIVER_FIRST_LINE, read_workflows};
