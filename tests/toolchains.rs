//! Compilers and CUDA.

use crate::support::small::is_full;
use crate::support::{Project, WORKFLOW, workflow};

const PROGRAM: &str = r#"
#include <iostream>
#include <openssl/crypto.h>
#include <thread>
int main() {
#ifdef __clang__
  std::thread([] { std::cout << "> clang " << __clang_major__; }).join();
#else
  std::thread([] { std::cout << "> gcc " << __GNUC__; }).join();
#endif
  std::cout << (OpenSSL_version_num() ? "\n" : " without apt's libraries\n");
}
"#;

/// Declares the compiler, and uses it by its versioned path and through CMake's default.
fn compiles(label: &str, family: &str, version: u32) {
    let project = if label == "ubuntu-20.04" { Project::empty().with_snapshots() } else { Project::empty() };
    let cxx = if family == "gcc" { "g++" } else { "clang++" };
    let steps = format!(
        "steps:\n- uses: actions/checkout@v4\n- run: |\n    /usr/bin/{cxx}-{version} -pthread main.cpp -lcrypto; ./a.out\n    \
         cmake -B build . > /dev/null; make -sC build > /dev/null; build/main"
    );
    let lists = "cmake_minimum_required(VERSION 3.16)\nproject(p)\nfind_package(OpenSSL REQUIRED)\nfind_package(Threads REQUIRED)\n\
                 add_executable(main main.cpp)\ntarget_link_libraries(main OpenSSL::Crypto Threads::Threads)\n";
    project
        .write(WORKFLOW, workflow(&steps).replace("ubuntu-latest", label))
        .write("main.cpp", PROGRAM)
        .write("CMakeLists.txt", lists);
    let expected = format!("{family} {version}");
    project.declare(&format!("{family} = {version}")).build("").code(0).marks(&[&expected, &expected]);
}

#[test]
fn the_distributions_gcc_becomes_the_default() {
    compiles("ubuntu-latest", "gcc", 13);
}

#[test]
fn apt_installs_a_compiler_that_only_conda_has() {
    let project = Project::with_job(
        "
        strategy: {matrix: {gcc: [9]}}
        steps:
          - uses: actions/checkout@v4
          - run: |
              sudo apt-get install -y gcc-${{ matrix.gcc }} g++-${{ matrix.gcc }} clang-12
              for compiler in /usr/bin/g++-9 c++ CLANG; do $compiler -pthread main.cpp -lcrypto; ./a.out; done
        "
        .replace("CLANG", if is_full() { "clang++-12" } else { "" })
        .as_str(),
    );
    let marks = &["gcc 9", "gcc 15", "clang 12"][..2 + usize::from(is_full())];
    project.write("main.cpp", PROGRAM).build("").code(0).marks(marks);
}

#[test]
#[ignore = "installs 14 compilers"]
fn every_compiler_works() {
    for version in 9..=14 {
        compiles("ubuntu-latest", "gcc", version);
    }
    for version in 12..=19 {
        compiles("ubuntu-latest", "clang", version);
    }
}

#[test]
#[ignore = "builds two more bases"]
fn the_oldest_and_newest_compilers_work_on_older_bases() {
    for (label, family, version) in [
        ("20.04", "gcc", 14),
        ("20.04", "clang", 12),
        ("20.04", "clang", 19),
        ("22.04", "gcc", 9),
        ("22.04", "clang", 18),
    ] {
        compiles(&format!("ubuntu-{label}"), family, version);
    }
}

#[test]
fn what_cannot_be_had_or_cannot_work_is_refused() {
    let project = Project::with_steps("- run: 'true'");
    for (keys, message) in [
        ("gcc = 5", "Within reach: 9 to 15"),
        ("cuda = '11.8'\ngcc = 13", "takes gcc up to 11"),
        ("cuda = '11.8'\nbase = 'debian:13'", "comes only with debian:12"),
        ("cuda = '11.7'\nbase = 'debian:13'", "Within reach: 11.2, 11.8, 12.0"),
        ("cuda = '13.99'", "repro.toml:2 asks for `cuda 13.99`"),
    ] {
        project.declare(keys).build("").code(3).says(message).never_says("==>");
    }
}

#[test]
fn one_cuda_stands_in_for_another_only_where_it_is_told_to() {
    let project = Project::from_example("cuda");
    let asks_for_old =
        project.read(WORKFLOW).replace(r#"["11.2", "11.8", "12.4", "12.6", "13"]"#, "['11.7']");
    project.write(WORKFLOW, asks_for_old).declare("cuda = 13\ncuda-path = '/usr/local/cuda-11.7'");
    project.repro("build --all").code(0).says("is at /usr/local/cuda-11.7").says("cuBLAS 13");
    project.repro("replay last").code(0).says("is at /usr/local/cuda-11.7");
    project.repro("shell --cell build -- test -f /usr/local/cuda/lib64/stubs/libcuda.so").code(0);
    project.declare("cuda = 13").repro("build --all").code(3).says("this step asks for CUDA 11.7");
}

#[test]
#[ignore = "installs five toolkits, in 25 GB"]
fn every_cuda_builds_the_example() {
    let project = Project::from_example("cuda").with_snapshots();
    let mut built = project.repro("build --all").code(0);
    project.repro("shell --cell cuda=11.2 -- test -f /usr/local/cuda/lib64/stubs/libcuda.so").code(0);
    for version in ["11.2, ", "11.8, ", "12.4, ", "12.6, ", "13."] {
        built = built.says(&format!("\nCUDA {version}"));
    }
}

#[test]
#[ignore = "installs a toolkit"]
fn cuda_12_gets_its_own_gcc_on_a_base_with_a_newer_c_library() {
    Project::from_example("cuda")
        .declare("base = 'debian:13'")
        .repro("build --cell cuda=12.4")
        .code(0)
        .says("gcc has its own");
}
