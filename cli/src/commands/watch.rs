//! `repro watch`
//!
//! Each run is a child process, so that it reads the project anew and can be cancelled as Ctrl-C would.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use repro_core::{Error, Result};
use repro_git::Saves;
use rustix::process::{Pid, Signal, kill_process};

use crate::args::{Global, Watch};
use crate::failure::{Exit, INTERRUPTED};
use crate::io_error::cannot;
use crate::ui::{self, DIM, GREEN, Out, RED, paint};
use crate::{settings, setup, signals};

const TICK: Duration = Duration::from_millis(50);
/// A run that has not ended this long after it was cancelled is ended by force.
const PATIENCE: Duration = Duration::from_secs(15);

pub fn run(global: &Global, arguments: &Watch) -> Exit {
    if global.json {
        return Err(Error::input("`repro watch` has no JSON form: use `repro build --keep --json`").into());
    }
    let plan = setup::plan(global, &arguments.situation)?;
    let cell = setup::select(&plan, |plan| plan.select_one(&arguments.cell))?;
    let words = arguments.run_words(global, cell.cell.id.as_str());
    let store = settings::store()?;
    let lease = store.lease()?;
    let mut saves = Saves::watch(&plan.project.root, lease.directory("watch")?)?;
    let interrupt = signals::watch()?;
    loop {
        let mut command = Command::new("/proc/self/exe");
        // In a group of its own, the run hears of a Ctrl-C only once: from here.
        command.arg0("repro").args(&words).stdin(Stdio::null()).process_group(0);
        let mut running = Some(command.spawn().map_err(cannot("start a run"))?);
        let mut saved = Ok(false);
        while matches!(saved, Ok(false)) && !interrupt.is_cancelled() {
            if let Some(child) = &mut running
                && let Some(status) = child.try_wait().map_err(cannot("wait for a run"))?
            {
                running = None;
                let verdict = if status.success() { paint(GREEN, "Passed.") } else { paint(RED, "Failed.") };
                Out::Stderr.line(format!("\n{verdict} {}", paint(DIM, "Waiting for you to save a file")));
            }
            saved = saves.wait(TICK);
        }
        if let Some(child) = &mut running {
            if matches!(saved, Ok(true)) {
                ui::note("this run is out of date");
            }
            cancel(child, || interrupt.is_aborted())?;
        }
        if !saved? {
            return Ok(INTERRUPTED);
        }
    }
}

fn cancel(child: &mut Child, is_urgent: impl Fn() -> bool) -> Result<()> {
    let clock = Instant::now();
    let id = Pid::from_child(child);
    kill_process(id, Signal::INT).ok();
    while child.try_wait().map_err(cannot("wait for a run"))?.is_none() {
        if is_urgent() || clock.elapsed() > PATIENCE {
            kill_process(id, Signal::TERM).ok();
        }
        std::thread::sleep(TICK);
    }
    Ok(())
}
