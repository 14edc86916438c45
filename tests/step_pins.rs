//! What steps install and download stays as it was pinned.

use std::fs;

use tiny_http::{Header, Response};

use crate::support::Project;
use crate::support::packages::{SIGNING, Site};
use crate::support::server::Server;

pub const PIP: &str = "pip install -i https://site.test/simple";

/// Returns the names and versions that the lock pins for the steps of `ci/test`.
pub fn pins(project: &Project) -> String {
    project
        .step_pins()
        .packages()
        .map(|pin| format!("{} {}", pin.name, pin.version))
        .collect::<Vec<_>>()
        .join(", ")
}

#[test]
fn a_breaking_release_stays_out_until_an_update_and_diff_names_it_first() {
    let site = Site::start();
    let unique = fastrand::u64(..);
    site.add_wheel("aaa", "1.0", "");
    site.add_wheel("lib", "1.0", "");
    let first = format!("echo '> first' # {unique}");
    site.write("tool.sh", &first);
    let script = format!(
        "{PIP} aaa lib\ncurl -fsS https://site.test/tool.sh | sh\npython -c 'import lib; assert lib.VERSION < \"2\"'"
    );
    let project = Project::with_script(&script);
    let host = site.option();
    project.repro(&format!("lock {host}")).code(0);
    assert_eq!(pins(&project), "aaa 1.0, lib 1.0");
    site.add_wheel("aaa", "1.1", "");
    site.add_wheel("lib", "2.0", "");
    site.write("tool.sh", "echo '> second'");
    project.build(&format!("--locked --offline {host}")).code(0);
    project.build(&format!("--locked {host}")).code(0).marks(&["first"]);

    // The lock now names content that this store lacks, as if another machine had pinned it.
    let here = repro_model::Digest::of(&first).hex();
    let there = repro_model::Digest::of(first.replace("first", "other")).hex();
    project.write("repro.lock", project.read("repro.lock").replace(&here, &there));
    let moved =
        project.build(&format!("--locked {host}")).code(3).marks(&[]).says("has changed since it was pinned");
    moved.says("repro lock --update https://site.test/tool.sh");
    project.repro(&format!("lock --update https://site.test/tool.sh {host}")).code(0);
    let green = project.build(&format!("--locked --json {host}")).code(0).marks(&["second"]).run();
    assert_eq!(pins(&project), "aaa 1.0, lib 1.0");

    project.repro(&format!("lock --update {host}")).code(0).says("lib").says("2.0");
    project
        .write("notes.txt", "")
        .build(&format!("--locked {host}"))
        .code(1)
        .says("Since the last green run")
        .says("lib 1.0 → 2.0");
    let differences =
        project.repro(&format!("diff {green} last --json")).code(0).json()["differences"].take();
    let names: Vec<_> =
        differences.as_array().unwrap().iter().map(|one| one["name"].as_str().unwrap()).collect();
    assert_eq!(names, ["lib", "aaa", "notes.txt"]);

    project.repro(&format!("lock --from {green}")).code(0);
    assert_eq!(pins(&project), "aaa 1.0, lib 1.0");
    fs::remove_file(project.root.join("repro.lock")).unwrap();
    project.repro(&format!("lock --from {green}")).code(0);
    project.build(&format!("--locked {host}")).code(0);
}

#[test]
fn a_new_requirement_moves_only_the_pins_that_no_longer_fit() {
    let site = Site::start();
    site.add_wheel("one", "1.0", "Requires-Dist: base");
    site.add_wheel("base", "1.0", "");
    let project = Project::with_script(&format!("mkdir once; {PIP} -r requirements.txt"));
    let host = site.option();
    project.write("requirements.txt", "one").build(&host).code(0);
    site.add_wheel("one", "2.0", "");
    site.add_wheel("base", "2.0", "");
    site.add_wheel("two", "1.0", "Requires-Dist: base");
    site.add_wheel("three", "1.0", "Requires-Dist: base>=2");

    project
        .write("requirements.txt", "one\ntwo")
        .build(&format!("--locked {host}"))
        .code(3)
        .says("has no pins for")
        .says(": two");
    project.build(&host).code(0);
    assert_eq!(pins(&project), "base 1.0, one 1.0, two 1.0");
    project
        .write("requirements.txt", "one\ntwo\nthree")
        .build(&format!("--locked {host}"))
        .code(3)
        .says("now asks for: three");
    project.build(&host).code(0).says("the pins of base no longer fit");
    assert_eq!(pins(&project), "base 2.0, one 1.0, three 1.0, two 1.0");
    project.write("requirements.txt", "one>9").build(&host).code(1);
    assert_eq!(pins(&project), "base 2.0, one 1.0, three 1.0, two 1.0");
}

#[test]
fn a_warm_pip_cache_and_a_cold_one_pin_the_same() {
    let project = Project::with_steps(
        "- {uses: actions/cache@v4, with: {path: ~/.cache/pip, key: pip}}\n\
         - run: pip install python-dateutil==2.8.2 && pip install docopt==0.6.2",
    );
    project.build("").code(0).never_says("Using cached python_dateutil");
    let cold = project.step_pins();
    let names = pins(&project);
    assert!(["docopt 0.6.2", "setuptools", "six"].iter().all(|name| names.contains(name)), "{names}");
    fs::remove_file(project.root.join("repro.lock")).unwrap();
    project.build("").code(0).says("Using cached python_dateutil").says("Using cached docopt-0.6.2-py");
    assert_eq!(project.step_pins(), cold);
}

#[test]
fn conda_in_a_step_is_pinned_and_goes_back_in_time() {
    let site = Site::start();
    site.add_conda("own", &["app 1 2019 lib", "lib 1 2019", "lib 2 2021"]);
    let script = r#"conda create -qy -p ./env --override-channels -c https://site.test/own $(cat wanted); echo ">" $(env/bin/app) $(env/bin/lib)"#;
    let project = Project::with_script(script).on("ubuntu-24.04");
    let host = site.option();
    project.write("wanted", "app").build(&host).code(0).marks(&["app 1 lib 2"]);
    site.add_conda("own", &["app 2 2022 lib", "lib 3 2022", "other 1 2022 lib>=3"]);
    project.build(&host).code(0).marks(&["app 1 lib 2"]);
    project.build(&format!("--locked --offline {host}")).code(0).marks(&["app 1 lib 2"]);
    project.build(&format!("--as-of 2020-01-01 {host}")).code(0).marks(&["app 1 lib 1"]);
    assert_eq!(pins(&project), "app 1, lib 2");
    project.write("wanted", "app other").build(&host).code(0);
    project.repro("logs last").code(0).marks(&["app 1 lib 3"]);
    assert_eq!(pins(&project), "app 1, lib 3, other 1");
}

#[test]
fn as_of_applies_to_pip_and_npm_in_steps() {
    let project = Project::with_script(
        r#"
        pip install -q six; npm install --silent ms
        echo "> $(python -c 'import six; print(six.__version__)') $(jq -r .version node_modules/ms/package.json)""#,
    ).on("ubuntu-26.04");
    project.build("--as-of 2019-12-01").code(0).marks(&["1.13.0 2.1.2"]);
    project.repro("lock --as-of 2020-12-20").code(0);
    project.build("--locked").code(0).marks(&["1.15.0 2.1.3"]);
}

#[test]
fn apt_keeps_its_pins_from_the_archive_and_from_a_third_party() {
    let site = Site::start();
    site.make(&format!(
        r#"{SIGNING}
        new_key key.asc; mkdir next
        for version in 1 2; do
          mkdir -p /tmp/$version/DEBIAN
          printf "Package: vendor\nVersion: 1:$version\nArchitecture: all\nMaintainer: none\nDescription: none\n" > /tmp/$version/DEBIAN/control
          dpkg-deb -b /tmp/$version next/vendor_${{version}}_all.deb
          (cd next; dpkg-scanpackages -m . > Packages); sign next 'Origin: vendor'
          cp -rn next apt$version
        done"#
    ));
    let publish = |version: u32| {
        fs::remove_dir_all(site.root.join("apt")).ok();
        fs::rename(site.root.join(format!("apt{version}")), site.root.join("apt")).unwrap();
    };
    publish(1);
    let project = Project::with_script(
        r#"
        sudo apt-get install -qq sl
        curl -fsS https://site.test/key.asc | sudo tee /etc/apt/trusted.gpg.d/vendor.asc > /dev/null
        echo 'deb https://site.test/apt ./' | sudo tee /etc/apt/sources.list.d/vendor.list
        sudo apt-get update; sudo apt-get install -qq vendor
        dpkg-query -Wf '> ${Version}\n' vendor"#,
    );
    project.build(&site.option()).code(0).marks(&["1:1"]).never_says("W: ");
    let lock = project.read("repro.lock");
    assert!(pins(&project).contains("sl 5") && pins(&project).ends_with("vendor 1"), "{}", pins(&project));
    publish(2);
    project.build(&format!("--locked {}", site.option())).code(0).marks(&["1:1"]).never_says("W: ");
    assert_eq!(project.read("repro.lock"), lock);
    project.repro(&format!("lock --update vendor {}", site.option())).code(0);
    project.build(&format!("--locked {}", site.option())).code(0).marks(&["1:2"]);
}

#[test]
fn the_lock_waits_for_installs_that_run_side_by_side() {
    let site = Site::start();
    site.add_wheel("aaa", "1.0", "");
    let project = Project::with_steps(&format!("- parallel:\n  - run: sleep 1; {PIP} aaa\n  - run: 'true'"));
    project.repro(&format!("lock {}", site.option())).code(0);
    assert_eq!(pins(&project), "aaa 1.0");
}

#[test]
fn a_download_that_looks_like_a_package_is_pinned_by_the_address_that_was_asked_for() {
    let server = Server::start(|request| {
        let answer = match request.url() {
            "/latest" => Response::from_string("")
                .with_status_code(302)
                .with_header(Header::from_bytes("Location", "/linux-64/tool-1.0-0.tar.bz2").unwrap()),
            _ => Response::from_string("content")
                .with_header(Header::from_bytes("Content-Type", "application/octet-stream").unwrap()),
        };
        request.respond(answer).ok();
    });
    let addresses = ["https://site.test/latest", "https://site.test/group/-/raw/main/data.tgz"];
    let project = Project::with_script(&format!("curl -fsSL {}", addresses.join(" ")));
    project.build(&server.named("site.test")).code(0);
    let lock = project.read("repro.lock");
    assert!(addresses.iter().all(|address| lock.contains(address)), "{lock}");
}
