//! `repro shell`

use repro_core::{Error, Result};
use repro_runner::{ClockStart, Keep, KeptShell, Options, Runner};

use super::recorded::{Granted, with_recorded};
use crate::args::{Global, Shell};
use crate::failure::{Exit, FAILED};
use crate::progress::Live;
use crate::ui::{self, Out};
use crate::{history, settings, setup, shell_tools, signals, terminal, write_back};

/// What shells exit with when they cannot start a command.
const CANNOT_RUN: u8 = 127;

pub fn run(global: &Global, arguments: &Shell) -> Exit {
    if global.json {
        return Err(Error::input("`repro shell` has no JSON form: its output is the command's").into());
    }
    let before = arguments.before.as_deref();
    let steps = &arguments.steps;
    let interrupt = signals::watch()?;
    let reporter = &Live::new((before.is_some() || arguments.keep).then_some(Out::Stderr));
    let session = |mut shell: repro_job::Shell, name: &str| {
        // The command would test what an earlier run has built.
        if arguments.keep && shell.follows_failure && !arguments.command.is_empty() {
            ui::error(
                "the command is not run, because a step has failed",
                Some("with --before STEP, that step is left out"),
            );
            return Ok(terminal::Ended::unstarted(FAILED));
        }
        shell.command.arguments.clone_from(&arguments.command);
        if arguments.command.is_empty() {
            let has_bash = shell.machine.sandbox().files().metadata("/bin/bash".as_ref()).is_ok();
            shell.command.arguments =
                (if has_bash { ["bash", "--login"] } else { ["sh", "-i"] }).map(String::from).into();
            if terminal::is_interactive() {
                let script = if shell.has_script { " `repro-step` runs the step's script." } else { "" };
                let fate = if arguments.keep {
                    "The files here are kept"
                } else {
                    "Changes here are lost when you exit"
                };
                ui::note(&format!("you are in {name}.{script} {fate}"));
            }
        }
        shell_tools::offer(&mut shell, terminal::is_interactive())?;
        terminal::attach(shell, interrupt)
    };
    if let Some(run) = &arguments.run {
        let granted = Granted {
            secrets: &steps.secrets,
            grants: &steps.grants,
            offline: steps.offline,
            online: arguments.online,
        };
        history::check_offline(global, run, steps.offline)?;
        let ended = with_recorded(global, run, granted, reporter, |host, recorded| {
            let recorded = if before.is_none() { &recorded.with_failure(host)? } else { recorded };
            let recorded = recorded.with_clock(arguments.clock.start, before.is_none());
            recorded.enter(host, before, |shell| session(shell, &recorded.record.name))
        })?;
        Ok(exit_code(ended)?)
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
            reuse_needs: arguments.reuse_needs,
            keep: Keep {
                cells: vec![cell.cell.id.to_string()],
                is_on: arguments.keep,
                is_fresh: arguments.fresh,
            },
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
        let after = |ended, kept: Option<KeptShell>| {
            let code = exit_code(ended)?;
            let may_ask =
                terminal::is_interactive() && arguments.situation.rev.is_none() && !interrupt.is_cancelled();
            let refused =
                kept.map(|kept| write_back::settle(&kept, arguments.write_back, may_ask)).transpose()?;
            Ok(if refused == Some(true) { code.max(FAILED) } else { code })
        };
        Ok(runner.shell(cell, before, |shell| session(shell, &cell.cell.name), after)?)
    }
}

/// Waits for the rest of the command's output.
fn exit_code(ended: Result<terminal::Ended>) -> Result<u8> {
    match ended {
        Err(error @ Error::Sandbox(repro_sandbox::Error::Spawn { .. })) => {
            ui::error(&error.to_string(), None);
            Ok(CANNOT_RUN)
        }
        ended => Ok(ended?.finish()),
    }
}
