//! An edit and its test among a cell's kept files, beside the same commands in a folder of this machine. That machine must be
//! of a release that is a base, so that both use the same compiler and the same Python.

use std::io::Write;
use std::path::Path;

use crate::measure::{compare, once, shell};
use crate::{commit, peers, project, repro};

const ROUNDS: usize = 11;
const GOOGLETEST: [&str; 3] = [
    "cmake -S googletest -B build -G Ninja -Dgtest_build_tests=ON",
    "cmake --build build --target gtest_main_unittest",
    "ctest --test-dir build -R '^gtest_main_unittest$'",
];
const MARKUPSAFE: [&str; 3] = [
    "/usr/bin/python3 -m venv .venv && .venv/bin/pip install -U pytest setuptools",
    ".venv/bin/pip install --no-build-isolation -e .",
    ".venv/bin/pytest -q",
];

pub fn run() {
    peers::from_debian("cmake ninja-build python3-venv python3-dev");
    let fetch =
        "apt-get download googletest; dpkg -x googletest*.deb .; mv usr/src/googletest .; rm -r usr *.deb";
    let folder = prepare(fetch, GOOGLETEST);
    let edited = "googletest/googletest/test/gtest_main_unittest.cc";
    measure("An edit to a test of GoogleTest", folder.path(), edited, &GOOGLETEST[1..], "100% tests passed");

    let fetch = "/usr/bin/python3 -m venv .venv; .venv/bin/pip download --no-deps --no-binary markupsafe markupsafe==3.0.2
        tar -xf markupsafe-*.tar.gz --strip-components 1; rm -r markupsafe-*.tar.gz src/*.egg-info";
    let folder = prepare(fetch, MARKUPSAFE);
    let root = folder.path();
    measure(
        "An edit to MarkupSafe's extension",
        root,
        "src/markupsafe/_speedups.c",
        &MARKUPSAFE[1..],
        " passed",
    );
    measure("An edit to one of its modules", root, "src/markupsafe/_native.py", &MARKUPSAFE[2..], " passed");
}

/// Makes a project whose job has these steps, and runs them once in its own folder and once in the cell.
fn prepare(fetch: &str, steps: [&str; 3]) -> tempfile::TempDir {
    let scripts: String = steps.iter().map(|step| format!("    - run: |\n        {step}\n")).collect();
    let folder = project(&format!(
        "on: push\njobs:\n  test:\n    runs-on: ubuntu-latest\n    steps:\n    - uses: actions/checkout@v4\n{scripts}"
    ));
    let root = folder.path();
    let configure = r#"
        . /etc/os-release; printf '[[env]]\nbase = "%s"\n' $ID:$VERSION_ID > repro.toml
        printf '%s\n' /build /.venv '*.egg-info' '*.so' __pycache__ > .gitignore"#;
    once(&mut shell(root, &format!("{fetch}\n{configure}")), 0, "");
    commit(root);
    once(&mut outside(root, &steps), 0, "passed");
    once(&mut repro(root, "build --cell test --keep"), 0, "passed");
    folder
}

fn outside(root: &Path, steps: &[&str]) -> std::process::Command {
    let mut command = shell(root, &steps.join("\n"));
    command.env_remove("PYTHONDONTWRITEBYTECODE");
    command
}

/// `steps` are what a developer would run after an edit to that file.
fn measure(title: &str, root: &Path, edited: &str, steps: &[&str], expected: &str) {
    let edit = || {
        let mut file = std::fs::File::options().append(true).open(root.join(edited)).unwrap();
        writeln!(file).unwrap();
    };
    let mut local = || {
        edit();
        once(&mut outside(root, steps), 0, expected)
    };
    let mut kept = || {
        edit();
        once(&mut repro(root, "build --cell test --keep"), 0, expected)
    };
    compare(title, ROUNDS, &mut [("A local folder", &mut local), ("`repro build --keep`", &mut kept)]);
}
