//! One tool of a runner. `catalog.toml` explains the fields.

use serde::Deserialize;

use crate::toolchain::LINKS_SCRIPT;
use crate::{Base, CondaSpec};

/// In the lock, a tool's role is this and its name.
pub const TOOL_ROLE: &str = "tool ";

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tool {
    pub name: String,
    pub(super) since: Option<String>,
    pub(super) until: Option<String>,
    pub(super) except: Vec<String>,
    pub(super) apt: Vec<String>,
    pub(super) conda: Vec<String>,
    /// Packages that come along where they can.
    pub(super) optional: Vec<String>,
    pub(super) prefix: Option<String>,
    pub(super) commands: Vec<String>,
    pub(super) prepare: String,
    pub(super) finish: String,
    pub(super) check: Option<String>,
}

/// Returns a script that makes these calls of the functions in `files/finish.sh`.
pub(super) fn script(calls: &str) -> String {
    [LINKS_SCRIPT, include_str!("files/finish.sh"), calls].join("\n")
}

/// Does the same for [`CondaSpec::finish`], and starts in the prefix.
pub fn conda_script(calls: &str) -> String {
    script(&format!("prefix=$1\ncd \"$prefix\"\n{calls}"))
}

impl Tool {
    pub(super) fn is_in(&self, release: &str) -> bool {
        self.since.as_deref().is_none_or(|first| first <= release)
            && self.until.as_deref().is_none_or(|last| release <= last)
    }

    pub(super) fn on(&self, base: Base) -> Self {
        let apt = if self.except.contains(&base.to_string()) { Vec::new() } else { self.apt.clone() };
        Self { apt, ..self.clone() }
    }

    pub fn is_available(&self) -> bool {
        !self.apt.is_empty() || !self.conda.is_empty()
    }

    /// Lists the absolute paths of its commands.
    pub fn paths(&self) -> Vec<String> {
        let folder = if self.conda.is_empty() { "/usr/bin" } else { "/usr/local/bin" };
        let names = if self.commands.is_empty() { std::slice::from_ref(&self.name) } else { &self.commands };
        let absolute =
            |name: &String| if name.starts_with('/') { name.clone() } else { format!("{folder}/{name}") };
        names.iter().map(absolute).collect()
    }

    /// Returns a command line that fails unless the tool works.
    pub fn check(&self) -> String {
        self.check.clone().unwrap_or_else(|| format!("{} --version", self.paths()[0]))
    }

    pub(super) fn conda_spec(&self) -> CondaSpec {
        let prefix = self.prefix.clone().unwrap_or_else(|| format!("/opt/repro/tools/{}", self.name));
        CondaSpec {
            optional: self.optional.clone(),
            finish: Some(conda_script(&format!("{}\nexpose {}", self.finish, self.paths().join(" ")))),
            leaves_prefix: true,
            follows_releases: self.name.ends_with("@stable"),
            ..CondaSpec::tool(&prefix, &self.conda)
        }
    }
}
