//! What Ctrl-C and SIGKILL do to a running build.

use std::fs;

use rustix::process::Signal;

use crate::support::{Project, Run, Running, processes_with, wait_until};

/// Starts a run, and returns once its first step waits. `marker` tells its processes and files from those of other
/// tests.
fn waiting(marker: &str, later: &str) -> (Project, Running) {
    let first = format!("touch ~/{marker}; setsid sleep {marker} & echo '>' waiting; sleep {marker}");
    let project = Project::with_steps(&format!("- run: {first}\n{later}"));
    let running = project.command("build --cell test --json").start();
    running.wait_for("> waiting");
    assert!(has_files(&project, marker));
    (project, running)
}

fn has_files(project: &Project, marker: &str) -> bool {
    repro_cache::Store::open(&project.home).unwrap().await_tidying().unwrap();
    let leases = fs::read_dir(project.home.join("scratch")).unwrap().flatten();
    leases
        .flat_map(|lease| fs::read_dir(lease.path()))
        .flatten()
        .flatten()
        .any(|folder| folder.path().join(marker).exists())
}

#[test]
fn ctrl_c_cancels_the_step_and_runs_those_that_ask_for_it() {
    let later = "- run: x\n- {if: failure(), run: x}\n- {if: always(), run: 'echo \"> ${{ job.status }}\"'}";
    let (project, running) = waiting("86404", later);
    project.repro("runs").code(0).says("running");
    running.signal(Signal::INT);
    running.finish().code(130).outcomes("cancelled skipped skipped success").marks(&["waiting", "cancelled"]);
    assert_eq!((processes_with("86404"), has_files(&project, "86404")), (0, false));
}

#[test]
fn a_second_ctrl_c_ends_everything() {
    let later =
        "- {if: always(), run: trap '' INT TERM; echo '>' stubborn; sleep 86405}\n- {if: always(), run: x}";
    let (project, running) = waiting("86405", later);
    running.signal(Signal::INT).wait_for("> stubborn").signal(Signal::INT);
    running.finish().code(130).outcomes("cancelled cancelled skipped");
    assert_eq!((processes_with("86405"), has_files(&project, "86405")), (0, false));
}

#[test]
fn a_killed_repro_takes_its_sandbox_along_and_the_next_one_tidies_up() {
    let (project, running) = waiting("86406", "");
    running.signal(Signal::KILL);
    running.finish();
    wait_until(|| processes_with("86406") == 0);
    project.repro("show last --json").code(0).outcomes("cancelled").says("stopped before the run ended");
    project.repro("logs last").code(0).marks(&["waiting"]);
    project.repro("shell --cell test -- true").code(0);
    wait_until(|| !has_files(&project, "86406"));
}
