//! Culprits from conda and apt, and those that are no packages.

use std::fs;

use serde_json::json;

use super::{bisect, culprits, proof};
use crate::support::images::{Registry, has, layer};
use crate::support::packages::{SIGNING, Site};
use crate::support::server::publisher;
use crate::support::{Project, Run};

/// Builds the cell, calls `publish`, and builds it again after an update of the lock. Returns `GREEN RED`.
fn around_update(project: &Project, options: &str, names: &str, publish: impl FnOnce()) -> String {
    let green = project.build(&format!("--json {options}")).code(0).run();
    publish();
    project.repro(&format!("lock {options} --update {names}")).code(0);
    format!("{green} {}", project.build(&format!("--json {options}")).code(1).run())
}

#[test]
fn a_conda_package_of_a_layer_is_found_with_what_it_needs() {
    let site = Site::start();
    site.add_conda("own", &["app 1 2019 lib", "lib 1 2019", "other 1 2019"]);
    let project = Project::with_script("app | grep '[12]$'");
    project.declare(&format!("conda = ['app', 'other']\nchannels = ['{}/own']", site.url)).commit("declare");
    let runs = around_update(&project, "", "app lib other", || {
        site.add_conda(
            "own",
            &["app 2 2020 lib", "app 3 2021 lib>=2", "app 4 2022 lib>=2", "lib 2 2020", "other 2 2020"],
        );
    });
    let found = bisect(&project, &site, &runs);
    assert_eq!(culprits(&found), ["conda app 2 3"]);
    assert_eq!(
        (&found["moved_along"], &found["culprits"][0]["released"]),
        (&json!(["lib"]), &json!("2021-06-01"))
    );
    assert_eq!(proof(&project, &found), ["app 2 3"]);

    project.repro("lock --update 'app<3'").code(0).says("app 4 → 2");
    project.build("--locked").code(0);
}

#[test]
fn a_conda_package_of_a_step_is_found() {
    let site = Site::start();
    site.add_conda("own", &["app 1 2019", "other 1 2019"]);
    let project = Project::with_steps(
        "- run: conda create -qy -p ./env --override-channels -c https://site.test/own app other\n- run: env/bin/app | grep 1",
    ).on("ubuntu-24.04");
    let runs = around_update(&project, &site.option(), "app other", || {
        site.add_conda("own", &["app 2 2020", "app 3 2021", "other 2 2020"]);
    });
    let found = bisect(&project, &site, &runs);
    assert_eq!(culprits(&found), ["conda app 1 2"]);
    assert_eq!(found["culprits"][0]["released"], "2020-06-01");
}

#[test]
fn an_apt_package_and_a_download_fail_together() {
    let site = Site::start();
    site.make(&format!(
        r#"{SIGNING}
        new_key key.asc
        for version in 1 2; do
          mkdir -p /tmp/$version/DEBIAN apt$version
          printf "Package: vendor\nVersion: $version\nArchitecture: all\nMaintainer: none\nDescription: $RANDOM\n" > /tmp/$version/DEBIAN/control
          dpkg-deb -b /tmp/$version apt$version/vendor_${{version}}_all.deb
          (cd apt$version; dpkg-scanpackages . > Packages); sign apt$version 'Origin: vendor'
        done"#
    ));
    let publish = |version: u32| {
        fs::remove_dir_all(site.root.join("apt")).ok();
        fs::rename(site.root.join(format!("apt{version}")), site.root.join("apt")).unwrap();
        site.write("tool.txt", &format!("{version} {}", site.url));
    };
    publish(1);
    let project = Project::with_steps(
        r#"
        - run: |
            curl -fsS https://site.test/key.asc | sudo tee /etc/apt/trusted.gpg.d/vendor.asc > /dev/null
            echo 'deb https://site.test/apt ./' | sudo tee /etc/apt/sources.list.d/vendor.list
            sudo apt-get update; sudo apt-get install -qq vendor; curl -fsSO https://site.test/tool.txt
        - run: test "$(dpkg-query -Wf '${Version}' vendor)$(cut -c1 tool.txt)" != 22"#,
    );
    let runs = around_update(&project, &site.option(), "vendor https://site.test/tool.txt", || publish(2));
    let found = bisect(&project, &site, &runs);
    let found = culprits(&found);
    assert_eq!((found.len(), found[0].as_str()), (2, "apt vendor 1 2"));
    assert!(found[1].starts_with("download https://site.test/tool.txt sha256:"), "{found:?}");
    project.repro("lock --update 'vendor<2'").code(2).says("only conda and PyPI");
}

#[test]
fn an_action_is_walked_by_its_tags() {
    let mut project = Project::with_steps("- uses: team/tools@v1");
    let (tools, _server) = publisher(&mut project);
    let release = |minor: u32| {
        let action = format!("runs: {{using: composite, steps: [{{run: test {minor} -lt 2, shell: bash}}]}}");
        tools.write("action.yml", action).commit("next");
        tools.git(&format!("tag v1.{minor}.0"));
        tools.git("tag -f v1");
    };
    release(0);
    let runs = around_update(&project, "", "team/tools", || (1..5).for_each(release));
    let found = project.repro(&format!("bisect --json {runs}")).code(0).json();
    assert_eq!(culprits(&found), ["action team/tools@v1 v1.1.0 v1.2.0"]);
    assert_eq!(found["culprits"][0]["pin"], "uses: team/tools@v1.1.0");
}

#[test]
fn an_image_is_found_from_bundles_by_another_user() {
    if !has("busybox skopeo docker-registry htpasswd") {
        return;
    }
    let registry = Registry::start();
    let name = format!("{}/box:latest", registry.address);
    let project = Project::with_job(&format!("container: {name}\nsteps:\n- run: test -e /wanted"));
    registry.log_in(&project);
    let publish =
        |file: &str| registry.push(&project.image(file, &[&layer(&[file])], json!({})), "box:latest");
    publish("wanted");
    let runs = around_update(&project, "", "", || publish("other"));
    for (run, file) in runs.split(' ').zip(["green.repro", "red.repro"]) {
        project.repro(&format!("bundle {run} -o ../{file}")).code(0);
    }
    project.sh("chmod a+r ../*.repro");
    let command = "bisect --json ../green.repro ../red.repro";
    project.unprivileged(command).finish().code(2).says("pass --online");
    let found = project.unprivileged(&format!("{command} --online")).finish().code(0).json();
    assert!(culprits(&found)[0].starts_with(&format!("image {name} sha256:")), "{found}");
}
