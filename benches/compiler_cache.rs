//! A clean build of GoogleTest with CMake, with and without a warm compiler cache. `--large` builds its own
//! tests in place of GoogleMock, and only from an empty store.

use std::path::Path;
use std::process::Command;

use crate::cold::in_scratch;
use crate::measure::{compare, once, shell};
use crate::server::Team;
use crate::{commit, project, repro, scale};

const ROUNDS: usize = 3;
/// A warm cache answers over nine tenths of the compilations.
const WARM: &str = "hit (9";
const WORKFLOW: &str = "
on: push
jobs:
  test:
    runs-on: ubuntu-latest
    strategy: {matrix: {cache: [cached, plain]}}
    steps:
      - uses: actions/checkout@v4
      - run: cmake -S googletest -B build -DBUILD_GMOCK=GMOCK -DCMAKE_BUILD_TYPE=RelWithDebInfo -Dgtest_build_samples=ON -Dgtest_build_tests=TESTS
      - run: cmake --build build -j $(nproc)
      - run: build/googletest/sample1_unittest
";
const CONFIG: &str =
    "[[env]]\nbase = 'debian:13'\n\n[[env]]\nwhen = \"matrix.cache == 'cached'\"\ncompiler-cache = true\n";

pub fn run() {
    let [gmock, tests] = if scale() > 1 { ["=OFF", "=ON"] } else { ["=ON", "=OFF"] };
    let project = project(&WORKFLOW.replace("=GMOCK", gmock).replace("=TESTS", tests));
    let root = project.path();
    let fetch =
        "apt-get download googletest; dpkg -x googletest*.deb .; mv usr/src/googletest .; rm -r usr *.deb";
    once(&mut shell(root, fetch), 0, "");
    std::fs::write(root.join("repro.toml"), CONFIG).unwrap();
    commit(root);

    let server = Team::start(root);
    let with_server = |arguments: &str| server.repro(root, arguments);
    once(&mut with_server("build --cell cache=cached --push"), 0, "Pushed");

    let mut plain = || once(&mut repro(root, "build --cell cache=plain"), 0, "PASSED");
    let mut cached = || once(&mut repro(root, "build --cell cache=cached"), 0, WARM);
    if scale() == 1 {
        compare(
            "A clean build of GoogleTest",
            ROUNDS,
            &mut [("No compiler cache", &mut plain), ("A warm one", &mut cached)],
        );
    }

    let from_nothing = |mut command: Command, expected: &str| {
        in_scratch(|store: &Path| once(command.env("REPRO_HOME", store), 0, expected))
    };
    let mut plain = || from_nothing(with_server("build --cell cache=plain"), "PASSED");
    let mut cached = || from_nothing(with_server("build --cell cache=cached"), WARM);
    compare(
        "The same from an empty store, with a server",
        ROUNDS,
        &mut [("No compiler cache", &mut plain), ("The server's", &mut cached)],
    );
}
