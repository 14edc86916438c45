//! Jobs with a `container`, and images as bases.

use std::fs;

use serde_json::json;

use crate::support::images::{has, layer};
use crate::support::packages::Site;
use crate::support::server::publisher;
use crate::support::{Project, Run};

#[test]
fn a_job_runs_as_root_in_sh_with_checkout_and_caches_in_a_bare_image() {
    if !has("busybox") {
        return;
    }
    let project = Project::with_job(
        r#"
        container:
          image: box
          env: {OWN: container, LOSES: container}
          options: --shm-size 8m --cpus 2
        env: {LOSES: job}
        steps:
        - uses: actions/checkout@v4
        - {id: cache, uses: actions/cache@v4, with: {key: k, path: ~/kept}}
        - run: |
            echo ">" $(id -u) $HOME $OWN $LOSES $(cat file) $(df -k /dev/shm | awk 'END {print $2}') $(cat ~/kept || echo none)
            for tool in bash git node docker; do if command -v $tool; then exit 1; fi; done
            echo saved > ~/kept; echo NEXT=passed >> $GITHUB_ENV
        - run: echo "> $NEXT"; [ ! -e fail ]"#,
    )
    .boxed();
    project.write("file", "checked-out");
    let first = "0 /github/home container job checked-out 8192";
    let built = project.build("").code(0).marks(&[&format!("{first} none"), "passed"]);
    built.says("stands in for box:latest").says("`--cpus` is not supported, and is ignored");
    let again = [&format!("{first} saved"), "passed"];
    project.write("fail", "").build("").code(1).marks(&again);
    project.repro("replay last").code(1).marks(&again).says("The outcome matched");
    project.repro("shell last -- sh -c 'echo \"> $NEXT $(id -u)\"'").code(0).marks(&["passed 0"]);
    fs::remove_file(project.root.join("fail")).unwrap();
    project.repro("resume last").code(0).marks(&["passed"]);
    project.unprivileged("build --cell test").finish().code(0).marks(&[&format!("{first} none"), "passed"]);
}

#[test]
fn a_path_of_the_host_is_mounted_only_if_it_is_granted() {
    if !has("busybox") {
        return;
    }
    let project = Project::empty().boxed();
    let data = project.folder.path().join("data");
    project.sh("mkdir ../data ../private; touch ../data/a ../private/b; ln -s ../private ../data/link");
    let job = format!(
        r#"
        container:
          image: box
          options: --user builder:root
          volumes: ["{0}:/data", "{0}:/fixed:ro", "{0}/link:/linked", "named:/one", "named:/two"]
        steps:
        - run: touch /one/c /data/d; echo ">" $(id -u):$(id -g) $(ls /data) $(ls /linked) $(ls /two); touch /fixed/e 2>&1 | grep Read-only"#,
        data.display()
    );
    project.write(crate::support::WORKFLOW, crate::support::workflow(&job));
    project.build("").code(0).marks(&["1234:0 d c"]).says(&format!("pass --allow-volume {}", data.display()));
    assert!(!data.join("d").exists());
    project
        .build("--allow-volume ../data")
        .code(0)
        .marks(&["1234:0 a d link c"])
        .says("data/link is an empty folder");
    assert!(data.join("d").exists());
    project.build("--allow-volume ../absent").code(2).says("--allow-volume");
}

#[test]
fn a_job_shaped_as_megengines_passes_on_a_stand_in_and_is_pinned() {
    let project = Project::with_job(
        r#"
        container:
          image: registry.test/apps/engine-ci:v1
          env:
            URL_PREFIX: ${{ secrets.URL_PREFIX }}
        steps:
        - uses: actions/checkout@v2
        - run: |
            apt update&&apt install ninja-build ed
            ./third_party/prepare.sh
        - run: ed --version && ninja && echo "> $(./program) $(id -un)""#,
    );
    project.write("build.ninja", "rule cc\n  command = cc $in -o $out\nbuild program: cc main.c\n");
    project.write(
        "third_party/prepare.sh",
        "#!/bin/sh\necho 'int puts(const char *); int main() { puts(\"built\"); }' > main.c",
    );
    project.sh("chmod +x third_party/prepare.sh");
    project.stand_in("registry.test/apps/*", "debian:13");
    project
        .build("")
        .code(0)
        .marks(&["built root"])
        .says("debian:13 stands in for registry.test/apps/engine-ci:v1");
    // The base has ninja already, so only ed shows that the step's install is pinned.
    assert!(project.read("repro.lock").contains("name = \"ed\""));
    project.build("--locked --offline").code(0).marks(&["built root"]);
}

#[test]
fn an_image_as_the_base_gets_a_runner_with_sudo() {
    if !has("busybox") {
        return;
    }
    let project = Project::with_steps(r#"- run: echo ">" $(id -un) $(sudo id -u) $HOME $(tool)"#);
    let layout = project.image(
        "image",
        &[&layer(&["opt/tool=#!/bin/sh\necho found"])],
        json!({"Env": ["PATH=/opt:/usr/local/bin:/bin"]}),
    );
    let base = format!("base = '{}'", layout.name());
    project.declare(&base).build("").code(0).marks(&["runner 0 /home/runner found"]).never_says("stands in");
    project.repro("replay last").code(0).marks(&["runner 0 /home/runner found"]);
    project.declare(&format!("{base}\napt = ['make']")).build("").code(3).says("need an image of");
    project.declare(&format!("{base}\npython = '3.12'")).build("").code(3).says("needs the GNU C library");
}

#[test]
fn a_replay_in_an_image_has_its_runs_label_and_serves_actions_alike() {
    if !has("busybox") {
        return;
    }
    let mut project = Project::with_steps("- uses: dtolnay/rust-toolchain@main").on("ubuntu-22.04");
    // An image lacks the runner's rustup, so this action runs from its own files.
    let (tools, _server) = publisher(&mut project);
    tools.write("action.yml", "runs: {using: composite, steps: [{shell: sh, run: echo '>' $ImageOS}]}");
    tools.commit("first");
    tools.sh("mkdir ../dtolnay; ln -s \"$PWD\" ../dtolnay/rust-toolchain.git").code(0);
    let base = project.image("image", &[], json!({"Env": ["PATH=/bin"]})).name();
    project.declare(&format!("base = '{base}'")).build("").code(0).marks(&["ubuntu22"]);
    for _ in 0..2 {
        project.repro("replay last").code(0).marks(&["ubuntu22"]);
    }
}

#[test]
fn an_image_with_the_name_of_a_base_keeps_its_pin_beside_the_pins_of_that_base() {
    let project = Project::with_job("container: debian:13\nsteps: [run: app]");
    let site = Site::start();
    site.add_conda("own", &["app 1 2019"]);
    let source = project.small_base().replace("base =", "'debian:13' =");
    let declared = format!("conda = ['app']\nchannels = ['{}/own']\n[images]\n{source}", site.url);
    project.declare(&declared).repro("lock").code(0);
    project.build("--locked").code(0).says("app 1");
}
