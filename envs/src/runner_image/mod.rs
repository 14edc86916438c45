//! The tools of GitHub's runner images.
//!
//! The runner's [`layer`] has a stub for each command. A stub's first call has the job add the tool's own layer,
//! which then hides the stub. The lock remembers the tool, so later runs start with it.

mod add;
mod archive;
mod compilers;
mod layer;
mod stub;
mod tool;
mod versioned;

use std::sync::LazyLock;

use serde::Deserialize;

pub use self::layer::RUNNER_ROLE;
pub use self::stub::is_stub;
pub use self::tool::{TOOL_ROLE, Tool, conda_script};
pub use self::versioned::JAVA_ARCHITECTURE;
use self::versioned::java_home;
use crate::Base;

const CATALOG_TEXT: &str = include_str!("catalog.toml");
const VCPKG_ROOT: &str = "/usr/local/share/vcpkg";
/// Until vcpkg is first called, its folder names this as its repository, so that git's complaint shows the cause.
pub const UNFETCHED_VCPKG: &str = "/run/repro/unfetched-vcpkg";

#[derive(Deserialize)]
struct Catalog {
    image: Vec<RunnerImage>,
    tool: Vec<Tool>,
}

static CATALOG: LazyLock<Catalog> =
    LazyLock::new(|| toml::from_str(CATALOG_TEXT).expect("a test has read the catalog"));

/// What the runners of one Ubuntu release have.
#[derive(Deserialize)]
pub struct RunnerImage {
    release: String,
    gcc: Vec<u32>,
    clang: Vec<u32>,
    java: Vec<u32>,
}

impl RunnerImage {
    /// Returns the image of an Ubuntu release, or of the one that a Debian release usually stands in for.
    pub fn of(base: Base) -> &'static Self {
        let name = base.as_ubuntu().to_string();
        let found = CATALOG.image.iter().find(|image| name.ends_with(&image.release));
        found.expect("a test has found an image for every base")
    }

    /// Lists the image's tools, as `base` can serve them.
    pub fn tools(&self, base: Base) -> Vec<Tool> {
        let listed = CATALOG.tool.iter().filter(|tool| tool.is_in(&self.release)).map(|tool| tool.on(base));
        let gcc = self.gcc.iter().flat_map(|version| compilers::gcc(*version, base));
        let clang = self.clang.iter().flat_map(|version| compilers::clang(*version, base));
        listed
            .chain(gcc)
            .chain(clang)
            .chain(self.java.iter().map(|version| versioned::java(*version)))
            .collect()
    }

    /// Finds a tool of the image, a compiler that a step may have installed, or a version that a script has chosen.
    pub fn find(&self, name: &str, base: Base) -> Option<Tool> {
        let mut known = self.tools(base).into_iter().chain(compilers::from_conda(base));
        known.find(|tool| tool.name == name).or_else(|| versioned::named(name))
    }

    /// Lists the variables that describe the image.
    pub fn variables(&self) -> Vec<(String, String)> {
        let of_version =
            |version: &u32| (format!("JAVA_HOME_{version}_{JAVA_ARCHITECTURE}"), java_home(*version));
        let mut all: Vec<_> = self.java.iter().map(of_version).collect();
        all.push(("JAVA_HOME".into(), java_home(self.java[0])));
        all.push(("ImageOS".into(), format!("ubuntu{}", &self.release[..2])));
        all.push(("VCPKG_INSTALLATION_ROOT".into(), VCPKG_ROOT.into()));
        if cfg!(target_arch = "aarch64") {
            all.push(("VCPKG_FORCE_SYSTEM_BINARIES".into(), "1".into()));
        }
        if self.has_conda() {
            all.push(("CONDA".into(), crate::CONDA_ROOT.into()));
        }
        all
    }

    pub fn node_version(&self) -> u32 {
        let node = CATALOG.tool.iter().find(|tool| tool.name == "node" && tool.is_in(&self.release));
        node.and_then(|node| node.conda[0].split_once('=')?.1.parse().ok())
            .expect("a test has read it for every image")
    }

    fn has_conda(&self) -> bool {
        CATALOG.tool.iter().any(|tool| tool.name == "conda" && tool.is_in(&self.release))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn on_every_base_each_command_belongs_to_one_tool_that_can_be_found() {
        for base in Base::names().filter_map(Base::named) {
            let image = RunnerImage::of(base);
            assert!(image.node_version() >= 22);
            let mut seen = HashSet::new();
            for tool in image.tools(base) {
                assert!(tool.paths().into_iter().all(|path| seen.insert(path)), "{} on {base}", tool.name);
                assert_eq!(image.find(&tool.name, base).unwrap().paths(), tool.paths());
            }
        }
    }

    #[test]
    fn a_name_from_a_step_cannot_choose_other_packages_or_places() {
        let find = |name| RunnerImage::of(Base::Debian13).find(name, Base::Debian13).map(|tool| tool.conda);
        assert_eq!(find("rust@1.85"), Some(vec!["rust=1.85".into()]));
        for name in ["rust@../..", "rust@1 other::x", "bazel@", "rust@stable+a/b", "conda@1", "gcc-99"] {
            assert_eq!(find(name), None, "{name}");
        }
    }
}
