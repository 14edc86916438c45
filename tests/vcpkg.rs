//! The runner's vcpkg, which is cloned and bootstrapped when it is first called.

use crate::support::server::Server;
use crate::support::{Project, Run, kinds_of_users};

/// Serves a repository that is laid out as vcpkg's is. Its program prints the subject of each commit.
fn upstream() -> (Project, Server) {
    let vcpkg = Project::empty();
    vcpkg.write("program", "#!/bin/sh\ngit -C /usr/local/share/vcpkg log --format=%s\n");
    vcpkg.write("bootstrap-vcpkg.sh", "#!/bin/sh\ncd \"${0%/*}\"\necho noise\ninstall program vcpkg\n");
    vcpkg.write("scripts/buildsystems/vcpkg.cmake", "set(TOOLCHAIN real)\n");
    vcpkg.sh("chmod +x bootstrap-vcpkg.sh; mkdir ../Microsoft; ln -s \"$PWD\" ../Microsoft/vcpkg").code(0);
    vcpkg.commit("first");
    vcpkg.write("ports/new", "").commit("second");
    let server = Server::git(vcpkg.folder.path().into(), None);
    (vcpkg, server)
}

#[test]
fn calls_at_once_share_one_whole_clone_that_keeps_restored_files_and_replays() {
    let (_vcpkg, server) = upstream();
    let project = Project::with_script(
        r#"
        root=$VCPKG_INSTALLATION_ROOT
        mkdir $root/installed; echo restored > $root/installed/port
        vcpkg > one & sudo $root/vcpkg > /dev/null & vcpkg > two
        wait
        cd $root; git pull -q; ./bootstrap-vcpkg.sh > /dev/null; touch ports/own
        echo ">" $(cat $OLDPWD/one $OLDPWD/two installed/port)
        sudo rm -rf $root"#,
    );
    let expected = ["second first second first restored"];
    for kind in kinds_of_users() {
        let build = format!("build --cell test {}", server.named("github.com"));
        project.with_users(kind, &build).finish().code(0).marks(&expected).never_says("noise");
    }
    drop(server);
    project.repro("replay last").code(0).marks(&expected);
}

#[test]
fn the_toolchain_file_and_the_bootstrap_script_fetch_it_too() {
    let (_vcpkg, server) = upstream();
    let project = Project::with_script(
        r#"
        printf '%s\n' 'project(app NONE)' 'message("> ${TOOLCHAIN}")' > CMakeLists.txt
        cmake -S . -B build --toolchain $VCPKG_INSTALLATION_ROOT/scripts/buildsystems/vcpkg.cmake"#,
    );
    project.declare("base = 'debian:13'");
    project.build(&server.named("github.com")).code(0).marks(&["real"]);

    project.set_script("cd $VCPKG_INSTALLATION_ROOT; echo '>' $(sh bootstrap-vcpkg.sh) $(./vcpkg)");
    project.build(&server.named("github.com")).code(0).marks(&["noise second first"]);
}

#[test]
fn a_failed_fetch_and_git_before_the_first_call_are_explained() {
    let (vcpkg, server) = upstream();
    let project = Project::with_script("git -C $VCPKG_INSTALLATION_ROOT pull");
    let build = || project.build(&server.named("github.com")).code(1);
    build().says("run `vcpkg version` before git");

    project.set_script("vcpkg || vcpkg");
    vcpkg.write("bootstrap-vcpkg.sh", "#!/bin/sh\necho no release; exit 1\n").commit("third");
    build().says("vcpkg could not be bootstrapped: no release");
    vcpkg.sh("rm ../Microsoft/vcpkg").code(0);
    build().says("vcpkg could not be cloned");
}
