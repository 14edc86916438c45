//! Whole builds on a disk that fills up, on a store that cannot be written, and over a bad network.

use crate::kills::busy_project;
use crate::support::flaky::{Fault, Flaky};
use crate::support::images::has;
use crate::support::packages::Site;
use crate::support::{Project, Run};

#[test]
fn wherever_the_disk_fills_up_that_is_named_and_the_next_build_works() {
    if !has("busybox") {
        return;
    }
    // Each round has more room than the last, until a build gets through.
    let script = r#"
        export REPRO_NO_BACKGROUND=1; mkdir -p "$REPRO_HOME"
        for size in 4 64 512 $(seq 1200 2700 100000); do
            mount -t tmpfs -o size=${size}k none "$REPRO_HOME"
            code=0; $REPRO build --cell test > ../log 2>&1 || code=$?
            [ $code = 0 ] || grep -q 'the disk is full\|No space left' ../log || { cat ../log; echo "$code at $size"; exit 1; }
            [ $code != 0 ] || grep -q '^> same' ../log
            mount -o remount,size=200m "$REPRO_HOME"
            $REPRO store verify > /dev/null; $REPRO build --cell test > ../next 2>&1; grep -q '^> same' ../next
            umount "$REPRO_HOME"; echo "$code"
            [ $code != 0 ] || grep -q warning ../log || break
        done"#;
    let codes = busy_project("1000").script("unshare -rm bash -ec", script).finish().code(0).stdout;
    assert!(codes.starts_with("3\n3\n3\n3\n") && codes.ends_with("0\n") && !codes.contains('2'), "{codes}");
}

#[test]
fn no_room_for_the_memory_that_readers_of_the_index_share_is_a_full_disk() {
    let script = r#"
        mkdir -p "$REPRO_HOME"; mount -t tmpfs -o size=4m none "$REPRO_HOME"
        $REPRO store stats; rm "$REPRO_HOME/index.sqlite-shm"
        cat /dev/zero > "$REPRO_HOME/filler" || $REPRO store stats"#;
    let project = Project::with_steps("- run: 'true'").with_own_store();
    project.script("unshare -rm bash -ec", script).finish().code(3).says("the disk is full");
}

#[test]
fn a_store_that_cannot_be_written_is_named_as_that() {
    if !has("busybox") {
        return;
    }
    let project = Project::with_job("container: box\nsteps: [run: echo hello]").with_own_store().boxed();
    project
        .command("build --cell test")
        .envs([("REPRO_NO_BACKGROUND", "1"), ("REPRO_USERS", "one")])
        .finish()
        .code(0);
    let commands = ["build --cell test", "lock", "replay last", "cache save --key one .github", "store gc"];
    for (starter, cause) in [
        (
            "unshare -rm bash -ec 'mount --bind -o ro $REPRO_HOME $REPRO_HOME; eval $0'",
            "Read-only file system",
        ),
        ("unshare --map-user=1 bash -ec 'chmod -R a-w $REPRO_HOME; eval $0'", "Permission denied"),
    ] {
        for command in commands {
            let ended = project.script(starter, &format!("$REPRO {command}")).finish();
            ended.code(3).says(cause).says("REPRO_HOME");
        }
        project.script(starter, "$REPRO logs last").finish().code(0).says("\nhello\n");
    }
    project.sh("chmod -R u+w $REPRO_HOME");
}

/// Returns a project that needs a package which no store has yet, and the front of that package's channel.
fn needing_a_package(site: &Site) -> (Project, Flaky) {
    let project = Project::with_steps("- run: app > /dev/null && echo '> ran'");
    site.add_conda("one", &[&format!("app {} 2019", fastrand::u32(..))]);
    let channel = Flaky::before(&site.url);
    project.declare(&format!("conda = ['app']\nchannels = ['{}/one']", channel.url));
    (project, channel)
}

#[test]
fn a_cut_package_is_fetched_again_and_a_corrupt_one_is_refused() {
    let site = Site::start();
    let (project, channel) = needing_a_package(&site);
    channel.spoil(".bz2", &[Fault::Corrupt]);
    project.build("").code(3).says("has the wrong digest");
    channel.spoil(".bz2", &[Fault::Lose]);
    project.build("").code(3).says("status 404");
    channel.spoil(".bz2", &[Fault::Cut; 20]);
    project.command("build --cell test").env("REPRO_PATIENCE", "2s").finish().code(3).says("cannot download");
    channel.spoil(".bz2", &[Fault::Cut, Fault::Limit(0), Fault::Cut, Fault::Redirect]);
    project.build("").code(0).marks(&["ran"]);
    channel.assert_spent();
}

#[test]
#[ignore = "waits a minute for a silent server"]
fn a_stalled_package_is_fetched_again() {
    let site = Site::start();
    let (project, channel) = needing_a_package(&site);
    channel.spoil(".bz2", &[Fault::Stall]);
    project.build("").code(0).marks(&["ran"]);
    channel.assert_spent();
}

#[test]
fn a_steps_download_that_is_cut_or_stalls_fails_in_the_step_and_is_not_pinned() {
    let site = Site::start();
    let front = Flaky::before(&site.url);
    let content = fastrand::u64(..).to_string().repeat(10_000);
    site.write("data.bz2", &content);
    let host = format!("--add-host site.test={}", front.address());
    let project = Project::with_script(
        r#"curl -fsS --speed-time 3 -o data https://site.test/data.bz2; echo "> $(wc -c < data)""#,
    );
    for fault in [Fault::Cut, Fault::Stall] {
        front.spoil(".bz2", &[fault]);
        project.build(&host).code(1).says("curl: (").marks(&[]);
        assert!(!project.read("repro.lock").contains("data.bz2"));
    }
    project.build(&host).code(0).marks(&[&content.len().to_string()]);
    assert!(project.read("repro.lock").contains("data.bz2"));
}

#[test]
fn a_program_that_an_upgrade_has_replaced_still_starts_sandboxes() {
    let project = Project::with_script("echo '>' $(sudo id -u)");
    let script = r#"cp "$REPRO" ../old; exec 3< ../old; rm ../old; exec /proc/self/fd/3 build --cell test"#;
    project.sh(script).marks(&["0"]);
}
