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
static TOOLS: LazyLock<Vec<u8>> =
    LazyLock::new(|| layer_of(&Command::new("ldd").args(PROGRAMS).finish().code(0).stdout));

const PYTHON: &str = "/usr/bin/python3";

/// Returns a layer with this machine's copies of the files that a text names.
fn layer_of(listed: &str) -> Vec<u8> {
    let words = listed.split_whitespace().map(|word| word.trim_end_matches(':'));
    let mut tar = tar::Builder::new(Vec::new());
    tar.mode(tar::HeaderMode::Deterministic);
    for path in words.filter(|word| word.starts_with('/')).collect::<BTreeSet<_>>() {
        tar.append_path_with_name(path, &path[1..]).unwrap();
    }
    tar.into_inner().unwrap()
}

impl Project {
    /// Returns the `base` line of an `[[env]]`, for an image with only busybox, bash, curl, jq and git. It names
    /// Debian instead in the full forms, or if this machine lacks one of those programs.
    pub fn small_base(&self) -> String {
        if is_full() || !["/bin/busybox"].iter().chain(&PROGRAMS).all(|path| Path::new(path).exists()) {
            return "base = 'debian:13'".into();
        }
        format!("base = '{}'", self.image("small", &[&TOOLS], json!({})).name())
    }

    /// The same, with a Python that has only the modules which it needs to start.
    pub fn small_base_with_python(&self) -> String {
        if !Path::new(PYTHON).exists() || self.small_base().contains("debian:13") {
            return "base = 'debian:13'".into();
        }
        let modules =
            "import sys; print(*(getattr(module, '__file__', '') for module in sys.modules.values()))";
        let modules =
            Command::new(PYTHON).args(["-S", "-c", &format!("import os; {modules}")]).finish().code(0).stdout;
        let libraries = Command::new("ldd").arg(PYTHON).finish().code(0).stdout;
        let python = layer_of(&format!("{PYTHON} {libraries} {modules}"));
        format!("base = '{}'", self.image("python", &[&TOOLS, &python], json!({})).name())
    }

    pub fn on_small_base(self) -> Self {
        self.declare(&self.small_base()).commit("base");
        self
    }
}
