//! Commands that are killed at any moment, and builds that share a store with its collection.

use std::fs;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::support::files::await_empty_scratch;
use crate::support::images::has;
use crate::support::team::{PROJECT, Team};
use crate::support::{Project, Run, processes_with, wait_until};

/// Creates a project whose job has an image, a service, a large checkout, a cache, a stored step, an artifact and a
/// background process.
pub fn busy_project(marker: &str) -> Project {
    let project = Project::with_job(&format!(
        r#"
        container: box
        services: {{sleeper: {{image: box, command: sleep {marker}}}}}
        steps:
        - uses: actions/checkout@v4
        - {{uses: actions/cache@v4, with: {{key: "${{{{ github.run_number }}}}", restore-keys: "1", path: cached}}}}
        - {{id: stored, run: mkdir -p /opt; cp -r files /opt/files}}
        - run: sleep {marker} & mkdir -p cached; cp files/0/* cached; diff -r files /opt/files && echo "> same"
        - {{uses: actions/upload-artifact@v4, with: {{path: cached}}}}"#
    ));
    let project = project.with_own_store().boxed();
    crate::support::files::fill(&project.root.join("files"), 0..1000, 100, 1);
    project
        .write("repro.toml", project.read("repro.toml") + "[[step]]\nname = 'stored'\ninputs = ['files/**']");
    project.commit("files");
    project.git(&format!("remote add origin https://{PROJECT}"));
    project
}

fn kill_at_random_moments(rounds: usize) {
    if !has("busybox") {
        return;
    }
    let marker = format!("8{}", fastrand::u32(..));
    let project = busy_project(&marker);
    let team = Team::start(None, "");
    let mut random = fastrand::Rng::with_seed(11);
    let commands = [
        "build --cell test",
        "lock --update",
        "bundle last -o ../run.bundle",
        "push last",
        "store gc --max-size 1MB",
    ];
    let start = |arguments| team.client(&project, 0, &team.admin, arguments).start();
    let lengths = commands.map(|arguments| {
        let clock = Instant::now();
        start(arguments).finish().code(0);
        clock.elapsed()
    });
    for round in 0..rounds {
        project.write("files/0/0", round.to_string()).build("").code(0).marks(&["same"]);
        project.write("files/0/1", round.to_string());
        let running = start(commands[round % commands.len()]);
        std::thread::sleep(Duration::mul_f64(lengths[round % commands.len()], random.f64()));
        running.signal(Signal::KILL);
        running.finish();

        wait_until(|| processes_with(&format!("sleep\0{marker}")) == 0);
        project.repro("store verify").code(0);
        project.repro("lock").code(0);
        await_empty_scratch(&project.home);
        assert!(!fs::read_to_string("/proc/self/mounts").unwrap().contains(project.home.to_str().unwrap()));
    }
    project.build("--locked").code(0).marks(&["same"]);
}

#[test]
fn a_killed_command_leaves_a_sound_store_and_nothing_running() {
    kill_at_random_moments(5);
}

#[test]
#[ignore = "takes several minutes"]
fn two_hundred_killed_commands_do_too() {
    kill_at_random_moments(200);
}

#[test]
fn eight_builds_share_a_store_with_its_collection() {
    if !has("busybox") {
        return;
    }
    let project = busy_project("1000");
    project.build("").code(0);
    let builds = [(); 8].map(|()| project.command("build --cell test").start());
    while !builds.iter().all(|build| build.has_ended()) {
        project.repro("store gc --max-size 1kB").code(0);
    }
    for build in builds {
        build.finish().code(0).marks(&["same"]);
    }
    project.repro("store verify").code(0);
}
