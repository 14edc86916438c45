//! `repro.lock`, with conda packages from a channel on loopback.

use std::fs;
use std::process::Command;

use crate::support::packages::Site;
use crate::support::server::Server;
use crate::support::{Project, Run, WORKFLOW, workflow};

/// Creates a channel with `app`, which needs `lib`, and a project that prints the versions that it gets.
fn site_and_project() -> (Site, Project) {
    let site = Site::start();
    site.add_conda("one", &["app 1 2019 lib", "lib 1 2019", "other 1 2019", "other 2 2019"]);
    let project = Project::with_steps("- run: echo '>' $(app) $(lib)");
    declare(&project, &site, r#""app""#);
    (site, project)
}

fn declare(project: &Project, site: &Site, packages: &str) {
    project.declare(&format!("channels = ['{}/one']\nconda = [{packages}]", site.url));
}

/// Counts the lines that only `after` has, and those that only `before` has.
fn difference(before: &str, after: &str) -> [usize; 2] {
    [(after, before), (before, after)]
        .map(|(one, other)| one.lines().filter(|line| !other.lines().any(|known| known == *line)).count())
}

#[test]
fn pins_hold_until_they_are_updated_or_no_longer_fit() {
    let (site, project) = site_and_project();
    project.build("--locked").code(3).says("repro.lock has no pins").says("run `repro lock`");
    project.repro("lock --check").code(1);
    assert!(!project.root.join("repro.lock").exists());
    project.build("").code(0).marks(&["app 1 lib 1"]);
    project.repro("lock --check").code(0);
    // This adds which steps install nothing, as any later `lock` would.
    project.repro("lock").code(0);
    let first = project.read("repro.lock");

    site.add_conda("one", &["app 2 2021 lib", "lib 2 2021", "needy 1 2021 lib>=2", "app 3 2023 lib"]);
    project.repro("lock --update app").code(0).says("app 1 → 3");
    assert_eq!(difference(&first, &project.read("repro.lock")), [2, 2]);
    project.build("--locked").code(0).marks(&["app 3 lib 1"]);
    project.repro("lock --update absent").code(2).says("no package `absent`");

    // A new package changes the cell's line and the layer's name, request and digest, and adds a line of its own.
    let before = project.read("repro.lock");
    declare(&project, &site, r#""app", "other""#);
    project.build("").code(0).marks(&["app 3 lib 1"]);
    assert_eq!(difference(&before, &project.read("repro.lock")), [5, 4]);
    declare(&project, &site, r#""app", "needy""#);
    project.build("").code(0).marks(&["app 3 lib 2"]);
}

#[test]
fn an_edited_line_gets_the_newest_that_it_allows_and_other_pins_stay() {
    let (site, project) = site_and_project();
    project.write(WORKFLOW, workflow("steps: [run: 'echo \">\" $(app) $(lib) $(other)']"));
    declare(&project, &site, r#""app", "other=1""#);
    project.build("").code(0).marks(&["app 1 lib 1 other 1"]);
    site.add_conda("one", &["app 2 2021 lib", "lib 2 2021", "needy 1 2021 lib", "needy 2 2021 lib>=2"]);
    declare(&project, &site, r#""app", "other""#);
    project.build("--locked").code(3).says("has no pins for");
    project.build("").code(0).marks(&["app 1 lib 1 other 2"]);
    declare(&project, &site, r#""app", "other", "needy""#);
    project.repro("shell --cell test -- sh -c 'echo $(app) $(needy)'").code(0).says("app 1 needy 2");
}

#[test]
fn a_cell_that_moves_to_another_release_gets_none_of_the_old_ones_packages() {
    let script = r#"sudo apt-get install -qq tree
                    echo ">" $(dpkg-query -Wf '${Version}\n' libc6 tree bc)"#;
    let project = Project::with_script(script).on("ubuntu-22.04");
    project.declare("apt = ['bc']");
    let versions = |project: &Project| {
        project.build("").code(0).stdout.lines().rfind(|line| line.starts_with("> ")).unwrap().to_owned()
    };
    let old = versions(&project);
    project.write(WORKFLOW, project.read(WORKFLOW).replace("22.04", "24.04"));
    let moved = versions(&project);
    project.build("--locked").code(0).says(&moved);
    fs::remove_file(project.root.join("repro.lock")).unwrap();
    assert_eq!(moved, versions(&project));
    assert_ne!(moved, old);
}

#[test]
fn a_nightly_job_solves_its_environment_file_anew() {
    let (site, project) = site_and_project();
    let steps = "steps:
      - {uses: mamba-org/setup-micromamba@v2, with: {environment-name: own, create-args: lib}}
      - {run: 'echo \">\" $(lib)', shell: 'bash -l {0}'}";
    let events = "on: {push: null, schedule: [cron: '0 3 * * *']}";
    project.write(WORKFLOW, workflow(steps).replace("on: [push, pull_request]", events));
    project.declare(&format!("channels = ['{}/one']", site.url)).build("").code(0).marks(&["lib 1"]);
    let lock = project.read("repro.lock");
    site.add_conda("one", &["lib 2 2021"]);
    project.build("--event schedule --locked").code(0).marks(&["lib 2"]);
    project.repro("replay last").code(0).marks(&["lib 2"]);
    project.build("").code(0).marks(&["lib 1"]);
    assert_eq!(project.read("repro.lock"), lock);
}

#[test]
fn as_of_goes_back_in_time_and_only_lock_keeps_it() {
    let (site, project) = site_and_project();
    let project = project.on("ubuntu-26.04");
    site.add_conda("one", &["app 2 2021 lib", "lib 2 2021", "other 3 2021"]);
    project.build("").code(0).marks(&["app 2 lib 2"]);
    let newest = project.read("repro.lock");
    project.build("--as-of 2020-01-01").code(0).marks(&["app 1 lib 1"]);
    assert_eq!(project.read("repro.lock"), newest);

    project.repro("lock --as-of 2020-01-01").code(0).says("lib 2 → 1");
    declare(&project, &site, r#""app", "other""#);
    project.repro("shell --cell test -- other").code(0).says("other 2");
    project.repro("lock --update").code(0).says("other 2 → 3");
    assert!(!project.read("repro.lock").contains("as-of"));
    project.build("--as-of soon").code(2).says("invalid value 'soon'");
}

#[test]
fn after_one_build_a_locked_one_needs_no_network() {
    let (site, project) = site_and_project();
    project.write(
        WORKFLOW,
        workflow("steps: [run: 'app; cat $CONDA_PREFIX/linked; echo $ACTIVE_lib; getent hosts localhost']"),
    );
    project.build("").code(0);
    let mut cut_off = project.command_of(
        "unshare".as_ref(),
        &format!("-Urn {:?} build --cell test --locked --offline", env!("CARGO_BIN_EXE_repro")),
    );
    cut_off.finish().code(0).says("app 1\nlib\napp\nyes\n");
    site.served("");
    declare(&project, &site, r#""app", "other""#);
    project.build("--offline").code(3).says("other-2-0.tar.bz2 is not in the store");
    assert_eq!(site.served(""), [""; 0]);
}

#[test]
fn cells_share_downloads_content_and_lines_and_may_be_locked_at_once() {
    let (site, project) = site_and_project();
    project.write(WORKFLOW, workflow("strategy: {matrix: {n: [1, 2], copy: [a, b]}}\nsteps: [run: other]"));
    declare(&project, &site, r#""app", "other=${{ matrix.n }}""#);
    project.repro("build --cell n=1,copy=a").code(0);
    assert_eq!(site.served(".bz2"), ["app-1-0.tar.bz2", "lib-1-0.tar.bz2", "other-1-0.tar.bz2"]);
    let others = ["n=2,copy=a", "n=2,copy=b", "n=1,copy=b"]
        .map(|cell| project.command(&format!("build --json --cell {cell}")).start());
    let [second, _, first] =
        others.map(|running| running.finish().code(0).json()["cells"][0]["layers"][2].take());
    assert_eq!(site.served(".bz2"), ["other-2-0.tar.bz2"]);
    project.repro("lock --check").code(0).says("for 4 cells");
    assert_eq!(project.read("repro.lock").matches("[layers.").count(), 4);

    let changed = project
        .repro(&format!("layer diff {first} {second}"))
        .code(1)
        .says("changed /opt/conda/envs/repro/bin/other (other)");
    changed.never_says("share/other").never_says("bin/app");
    project
        .write(WORKFLOW, workflow("strategy: {matrix: {n: [1]}}\nsteps: [run: other]"))
        .repro("lock --check")
        .code(1);
    project.repro("lock").code(0).says("- other 2");
}

#[test]
fn a_merge_conflict_says_what_to_run_and_that_mends_it() {
    let (site, project) = site_and_project();
    project.repro("lock").code(0);
    project.commit("locked");
    for (branch, packages) in [("theirs", r#""app", "other=1""#), ("ours", r#""app", "other=2""#)] {
        project.git(&format!("switch -q -c {branch} main"));
        declare(&project, &site, packages);
        project.repro("lock").code(0);
        project.commit(branch);
    }
    let merged = project.read("repro.lock");
    Command::new("git")
        .args("-c user.name=T -c user.email=t@localhost merge theirs".split(' '))
        .current_dir(&project.root)
        .finish()
        .code(1);
    project.git("checkout --ours repro.toml");
    project.build("").code(2).says("merge conflict at line").says("run `repro lock`");
    project.repro("lock").code(0);
    assert_eq!(project.read("repro.lock"), merged);
}

#[test]
fn a_download_with_the_wrong_digest_exits_3_and_stores_nothing() {
    let (site, project) = site_and_project();
    let file = site.root.join("one/noarch/lib-1-0.tar.bz2");
    let good = fs::read(&file).unwrap();
    let bad: Vec<u8> = good.iter().map(|byte| !byte).collect();
    fs::write(&file, &bad).unwrap();
    project.build("").code(3).says("lib-1-0.tar.bz2 has the wrong digest");
    let store = repro_cache::Store::open(&project.home).unwrap();
    assert!(store.open_object(repro_model::Digest::of(bad)).is_err());
    assert!(!project.read("repro.lock").contains("name = \"lib\""));
    fs::write(&file, good).unwrap();
    project.build("").code(0);
}

#[test]
fn an_unsolvable_request_names_the_conflict_and_its_lines() {
    let (site, project) = site_and_project();
    site.add_conda("one", &["needy 1 2021 other>=2"]);
    declare(&project, &site, "\n'app',\n'needy',\n'other=1',\n");
    (project
        .build("")
        .code(3)
        .says("other >=2")
        .says("repro.toml:5 asks for `needy`")
        .says("repro.toml:6 asks for `other=1`"))
    .never_says("asks for `app`");
    declare(&project, &site, "'app', 'needy=2', 'absent'");
    project.build("").code(3).says("Nothing is on offer for any of: needy=2, absent");
    project
        .declare("apt = ['no-such-package']")
        .build("")
        .code(3)
        .says("repro.toml:2 asks for `no-such-package`");
}

#[test]
fn earlier_channels_win_unless_a_spec_names_another() {
    let (site, project) = site_and_project();
    site.add_conda("two", &["app 5 2019 lib", "lib 5 2019"]);
    project.declare(&format!(
        "channels = ['one', 'two']\nconda = ['app', 'two::lib']\nvars = {{ SITE = '{}' }}",
        site.url
    ));
    project
        .command("build --cell test")
        .env("CONDA_CHANNEL_ALIAS", &site.url)
        .finish()
        .code(0)
        .marks(&["app 1 lib 5"]);
    assert!(!project.read("repro.lock").contains("127.0.0.1"));
}

#[test]
fn a_layer_that_differs_from_the_lock_is_reported_with_its_package() {
    let (_site, project) = site_and_project();
    let layer = project.build("--json").code(0).json()["cells"][0]["layers"][2].as_str().unwrap().to_owned();
    let forge = |line: &str| {
        if line.contains("name = \"lib\"") {
            line.replace("installed = \"", "installed = \"0")
        } else {
            line.into()
        }
    };
    let lock = project.read("repro.lock").replace(&layer, &format!("sha256:{}", "0".repeat(64)));
    project.write("repro.lock", lock.lines().map(forge).collect::<Vec<_>>().join("\n"));
    project.build("").code(0).says("the conda layer differs from the one in repro.lock, because of lib\n");

    let listing = project.repro(&format!("layer files {layer}")).code(0).stdout;
    project.write("../listing", listing.replace("bin/lib\tfile 755", "bin/lib\tfile 644"));
    assert_eq!(
        project.repro(&format!("layer diff ../listing {layer}")).code(1).stdout,
        "changed /opt/conda/envs/repro/bin/lib (lib)\n"
    );
}

#[test]
#[ignore = "builds a base and a conda environment once more, in 3 GB"]
fn one_lock_gives_one_rootfs_for_two_users_in_two_stores() {
    let project = Project::with_steps(
        "- run: fc-list | grep -c DejaVu; python -v -c 'import numpy, yaml, six' 2> /tmp/log; ! grep stale /tmp/log",
    );
    project.declare("apt = ['fontconfig']\npython = '3.11'\nconda = ['numpy']\npip = ['pyyaml', 'six']");
    let rootfs = |mut command: Command| command.finish().code(0).never_says("differs").rootfs();
    let first = rootfs(project.command("build --cell test --json"));
    // The second user's mirror has dropped fontconfig, which then comes from a snapshot.
    let mirror = Server::mirror(|path, real| match path.strip_prefix("/snapshots/debian/") {
        Some(dated) => real(&format!("/debian/{}", dated.split_once("T000000Z/").unwrap().1)),
        None if path.starts_with("/debian/") && path.contains("/fontconfig_") => (404, Vec::new()),
        None => real(path),
    });
    let mut second = project.unprivileged("build --cell test --json --locked");
    second
        .env("REPRO_DEBIAN_MIRROR", format!("{}/debian", mirror.url))
        .env("REPRO_DEBIAN_SNAPSHOTS", format!("{}/snapshots", mirror.url));
    assert_eq!(rootfs(second), first);
}
