//! The store under `kill -9`, many processes, and a full disk.

use std::fs;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::support::files::{fill, snapshot};
use crate::support::{Project, Run};

#[test]
fn a_kill_at_any_moment_leaves_each_entry_whole_or_absent() {
    let project = Project::empty().with_own_store();
    let mut random = fastrand::Rng::with_seed(7);
    let folder = project.root.join("out");
    fill(&folder, 0..300, 20_000, 0);
    let clock = Instant::now();
    project.repro("cache save --key first out").code(0);
    // Kills are spread over about the time that the work takes on this machine.
    let span = clock.elapsed().as_micros() as u64;
    let mut kill = |arguments: &str| {
        let running = project.command(arguments).start();
        std::thread::sleep(Duration::from_micros(random.u64(..span)));
        running.signal(Signal::KILL);
        running.finish();
    };
    let mut saved = Vec::new();
    for round in 0..20 {
        fs::remove_dir_all(&folder).unwrap();
        fill(&folder, 0..300, 20_000, round);
        saved.push(snapshot(&folder));
        kill(&format!("cache save --key {round}. out"));
        kill(&format!("cache restore --key {}. out", round / 2));
        kill("store gc --max-size 30MB");
        project.repro("store verify").code(0);
    }
    // Every save above may have been killed in time. This one ends, and may use what the last one left.
    fs::remove_dir_all(&folder).unwrap();
    fill(&folder, 0..300, 20_000, 19);
    saved.push(snapshot(&folder));
    project.repro("cache save --key 20. out").code(0);
    // This fails if the collection has evicted it.
    project.repro("cache rm first");
    for entry in project.repro("cache list --json").json().as_array().unwrap() {
        let key = entry["key"].as_str().unwrap();
        fs::remove_dir_all(&folder).unwrap();
        project.repro(&format!("cache restore --key {key} out")).code(0);
        assert!(snapshot(&folder) == saved[key.trim_end_matches('.').parse::<usize>().unwrap()], "{key}");
    }
    project.repro("cache save --key last out").code(0);
    crate::support::files::await_empty_scratch(&project.home);
}

#[test]
fn eight_processes_save_restore_and_collect_and_lose_nothing() {
    let project = Project::empty().with_own_store();
    let work = |worker: u64| {
        let folder = project.root.join(format!("{worker}/out"));
        let repro = |arguments: String| project.repro(&format!("-C {worker} {arguments}")).code(0);
        let mut saved = Vec::new();
        for round in 0..5 {
            // Some content is shared, and some was garbage a moment ago.
            fill(&folder, 0..20, 5000, round);
            repro(format!("cache save --key gone-{worker} out"));
            repro(format!("cache rm gone-{worker}"));
            fill(&folder, 20..40, 5000, 100 + worker * 10 + round);
            saved.push(snapshot(&folder));
            repro(format!("cache save --key {worker}-{round} out"));
            repro("store gc".into());
        }
        for (round, saved) in saved.into_iter().enumerate() {
            fs::remove_dir_all(&folder).unwrap();
            repro(format!("cache restore --key {worker}-{round} out"));
            assert!(snapshot(&folder) == saved);
        }
    };
    std::thread::scope(|scope| {
        for worker in 0..8 {
            scope.spawn(move || work(worker));
        }
    });
    project.repro("store verify").code(0);
}

#[test]
fn a_full_disk_is_named_and_harms_nothing() {
    let project = Project::empty().with_own_store();
    let script = r#"
        mkdir -p "$REPRO_HOME" small out; mount -t tmpfs -o size=8m none "$REPRO_HOME"
        head -c 2000000 /dev/urandom | tee copy > out/a; $REPRO cache save --key first out
        head -c 9000000 /dev/urandom > out/b
        $REPRO cache save --key second out || echo "> $?"
        rm -r out; $REPRO cache restore --key first out; cmp copy out/a; $REPRO store verify

        mount -t tmpfs -o size=1m none small; mkdir small/out; echo mine > small/out/a
        $REPRO -C small cache restore --key first out || echo "> $? $(ls -A small/out) $(cat small/out/a)"

        cat /dev/zero > "$REPRO_HOME/filler" || true
        $REPRO cache save --key third copy || echo "> $?"
        $REPRO store gc --max-size 0; echo small > out/a; $REPRO cache save --key fourth out"#;
    let ended =
        project.script("unshare -rm bash -ec", script).finish().code(0).marks(&["3", "3 a mine", "3"]);
    assert_eq!(ended.stderr.matches("error: the disk is full").count(), 3, "{}", ended.stderr);
}
