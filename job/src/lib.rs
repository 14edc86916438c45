//! Runs one [`repro_plan::JobSpec`].
//!
//! A job takes everything from outside through its [`JobInputs`], and [`JobOutputs`] says what it leaves behind. It does
//! not know which command it runs for.
//!
//! It has two halves. `steps` follows GitHub's rules: conditions, contexts, composite actions and post steps. It hands
//! each piece of work to a `Handler`. `worker` is the handler that has a sandbox, and joins the other modules, each of
//! which is one part with state of its own. Its `wait` is the only place where a job waits for a process.

mod action_files;
mod advice;
mod artifacts;
mod cache_entry;
mod caches;
mod checkout;
mod compiler_cache;
mod context;
mod docker;
mod edits;
mod effects;
mod handler;
mod hash_files;
mod inputs;
mod install_pool;
mod job;
mod keep;
mod machine;
mod masking;
mod part;
mod pinning;
mod processes;
mod rights;
mod shell;
mod state;
mod step_cache;
mod steps;
mod tool_caches;
mod toolkit;
mod watch;
mod worker;
mod written_reports;

pub use cache_entry::{Cache, Restored, Saved, check_keys};
pub use compiler_cache::CompiledObjects;
pub use context::JobOutputs;
pub use edits::edited_paths;
pub use inputs::{ArtifactQuery, CacheAnswer, Checkout, CheckoutSite, InputKey, JobInputs, Origin};
pub use install_pool::{InstallPool, PoolAccess};
pub use job::{Job, JobReport, JobRun};
pub use keep::{KeptFiles, Refusal, SourceChange};
pub use masking::mask_json;
pub use pinning::name_in_lock;
pub use shell::{Shell, ShellMachine};
pub use steps::Selection;
pub use worker::{Checkpoint, ESCAPE_WARNING, Loss};
