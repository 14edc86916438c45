//! Compiles GoogleTest in a cell, and with the same compiler outside. The machine must be of a release that is a base.

use crate::cold::workflow;
use crate::measure::{compare, once, shell};
use crate::{commit, project, repro};

const COMPILE: &str = "ls src/*.cc | grep -v all | xargs -n1 -P$(nproc) g++ -O1 -I. -Iinclude -c && g++ *.o -o tests && ./tests";

pub fn run() {
    let steps = format!("{COMPILE} && g++ --version").replace("ls src", "cd googletest && ls src");
    let project = project(
        &workflow("", &steps).replace("      - run", "      - uses: actions/checkout@v4\n      - run"),
    );
    let prepare = r#"
        apt-get download googletest; dpkg -x googletest*.deb .; mv usr/src/googletest/googletest .; rm -r usr *.deb
        . /etc/os-release; printf '[[env]]\nbase = "%s"\n' $ID:$VERSION_ID > repro.toml; g++ --version | head -1 > compiler"#;
    once(&mut shell(&project, prepare), 0, "");
    commit(project.path());
    once(&mut repro(project.path(), "lock"), 0, "");
    let compiler = std::fs::read_to_string(project.path().join("compiler")).unwrap();
    let mut outside = || {
        once(&mut shell(project.path().join("googletest"), &format!("{COMPILE}; rm *.o tests")), 0, "PASSED")
    };
    let mut inside = || once(&mut repro(project.path(), "build --cell test"), 0, &compiler);
    compare(
        "Compile GoogleTest",
        3,
        &mut [("The same g++ outside", &mut outside), ("`repro build`", &mut inside)],
    );
}
