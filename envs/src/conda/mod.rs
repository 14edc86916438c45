//! Layers that are conda environments. Each has a folder of its own under `/opt`, and stands alone.

mod channels;
mod conflict;
mod file;
mod hosted;
mod install;
mod solve;

use repro_model::{LayerId, Package, RecipeParameters};

pub(crate) use self::channels::address as channel_address;
pub use self::channels::{indexes, public_address, versions};
pub use self::file::EnvironmentFile;
use crate::layer::{Recipe, version_of_text};
use crate::{Base, Layer, Result, Session};

/// The installation that `$CONDA` names. Named environments lie in its `envs`.
pub const CONDA_ROOT: &str = "/opt/conda";
pub const DEFAULT_CHANNEL: &str = "conda-forge";
pub const SUBDIR: &str = if cfg!(target_arch = "aarch64") { "linux-aarch64" } else { "linux-64" };

#[derive(Debug, Clone)]
pub struct CondaSpec {
    /// The folder to install in. `{version}` in it stands for the version of the first package.
    pub prefix: String,
    pub packages: Vec<String>,
    /// The channels' names or addresses, the most preferred first.
    pub channels: Vec<String>,
    pub priority: Priority,
    /// Whether this is a project's own environment, to which `--as-of` and `repro.toml`'s channels apply.
    /// Otherwise it is a tool that repro chose.
    pub is_project_environment: bool,
    /// Whether a workflow asks for it by a range of versions, such as `stable`. Then `--as-of` applies to it too, but
    /// gives way if the channels had no such release yet. They follow a tool's makers by some days.
    pub follows_releases: bool,
    /// Packages to add if the channels have them.
    pub optional: Vec<String>,
    /// A `sh` script that runs once the packages are installed, with the prefix as `$1`.
    pub finish: Option<String>,
    /// Whether the layer keeps what that script writes outside the prefix.
    pub leaves_prefix: bool,
    /// Whether [`Self::optional`] is part of the request, so that a change to it changes the pins.
    pub requests_optional: bool,
    /// Whether it stands in for one of GitHub's Pythons, and is no conda environment to its users.
    pub is_hosted_python: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Priority {
    Strict,
    /// conda's default.
    #[default]
    Flexible,
    Disabled,
}

impl CondaSpec {
    pub fn tool(prefix: &str, packages: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let prefix = prefix.into();
        let packages = packages.into_iter().map(Into::into).collect();
        Self {
            prefix,
            packages,
            channels: vec![DEFAULT_CHANNEL.into()],
            priority: Priority::default(),
            is_project_environment: false,
            follows_releases: false,
            optional: vec![],
            finish: None,
            leaves_prefix: false,
            requests_optional: false,
            is_hosted_python: false,
        }
    }

    /// Returns the Node.js of a major version, with yarn as on GitHub's runners.
    pub fn node(major: u32) -> Self {
        Self::tool("/opt/hostedtoolcache/node/{version}/x64", [&format!("nodejs={major}"), "yarn=1"])
    }

    /// Returns conda's own base environment.
    pub fn conda_root() -> Self {
        Self::tool(CONDA_ROOT, ["conda", "python=3.12", "pip"])
    }

    /// Returns a tool whose version a workflow chooses.
    pub fn requested(prefix: &str, packages: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { follows_releases: true, ..Self::tool(prefix, packages) }
    }

    pub fn users(prefix: &str, packages: Vec<String>) -> Self {
        Self { is_project_environment: true, ..Self::tool(prefix, packages) }
    }

    /// Formats the spec of a package at a version such as `3.11` or `>=3.9`.
    pub fn versioned(name: &str, version: &str) -> String {
        let separator = if version.starts_with(|first: char| first.is_ascii_digit()) { "=" } else { " " };
        format!("{name}{separator}{version}").trim_end().into()
    }

    /// Returns the package's name in a spec such as `conda-forge::numpy >=1.26`.
    pub fn name_of(spec: &str) -> &str {
        let unqualified = spec.trim().rsplit("::").next().unwrap_or_default();
        unqualified
            .split(|letter: char| !letter.is_alphanumeric() && !"-_.".contains(letter))
            .next()
            .unwrap_or_default()
    }
}

/// An installed environment.
#[derive(Debug, Clone)]
pub struct Prefix {
    pub path: String,
    pub layer: Layer,
}

pub fn prefix_of(spec: &CondaSpec, packages: &[Package]) -> String {
    let first = packages
        .iter()
        .find(|package| spec.packages.first().is_some_and(|first| CondaSpec::name_of(first) == package.name));
    spec.prefix.replace("{version}", first.map_or("", |package| &package.version))
}

pub struct CondaRecipe<'a> {
    pub spec: &'a CondaSpec,
    pub base: Base,
    /// The base on which link scripts run. The result holds nothing of it, so a stored layer needs none.
    pub base_layer: Option<Layer>,
}

impl Recipe for CondaRecipe<'_> {
    fn kind(&self) -> &'static str {
        "conda"
    }

    fn version(&self) -> u32 {
        // A script is a part of the recipe, so a change to it builds the layer again and keeps the pins.
        self.spec.finish.as_ref().map_or(2, |script| version_of_text(script))
    }

    fn request(&self) -> Vec<String> {
        let CondaSpec { prefix, packages, channels, priority, .. } = self.spec;
        let priority =
            (*priority != Priority::default()).then(|| format!("{priority:?} priority").to_lowercase());
        let place = [format!("from {}", channels.join(" ")), format!("at {prefix} on {}", self.base)];
        let optional = self.spec.optional.iter().filter(|_| self.spec.requests_optional);
        packages.iter().chain(optional).cloned().chain(place).chain(priority).collect()
    }

    fn implied(&self) -> Vec<&str> {
        self.spec.optional.iter().map(String::as_str).collect()
    }

    fn is_dated(&self) -> bool {
        self.spec.is_project_environment || self.spec.follows_releases
    }

    fn resolve(&self, session: &Session, preferred: &[Package]) -> Result<Vec<Package>> {
        let day = session.pins.as_of().filter(|_| self.is_dated());
        solve::solve(session, self.spec, self.base, preferred, day)
    }

    fn parameters(&self, packages: &[Package]) -> Option<RecipeParameters> {
        Some(RecipeParameters::Conda {
            prefix: prefix_of(self.spec, packages),
            finish: self.spec.finish.clone(),
            leaves_prefix: self.spec.leaves_prefix,
            is_hosted_python: self.spec.is_hosted_python,
        })
    }

    fn build(&self, session: &Session, packages: &[Package]) -> Result<LayerId> {
        let absent = || crate::Error::Offline("the base that conda packages are installed on".into());
        install::install(session, self.spec, packages, self.base_layer.as_ref().ok_or_else(absent)?)
    }
}
