//! Tests of the `repro` program, with real namespaces, packages, git and servers.
//!
//! They share one store under `target/`, so only the first run builds a base. Those that take over
//! two minutes or 1 GB are ignored, and run with `cargo test -- --ignored`.

#![allow(clippy::unwrap_used)]

mod actions;
mod architecture;
mod artifacts;
mod as_saved;
mod background;
mod bases;
mod bisect;
mod bundles;
mod cache_action;
mod cache_command;
mod cells;
mod checkout;
mod choosing;
mod ci;
mod clock;
mod commands;
mod compiler_cache;
mod completions;
mod config;
mod containers;
mod diagnostics;
mod dry_run;
mod events;
mod faults;
mod flake;
mod formats;
mod glob;
mod graph;
mod hosted_python;
mod interrupts;
mod isolation;
mod kept;
mod kills;
mod limits;
mod lock;
mod machine;
mod manual;
mod matchers;
mod mirrors;
mod native;
mod outside;
mod own_files;
mod pin_requests;
mod python;
mod recorder;
mod release;
mod replay;
mod reuse_needs;
mod runner_tools;
mod secrets;
mod selection;
mod setup_actions;
mod shell;
mod skipped_actions;
mod slurm;
mod spares;
mod step_pins;
mod steps;
mod store;
mod store_faults;
mod stored_steps;
mod support;
mod team;
mod test_reports;
mod thin_bundles;
mod timings;
mod tool_caches;
mod toolchains;
mod toolkit;
mod verdict_cases;
mod version_files;
