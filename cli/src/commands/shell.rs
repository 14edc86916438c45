//! `repro shell`

use repro_core::Error;
use repro_runner::{ClockStart, Options, Runner};

use super::recorded::{Granted, with_recorded};
use crate::args::{Global, Shell};
use crate::failure::Exit;
use crate::progress::Live;
use crate::ui::{self, Out};
use crate::{history, settings, setup, signals, terminal};

/// What shells exit with when they cannot start a command.
const CANNOT_RUN: u8 = 127;

pub fn run(global: &Global, arguments: &Shell) -> Exit {
    if global.json {
        return Err(Error::input("`repro shell` has no JSON form: its output is the command's").into());
    }
    let before = arguments.before.as_deref();
    let steps = &arguments.steps;
    let interrupt = signals::watch()?;
    let reporter = &Live::new(before.map(|_| Out::Stderr));
    let session = |mut shell: repro_job::Shell, name: &str| {
        shell.command.arguments.clone_from(&arguments.command);
        if arguments.command.is_empty() {
            let has_bash = shell.machine.sandbox().files().metadata("/bin/bash".as_ref()).is_ok();
            shell.command.arguments =
                (if has_bash { ["bash", "--login"] } else { ["sh", "-i"] }).map(String::from).into();
            if terminal::is_interactive() {
                let script = if shell.has_script { " `repro-step` runs the step's script." } else { "" };
                ui::note(&format!("you are in {name}.{script} Changes here are lost when you exit"));
            }
        }
        terminal::attach(shell, interrupt)
    };
    let ended = if let Some(run) = &arguments.run {
        let granted = Granted {
            secrets: &steps.secrets,
            grants: &steps.grants,
            offline: steps.offline,
            online: arguments.online,
        };
        history::check_offline(global, run, steps.offline)?;
        with_recorded(global, run, granted, reporter, |host, recorded| {
            let recorded = if before.is_none() { &recorded.with_failure(host)? } else { recorded };
            let recorded = recorded.with_clock(arguments.clock.start, before.is_none());
            recorded.enter(host, before, |shell| session(shell, &recorded.record.name))
        })?
    } else {
        let clock = match arguments.clock.start {
            Some(ClockStart::AsInRun) => {
                return Err(Error::input("`--clock run` needs a run, and no --cell").into());
            }
            Some(ClockStart::At(time)) => Some(time),
            None => None,
        };
        let plan = setup::plan(global, &arguments.situation)?;
        let cell =
            setup::select(&plan, |plan| plan.select_one(arguments.cell.as_deref().unwrap_or_default()))?;
        let options = &Options {
            force: true,
            no_needs: arguments.no_needs,
            clock,
            ..setup::run_options(&plan, steps)?
        };
        let runner = Runner {
            plan: &plan,
            store: &settings::shared_store(global, &plan.project.id, steps.offline)?,
            options,
            reporter,
            interrupt,
        };
        runner.shell(cell, before, |shell| session(shell, &cell.cell.name))?
    };
    match ended {
        Err(error @ Error::Sandbox(repro_sandbox::Error::Spawn { .. })) => {
            ui::error(&error.to_string(), None);
            Ok(CANNOT_RUN)
        }
        ended => Ok(ended?.finish()),
    }
}
