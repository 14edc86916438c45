//! Huge and hostile input. `benches/` has the time that refusing it takes.

#[path = "support/hostile.rs"]
mod hostile;

use std::fs;
use std::process::Stdio;

use crate::support::{Project, Run};

#[test]
fn hostile_workflows_are_refused_in_little_memory() {
    for (name, workflow, message) in hostile::workflows() {
        let project = Project::new(&workflow);
        for command in ["cells", "build --all"] {
            let refused = project.command_within(200, command).finish().code(2).says(message);
            assert!(refused.stderr.len() < 2000, "{name}: {}", refused.stderr);
        }
    }
}

fn floods_stay_under_100_mb(megabytes: u64) {
    let floods = [
        "yes 'an ordinary line of build output, with a hunter in it'",
        "tr '\\0' x < /dev/zero",
        "{ printf '::error::'; tr '\\0' '\\377' < /dev/zero; }",
    ];
    for flood in floods {
        let project =
            Project::with_steps(&format!("- id: flood\n  run: |\n    {flood} | head -c {megabytes}000000"));
        // Building the base is no part of what is measured.
        project.repro("shell --cell test -- true").code(0);
        for command in ["build --cell test --secret KEY=hunter2", "logs last"] {
            project
                .command_within(100, command)
                .start_with(Stdio::null(), Some(Stdio::null()))
                .finish()
                .code(0);
        }
        let run = project.repro("show last --json").json()["cells"][0]["run"].take();
        let log = project.home.join("runs").join(run.as_str().unwrap()).join("0.log");
        assert_eq!(fs::metadata(&log).unwrap().len(), megabytes * 1_000_000);
        fs::remove_file(log).unwrap();
    }
}

#[test]
fn floods_of_output_pass_in_little_memory() {
    floods_stay_under_100_mb(150);
}

#[test]
#[ignore = "writes 2 GB of logs"]
fn two_gigabytes_of_output_pass_in_little_memory() {
    floods_stay_under_100_mb(2000);
}

#[test]
fn step_files_have_a_limit() {
    let project = Project::with_steps("- run: yes A=b | head -c 20000000 > $GITHUB_ENV");
    project.build("").code(1).says("larger than 8388608 bytes");
}
