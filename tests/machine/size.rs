//! `--cpus` and `--memory`.

use crate::support::{Project, Run, shared};

#[test]
fn a_cell_gets_its_number_of_cores_and_so_does_its_replay() {
    let project =
        Project::with_script("echo \">\" $(nproc) $(python3 -c 'import os; print(os.cpu_count())')");
    let run = project.build("--cpus 1 --json").code(0).marks(&["1 1"]).run();
    project.repro(&format!("replay {run}")).code(0).marks(&["1 1"]).never_says("host:");
    project.build("--cpus 0").code(2).says("--cpus");
}

#[test]
fn a_step_that_is_killed_for_memory_says_so_and_so_does_its_replay() {
    if repro_sandbox::Allotment::new(None, Some(1 << 30)).is_err() {
        return shared::report_skip("a delegated cgroup");
    }
    let project = Project::with_script(
        "echo \"> $(cat /sys/fs/cgroup/memory.max)\"; python3 -c 'b\"x\" * 20_000_000'; echo '> fits'; python3 -c 'b\"x\" * 300_000_000'",
    );
    let killed = "out of memory: the kernel killed a process at the limit of 100.0 MB";
    let run = project.build("--memory 100MB --json").code(1).marks(&["100000000", "fits"]).says(killed).run();
    project.repro(&format!("replay {run}")).code(1).says(killed);
    project.build("").code(0).marks(&["max", "fits"]);
}

#[test]
fn without_a_delegated_cgroup_a_memory_limit_is_an_error_with_its_remedy() {
    let project = Project::with_script("true");
    project.build("--memory 1MB").code(2).says("at least 32MB");
    // Only root's tests can be sure of a user who has no cgroup.
    if rustix::process::getuid().is_root() {
        project
            .unprivileged("build --cell test --memory 1GB")
            .finish()
            .code(3)
            .says("no cgroup is delegated")
            .says("systemd-run");
    }
}
