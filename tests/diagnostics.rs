//! The diagnostic log.

use std::process::Command;

use rustix::process::Signal;

use crate::support::packages::Site;
use crate::support::{Project, Run};

#[test]
fn it_names_the_step_and_the_program_that_a_run_waits_for() {
    let project = Project::with_steps("- {name: Hang, run: sleep 600}");
    let running = project.command("build --cell test -v").start();
    running.wait_for("no output for 10 seconds");
    let printed = running.signal(Signal::INT).printed();
    let line = printed.lines().find(|line| line.contains("no output for")).unwrap();
    for part in ["job{cell=\"ci/test\"}", "step{number=1 name=\"Hang\"}", "sleep"] {
        assert!(line.contains(part), "{part} is not in: {line}");
    }
    running.finish().code(130).never_says("DEBUG");
}

#[test]
fn it_shows_requests_and_no_secret() {
    let site = Site::start();
    let project = Project::with_script(
        "echo ::add-mask::$(echo retal-deksam | rev); sleep 0.5
         curl -s -H 'Authorization: in-a-header' -u me:in-a-login https://site.test/seen/${{ secrets.KEY }}/masked-later?in-a-query",
    );
    let logged = |mut command: Command| command.env("REPRO_LOG", "debug").finish().code(0);
    let built =
        logged(project.command(&format!("build --cell test --secret KEY=open-sesame {}", site.option())));
    let log: Vec<&str> =
        built.stderr.lines().filter(|line| line.contains(" DEBUG ") || line.contains(" INFO ")).collect();
    assert!(log.iter().any(|line| line.contains("site.test")), "{log:#?}");
    for secret in ["open-sesame", "masked-later", "in-a-header", "in-a-login", "in-a-query"] {
        assert_eq!(log.iter().find(|line| line.contains(secret)), None);
    }
    // The log goes to standard error, so the JSON stays whole.
    logged(project.command("cells --json")).says(" INFO ").json();
}

#[test]
fn it_is_off_by_default_and_refuses_an_unknown_level() {
    let project = Project::with_script("true");
    project.repro("cells").code(0).never_says("INFO");
    project.command("cells").env("REPRO_LOG", "loud").finish().code(2).says("REPRO_LOG: `loud` is no level");
}
