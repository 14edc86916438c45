//! Building a base from Debian's archive.

use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;

use rustix::process::Signal;

use crate::support::server::Server;
use crate::support::{Project, Run, WORKFLOW, workflow};

const NOBODY: u32 = 65534;

fn through<'a>(command: &'a mut Command, mirror: &Server) -> &'a mut Command {
    command
        .env("REPRO_DEBIAN_MIRROR", format!("{}/debian", mirror.url))
        .env_remove("REPRO_DEBIAN_SECURITY_MIRROR")
}

/// The command for a user without privileges: uid 65534 if the tests run as root. That user may read
/// the project, and has a store of its own in a set-group-id folder, and a strict umask.
fn unprivileged(project: &Project, arguments: &str) -> Command {
    let (folder, program) = (project.folder.path(), project.folder.path().join("repro"));
    // Copied by another process, so that no other test's child inherits a descriptor that writes to it.
    Command::new("cp").arg(env!("CARGO_BIN_EXE_repro")).arg(&program).finish().code(0);
    fs::set_permissions(folder, Permissions::from_mode(0o2777)).unwrap();
    let mut command =
        project.command_of("sh".as_ref(), &format!("-c 'umask 077; exec \"$@\"' sh {program:?} {arguments}"));
    command
        .env("REPRO_HOME", folder.join("own-store"))
        .env("HOME", folder)
        .env("TZ", "Asia/Tokyo")
        .env("LC_ALL", "C");
    if rustix::process::getuid().is_root() {
        command.uid(NOBODY).gid(NOBODY).env("PATH", "/usr/local/bin:/usr/bin:/bin");
    }
    command
}

#[test]
fn an_ordinary_user_builds_the_example_from_an_empty_store_and_a_flaky_mirror() {
    let project = Project::empty();
    let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/cmake");
    Command::new("cp").arg("-r").args([&example, &project.root]).finish().code(0);
    let seen = Mutex::new(HashSet::new());
    let is_new = move |path: &str| seen.lock().unwrap().insert(path.to_owned());
    let mirror = Server::mirror(move |path, real| match is_new(path) {
        _ if path.contains("/by-hash/") && path.contains("contrib") => (404, Vec::new()),
        true if path.ends_with("InRelease") => (503, Vec::new()),
        true if path.contains("/cmake_") => (200, real(path).1[..1000].into()),
        _ => real(path),
    });
    let build = || unprivileged(&project, "-C cmake build --cell std=17");
    through(&mut build(), &mirror).finish().code(0).says("Downloading").says("100% tests passed");

    let (mut again, mut doctor) = (build(), unprivileged(&project, "doctor"));
    through(&mut again, &mirror);
    drop(mirror);
    again.finish().code(0).never_says("Fetching").says("100% tests passed");
    doctor.finish().code(0);
    assert_eq!(fs::read_dir(project.folder.path().join("own-store/scratch")).unwrap().count(), 0);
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
            path.contains(part).then(|| alter(&mut body));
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
    for folder in ["scratch", "layers"] {
        assert_eq!(fs::read_dir(project.home.join(folder)).unwrap().count(), 0);
    }
    let mirror =
        Server::mirror(|path, real| if path.ends_with("InRelease") { real(path) } else { (404, Vec::new()) });
    through(&mut project.command("build --cell test"), &mirror).start().wait_for("Unpacking packages");
}

#[test]
#[ignore = "builds each base twice, in 2 GB at a time"]
fn every_base_works_and_is_the_same_for_any_user() {
    for (label, release) in [("ubuntu-20.04", "11"), ("ubuntu-22.04", "12"), ("ubuntu-24.04", "13")] {
        let project = Project::empty().with_own_store();
        let script = r#"
            steps:
              - uses: actions/checkout@v4
              - run: |
                  echo "> $(lsb_release -rs)"; git status; sudo dpkg --audit; sudo apt-get check
                  sudo apt install openssh-client man-db dbus postgresql; ssh -V; sudo apt-get update
                  echo '#include <iostream>' > a.cpp; echo 'int main() { std::cout << "> built\n"; }' >> a.cpp; c++ a.cpp; ./a.out
                  pip install six; python -v -c 'import six, json' 2>&1 | { ! grep 'bytecode is stale'; }
        "#;
        project.write(WORKFLOW, workflow(script).replace("ubuntu-latest", label)).commit("first");
        let arguments = "build --cell test --json";
        let [first, second] =
            [project.command(arguments), unprivileged(&project, arguments)].map(|mut command| {
                command.finish().code(0).marks(&[release, "built"]).json()["cells"][0]["rootfs"].take()
            });
        assert_eq!(first, second, "{label}");
    }
}
