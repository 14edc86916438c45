//! What tests need that is not part of the repository: other people's data, a browser, Node.js and Slurm.

use std::io::Write;
use std::path::{Path, PathBuf};

/// Finds a folder under `../shared`. Without it the test is skipped, unless `REPRO_REQUIRE_SHARED` is set.
pub fn folder(name: &str) -> Option<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared").join(name);
    or_skip(folder.is_dir().then_some(folder), &format!("../shared/{name}"))
}

/// Passes `found` on. If it is `None` the test is skipped, unless `REPRO_REQUIRE_SHARED` is set.
pub fn or_skip<T>(found: Option<T>, what: &str) -> Option<T> {
    if found.is_none() {
        assert!(std::env::var_os("REPRO_REQUIRE_SHARED").is_none(), "{what} is missing");
        report_skip(what);
    }
    found
}

/// Says that a test was skipped. Call it directly only for what CI may lack too, such as root.
pub fn report_skip(what: &str) {
    // The test harness captures `eprintln!`, but not this.
    writeln!(std::io::stderr(), "SKIPPED: a test that needs {what}").ok();
}
