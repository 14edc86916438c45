//! Building a base from Debian's archive.

use std::collections::HashSet;
use std::fs;
use std::process::Command;
use std::sync::Mutex;

use rustix::process::Signal;

use crate::support::files::await_empty_scratch;
use crate::support::server::Server;
use crate::support::{Project, Run, WORKFLOW, workflow};

fn through<'a>(command: &'a mut Command, mirror: &Server) -> &'a mut Command {
    command
        .env("REPRO_DEBIAN_MIRROR", format!("{}/debian", mirror.url))
        .env_remove("REPRO_DEBIAN_SECURITY_MIRROR")
}

#[test]
fn an_ordinary_user_builds_the_example_from_an_empty_store_and_a_flaky_mirror() {
    let project = Project::from_example("cmake");
    let seen = Mutex::new(HashSet::new());
    let is_new = move |path: &str| seen.lock().unwrap().insert(path.to_owned());
    let mirror = Server::mirror(move |path, real| match is_new(path) {
        _ if path.contains("/by-hash/") && path.contains("contrib") => (404, Vec::new()),
        true if path.ends_with("InRelease") => (503, Vec::new()),
        true if path.contains("/cmake_") => (200, real(path).1[..1000].into()),
        _ => real(path),
    });
    let build = || project.unprivileged("build --cell std=17 --json");
    project.sh("chmod a+w .");
    let theirs =
        through(&mut build(), &mirror).finish().code(0).says("Downloading").says("100% tests passed");
    // The lock that the unprivileged user wrote gives this user the same files, in another store.
    let ours = project.repro("build --cell std=17 --json --locked").code(0).never_says("differs");
    assert_eq!(ours.rootfs(), theirs.rootfs());

    let mut again = build();
    let mut doctor = project.unprivileged("doctor");
    through(&mut again, &mirror);
    drop(mirror);
    again.finish().code(0).never_says("Fetching").says("100% tests passed");
    doctor.finish().code(0);
    await_empty_scratch(&project.folder.path().join("own-store"));
}

#[test]
fn a_mirror_that_alters_anything_is_refused() {
    let project = Project::with_steps("- run: 'true'").with_own_store();
    let refuses = |mirror: Server, cause| {
        through(&mut project.command("build --cell test"), &mirror).finish().code(3).says(cause)
    };
    let altering = |part: &'static str, alter: fn(&mut Vec<u8>)| {
        Server::mirror(move |path, real| {
            let (status, mut body) = real(path);
            if path.contains(part) {
                alter(&mut body);
            }
            (status, body)
        })
    };
    let flip_last = |body: &mut Vec<u8>| *body.last_mut().unwrap() ^= 1;
    let reword = |body: &mut Vec<u8>| {
        *body = String::from_utf8_lossy(body).replace("Origin: Debian", "Origin: Debiax").into()
    };
    refuses(altering("InRelease", reword), "no valid signature from Debian's archive keys");
    refuses(altering("InRelease", |body| *body = b"<html>".into()), "it is not a signed message");
    refuses(
        Server::mirror(|path, real| real(&path.replace("trixie/", "bookworm/"))),
        "it describes `bookworm`, not `trixie`",
    );
    refuses(altering("/main/binary-", flip_last), "has the wrong digest");
    refuses(altering(".deb", flip_last), ".deb has the wrong digest");
    refuses(Server::mirror(|_, _| (404, Vec::new())), "status 404");
    assert_eq!(fs::read_dir(project.home.join("layers")).unwrap().count(), 0);
    project.repro("show last").code(0).says("failed").says("status 404");
}

#[test]
fn ctrl_c_during_the_bootstrap_leaves_nothing_but_the_downloads() {
    let project = Project::with_steps("- run: 'true'").with_own_store();
    let running = project.command("build --cell test").start();
    running.wait_for("Unpacking packages").signal(Signal::INT);
    running.finish().code(130);
    await_empty_scratch(&project.home);
    assert_eq!(fs::read_dir(project.home.join("layers")).unwrap().count(), 0);
    let mirror =
        Server::mirror(|path, real| if path.ends_with("InRelease") { real(path) } else { (404, Vec::new()) });
    through(&mut project.command("build --cell test"), &mirror).start().wait_for("Unpacking packages");
}

#[test]
#[ignore = "builds each base twice, in 2 GB at a time"]
fn every_base_works_and_is_the_same_for_any_user() {
    for (label, release) in [("ubuntu-20.04", "11"), ("ubuntu-22.04", "12"), ("ubuntu-24.04", "13")] {
        let project = Project::empty().with_own_store().with_snapshots();
        let script = r#"
            steps:
              - uses: actions/checkout@v4
              - run: |
                  echo "> $(lsb_release -rs)"; git status; sudo dpkg --audit; sudo apt-get check
                  sudo apt install openssh-client man-db dbus postgresql; ssh -V; sudo apt-get update
                  echo '#include <iostream>' > a.cpp; echo 'int main() { std::cout << "> built\n"; }' >> a.cpp; c++ a.cpp; ./a.out
                  pip install six; python -v -c 'import six, json' 2> /tmp/log; ! grep 'bytecode is stale' /tmp/log
        "#;
        project.write(WORKFLOW, workflow(script).replace("ubuntu-latest", label)).commit("first");
        let arguments = "build --cell test --json";
        let [first, second] = [project.command(arguments), project.unprivileged(arguments)]
            .map(|mut command| command.finish().code(0).marks(&[release, "built"]).rootfs());
        assert_eq!(first, second, "{label}");
    }
}
