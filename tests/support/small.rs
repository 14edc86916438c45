//! Small forms of the tests that would pack, send or build one more Debian base.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::json;

use super::{Project, Run};

/// Returns whether `REPRO_FULL_FORMS` asks for the tests' full forms.
pub fn is_full() -> bool {
    std::env::var_os("REPRO_FULL_FORMS").is_some()
}

const PROGRAMS: [&str; 5] =
    ["/usr/bin/bash", "/usr/bin/curl", "/usr/bin/jq", "/usr/bin/git", "/usr/lib/git-core/git-remote-https"];

/// A layer with this machine's copies of [`PROGRAMS`], and their libraries.
static TOOLS: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let listed = Command::new("ldd").args(PROGRAMS).finish().code(0).stdout;
    let words = listed.split_whitespace().map(|word| word.trim_end_matches(':'));
    let mut tar = tar::Builder::new(Vec::new());
    tar.mode(tar::HeaderMode::Deterministic);
    for path in words.filter(|word| word.starts_with('/')).collect::<BTreeSet<_>>() {
        tar.append_path_with_name(path, &path[1..]).unwrap();
    }
    tar.into_inner().unwrap()
});

impl Project {
    /// Returns the `base` line of an `[[env]]`, for an image with only busybox, bash, curl, jq and git. It names
    /// Debian instead in the full forms, or if this machine lacks one of those programs.
    pub fn small_base(&self) -> String {
        if is_full() || !["/bin/busybox"].iter().chain(&PROGRAMS).all(|path| Path::new(path).exists()) {
            return "base = 'debian:13'".into();
        }
        format!("base = '{}'", self.image("small", &[&TOOLS], json!({})).name())
    }

    pub fn on_small_base(self) -> Self {
        self.declare(&self.small_base()).commit("base");
        self
    }
}
