//! The user's file of mirrors, apt's proxy, and what `repro doctor` says of each server.

use std::fs;
use std::process::Command;

use crate::support::flaky::{Fault, Flaky};
use crate::support::images::has;
use crate::support::packages::Site;
use crate::support::{Project, Run};

/// Starts a mirror with just the files of Debian 13 that `repro doctor` asks for.
fn mirror() -> Site {
    let site = Site::start();
    for folder in ["debian/dists/trixie", "debian-security/dists/trixie-security"] {
        fs::create_dir_all(site.root.join(folder)).unwrap();
        site.write(&format!("{folder}/InRelease"), "list");
    }
    site
}

/// Returns a command for which only the user's file names Debian's mirror.
fn doctor(project: &Project, debian: &str) -> Command {
    project.write("../config/repro/config.toml", format!("[mirrors]\ndebian = '{debian}'\n"));
    let mut doctor = project.command("doctor");
    doctor.env("XDG_CONFIG_HOME", project.folder.path().join("config"));
    doctor.env_remove("REPRO_DEBIAN_MIRROR").env_remove("REPRO_DEBIAN_SECURITY_MIRROR");
    doctor
}

#[test]
fn doctor_checks_the_mirror_in_the_users_file_and_says_how_to_set_another() {
    let site = mirror();
    let front = Flaky::before(&site.url);
    let project = Project::with_steps("- run: 'true'");
    let mut command = doctor(&project, &format!("{}/debian", front.url));
    let passed = command.finish().code(0).says(&format!("{}/debian-security/", front.url));
    passed.says("Debian will stand in for it").says("or set REPRO_UBUNTU_MIRROR");
    front.spoil("/trixie/", &[Fault::Limit(60), Fault::Lose]);
    command.finish().code(0).says("it is busy, and a build will wait for it");
    let failed = command.finish().code(1).says("status 404");
    failed.says("put `debian = \"URL\"` under `[mirrors]` in").says("config/repro/config.toml");

    // A variable goes before the file.
    command
        .env("REPRO_DEBIAN_MIRROR", format!("{}/debian", site.url))
        .finish()
        .code(0)
        .never_says(&front.url);
    doctor(&project, "mirror.test").finish().code(1).says("config.toml:2: expected an http or https address");
}

#[test]
fn apts_proxy_serves_the_archives_and_nothing_else() {
    if !has("apt-config") {
        return;
    }
    let site = mirror();
    let proxy = Flaky::before(&site.url);
    let project = Project::with_steps("- run: 'true'");
    project
        .declare("base = 'debian:13'")
        .write("../apt.conf", format!("Acquire::http::Proxy \"{}\";", proxy.url));
    let mut command = doctor(&project, "http://mirror.test/debian");
    command.env("APT_CONFIG", project.folder.path().join("apt.conf")).finish().code(0);
    let mut requests = proxy.requests();
    requests.sort();
    let paths = ["debian-security/dists/trixie-security", "debian/dists/trixie"];
    assert_eq!(requests, paths.map(|path| format!("http://mirror.test/{path}/InRelease")));
}

#[test]
fn outside_a_project_doctor_checks_the_usual_base_and_reads_no_files() {
    let project = Project::empty();
    let site = mirror();
    let mut command = doctor(&project, &format!("{}/debian", site.url));
    command
        .arg("-vv")
        .current_dir(project.folder.path())
        .finish()
        .code(0)
        .says("debian:13")
        .never_says("plan:");
}

#[test]
fn doctor_takes_the_mirror_for_an_ended_release_whose_snapshot_is_out_of_reach() {
    let site = mirror();
    let project = Project::with_steps("- run: 'true'");
    project.declare("base = 'debian:11'");
    let mut command = doctor(&project, &format!("{}/debian", site.url));
    command.finish().code(1).says("debian-snapshots");
    fs::create_dir(site.root.join("debian/dists/bullseye")).unwrap();
    site.write("debian/dists/bullseye/InRelease", "list");
    command.finish().code(0).says(&format!("{}/debian/", site.url));
}
