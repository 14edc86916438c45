//! The `repro` program: arguments in, events and results out. Only this crate prints or exits.

mod args;
mod commands;
mod failure;
mod json;
mod output_file;
mod report;
mod settings;
mod signals;
mod terminal;
mod ui;

use std::process::ExitCode;

use clap::Parser;

use crate::args::Arguments;
use crate::ui::Out;

fn main() -> ExitCode {
    match repro_sandbox::run_helper() {
        Some(Ok(code)) => return code.into(),
        Some(Err(message)) => {
            Out::Stderr.line(message);
            return ExitCode::FAILURE;
        }
        None => {}
    }
    // What is written for a sandbox must not depend on the user's umask. The store's folders are private.
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    if let Some((_, rest)) = Vec::from_iter(std::env::args_os().skip(1))
        .split_first()
        .filter(|(first, _)| *first == repro_cache::TIDY)
    {
        return repro_cache::tidy(rest).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let arguments = Arguments::parse();
    let code = commands::run(&arguments).unwrap_or_else(|failure| failure.report(arguments.global.json));
    let fault =
        ui::write_fault().inspect(|fault| ui::error(&format!("cannot write the output: {fault}"), None));
    fault.map_or(code, |_| failure::MACHINE).into()
}
