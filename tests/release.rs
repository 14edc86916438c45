//! What `./release.sh` has left in `target/dist`, as users get it.

use std::fs;
use std::path::PathBuf;

use crate::support::act::in_repository;
use crate::support::images::has;
use crate::support::packages::Site;
use crate::support::server::Server;
use crate::support::shared::or_skip;
use crate::support::{Project, Run, indented, tools};

/// Finds the file of the release whose name ends so.
fn released(end: &str) -> Option<PathBuf> {
    let files = in_repository(".").join("target/dist").read_dir().into_iter().flatten().flatten();
    let found = files.map(|file| file.path()).find(|path| path.to_string_lossy().ends_with(end));
    or_skip(found, &format!("target/dist/*{end}"))
}

#[test]
#[ignore = "needs a release for x86-64, and builds a base"]
fn each_package_installs_and_builds_the_example_for_an_ordinary_user_without_rust() {
    let Some(program) = released("/repro") else { return };
    let Some(micromamba) = tools::installed("micromamba") else { return };
    let project = Project::from_example("cmake");
    let dist = program.parent().unwrap();
    let uv = tools::from_conda("uv", "uv");
    project.sh(&format!(
        "chmod a+w .; cd ..; cp -r {dist:?} dist; cp {uv:?} uv; cp {micromamba:?} micromamba; chmod -R a+rX ."
    ));
    for install in [
        "mkdir archive; tar -xf dist/*-x86_64-linux.tar.gz --strip-components 1 -C archive; repro=$PWD/archive/bin/repro",
        "./uv tool install --offline --python /usr/bin/python3 dist/*x86_64.whl; repro=$PWD/.local/bin/repro",
        "./micromamba create --offline --yes --prefix ./conda dist/*linux_64.conda; repro=$PWD/conda/bin/repro",
        "dpkg-deb --extract dist/*_amd64.deb deb; repro=$PWD/deb/usr/bin/repro",
    ] {
        let script = format!(
            "if command -v cargo; then exit 1; fi; cd; {install}; cmp $repro dist/repro; cd app; $repro build --cell std=17"
        );
        let mut command = project.without_privileges(project.script("bash -ec", &script));
        command.finish().code(0).says("100% tests passed");
    }
}

#[test]
#[ignore = "needs a release for x86-64"]
fn the_deb_puts_its_profile_in_place_only_for_an_apparmor_that_reads_it() {
    let Some(deb) = released("_amd64.deb") else { return };
    let project = Project::with_script(
        r#"
        profile=/etc/apparmor.d/usr.bin.repro
        sudo dpkg -i repro.deb; repro --version; test ! -L $profile
        echo "> $(dpkg-query -Wf '${Recommends}' repro-cli)"
        sudo apt-get install --no-install-recommends apparmor; sudo dpkg -i repro.deb
        /usr/sbin/apparmor_parser --skip-kernel-load --skip-cache $profile
        echo "> $(/usr/sbin/apparmor_parser --names $profile)"
        sudo dpkg -r repro-cli; test ! -L $profile"#,
    );
    project.write("repro.deb", fs::read(deb).unwrap()).declare("base = 'debian:13'");
    project.build("").code(0).marks(&["uidmap", "repro"]);
}

#[test]
#[ignore = "needs a release for x86-64, and builds Debian 11"]
fn the_program_resolves_names_whatever_the_c_library_and_its_modules() {
    let Some(program) = released("/repro").filter(|_| has("busybox")) else { return };
    let site = Site::start();
    fs::create_dir_all(site.root.join("dists/resolute")).unwrap();
    site.write("dists/resolute/InRelease", "list");
    // Outside a project, `doctor` asks Ubuntu's mirror. Its other checks may fail inside a sandbox.
    let script = r#"
        export REPRO_UBUNTU_MIRROR=http://site.test REPRO_DEBIAN_SNAPSHOTS=http://site.test
        chmod +x repro
        for hosts in 'files mdns4_minimal [NOTFOUND=return] dns' 'files myhostname dns'; do
          echo "hosts: $hosts" | $(command -v sudo) tee /etc/nsswitch.conf
          ./repro -C / doctor > report || test $? = 1
          cat report; grep '^ok  *ubuntu:' report; echo '> resolved'
        done"#;
    let steps = format!("steps:\n- uses: actions/checkout@v4\n- run: |\n{}", indented(script, 4));
    let on_base = |base| {
        let project = Project::with_job(&steps).with_snapshots();
        project.declare(&format!("base = '{base}'\napt = ['libnss-mdns', 'libnss-myhostname']"));
        project
    };
    for project in [
        on_base("debian:11"),
        on_base("debian:13"),
        Project::with_job(&format!("container: box\n{steps}")).boxed(),
    ] {
        project.write("repro", fs::read(&program).unwrap());
        project.build(&site.option()).code(0).marks(&["resolved"; 2]);
    }
}

#[test]
#[ignore = "needs a release for x86-64"]
fn the_setup_action_installs_the_program_by_its_published_sum() {
    let Some(sums) = released("/SHA256SUMS") else { return };
    let server = Server::files(sums.parent().unwrap().into(), Default::default());
    let install = in_repository("actions/setup/install.sh");
    let script = format!(
        "export RUNNER_OS=Linux RUNNER_ENVIRONMENT=self-hosted RUNNER_TOOL_CACHE=$PWD GITHUB_PATH=path GITHUB_OUTPUT=output
         REPRO_SETUP_URL={}/repro REPRO_SETUP_SHA256=$(grep ' repro$' {sums:?} | cut -c-64) bash {install:?}
         $(cat path)/repro cells",
        server.url
    );
    Project::from_example("cmake").with_own_store().sh(&script).says("ci/test/17-release");
}

#[test]
#[ignore = "needs a release for aarch64"]
fn the_program_for_aarch64_lists_cells_under_qemu() {
    let Some(program) = released("/repro-aarch64") else { return };
    let Some(qemu) = tools::installed("qemu-aarch64") else { return };
    let project = Project::from_example("cmake").with_own_store();
    project.command_of(&qemu, &format!("{program:?} cells")).finish().code(0).says("ci/test/17-release");
}
