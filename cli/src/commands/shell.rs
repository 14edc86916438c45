//! `repro shell`

use repro_runner::{Error, Options, Runner};

use crate::args::{Global, Shell};
use crate::failure::Exit;
use crate::ui::{self, Live, Out};
use crate::{settings, signals, terminal};

/// What shells exit with when they cannot start a command.
const CANNOT_RUN: u8 = 127;

pub fn run(global: &Global, arguments: &Shell) -> Exit {
    if global.json {
        return Err(Error::input("`repro shell` has no JSON form: its output is the command's").into());
    }
    let plan = super::plan(global, &arguments.situation)?;
    let cell = super::select(&plan, |plan| plan.select_one(&arguments.cell))?;
    let options =
        Options { force: true, no_needs: arguments.no_needs, ..super::run_options(&plan, &arguments.steps)? };
    let (store, interrupt) = (settings::store()?, signals::watch()?);
    let reporter = &Live::new(arguments.before.as_ref().map(|_| Out::Stderr));
    let runner = Runner { plan: &plan, store: &store, options: &options, reporter, interrupt };
    let ended = runner.shell(cell, arguments.before.as_deref(), |mut shell| {
        shell.command.arguments.clone_from(&arguments.command);
        if arguments.command.is_empty() {
            shell.command.arguments = vec!["bash".into(), "--login".into()];
            if terminal::is_interactive() {
                ui::note(&format!("you are in {}. Changes here are lost when you exit", cell.cell.name));
            }
        }
        terminal::attach(shell, interrupt)
    })?;
    match ended {
        Err(error @ Error::Sandbox(repro_sandbox::Error::Spawn { .. })) => {
            ui::error(&error.to_string(), None);
            Ok(CANNOT_RUN)
        }
        ended => Ok(ended?.finish()),
    }
}
