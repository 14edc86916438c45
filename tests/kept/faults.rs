//! Commands that meet each other among kept files, or are cancelled or killed there.

use rustix::process::Signal;

use super::KEEP;
use crate::support::{Project, Run, wait_until};

/// Its second step leaves half a file for as long as `word` says `slow`.
fn project() -> Project {
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - run: echo "> set up"
        - run: echo half > made; echo "> build $(cat word)"; if grep -q slow word; then sleep 86398; fi; cp word made
        - {name: Test, run: 'echo "> test $(cat made)"'}"#,
    );
    project.write("word", "one").write(".gitignore", "/ignored\n").commit("word");
    project
}

#[test]
fn a_second_command_waits_and_after_a_kill_the_files_are_dropped() {
    let project = project();
    project.build(KEEP).code(0);
    let first = project.write("word", "slow").command("build --cell test --keep").start();
    first.wait_for("> build slow");
    let second = project.write("word", "two").command("build --cell test --keep").start();
    second.wait_for("waiting for another command that is using the kept files of ci/test");
    let third = project.command("shell --cell test --keep -- true").start();
    third.wait_for("waiting for another command").signal(Signal::INT);
    third.finish().code(130);
    first.signal(Signal::KILL);
    let second = second.finish().code(0).says("the last command in them did not end in order");
    second.marks(&["set up", "build two", "test two"]);
}

#[test]
fn watch_runs_on_each_save_and_cancels_a_run_that_is_out_of_date() {
    let project = project();
    project.repro("watch --cell absent").code(2);
    let watch = project.command("watch --cell test").start();
    let passes =
        |count| wait_until(|| watch.printed().matches("Passed.").count() == count || watch.has_ended());
    passes(1);
    project.write("ignored", "").write("word", "slow");
    watch.wait_for("> build slow");
    project.write("word", "two");
    passes(2);
    watch.signal(Signal::INT);
    let marks = ["set up", "build one", "test one", "build slow", "build two", "test two"];
    watch.finish().code(130).says("this run is out of date").never_says("afresh").marks(&marks);

    let watch = project.command("watch --cell test -- cat made new/file").start();
    watch.wait_for("Failed.");
    project.write("new/file", "!");
    watch.wait_for("two!").wait_for("Passed.").signal(Signal::INT);
    watch.finish().code(130).never_says("> test");
}
