//! An edited request gets what it would get on GitHub, the lock follows, and other pins stay.

use std::fs;

use crate::step_pins::{PIP, pins};
use crate::support::packages::{SIGNING, Site};
use crate::support::{Project, WORKFLOW};

const SHOW: &str = r#"python -c 'import lib, other; print(">", lib.VERSION, other.VERSION)'"#;

/// Creates a project that is pinned to `lib` 1 and `other` 1, on an index that then gets newer releases of both.
fn pinned_at_1(script: &str) -> (Site, Project) {
    let site = Site::start();
    site.add_wheel("lib", "1", "");
    site.add_wheel("other", "1", "");
    let project = Project::with_script(&format!("{script}\n{SHOW}"));
    project.write("r.txt", "lib==1\nother\n").build(&site.option()).code(0).marks(&["1 1"]);
    site.add_wheel("lib", "2", "");
    site.add_wheel("lib", "3", "");
    site.add_wheel("other", "2", "");
    (site, project)
}

#[test]
fn an_edit_wins_however_the_step_hides_the_conflict() {
    let plain = format!("{PIP} -r r.txt");
    let (site, project) = pinned_at_1(&plain);
    let host = site.option();
    let lock = project.read("repro.lock");
    for (script, requirement, expected, locked) in [
        (format!("{plain} || {PIP} lib other"), "lib==2", "2 1", "lib 2, other 1"),
        (format!("{plain} > log 2>&1"), "lib==2", "2 1", "lib 2, other 1"),
        (format!("{plain}\n{PIP} --upgrade lib"), "lib==1", "3 1", "lib 1, lib 3, other 1"),
        (plain.clone(), "lib", "3 1", "lib 3, other 1"),
        (format!("V=2; {PIP} lib==$V other || true"), "", "2 1", "lib 2, other 1"),
    ] {
        project.set_script(&format!("{script}\n{SHOW}"));
        project.write("repro.lock", &lock).write("r.txt", format!("{requirement}\nother\n"));
        project.build(&format!("--locked {host}")).code(3).says("now asks for: lib");
        project.build(&host).code(0);
        project.repro("logs last").code(0).marks(&[expected]);
        assert_eq!(pins(&project), locked, "{script}");
        project.build(&format!("--locked {host}")).code(0).marks(&[expected]);
    }

    // Another way to write the same requests is no edit.
    project.set_script(&format!("{plain} --quiet\n{SHOW}")).write("repro.lock", &lock);
    project.write("r.txt", "\u{feff}# lib>=2 one day\r\nOther\r\nLib == 1\r\n");
    project.build(&host).code(0).marks(&["1 1"]);
    assert_eq!(project.read("repro.lock"), lock);
}

#[test]
fn a_pin_never_makes_a_resolver_settle_for_an_older_release_in_silence() {
    let (site, project) = pinned_at_1(&format!("{PIP} -q -r r.txt"));
    project.write("r.txt", "lib==1\nother\napp\n");
    site.add_wheel("app", "1", "Requires-Dist: other");
    site.add_wheel("app", "2", "Requires-Dist: other>=2");
    project.build(&site.option()).code(0);
    assert_eq!(pins(&project), "app 2, lib 1, other 2");
}

#[test]
fn a_lock_without_requests_holds_until_a_pin_does_not_fit() {
    let (site, project) = pinned_at_1(&format!("{PIP} -r r.txt || {PIP} lib other"));
    let host = site.option();
    let lock = project.read("repro.lock").replace("version = 2\n", "version = 1\n");
    let is_old = |line: &&str| !line.starts_with("resolved = ");
    let old =
        lock.lines().take_while(|line| *line != "requests = [").filter(is_old).collect::<Vec<_>>().join("\n");
    project.write("repro.lock", &old).build(&format!("--locked {host}")).code(0).marks(&["1 1"]);
    project.repro(&format!("lock --check {host}")).code(0);
    project.write("r.txt", "lib==2\nother\n").build(&format!("--locked {host}")).code(3);
    project.build(&host).code(0);
    assert_eq!(pins(&project), "lib 2, other 1");
}

#[test]
fn an_edit_wins_for_conda() {
    let site = Site::start();
    site.add_conda("own", &["app 1 2019", "other 1 2019"]);
    let create = "conda create -qy -p ./env --override-channels -c https://site.test/own";
    let project = Project::with_script(&format!(
        r#"{create} --file wanted.txt > log 2>&1 || {create} app other; echo ">" $(env/bin/app) $(env/bin/other)"#
    )).on("ubuntu-24.04");
    let host = site.option();
    project.write("wanted.txt", "app=1\nother\n").build(&host).code(0).marks(&["app 1 other 1"]);
    site.add_conda("own", &["app 2 2020", "app 3 2021", "other 2 2020"]);
    project.write("wanted.txt", "app=2\nother\n");
    project.build(&format!("--locked {host}")).code(3).says("now asks for: app=2");
    project.build(&host).code(0);
    assert_eq!(pins(&project), "app 2, other 1");
    project.build(&format!("--locked {host}")).code(0).marks(&["app 2 other 1"]);
}

#[test]
fn an_edit_wins_for_apt() {
    let site = Site::start();
    site.make(&format!(
        r#"{SIGNING}
        new_key key.asc; mkdir next
        package() {{
          mkdir -p /tmp/$1$2/DEBIAN
          printf "Package: $1\nVersion: $2\nArchitecture: all\nMaintainer: none\n$3Description: none\n" > /tmp/$1$2/DEBIAN/control
          dpkg-deb -b /tmp/$1$2 next/$1_$2_all.deb
        }}
        publish() {{ (cd next; dpkg-scanpackages -m . > Packages); sign next 'Origin: vendor'; cp -r next $1; }}
        package own-lib 1; package own-other 1; publish apt
        package own-lib 2; package own-other 2; package own-app 1 'Depends: own-lib (>= 2)\n'; publish later"#
    ));
    let script = |names: &str| {
        format!(
            r#"
            sudo rm /etc/apt/sources.list
            curl -fsS https://site.test/key.asc | sudo tee /etc/apt/trusted.gpg.d/vendor.asc > /dev/null
            echo 'deb https://site.test/apt ./' | sudo tee /etc/apt/sources.list.d/vendor.list
            sudo apt-get update -qq
            sudo apt-get install {names} > log 2>&1 || true
            echo ">" $(dpkg-query -Wf '${{Package}} ${{Version}} ' 'own-*')"#
        )
    };
    let project = Project::with_script(&script("own-lib own-other"));
    let host = site.option();
    project.build(&host).code(0).marks(&["own-lib 1 own-other 1"]);
    fs::remove_dir_all(site.root.join("apt")).unwrap();
    fs::rename(site.root.join("later"), site.root.join("apt")).unwrap();
    project.set_script(&script("own-lib own-other own-app"));
    project.build(&format!("--locked {host}")).code(3).says("now asks for: own-app");
    project.build(&host).code(0);
    project.build(&format!("--locked {host}")).code(0).marks(&["own-app 1 own-lib 2 own-other 1"]);
}

#[test]
fn a_nightly_job_takes_the_newest_and_leaves_the_lock_alone() {
    let site = Site::start();
    site.add_wheel("lib", "1", "");
    let steps =
        format!("- run: {PIP} --pre --upgrade lib\n- run: python -c 'import lib; print(\">\", lib.VERSION)'");
    let project = Project::with_steps(&steps);
    let events = "on: {push: null, schedule: [cron: '0 3 * * *']}";
    project.write(WORKFLOW, project.read(WORKFLOW).replace("on: [push, pull_request]", events));
    let host = site.option();
    project.build(&host).code(0).marks(&["1"]);
    let lock = project.read("repro.lock");
    let pinned =
        project.build(&format!("--json {host}")).code(0).says("the pins of what steps install are").run();

    for (version, options) in [("2rc1", ""), ("2", "--locked")] {
        site.add_wheel("lib", version, "");
        project.build(&format!("--event schedule {options} {host}")).code(0).marks(&[version]);
        project.repro(&format!("diff {pinned} last")).code(0).says(&format!("lib 1 → {version}"));
        assert_eq!(project.read("repro.lock"), lock);
    }
    project.repro("replay last").code(0).marks(&["2"]);
    project.declare("pins = false").build(&host).code(0).marks(&["2"]);
    assert_eq!(project.read("repro.lock"), lock);
    project.declare("pins = true").build(&format!("--event schedule {host}")).code(0).marks(&["1"]);

    let day = lock.lines().find(|line| line.starts_with("resolved = ")).unwrap();
    project.write("repro.lock", lock.replace(day, "resolved = \"2020-01-02\""));
    project.build(&host).code(0).says("days old, from 2020-01-02");
}

#[test]
fn the_lock_learns_which_steps_install_and_an_update_keeps_their_pins() {
    let site = Site::start();
    for name in ["hook", "lib", "theme"] {
        site.add_wheel(name, "1", "");
    }
    let project = Project::with_steps(&format!(
        "
        - uses: actions/checkout@v4
        - run: {PIP} lib
        - run: sh lint
        - {{if: github.event_name == 'pull_request', run: {PIP} theme}}
        - run: curl -sS https://site.test/tested"
    ));
    let host = site.option();
    project.write("lint", format!("{PIP} hook")).commit("lint");
    project.repro(&format!("lock {host}")).code(0);
    assert_eq!(pins(&project), "hook 1, lib 1");
    let has_tested = || site.served("").iter().any(|file| file.starts_with("tested"));
    assert!(has_tested());

    project.git("switch -q -c topic");
    project.build(&format!("--event pull_request {host}")).code(0);
    site.add_wheel("hook", "2", "");
    site.served("");
    project.repro(&format!("lock --check {host}")).code(0);
    project.repro(&format!("lock --update hook lib {host}")).code(0).says("hook 1 → 2");
    assert!(!has_tested());
    project.repro(&format!("lock --update {host}")).code(0);
    assert_eq!(pins(&project), "hook 2, lib 1, theme 1");
    project.build(&format!("--locked --event pull_request {host}")).code(0);

    // A step that fails hides what it would have installed, so its pins stay.
    project.write("lint", "exit 1").repro(&format!("lock --update {host}")).code(0);
    assert_eq!(pins(&project), "hook 2, lib 1, theme 1");
    project.write("lint", "").repro(&format!("lock --update {host}")).code(0);
    assert_eq!(pins(&project), "lib 1, theme 1");
}
