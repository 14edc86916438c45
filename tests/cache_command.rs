//! `repro cache`, on the host's own files.

use std::fs;
use std::os::unix::fs::FileExt;

use crate::support::files::{fill, snapshot};
use crate::support::{Project, Run};

fn project() -> Project {
    Project::empty().with_own_store()
}

#[test]
fn entries_are_saved_found_listed_and_removed() {
    let project = project();
    project.repro("cache restore --key v1-a out").code(1).says("Cache miss for `v1-a`");
    for key in ["v1-a", "v1-ab", "v2-a", "v1-b"] {
        project
            .write("out/key", key)
            .repro(&format!("cache save --key {key} ./out/ gone"))
            .code(0)
            .says("gone does not exist");
    }
    project.repro("cache save --key v1-a out gone").code(0).says("entries never change");
    for (keys, found) in [
        ("v1-a --restore-key v1-", "v1-a"),
        ("v2 --restore-key v1-", "v2-a"),
        ("v3 --restore-key v1-a --restore-key v2", "v1-ab"),
        ("v3 --restore-key v0 --restore-key v", "v1-b"),
    ] {
        let restored = project.repro(&format!("cache restore --json --key {keys} out gone")).code(0).json();
        assert_eq!(
            (restored["matched_key"].as_str(), project.read("out/key").as_str()),
            (Some(found), found)
        );
        assert_eq!(restored["hit"], keys.starts_with(found));
    }
    project.repro("cache restore --key v1-a out").code(1).says("another path list");
    project.repro("cache restore --key v1-a --project other out gone").code(1).says("nothing has been saved");
    project.repro("cache rm v1-b").code(0);
    project.repro("cache list").code(0).says("v1-ab").never_says("v1-b");
    project.repro("cache why v1-b").code(0).says("removed with");
}

#[test]
fn bad_input_exits_2_and_saves_nothing() {
    let project = project();
    project.write("file", "");
    for (arguments, cause) in [
        ("save --key k absent", "nothing matches"),
        ("save --key '' file", "cannot be empty"),
        ("save --key k '#file'", "names no path"),
        ("save --key k '*/../file'", "follows a wildcard"),
        ("save --key k --ref 'a b' file", "not a valid name"),
        (&format!("save --key {} file", "k".repeat(513)), "at most 512"),
        ("rm k", "has no entry"),
        ("why k", "never looked up"),
    ] {
        project.repro(&format!("cache {arguments}")).code(2).says(cause);
    }
    project
        .command("cache save --key k file")
        .env("REPRO_MAX_SIZE", "big")
        .finish()
        .code(2)
        .says("REPRO_MAX_SIZE");
    assert_eq!(project.repro("cache list --json").stdout.trim(), "[]");
}

#[test]
fn an_ordinary_user_restores_over_read_only_folders_and_never_saves_the_store() {
    let project = project();
    project.sh(
        "mkdir -p out/locked; echo old > out/locked/file; chmod -R a+rwX .; chmod 555 out/locked{/file,}",
    );
    project.unprivileged("cache save --key k out").finish().code(0);
    let saved = snapshot(&project.root.join("out"));
    project.sh("chmod 755 out/locked; rm -r out");
    for _ in 0..2 {
        project.unprivileged("cache restore --key k out").finish().code(0);
        assert_eq!(snapshot(&project.root.join("out")), saved);
    }
    project
        .unprivileged("cache save --key home '~/own-*' '~/app/out'")
        .finish()
        .code(0)
        .says("(1 file, 4 B)");
    project.sh("chmod -R u+w out");
}

fn one_percent_changes(files: usize, bytes: usize) {
    let project = project();
    let folder = project.root.join("out");
    let size = || project.repro("store stats --json").json()["real_bytes"].as_u64().unwrap();
    fill(&folder, 0..files, bytes, 1);
    // A file that was written in the current clock tick is read again by the next save.
    std::thread::sleep(std::time::Duration::from_millis(50));
    assert_eq!(project.repro("cache save --json --key 1 out").code(0).json()["hashed_files"], files);
    let before = size();
    fill(&folder, (0..files).step_by(100), bytes, 2);
    assert_eq!(project.repro("cache save --json --key 2 out").code(0).json()["hashed_files"], files / 100);
    assert!(size() - before <= before / 50, "{before} grew to {}", size());
    let saved = snapshot(&folder);
    fs::remove_dir_all(&folder).unwrap();
    project.repro("cache restore --key 2 out").code(0);
    assert!(snapshot(&folder) == saved);
}

#[test]
fn after_one_percent_changes_a_save_hashes_only_that() {
    one_percent_changes(1500, 33_333);
}

#[test]
#[ignore = "writes 3 GB"]
fn after_one_percent_of_a_gigabyte_changes_a_save_hashes_only_that() {
    one_percent_changes(30_000, 33_333);
}

fn round_trip_within(megabytes: u64, project: &Project) {
    let folder = project.root.join("out");
    let saved = snapshot(&folder);
    project.command_within(megabytes, "cache save --key k out").finish().code(0);
    fs::remove_dir_all(&folder).unwrap();
    project.command_within(megabytes, "cache restore --key k out").finish().code(0);
    assert!(snapshot(&folder) == saved);
}

fn is_streamed_and_keeps_its_holes(size: u64) {
    let project = project();
    project.write("out/large", "start");
    let file = fs::File::options().write(true).open(project.root.join("out/large")).unwrap();
    file.write_all_at(b"end", size).unwrap();
    round_trip_within(100, &project);
    assert!(project.repro("store stats --json").json()["real_bytes"].as_u64().unwrap() < 10_000_000);
}

#[test]
fn a_file_larger_than_memory_is_streamed_and_keeps_its_holes() {
    is_streamed_and_keeps_its_holes(300_000_000);
}

#[test]
#[ignore = "hashes 4 GB four times"]
fn a_file_over_4_gb_is_streamed_and_keeps_its_holes() {
    is_streamed_and_keeps_its_holes(4_300_000_000);
}

#[test]
#[ignore = "writes 30 GB"]
fn a_file_of_10_gb_needs_little_memory() {
    let project = project();
    project.sh("mkdir out; yes | head -c 10000000000 > out/large");
    round_trip_within(100, &project);
}

#[test]
#[ignore = "writes three million files"]
fn a_million_files_need_under_500_mb() {
    let project = project();
    fill(&project.root.join("out"), 0..1_000_000, 16, 1);
    round_trip_within(500, &project);
}

#[test]
fn a_project_may_be_named_by_any_form_of_its_address() {
    let project = project();
    project.git("remote add origin git@git.test:team/app.git");
    project.write("out", "").repro("cache save --key k out").code(0);
    project.repro("cache restore --project https://git.test/team/app --key k out").code(0).says("Cache hit");
}
