//! An install through the recorder, beside the same on the host's network.

use std::path::Path;

use crate::cold::{build, in_copy_of, store_with_base, workflow};
use crate::measure::{compare, once};
use crate::{project, repro};

const SCRIPT: &str = r#"pip install -q numpy scipy pandas && sudo apt-get install -qq libboost-dev && python -c 'import pandas; print("answer", 42)'"#;

pub fn run() {
    let (project, base, warm) = (project(&workflow("", SCRIPT)), store_with_base(), store_with_base());
    let (recorded, on_host) = ("build --cell test", "build --cell test --network host");
    let cold = |store: &Path, arguments| build(project.path(), store, arguments, "answer 42");
    let mut pinned = || {
        cold(warm.path(), recorded);
        once(repro(project.path(), recorded).env("REPRO_HOME", warm.path()), 0, "answer 42")
    };
    compare(
        5,
        &mut [
            ("`--network host`", &mut || in_copy_of(base.path(), |store| cold(store, on_host))),
            ("The recorder, cold", &mut || in_copy_of(base.path(), |store| cold(store, recorded))),
            ("The recorder, warm", &mut pinned),
        ],
    );
}
