//! One module for each command.

mod artifacts;
mod bisect;
mod build;
mod bundle;
mod cache;
mod cells;
mod ci;
mod cluster;
mod cp;
mod doctor;
mod export;
mod flake;
mod layer;
mod lock;
mod man;
mod recorded;
mod runs;
mod serve;
mod share;
mod shell;
mod store;
mod timings;
mod trust;
mod watch;

use std::env;

use repro_core::Error;

use crate::args::{self, Arguments, Command};
use crate::failure::{Exit, SUCCESS};
use crate::ui::{self, Out};
use crate::{completion, settings, users};

pub fn run(Arguments { command, global }: &Arguments) -> Exit {
    if let Some(directory) = &global.directory {
        env::set_current_dir(directory)
            .map_err(|error| Error::input(format!("-C {}: {error}", directory.display())))?;
    }
    if settings::real_run().is_some() && matches!(command, Command::Build(_) | Command::Ci(args::Ci::Run)) {
        ui::github::guard_output();
    }
    settings::configure_requests()?;
    let _janitor = if needs_ids(command) { users::take()? } else { None };
    match command {
        Command::Cells(situation) => cells::run(global, situation),
        Command::Build(arguments) => store::within_limit(|| build::run(global, arguments)),
        Command::Shell(arguments) => store::within_limit(|| shell::run(global, arguments)),
        Command::Watch(arguments) => watch::run(global, arguments),
        Command::Cp(arguments) => store::within_limit(|| cp::run(global, arguments)),
        Command::Lock(arguments) => store::within_limit(|| lock::run(global, arguments)),
        Command::Export(arguments) => store::within_limit(|| export::run(global, arguments)),
        Command::Replay { run, secrets, devices, clock } => {
            store::within_limit(|| recorded::replay(global, run, secrets, devices, *clock))
        }
        Command::Flake(arguments) => store::within_limit(|| flake::run(global, arguments)),
        Command::Resume(arguments) => store::within_limit(|| recorded::resume(global, arguments)),
        Command::Diff { before, after } => recorded::diff(global, before, after),
        Command::Bisect(arguments) => store::within_limit(|| bisect::run(global, arguments)),
        Command::Bundle(arguments) => bundle::run(global, arguments),
        Command::Push { run, consent } => share::push(global, run, *consent),
        Command::Pull { run } => store::within_limit(|| share::pull(global, run)),
        Command::Serve(arguments) => serve::serve(arguments),
        Command::Token(arguments) => serve::token(global, arguments),
        Command::Trust(arguments) => trust::run(global, arguments),
        Command::Artifacts(arguments) => artifacts::run(global, arguments),
        Command::Cache(arguments) => cache::run(global, arguments),
        Command::Store(command) => store::run(global, command),
        Command::Layer(command) => layer::run(global, command),
        Command::Runs { limit } => runs::list(global, *limit),
        Command::Show { run, timings: false } => runs::show(global, run),
        Command::Show { run, timings: true } => timings::run(global, run),
        Command::Logs { run, step } => runs::logs(global, run, step.as_deref()),
        Command::Ci(command) => ci::run(global, command),
        Command::SlurmJob { folder } => cluster::job(folder),
        Command::Doctor => doctor::run(global),
        Command::Completions { shell } => {
            Out::Stdout.raw(completion::script(*shell).as_bytes());
            Ok(SUCCESS)
        }
        Command::Complete { shell, line, replaced } => completion::answer(*shell, line, replaced.as_deref()),
        Command::Man { output } => man::run(output),
    }
}

/// Whether the command runs sandboxes, or deletes what they left.
fn needs_ids(command: &Command) -> bool {
    match command {
        // Slurm's commands must see the user's own namespace, and each node takes the ids for itself.
        Command::Build(build) => build.placement.executor == args::Executor::Local,
        Command::Shell(_)
        | Command::Cp(_)
        | Command::Flake(_)
        | Command::Lock(_)
        | Command::Bisect(_)
        | Command::Export(_)
        | Command::Replay { .. }
        | Command::Resume(_)
        | Command::Store(_)
        | Command::Ci(args::Ci::Run)
        | Command::SlurmJob { .. }
        | Command::Doctor => true,
        _ => false,
    }
}
