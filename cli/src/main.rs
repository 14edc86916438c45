//! The `repro` program: arguments in, events and results out. Only this crate prints or exits.

mod args;
mod choice;
mod commands;
mod completion;
mod conclusion;
mod diagnostics;
mod failure;
mod history;
mod io_error;
mod json;
mod output_file;
mod progress;
mod report;
mod settings;
mod setup;
mod sharing;
mod shell_tools;
mod signals;
mod terminal;
mod ui;
mod users;
mod write_back;

use std::process::ExitCode;

use crate::ui::Out;

/// musl's own allocator has one lock for all threads.
#[cfg(target_env = "musl")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    // The sandbox starts this same program as its helpers, such as `sudo`.
    match repro_sandbox::run_helper().or_else(repro_services::run_helper).or_else(repro_engine::run_helper) {
        Some(Ok(code)) => return code.into(),
        Some(Err(message)) => {
            Out::Stderr.line(message);
            return ExitCode::FAILURE;
        }
        None => {}
    }
    // What is written for a sandbox must not depend on the user's umask. The store's folders are private.
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    // The store starts this same program to tidy up in the background.
    let words: Vec<_> = std::env::args_os().skip(1).collect();
    if let [first, rest @ ..] = words.as_slice()
        && first == repro_cache::TIDY
    {
        return if repro_cache::tidy(rest).is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    }
    if words.first().is_some_and(|first| first == users::SWEEP) {
        return if users::sweep().is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    }
    let arguments = choice::parse_arguments();
    let code = diagnostics::start(arguments.global.verbose)
        .map_err(Into::into)
        .and_then(|()| commands::run(&arguments))
        .unwrap_or_else(|failure| failure.report(arguments.global.json));
    if let Some(fault) = ui::write_fault() {
        ui::error(&format!("cannot write the output: {fault}"), None);
        return failure::MACHINE.into();
    }
    code.into()
}
