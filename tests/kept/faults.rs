//! Commands that meet each other among kept files, or are cancelled, killed or short of room there.

use std::time::Instant;

use rustix::process::Signal;

use super::KEEP;
use crate::support::images::has;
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

/// Its build copies `word` into many files, and its test shows what they hold.
fn boxed_project() -> Project {
    let project = Project::with_job(
        r#"
        container: box
        steps:
        - uses: actions/checkout@v4
        - run: mkdir -p out; for n in $(seq 100); do cp word out/$n; done
        - {name: Test, run: 'echo ">" $(cat out/* | uniq -c)'}"#,
    );
    let project = project.with_own_store().boxed();
    project.write("word", "first\n").commit("word");
    project
}

#[test]
fn after_a_kill_at_any_moment_no_half_made_file_is_taken_for_whole() {
    if !has("busybox") {
        return;
    }
    let project = boxed_project();
    project.build(KEEP).code(0);
    let clock = Instant::now();
    project.write("word", "second\n").build(KEEP).code(0);
    let length = clock.elapsed();
    let mut random = fastrand::Rng::with_seed(6);
    for round in 0..10 {
        let killed = project.write("word", "killed\n").command("build --cell test --keep").start();
        std::thread::sleep(length.mul_f64(random.f64()));
        killed.signal(Signal::KILL);
        killed.finish();
        // Going back to an earlier content is what a stale ledger would take for no change.
        let word = ["killed", "second"][round % 2];
        project.write("word", format!("{word}\n")).build(KEEP).code(0).marks(&[&format!("100 {word}")]);
    }
    project.repro("store verify").code(0);
}

#[test]
fn after_a_full_disk_no_half_made_file_is_taken_for_whole() {
    if !has("busybox") {
        return;
    }
    let script = r#"
        export REPRO_NO_BACKGROUND=1; mkdir -p "$REPRO_HOME"; mount -t tmpfs -o size=200m none "$REPRO_HOME"
        $REPRO build --cell test --keep > /dev/null
        for room in 0 40 100 200 400 700; do
            # The word takes two pages, where the last one took one.
            printf "%05000d\n" $room > word
            mount -o remount,size=$(($(df -k --output=used "$REPRO_HOME" | tail -1) + room))k "$REPRO_HOME"
            code=0; $REPRO build --cell test --keep > ../log 2>&1 || code=$?
            if [ $code = 0 ]; then grep -qx "> 100 $(cat word)" ../log; else grep -q 'the disk is full\|No space left' ../log; fi || { cat ../log; exit 1; }
            mount -o remount,size=200m "$REPRO_HOME"
            $REPRO build --cell test --keep | grep -cx "> 100 $(cat word)" > /dev/null
            echo first > word; $REPRO build --cell test --keep > /dev/null; echo $code
        done"#;
    let codes = boxed_project().script("unshare -rm bash -ec", script).finish().code(0).stdout;
    assert!(codes.starts_with("3\n") && !codes.contains('2'), "{codes}");
}
