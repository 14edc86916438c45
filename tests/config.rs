//! `repro.toml`, and apt repositories of other parties.

use std::fs;

use crate::support::flaky::{Fault, Flaky};
use crate::support::packages::{SIGNING, Site};
use crate::support::server::Server;
use crate::support::{Project, Run};

#[test]
fn tables_apply_in_order_to_the_cells_that_they_match() {
    let project = Project::with_job(
        "strategy: {matrix: {n: [1, 2]}}\nsteps: [{name: Install, run: exit 1}, run: 'echo \"> $A $B $C\"']",
    );
    let tables = "\u{feff}[[env]]\r\nskip = ['Install']\r\nvars = { A = 'all', B = 3.10, C = 'first' }\r\ngcc = '${{ matrix.gcc }}'\r\n\
                  [[env]]\r\nwhen = \"matrix.n == 2 && github.job == 'test'\"\r\nvars = { A = 'n${{ matrix.n }}', C = '${{ matrix.absent }}' }\r\n";
    project.write("repro.toml", tables);
    project
        .repro("build --all")
        .code(0)
        .marks(&["all 3.10 first", "n2 3.10 first"])
        .says("skipped by repro.toml");
}

#[test]
fn faults_point_at_their_line() {
    let project = Project::with_steps("- run: 'true'");
    for (keys, message) in [
        ("pyhton = '3'", "did you mean `python`?"),
        ("apt = 'zip'", "expected a list, found a TOML string"),
        ("gcc = 'new'", "expected a major version such as 12, found `new`"),
        ("base = 'fedora'", "the bases are debian:11"),
        ("cuda = '${{ matrx.cuda }}'", "did you mean `matrix`?"),
        ("pip = ['-e .']", "cannot be pinned"),
        ("pip = ['-r absent.txt']", "absent.txt"),
        ("apt-sources = [{ line = 'x' }]", "an apt source needs `key`"),
        ("apt = [", "invalid TOML"),
    ] {
        project.declare(keys).build("").code(2).says(message).says("repro.toml:2");
    }
    project
        .write("repro.toml", "[[step]]\nname = 'b'\ninputs = []")
        .build("")
        .code(0)
        .says("has the id or name `b`");
}

#[test]
fn a_missing_command_gets_the_line_that_adds_it() {
    let steps = ["protoc", "sudo cowsay", "sh -c 'no-such-thing'"]
        .map(|command| format!("- {{run: {command}, if: always()}}\n"));
    (Project::with_steps(&steps.concat()).build("").code(1))
        .says("to get `protoc`, add `apt = [\"protobuf-compiler\"]` under [[env]] in repro.toml")
        .says("add `apt = [\"cowsay\"]`")
        .says("to get `no-such-thing`, add its package");
}

/// Publishes versions of `vendor-tool` in a flat repository, signed with a new key.
fn publish(site: &Site, versions: &str) {
    site.make(&format!(
        r#"{SIGNING}
        for package in {versions}; do
          root=$(mktemp -d); chmod 755 $root; mkdir -p $root/DEBIAN $root/usr/bin; name=${{package%=*}}; version=${{package#*=}}
          printf "Package: $name\nVersion: $version\nArchitecture: all\nMaintainer: test\nDescription: test\n" > $root/DEBIAN/control
          echo "echo $package" > $root/usr/bin/$name; chmod +x $root/usr/bin/$name; dpkg-deb -b $root $name-$version.deb
        done
        dpkg-scanpackages -m . | gzip > Packages.gz; new_key other.asc; new_key key.asc; sign . 'Origin: vendor'"#
    ));
}

#[test]
fn a_signed_repository_serves_packages_and_their_pins_hold() {
    let site = Site::start();
    let project = Project::with_steps("- run: echo '>' $(vendor-tool)");
    let declare = |packages: &str, key: &str| {
        project.write("ci/key.asc", fs::read(site.root.join(key)).unwrap());
        project.declare(&format!(
            "apt = [{packages}]\napt-sources = [{{ line = 'deb {}/ /', key = 'ci/key.asc' }}]",
            site.url
        ))
    };
    publish(&site, "vendor-tool=1");
    declare("'vendor-tool'", "other.asc").build("").code(3).says("no valid signature");
    declare("'vendor-tool'", "key.asc").build("").code(0).marks(&["vendor-tool=1"]);
    publish(&site, "vendor-tool=2 vendor-extra=1");
    declare("'vendor-tool', 'vendor-extra'", "key.asc").build("").code(0).marks(&["vendor-tool=1"]);
    project.repro("lock --update vendor-tool").code(0).says("vendor-tool 1 → 2");
}

/// Calls `check` with a project on Ubuntu, a build command that trusts the test archive's key, and the front of that
/// archive, which has some faults in store.
fn with_ubuntu(check: impl FnOnce(&Project, &mut std::process::Command, &Flaky)) {
    // The archive holds Debian 13's packages, listed and signed as the release `jammy`.
    let site = Site::start();
    let (debian, _) = crate::support::mirror();
    site.make(&format!(
        r#"{SIGNING}
        new_key key.asc
        for suite in jammy jammy-updates jammy-security; do
          for component in main universe restricted multiverse; do
            folder=dists/$suite/$component/binary-$(dpkg --print-architecture); mkdir -p $folder; : > $folder/Packages
          done
          [ $suite != jammy ] || curl -sf {debian}dists/trixie/main/${{folder##*/}}/Packages.xz | xz -d > dists/jammy/universe/${{folder##*/}}/Packages
          sign dists/$suite "Suite: $suite\nCodename: jammy"
        done"#
    ));
    let root = site.root.clone();
    // It is also the snapshot service, and only as that does it still have bash.
    let archive = Server::mirror(move |whole, real| {
        let in_snapshot =
            whole.strip_prefix("/ubuntu/").and_then(|rest| Some(rest.split_once("T000000Z")?.1));
        let path = in_snapshot.unwrap_or(whole);
        match fs::read(root.join(&path[1..])) {
            Ok(list) => (200, list),
            Err(_) if in_snapshot.is_none() && path.contains("/bash_") => (404, Vec::new()),
            Err(_) if path.starts_with("/pool/") => real(&format!("/debian{path}")),
            Err(_) => (404, Vec::new()),
        }
    });
    let front = Flaky::before(&archive.url);
    let project = Project::with_steps("- run: g++ --version; grep -s deb /etc/apt/sources.list || true")
        .on("ubuntu-22.04")
        .with_own_store();
    project.declare("base = 'ubuntu:22.04'");
    let mut build = project.command("build --cell test");
    build
        .env("REPRO_UBUNTU_MIRROR", &front.url)
        .finish()
        .code(3)
        .says("no valid signature from Ubuntu's archive keys");
    project.declare("");
    build.env("REPRO_UBUNTU_SNAPSHOTS", &front.url);
    front.spoil("/Packages", &[Fault::Limit(1), Fault::Cut, Fault::Redirect]);
    front
        .spoil("/make_", &[Fault::Unavailable, Fault::Cut])
        .spoil("Z/pool/", &[Fault::Limit(1), Fault::Redirect]);
    check(&project, build.env("REPRO_UBUNTU_KEYRING", site.root.join("key.asc")), &front);
    front.assert_spent();
}

#[test]
fn ubuntu_is_resolved_from_an_archive_with_its_layout() {
    with_ubuntu(|_, build, _| {
        let running = build.start();
        running.wait_for("Unpacking packages").signal(rustix::process::Signal::INT);
        running.finish().code(130).never_says("stands in");
    });
}

#[test]
#[ignore = "builds one more base"]
fn ubuntu_is_built_from_an_archive_with_its_layout() {
    with_ubuntu(|project, build, front| {
        front.spoil("/cmake_", &[Fault::Stall]);
        let built = build.env("REPRO_PATIENCE", "10s").finish().code(0);
        built.says("jammy-security main universe restricted multiverse").never_says("stands in");
        let lock = project.read("repro.lock");
        assert!(lock.contains("source = \"ubuntu\"") && lock.contains("listed = "));
        // With no mirror, the lock keeps Ubuntu, and a day's lists come from the snapshots alone.
        build.env("REPRO_UBUNTU_MIRROR", "http://127.0.0.1:9");
        build.finish().code(0).never_says("stands in");
        build.args(["--as-of", "2025-01-01"]).finish().code(0).never_says("stands in");
    });
}
