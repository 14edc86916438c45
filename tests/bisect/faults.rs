//! Searches that are killed, that run side by side, and that meet a full disk.

use std::time::Instant;

use rustix::process::Signal;

use super::culprits;
use crate::support::files::await_empty_scratch;
use crate::support::images::has;
use crate::support::{Project, Run};

/// Returns a project in which the fourth of six later commits breaks the test, with its first commit and that culprit.
/// Like a compiler, the test deletes its large file again, so a full disk fails the step and nothing after it.
fn project() -> (Project, String, String) {
    let project = Project::with_job(
        r#"
        container: box
        steps:
        - uses: actions/checkout@v4
        - run: trap 'rm -f large' EXIT; dd if=/dev/zero of=large bs=1M count=8 || exit 1; test ! -e bug"#,
    );
    let project = project.with_own_store().boxed();
    let first = project.commit("box");
    let commit = |name: &str| project.write(name, "").commit(name);
    let commits = ["a", "b", "c", "bug", "d", "e"].map(commit);
    (project, first, format!("commit bug {} {}", commits[2], commits[3]))
}

#[test]
fn a_search_that_is_killed_at_any_moment_or_shares_its_store_finds_the_same_culprit() {
    if !has("busybox") {
        return;
    }
    let (project, first, culprit) = project();
    let green = project.build(&format!("--json --rev {first}")).code(0).run();
    let reds = ["HEAD", "HEAD~"].map(|rev| project.build(&format!("--json --rev {rev}")).code(1).run());
    let start = |red: &String| project.command(&format!("bisect --json -j 2 {green} {red}")).start();
    let clock = Instant::now();
    for search in reds.each_ref().map(start) {
        assert_eq!(culprits(&search.finish().code(0).json()), [&*culprit]);
    }
    let length = clock.elapsed();

    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..6 {
        let search = start(&reds[0]);
        std::thread::sleep(length.mul_f64(random.f64() / 3.0));
        search.signal(Signal::KILL);
        search.finish();
        project.repro("store verify").code(0);
    }
    assert_eq!(culprits(&start(&reds[0]).finish().code(0).json()), [&*culprit]);
    await_empty_scratch(&project.home);
    assert_eq!(project.git("status --porcelain"), "");
}

#[test]
fn a_full_disk_stops_a_search_and_blames_no_commit() {
    if !has("busybox") {
        return;
    }
    let (project, first, culprit) = project();
    // Each round has more room than the last. In the middle ones, only the step finds the disk full.
    let script = format!(
        r#"
        export REPRO_NO_BACKGROUND=1; mkdir -p "$REPRO_HOME"; mount -t tmpfs -o size=200m none "$REPRO_HOME"
        run_of() {{ $REPRO build --cell test --json --rev $1 2> /dev/null | jq -r '.cells[0].run'; }}
        runs="$(run_of {first}) $(run_of HEAD)"
        for room in 0 64 256 2000 6000; do
            mount -o remount,size=$(($(df -k --output=used "$REPRO_HOME" | tail -1) + room))k "$REPRO_HOME"
            code=0; $REPRO bisect $runs > ../log 2>&1 || code=$?
            [ $code = 3 ] && grep -q 'the disk is full' ../log || {{ cat ../log; echo "$code with $room"; exit 1; }}
            mount -o remount,size=200m "$REPRO_HOME"
            $REPRO store verify > /dev/null
        done
        $REPRO bisect --json $runs"#
    );
    let found = project.script("unshare -rm bash -ec", &script).finish().code(0).json();
    assert_eq!(culprits(&found), [culprit]);
}
