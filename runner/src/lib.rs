//! What the commands do with cells. It emits [`repro_core::Event`]s and prints nothing.
//!
//! Each command makes a [`repro_plan::JobSpec`], chooses the job's inputs and outputs, and hands all three to
//! `repro_job`. A [`Runner`] does that for the cells of a plan, and a [`Recorded`] run for itself. `graph` takes a build
//! through its jobs, and an [`Executor`] runs each cell, here or on a cluster.

mod announce;
pub mod bisect;
mod boundary;
mod clean;
mod commit;
mod compiler_cache;
mod executor;
mod export;
mod flake;
mod graph;
mod handover;
mod host_cache;
mod inputs;
mod kept;
mod lock;
mod planned;
mod quiet;
mod record;
mod recorded;
mod reuse;
mod runner;
mod set_up;
mod shell;
pub mod slurm;
mod thin;
mod trial;
mod vet;

pub use executor::{Attempt, Executor, Local};
pub use flake::{FlakeOptions, FlakeOutcome, FlakeReporter, Rate, StepRate, Tally, TestRate, Try};
pub use handover::receive_artifact;
pub use host_cache::HostCache;
pub use kept::KeptShell;
pub use lock::Locked;
pub use planned::PlannedJob;
pub use recorded::{ClockStart, Recorded, Verdict};
pub use runner::{Keep, Options, Runner};
pub use thin::{Part, ThinBundle};
