//! The larger tools that GitHub's runners have installed. A cell gets one when its job names it.

use crate::{CONDA_ROOT, CondaSpec};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tool {
    Conda,
    Node,
    Rust,
}

impl Tool {
    pub fn named(word: &str) -> Option<Self> {
        match word {
            "conda" | "CONDA" => Some(Self::Conda),
            "node" | "npm" | "npx" | "yarn" => Some(Self::Node),
            "cargo" | "rustc" => Some(Self::Rust),
            _ => None,
        }
    }

    /// Returns the role of the tool's layer, and the conda environment in that layer.
    pub fn spec(self) -> (&'static str, CondaSpec) {
        match self {
            Self::Conda => ("conda-root", CondaSpec::tool(CONDA_ROOT, ["conda", "python=3.12", "pip"])),
            Self::Node => {
                ("node", CondaSpec::tool("/opt/hostedtoolcache/node/{version}/x64", ["nodejs=22", "yarn=1"]))
            }
            Self::Rust => ("rust", CondaSpec::tool("/opt/repro/rust", ["rust"])),
        }
    }
}

/// The commands that come from the distribution, each with its packages.
const PACKAGED: [(&str, &[&str]); 10] = [
    ("7z", &["p7zip-full"]),
    ("clang-format", &["clang-format"]),
    ("clang-tidy", &["clang-tidy"]),
    ("gfortran", &["gfortran"]),
    ("patchelf", &["patchelf"]),
    ("pipx", &["pipx"]),
    ("shellcheck", &["shellcheck"]),
    ("sqlite3", &["sqlite3"]),
    ("swig", &["swig"]),
    ("xvfb-run", &["xvfb", "xauth"]),
];

/// Returns the apt packages that a job gets by naming the command `word`.
pub fn packaged(word: &str) -> &'static [&'static str] {
    PACKAGED.iter().find(|(command, _)| *command == word).map_or(&[], |(_, packages)| packages)
}
