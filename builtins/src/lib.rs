//! The actions that are built in, and how each other `uses:` is served.
//!
//! An action implements [`Action`], and reaches its job only through an [`ActionContext`].

mod action;
mod actions;
mod cache_query;
mod context;
mod find;
mod inputs;
mod release;
mod served;
mod services;
mod skipped;
pub mod withheld;

pub use action::{Action, Post, ReadProjectFile, Role};
pub use actions::{Checkout, check_name, read_tests};
pub use cache_query::{CacheKey, CacheQuery, path_list};
pub use context::{ActionContext, JobSettings, unsupported};
pub use inputs::ActionInputs;
pub use release::{Release, repository_of, retired};
pub use served::{ActionLocation, Served, needs_docker, served, served_in_format_1, served_in_image};
pub use services::{AvailableArtifact, CheckoutRequest, JobServices, Passed, Upload};
pub use skipped::{ONLY_PREPARES, SkippedUse, is_address_or_token};
pub use withheld::{Collector, Withheld, WithheldFiles, lacking_files, left_out_of_artifact, line_start};
