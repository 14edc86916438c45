//! Other people's test data, which lies beside the repository and is not part of it.

use std::io::Write;
use std::path::{Path, PathBuf};

/// A folder under `../shared`. Without it the test is skipped, unless `REPRO_REQUIRE_SHARED` is set.
pub fn folder(name: &str) -> Option<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared").join(name);
    if folder.is_dir() {
        return Some(folder);
    }
    assert!(std::env::var_os("REPRO_REQUIRE_SHARED").is_none(), "{} is missing", folder.display());
    // The test harness captures `eprintln!`, but not this.
    writeln!(std::io::stderr(), "SKIPPED: a test that needs ../shared/{name}").ok();
    None
}
