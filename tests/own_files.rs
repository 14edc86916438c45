//! No command loses a file of the user's, or leaves a stray one among them.

use std::fs;
use std::path::Path;

use rustix::process::Signal;

use crate::support::files::{fill, snapshot};
use crate::support::{Project, Run, shared};

#[test]
fn an_output_replaces_only_an_earlier_one_of_its_kind() {
    let project = Project::with_steps("- run: 'true'").on_small_base();
    project.build("").code(0);
    project.write("notes", "mine").write("pages/repro-build.1", "mine");
    let before = snapshot(&project.root);
    for command in ["bundle last -o notes", "build --cell test --junit notes", "man -o pages"] {
        project.repro(command).code(2).says("is there already, and is no ");
    }
    assert_eq!(snapshot(&project.root), before);

    project.repro("bundle last -o notes --force").code(0);
    for command in ["build --cell test --junit report.xml", "man -o other"].repeat(2) {
        project.repro(command).code(0);
    }
}

/// Kills a restore over existing files while it has a temporary file. Returns the names that are then in the user's
/// folder.
fn kill_a_restore(project: &Project) -> Vec<String> {
    let names = |folder: &Path| {
        let all = walkdir::WalkDir::new(folder).into_iter().flatten();
        all.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect::<Vec<_>>()
    };
    let folder = project.root.join("files");
    fill(&folder, 0..3000, 2000, 1);
    project.repro("cache save --key all files").code(0);
    loop {
        fill(&folder, 0..3000, 10, 2);
        let running = project.command("cache restore --key all files").start();
        let has_begun = || {
            let places = [folder.join("0"), project.home.join("scratch")];
            places.iter().flat_map(|place| names(place)).any(|name| name.starts_with(".repro-"))
        };
        while !running.has_ended() {
            if has_begun() {
                running.signal(Signal::KILL);
                running.finish();
                return names(&folder);
            }
        }
    }
}

#[test]
fn a_killed_restore_leaves_no_stray_file() {
    let is_stray = |name: &String| name.starts_with('.');
    let project = Project::empty().with_own_store();
    let left = kill_a_restore(&project);
    assert_eq!(left.iter().find(|name| is_stray(name)), None);
    assert_eq!(left.len(), 3031);

    // Nothing can be moved from another filesystem, so there the next command has to clean up.
    let Some(elsewhere) = shared::or_skip(tempfile::tempdir_in("/dev/shm").ok(), "/dev/shm") else { return };
    let project = Project { home: elsewhere.path().join("store"), ..Project::empty() };
    kill_a_restore(&project);
    project.repro("cache restore --lookup-only --key all files").code(0);
    let first = fs::read_dir(project.root.join("files/0")).unwrap().count();
    assert_eq!((first, snapshot(&project.root.join("files")).len()), (100, 3031));
}
