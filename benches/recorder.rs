//! A step that installs with apt and pip: through the recorder, and from its stored result.

use std::path::Path;

use crate::cold::{build, in_copy_of, store_with_base, workflow};
use crate::measure::{compare, once};
use crate::{project, repro};

const INSTALL: &str = "pip install -q numpy scipy pandas && sudo apt-get install -qq libboost-dev";
const CHECK: &str = r#"test -d /usr/include/boost && python -c 'import numpy; print("answer", 42)'"#;

fn installing() -> tempfile::TempDir {
    project(&workflow("", &format!("{INSTALL}\n      - run: {CHECK}")).replacen(
        "- run",
        "- uses: actions/checkout@v4\n      - run",
        1,
    ))
}

pub fn run() {
    let project = installing();
    let base = store_with_base();
    let cold = |arguments| {
        in_copy_of(base.path(), |store: &Path| build(project.path(), store, arguments, "answer 42"))
    };
    compare(
        "A cold install with apt and pip",
        3,
        &mut [
            ("`--network host`", &mut || cold("build --cell test --network host")),
            ("The recorder, storing the step", &mut || cold("build --cell test")),
            ("The recorder, with `--no-step-cache`", &mut || cold("build --cell test --no-step-cache")),
        ],
    );
}

pub fn stored() {
    let project = installing();
    let edits = std::cell::Cell::new(0);
    let build = |options: &str, expected| {
        std::fs::write(project.path().join("main.c"), edits.replace(edits.get() + 1).to_string()).unwrap();
        once(&mut repro(project.path(), &format!("build --cell test{options}")), 0, expected)
    };
    build("", "answer 42");
    compare(
        "A warm cell with that install, after an edit",
        3,
        &mut [
            ("`--no-step-cache`", &mut || build(" --no-step-cache", "answer 42")),
            ("`repro build`", &mut || build("", "cached, saved")),
        ],
    );
}
