//! `repro store`, and the limit on the store's size.

use std::fs;

use repro_model::Digest;
use serde_json::json;

use crate::support::files::fill;
use crate::support::images::{has, layer};
use crate::support::{Project, Run, objects};

/// Creates a project with a cache entry of 1 MB for each key, saved in this order.
fn with_entries(keys: &[&str]) -> Project {
    let project = Project::empty().with_own_store();
    for (seed, key) in (0..).zip(keys) {
        fill(&project.root.join("out"), 0..1, 1_000_000, seed);
        project.repro(&format!("cache save --key {key} out")).code(0);
    }
    project
}

fn keys(project: &Project) -> String {
    let entries = project.repro("cache list --json").json();
    entries.as_array().unwrap().iter().rev().map(|entry| entry["key"].as_str().unwrap()).collect()
}

#[test]
fn stats_count_shared_content_once() {
    let project = with_entries(&["a"]);
    project.repro("cache save --key b --project other out").code(0);
    let stats = project.repro("store stats --json").code(0).json();
    assert_eq!(
        (&stats["kinds"]["entry"]["count"], &stats["kinds"]["entry"]["logical_bytes"]),
        (&2.into(), &2_000_000.into())
    );
    assert!((1_000_000..1_100_000).contains(&stats["real_bytes"].as_u64().unwrap()), "{stats}");
    assert_eq!(stats["projects"]["other"]["logical_bytes"], 1_000_000);
    project.repro("store stats").code(0).says("2.0 MB").says("other");
}

#[test]
fn the_least_recently_used_go_first_and_a_miss_says_so() {
    let project = with_entries(&["a", "b", "c", "d"]);
    project.repro("cache restore --key a out").code(0);
    project.repro("store gc").code(0).says("Evicted 0 items");
    project.repro("store gc --max-size 2.5MB").code(0).says("Evicted 2 items");
    assert_eq!(keys(&project), "ad");
    project.repro("cache restore --key b out").code(1).says("evicted to keep the store within its size");

    fill(&project.root.join("out"), 0..1, 1_000_000, 9);
    project
        .command("cache save --key e out")
        .env("REPRO_MAX_SIZE", "2500 kB")
        .finish()
        .code(0)
        .says("outgrew");
    assert_eq!(keys(&project), "ae");
    project.repro("store gc --max-size huge").code(2).says("expected a size");
    assert_eq!(project.repro("store gc --json --max-size 0").code(0).json()["bytes"], 0);
}

#[test]
fn damage_is_never_restored_and_repair_drops_what_needs_it() {
    let project = with_entries(&["old"]);
    for harm in [objects::damage, objects::lose] {
        let spoil = || harm(&project.home, "good");
        project.write("out/file", "good").repro("cache save --key new out").code(0);
        spoil();
        project.write("out/file", "mine").repro("cache restore --key new out").code(1).says("found damaged");
        assert_eq!(project.read("out/file"), "mine");

        project.write("out/file", "good").repro("cache save --key new out").code(0);
        project.repro("store verify").code(0).says("is sound");
        spoil();
        project.repro("store verify").code(1).says("broken: the entry `new`").says("--repair");
        project.repro("store verify --repair").code(0).says("dropped: the entry `new`");
        project.repro("store verify").code(0);
        assert_eq!(keys(&project), "old");
    }
}

#[test]
fn collection_spares_a_running_cell_and_keeps_failed_runs_longer() {
    if !has("busybox") {
        return;
    }
    let script = "head -c 3000000 /dev/urandom | base64; echo ready; sleep ${{ vars.WAIT }} || true; /bin/busybox; exit ${{ vars.CODE }}";
    let job = format!("container: box\nsteps:\n- uses: actions/checkout@v4\n- run: {script}");
    let project = Project::with_job(&job).with_own_store().boxed();
    let run = |code| {
        project.build(&format!("--json --var WAIT=0 --var CODE={code}")).code(code).json()["cells"][0]["run"]
            .clone()
    };
    let red = run(1);
    let green = run(0);
    // The limit leaves room for the image, which both runs used, and for one log.
    let used =
        project.repro("store stats --json").json()["projects"][project.root.to_str().unwrap()]["real_bytes"]
            .clone();
    project.repro(&format!("store gc --max-size {}", used.as_u64().unwrap() - 1_000_000)).code(0);
    project.repro("runs").says(red.as_str().unwrap()).never_says(green.as_str().unwrap());

    let running = project.command("build --cell test --var WAIT=8 --var CODE=0").start();
    running.wait_for("ready\n");
    project.repro("store gc --max-size 0").code(0).says("running cells use what is left");
    running.finish().code(0).says("multi-call binary");
    project.repro("store verify").code(0);
}

#[test]
fn a_locked_layer_with_hard_links_is_sound_and_comes_back_after_a_repair() {
    if !has("busybox") {
        return;
    }
    let project = Project::with_job("container: box\nsteps: [run: cat /two]").with_own_store();
    let image = project.image("box", &[&layer(&["one=whole", "two=>one"])], json!({}));
    project.stand_in("box", &image.name()).build("").code(0).says("whole");
    project.repro("store verify").code(0);
    let name = Digest::of("whole").hex();
    fs::write(project.home.join("objects").join(&name[..2]).join(&name[2..]), "WHOLE").unwrap();
    project.repro("store verify").code(1);
    project.repro("store verify --repair").code(0);
    project.build("--locked").code(0).says("whole");
    project.repro("store verify").code(0);
}
