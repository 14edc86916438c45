//! What each release has stored still opens. `make.sh` writes one archive for each set of format versions.

mod upgrade;

use std::fs;
use std::path::{Path, PathBuf};

use repro_cache::remote::wire::project_key;
use repro_model::Lock;
use serde_json::Value;

use crate::support::team::machine;
use crate::support::{Project, Run, shared};

/// Asserts that the run and its artifact can be read, and that it replays. Its steps run only on x86-64.
fn has_the_run(project: &Project, run: &str, repro: impl Fn(&str) -> std::process::Command) {
    let shown = repro(&format!("show {run} --json")).finish().code(0);
    let run = shown.outcomes("success success success success success").run();
    repro(&format!("artifacts {run} -o out")).finish().code(0);
    assert_eq!(project.read("out/kept/link"), "content\n");
    if cfg!(target_arch = "x86_64") {
        repro(&format!("replay {run}"))
            .finish()
            .code(0)
            .says("The outcome matched")
            .never_says("another digest");
    } else {
        shared::report_skip("x86-64");
    }
    repro("store verify").finish().code(0);
}

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/formats")
}

/// Returns a machine with the archive's project and store.
fn unpacked(archive: &Path) -> Project {
    let project = machine();
    fs::remove_dir_all(project.root.join(".git")).unwrap();
    let content = flate2::read::GzDecoder::new(fs::File::open(archive).unwrap());
    tar::Archive::new(content).unpack(project.folder.path()).unwrap();
    project
}

fn opens(archive: &Path) {
    let project = unpacked(archive);
    let folder = project.folder.path();
    let run = project.repro("show last --json").code(0).run();
    has_the_run(&project, &run, |arguments| project.command(arguments));
    project.sh("rm -r files out; $REPRO cache restore --key files files");
    assert_eq!(project.read("files/link"), "content\n");
    if cfg!(target_arch = "x86_64") {
        project.build("--locked --offline").code(0).says("Cache hit");
    }

    let stranger = machine();
    has_the_run(&stranger, folder.join("run.bundle").to_str().unwrap(), |arguments| {
        stranger.command(arguments)
    });

    let server =
        project.command("serve --storage ../storage --listen 127.0.0.1:0 --retention 36500d").start();
    let log = server.wait_for("\"address\"").printed();
    let line: Value =
        serde_json::from_str(log.lines().find(|line| line.contains("\"address\"")).unwrap()).unwrap();
    let colleague = machine();
    colleague.git("remote add origin https://git.test/team/app");
    let client = |arguments: &str| {
        let mut command = colleague.command(arguments);
        command.env("REPRO_REMOTE", line["address"].as_str().unwrap());
        command.env("REPRO_TOKEN", project.read("../token").trim()).env("REPRO_REMOTE_TIMEOUT", "5m");
        command
    };
    client("cache restore --key files files").finish().code(0);
    assert_eq!(colleague.read("files/one"), "content\n");
    client(&format!("pull {run}")).finish().code(0);
    has_the_run(&colleague, "last", client);

    let home = format!("{}/projects/{}", line["address"].as_str().unwrap(), project_key("git.test/team/app"));
    let page = |path: &str| {
        let request = reqwest::blocking::Client::new().get(format!("{home}{path}"));
        let answer = request.bearer_auth(project.read("../token").trim()).send().unwrap();
        answer.error_for_status().unwrap().text().unwrap()
    };
    assert!(page("?ref=refs/heads/main").contains("passed</span>"));
    assert!(page(&format!("/runs/{run}")).contains("repro replay"));
    assert!(page("/trends").contains("<h1>Trends") && page("/caches").contains("Hit rate"));
}

fn fixtures(extension: &str) -> Vec<PathBuf> {
    let entries = folder().read_dir().unwrap();
    let found: Vec<_> = entries
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().unwrap() == extension)
        .collect();
    assert!(!found.is_empty());
    found
}

#[test]
fn every_kept_store_bundle_and_server_storage_opens() {
    for archive in fixtures("tgz") {
        opens(&archive);
    }
}

/// The lock fixtures have every kind of entry. The locks in the archives cannot, because they must build offline.
#[test]
fn every_kept_lock_is_read_whole() {
    for path in fixtures("lock") {
        let text = fs::read_to_string(path).unwrap();
        let written = Lock::parse(&text).unwrap().render();
        let lost = text.lines().find(|line| !line.starts_with("version") && !written.contains(line));
        assert_eq!(lost, None);
    }
}

/// `make-replay.sh` wrote this run, whose one script prints its variables. By today's rules it would fail.
#[test]
#[cfg(target_arch = "x86_64")]
fn a_run_of_format_1_replays_by_the_rules_that_it_had() {
    let bundle = folder().join("1-rules.bundle");
    let project = machine();
    let variables = |run: &str| {
        let log = project.repro(&format!("logs {run} --step 4")).code(0).stdout;
        log.lines().map(String::from).collect::<std::collections::BTreeSet<_>>()
    };
    let mut run = project.repro(&format!("show {bundle:?} --json")).code(0).run();
    let original = variables(&run);
    assert!(original.contains("SOURCE_DATE_EPOCH=1700000000") && original.contains("SEEN=[] [] set skipped"));
    // The second round replays the replay.
    for _ in 0..2 {
        run = project.repro(&format!("replay {run} --json")).code(0).says("The outcome matched").run();
        assert_eq!(variables(&run), original);
    }
}
