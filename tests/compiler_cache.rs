//! `compiler-cache = true`

use serde_json::Value;

use crate::support::team::Team;
use crate::support::{Finished, Project, Run, kinds_of_users};

const MAIN: &str = r#"#include <stdio.h>
#include <value.h>
int other(void);
int main(void) { printf("> %d\n", VALUE + other()); }
"#;
const OTHER: &str = "int other(void) { return 0; }\n";
const BUILD: &str =
    "cc -Ifirst -Isecond -Wextra -Werror -c main.c; cc -Wextra -Werror -c other.c; cc *.o; ./a.out";

fn project(script: &str) -> Project {
    let project = Project::with_script(script);
    project.write("main.c", MAIN).write("other.c", OTHER).write("second/value.h", "#define VALUE 1\n");
    project.write("first/empty.h", "").declare("compiler-cache = true").commit("sources");
    project
}

/// Asserts the hits and the misses of the first cell.
#[track_caller]
fn counts(built: Finished, hits: u32, misses: u32) -> Finished {
    let used = built.json()["cells"][0]["compiler_cache"].take();
    assert_eq!([&used["hits"], &used["misses"]], [hits, misses], "{}", built.stderr);
    built
}

fn entries(project: &Project) -> Vec<Value> {
    project.repro("cache list --json").code(0).json().as_array().unwrap().clone()
}

#[test]
fn only_what_is_unchanged_is_a_hit() {
    // This `cc` is a stub at first, and the first run must already save under its real identity.
    let project = project(BUILD);
    let build = || project.build("--json");
    counts(build().code(0), 0, 2).marks(&["1"]);
    counts(build().code(0), 2, 0).marks(&["1"]).says("Compiler cache: 2 of 2 compilations hit (100%)");
    project.repro("show last").code(0).says("2 of 2 compilations hit");

    // ccache's direct mode would not see a header that hides another.
    project.write("first/value.h", "#define VALUE 2\n").commit("hidden");
    counts(build().code(0), 1, 1).marks(&["2"]);

    // Its other mode would not see a comment, which here decides on an error.
    let switch = "int other(void) { volatile int n = 0; switch (n) { case 1: n++; /* fall through */ case 2: n++; } return n; }\n";
    project.write("other.c", switch).commit("switch");
    counts(build().code(0), 1, 1);
    project.write("other.c", switch.replace("fall through", "all is well!")).commit("comment");
    counts(build().code(1), 1, 0).says("implicit-fallthrough");
    // The failed run has not lost what it did not come to.
    project.git("revert --no-edit HEAD");
    counts(build().code(0), 2, 0);
    assert_eq!(entries(&project).len(), 1);
}

#[test]
fn another_compiler_under_the_same_name_is_no_hit() {
    let script = r#"
        printf '#!/bin/sh\nexec /usr/bin/gcc -Wa,--defsym,mark=%s "$@"\n' $(cat mark) > compiler
        chmod +x compiler; sudo ln -sf $PWD/compiler /usr/bin/cc
        cc -c other.c; echo ">" $(nm other.o | grep mark)"#;
    let project = project(script);
    for (mark, hits) in [(1, 0), (1, 1), (2, 0)] {
        project.write("mark", mark.to_string()).commit("mark");
        counts(project.build("--json").code(0), hits, 1 - hits).marks(&[&format!("{mark:016} a mark")]);
    }
}

#[test]
fn cells_share_it_and_a_clean_run_reads_only_clean_ones_of_its_refs() {
    let project = project(BUILD);
    let workflow = project
        .read(crate::support::WORKFLOW)
        .replace("    steps:", "    strategy: {matrix: {n: [a, b]}}\n    steps:");
    project.write(crate::support::WORKFLOW, workflow).commit("matrix");
    let build = |arguments: &str| project.repro(&format!("build --json --cell {arguments}")).code(0);
    counts(build("n=a"), 0, 2);
    counts(build("n=b"), 2, 0);

    project.write("second/value.h", "#define VALUE 2\n");
    counts(build("n=a"), 1, 1);
    counts(build("n=a"), 2, 0);
    assert_eq!(entries(&project).iter().filter(|entry| entry["private"] == true).count(), 1);
    project.git("switch -qc topic");
    project.commit("topic");
    counts(build("n=a"), 1, 1);
    project.git("switch -q main");
    project.git("merge -q topic");
    assert_eq!(counts(build("n=a"), 1, 1).json()["cells"][0]["clean"], true);
}

#[test]
fn a_replay_and_a_resumed_run_do_without_it() {
    let project = project(&format!("command -v cc > path; {BUILD}; test -e green"));
    project.build("").code(1);
    let red = counts(project.build("--json").code(1), 2, 0).run();
    let key = entries(&project)[0]["key"].take();
    project.repro(&format!("cache rm {key}")).code(0);
    let replayed = project.repro(&format!("replay {red} --json")).code(1).marks(&["1"]).json();
    assert_eq!(
        [&replayed["replay"]["matched"], &replayed["cells"][0]["compiler_cache"]],
        [&true.into(), &Value::Null]
    );
    // A build folder remembers the compiler by the path that it had.
    project
        .repro(&format!("shell {red} -- sh -ec '$(cat path) -c other.c; test ! -e /run/repro/compiled'"))
        .code(0);
    project.write("green", "").repro(&format!("resume {red}")).code(0).never_says("Compiler cache");
    project.repro("flake --cell test -n 1 --from 2").code(0).never_says("Compiler cache");
    assert_eq!(entries(&project).len(), 0);
}

#[test]
fn an_object_with_a_secret_is_not_kept() {
    let project =
        project(r#"echo 'const char *key = "${{ secrets.KEY }}";' > key.c; cc -c key.c; cc -c other.c"#);
    let build = || project.build("--json --secret KEY=hunter2-hunter2").code(0);
    counts(build(), 0, 2).says("leaves out 1 of its objects");
    counts(build(), 1, 1);
    assert_eq!(entries(&project)[0]["files"], 1);
}

#[test]
fn it_stands_aside_for_a_workflows_own_and_adds_no_command() {
    let project = project("");
    let steps = r#"
        - uses: actions/checkout@v4
        - run: if command -v ccache gcc-8; then exit 1; fi; command -v cc > path; cc -c other.c
        - {uses: hendrikmuhs/ccache-action@v1, with: {create-symlink: true}}
        - run: cc -c other.c; $(cat path) -c other.c; echo ">" $(ccache --print-stats | grep -w cache_miss)"#;
    let steps = format!("steps:\n{}", crate::support::indented(steps, 2));
    project.write(crate::support::WORKFLOW, crate::support::workflow(&steps)).commit("own");
    counts(project.build("--json").code(0), 0, 1).says("has its own ccache").marks(&["cache_miss 1"]);
}

#[test]
fn every_kind_of_user_may_compile() {
    let project = project(&format!("{BUILD}; sudo $(command -v cc) -DROOT -c other.c"));
    project.build("").code(0);
    for kind in kinds_of_users() {
        counts(project.with_users(kind, "build --cell test --json").finish().code(0), 3, 0);
    }
}

#[test]
#[ignore = "builds a base in an ordinary user's own store"]
fn an_ordinary_user_has_it_too() {
    let project = project(BUILD);
    project.declare("compiler-cache = true\nbase = 'debian:13'").commit("base");
    std::process::Command::new("chmod").args(["-R", "a+rwX"]).arg(&project.root).finish().code(0);
    counts(project.unprivileged("build --cell test --json").finish().code(0), 0, 2);
    counts(project.unprivileged("build --cell test --json").finish().code(0), 2, 0);
    if let Some(mut command) = project.with_subordinate_ids("build --cell test --json") {
        counts(command.finish().code(0), 2, 0);
    }
}

#[test]
fn the_server_shares_it_under_the_rules_for_refs() {
    let team = Team::start(None, "");
    let first = project(BUILD);
    first.declare("compiler-cache = true\nbase = 'debian:13'").commit("base");
    let push = |arguments: &str| {
        team.run(&first, 0, &format!("build --cell test --push --json {arguments}")).code(0)
    };
    counts(push(""), 0, 2);
    first.commit("locked");
    first.write("second/value.h", "#define VALUE 2\n");
    counts(push(""), 1, 1).says("stays on this machine");
    first.write("other.c", OTHER.replace('0', "10")).commit("changed");
    counts(push("--ref refs/pull/1/merge"), 0, 2);

    // Each of these is a project of its own to the store, so it has no entry there.
    for (arguments, hits) in [("", 0), ("--ref refs/pull/1/merge", 2), ("--rev HEAD~", 2)] {
        let other = Project::empty();
        other.git(&format!("pull -q {}", first.root.display()));
        counts(team.run(&other, 1, &format!("build --cell test --json {arguments}")).code(0), hits, 2 - hits);
    }
}

#[test]
#[ignore = "installs clang and a part of CUDA"]
fn cmake_takes_the_objects_of_clang_and_nvcc_from_it() {
    let project = project("").on("ubuntu-24.04").with_own_store();
    let steps = r#"
        - uses: actions/checkout@v4
        - {uses: Jimver/cuda-toolkit@v0.2.19, with: {cuda: 12.4.1, method: network, sub-packages: '["nvcc"]'}}
        - run: CC=clang cmake -B build -DCMAKE_CUDA_ARCHITECTURES='70;80'
        - run: cmake --build build; build/app"#;
    let steps = format!("steps:\n{}", crate::support::indented(steps, 2));
    let workflow = crate::support::workflow(&steps).replace("ubuntu-latest", "ubuntu-24.04");
    let lists = "cmake_minimum_required(VERSION 3.18)\nproject(app C CUDA)\nfind_package(CUDAToolkit REQUIRED)\n\
                 include_directories(second)\nadd_executable(app main.c other.cu)\n";
    // `nvcc -E` does not show this header, which only the host's pass reads.
    let kernel = "#ifndef __CUDA_ARCH__\n#include \"host.h\"\nextern \"C\" int other() { return HOST; }\n#endif\n\
                  __global__ void kernel(int *out) { *out = 1; }\n";
    project
        .write(crate::support::WORKFLOW, workflow)
        .write("CMakeLists.txt", lists)
        .write("other.cu", kernel);
    let used = |host: u32, expected: &str| {
        project.write("host.h", format!("#define HOST {host}\n")).commit("host");
        project.build("--json").code(0).marks(&[expected]).json()["cells"][0]["compiler_cache"].take()
    };
    assert_eq!(used(10, "11")["hits"], 0);
    let warm = used(10, "11");
    let edited = used(20, "21");
    assert_eq!(edited["misses"], warm["misses"].as_u64().unwrap() + 1, "{warm} {edited}");
    assert!(warm["hits"].as_u64().unwrap() >= 2, "{warm}");
}
