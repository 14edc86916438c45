//! The tools of GitHub's runners, which arrive when they are first called.

use std::time::Duration;

use repro_envs::{Base, RunnerImage};
use rustix::process::Signal;

use crate::support::packages::Site;
use crate::support::{Project, Run, WORKFLOW, has_range, shared};

fn on(label: &str, steps: &str) -> Project {
    Project::with_steps(steps).on(label)
}

/// Runs the check of each chosen tool in a cell of its own, and then calls for each of its commands.
fn check_tools(runner: Base, base: Base, is_chosen: impl Fn(&str) -> bool) {
    let tools = RunnerImage::of(runner).tools(base);
    let needs_range = |name: &str| ["mysql", "postgresql", "sshd"].contains(&name);
    let chosen = tools.iter().filter(|tool| tool.is_available() && is_chosen(&tool.name));
    let mut failures = Vec::new();
    for tool in chosen.filter(|tool| has_range() || !needs_range(&tool.name)) {
        let project =
            on(&runner.to_string().replace(':', "-"), "- uses: actions/checkout@v4\n- run: bash -e check");
        let stubs = format!("! grep -l '^#!/run/repro/tool' {}", tool.paths().join(" "));
        let built = project.write("check", format!("mkdir ~/.ssh\n{}\n{stubs}\n", tool.check())).build("");
        if !built.stdout.contains("test: ok") && !built.stderr.contains("test: ok") {
            failures.push(format!("{}:\n{}{}", tool.name, built.stdout, built.stderr));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn a_sample_of_the_tools_works() {
    check_tools(Base::Ubuntu2604, Base::Debian13, |name| {
        ["git-lfs", "nc", "ping", "sshd", "yq"].contains(&name)
    });
}

#[test]
#[ignore = "installs every tool, in 15 GB"]
fn every_tool_of_the_newest_runner_works() {
    check_tools(Base::Ubuntu2604, Base::Debian13, |_| true);
}

#[test]
#[ignore = "installs every tool, in 15 GB"]
fn every_tool_of_the_oldest_runner_works() {
    check_tools(Base::Ubuntu2204, Base::Debian12, |_| true);
}

#[test]
fn a_tool_comes_on_first_use_and_then_with_the_lock_and_the_record() {
    let project = on(
        "ubuntu-latest",
        r#"
        - run: |
            echo ">" $(command -v sqlite3 tree) $(head -c2 /usr/bin/tree)
            printf 'all: a b c\na b c:\n\t@sql%s :memory: "select 6 * 7"\n' ite3 > Makefile
            echo ">" $(make -j3)
        "#,
    );
    let expected = ["/usr/bin/sqlite3 /usr/bin/tree #!", "42 42 42"];
    project.write("repro.lock", "version = 1\n").repro("shell --cell test -- true").code(0);
    project.build("--locked").code(3).says("no pins for the tool sqlite3");
    let first = project.build("--json").code(0).marks(&expected);
    let lock = project.read("repro.lock");
    assert!(lock.contains("tool sqlite3") && !lock.contains("tool tree"), "{lock}");
    project.repro("replay last").code(0).marks(&expected);

    let second = project.build("--json --locked --offline").code(0).marks(&expected);
    assert_eq!(first.json()["cells"][0]["rootfs"], second.json()["cells"][0]["rootfs"]);
    project.repro("lock").code(0);
    assert!(project.read("repro.lock").contains("tool sqlite3"));
    project.repro("shell --cell test -- tree --version").code(0).says("tree v");
}

#[test]
fn a_tools_first_use_may_be_killed_at_any_moment_and_made_by_several_builds_at_once() {
    let project = on("ubuntu-latest", "- run: echo calling; echo '>' $(echo 42 | lz4 | lz4cat)");
    let start = |()| project.command("build --cell test").start();
    let mut random = fastrand::Rng::with_seed(8);
    for below in ["sl", "dc", "nyancat"] {
        // The layer of a tool is built again for each new set of layers below it.
        project.declare(&format!("apt = ['{below}']"));
        std::fs::remove_file(project.root.join("repro.lock")).ok();
        let killed = start(());
        killed.wait_for("\ncalling");
        std::thread::sleep(Duration::from_millis(random.u64(..1500)));
        killed.signal(Signal::KILL);
        killed.finish();
        for build in [(); 3].map(start) {
            build.finish().code(0).marks(&["42"]);
        }
        project.build("--locked --offline").code(0).marks(&["42"]);
    }
}

#[test]
#[ignore = "builds a base in 4 GB of memory"]
fn a_disk_that_fills_up_in_a_tools_first_use_is_named_even_if_the_step_ignores_the_failure() {
    let steps = "- run: echo '>' $(echo 42 | lz4 | lz4cat || true)\n  if: vars.CALLS";
    // Each round has more room than the last, until a build gets through.
    let script = r#"
        export REPRO_NO_BACKGROUND=1; mkdir -p "$REPRO_HOME"; mount -t tmpfs -o size=4g none "$REPRO_HOME"
        $REPRO build --cell test > /dev/null
        for room in 256 1000 4000 16000 64000 256000 1000000; do
            mount -o remount,size=$(($(df -k --output=used "$REPRO_HOME" | tail -1) + room))k "$REPRO_HOME"
            code=0; $REPRO build --cell test --var CALLS=1 > ../log 2>&1 || code=$?
            echo "$code"; cat ../log >&2
            if [ $code = 0 ]; then grep -q '^> 42' ../log; break; fi
            grep -q 'the disk is full\|No space left' ../log
        done
        mount -o remount,size=4g "$REPRO_HOME"; $REPRO store verify > /dev/null"#;
    let project = on("ubuntu-latest", steps).with_own_store();
    let finished = project.script("unshare -rm bash -ec", script).finish().code(0);
    let codes = Vec::from_iter(finished.stdout.lines());
    assert!(matches!(codes[..], ["3", .., "0"]) && !codes.contains(&"1"), "{codes:?} {}", finished.stderr);
}

#[test]
fn a_steps_own_program_stays_and_a_tool_that_repro_lacks_is_named() {
    let project = on(
        "ubuntu-latest",
        r#"
        - run: |
            printf '#!/bin/sh\necho "> own"' | sudo tee /usr/bin/unpigz > /dev/null
            pigz --version; unpigz
            podman --version 2> /dev/null || echo "> $?"
        "#,
    );
    for _ in 0..2 {
        project.build("").code(0).marks(&["own", "127"]).says("runner has `podman`, but repro does not");
    }
}

#[test]
fn an_install_that_calls_a_tool_is_stored_at_once_and_pip_calls_none() {
    let site = Site::start();
    site.add_wheel("alpha", "1.0", "");
    let steps = "- {id: unpack, run: echo text | lz4 > /tmp/packed}\n- run: pip install --index-url https://site.test/simple alpha";
    let project = on("ubuntu-latest", steps);
    project.write("repro.toml", "[[step]]\nname = 'unpack'\n");
    project.build(&site.option()).code(0);
    let again = project.build(&format!("--json {}", site.option())).code(0).json();
    assert_eq!([0, 1].map(|step| &again["cells"][0]["steps"][step]["cached"]), [true, true], "{again}");
    assert!(!project.read("repro.lock").contains("tool rust"));
}

#[test]
fn on_debian_the_plain_names_have_the_versions_of_the_label() {
    let script = "- run: gcc -v; echo '>' $(cc -dumpversion | cut -d. -f1) $(cmake --version | grep -om1 ' [0-9]') $ImageOS";
    on("ubuntu-latest", script)
        .build("")
        .code(0)
        .marks(&["15 4 ubuntu26"])
        .says("debian:13 stands in for ubuntu-latest");
    on("ubuntu-latest", script).declare("base = 'debian:13'").build("").code(0).marks(&["14 3 ubuntu26"]);
}

#[test]
#[ignore = "installs two clangs"]
fn a_clang_has_its_sanitizers_openmp_and_its_own_cxx_library() {
    let script = r#"
        - run: |
            printf '#include <omp.h>\n#include <iostream>\nint main() { std::cout << "> " << omp_get_max_threads() << "\\n"; }' > a.cpp
            for flag in -fsanitize=address,undefined -stdlib=libc++; do clang++ -fopenmp $flag a.cpp; OMP_NUM_THREADS=3 ./a.out; done
        "#;
    for label in ["ubuntu-24.04", "ubuntu-latest"] {
        on(label, script).build("").code(0).marks(&["3", "3"]);
    }
}

#[test]
#[ignore = "installs Go, Java, Maven and two releases of Rust"]
fn the_setup_actions_of_go_java_and_rust_give_compilers_that_work() {
    let site = Site::start();
    site.add_wheel("alpha", "1.0", "");
    let project = on(
        "ubuntu-latest",
        r#"
        - {uses: actions/setup-go@v5, with: {go-version: '1.23'}}
        - {uses: actions/setup-java@v4, with: {distribution: temurin, java-version: 17}}
        - {uses: dtolnay/rust-toolchain@1.85, id: rust, with: {components: 'clippy, rustfmt', targets: wasm32-unknown-unknown}}
        - run: |
            printf 'package main\nimport "C"\nfunc main() { println(">", C.int(1)) }' > main.go; go run main.go
            echo 'class A { public static void main(String[] a) throws Exception { new java.net.URL(a[0]).openStream(); } }' > A.java
            java A.java https://site.test/simple/alpha/; echo "> $(mvn --version | grep -o 'Java version: 17')"
            cargo new -q hello; cd hello; cargo clippy -q; cargo run -q; cargo build -q --target wasm32-unknown-unknown
            echo ">" $(rustc --version | cut -c1-10) ${{ steps.rust.outputs.name }}; cargo +stable --version
        "#,
    );
    let expected = ["1", "Java version: 17", "rustc 1.85 1.85"];
    project.build(&site.option()).code(0).marks(&expected);
    project.repro("replay last").code(0).marks(&expected);
}

#[test]
#[ignore = "installs a whole CUDA toolkit, and most languages"]
fn each_shared_case_passes_and_replays() {
    let Some(folder) = shared::folder("cases/tools") else { return };
    for case in folder.read_dir().unwrap() {
        let project = Project::empty();
        project.write(WORKFLOW, std::fs::read(case.unwrap().path()).unwrap());
        project.repro("build --all").code(0).says("REACHED-42");
        project.repro("replay last").code(0).says("REACHED-42");
    }
}

#[test]
fn debian_stands_in_when_no_mirror_answers_and_stays_until_an_update() {
    let project = on("ubuntu-24.04", "- run: 'true'");
    let built = project.build("--json").code(0).says("because ubuntu:24.04 is not to be had");
    assert_eq!(built.json()["cells"][0]["base"], "debian:13");
    project.build("").code(0).says("as repro.lock says");
    project.repro("lock --update").code(0).says("because ubuntu:24.04 is not to be had");
}

#[test]
fn a_lock_from_before_the_runners_layer_still_answers_locked() {
    let project = on("ubuntu-latest", "- run: echo '>' $(gcc -dumpversion) $(command -v tree)");
    project.repro("shell --cell test -- true").code(0);
    project.sh(r#"sed -i 's/, runner = "[^"]*"//' repro.lock"#);
    project.build("--locked").code(0).marks(&["14"]);
}
