//! Where this machine gets packages from. The lock names none of these addresses.

use std::env;
use std::path::{Path, PathBuf};

use fs_err as fs;
use serde::Deserialize;
use url::Url;

use crate::download::web_address;
use crate::{Error, Mirror, Result, defaults};

#[derive(Debug)]
pub struct Sources {
    pub debian: Mirror,
    pub debian_snapshots: Url,
    pub ubuntu: Url,
    /// Keys to trust instead of Ubuntu's, for a mirror that signs the archive anew.
    pub ubuntu_keyring: Option<PathBuf>,
    /// What channel names are joined to. `None` leaves it to rattler.
    pub conda: Option<Url>,
    /// `None` leaves it to uv and pip.
    pub pypi: Option<String>,
    pub pypi_extra: Option<String>,
    /// The `HOST[:PORT]` of the registry of images whose names give none.
    pub docker_hub: String,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

impl Sources {
    /// Reads repro's variables, and the usual configuration of apt, conda, uv and pip.
    pub fn discover() -> Result<Self> {
        let debian = match variable("REPRO_DEBIAN_MIRROR") {
            Some(main) => Mirror::at(&main, variable("REPRO_DEBIAN_SECURITY_MIRROR").as_deref())?,
            None => Mirror::from_apt(Path::new("/etc/apt")).unwrap_or(Mirror::Snapshots),
        };
        let address = |name, default: &str| web_address(&variable(name).unwrap_or(default.into()));
        let first =
            |names: &[&str], key| names.iter().find_map(|name| variable(name)).or_else(|| pip_setting(key));
        Ok(Self {
            debian,
            debian_snapshots: address("REPRO_DEBIAN_SNAPSHOTS", defaults::DEBIAN_SNAPSHOTS)?,
            ubuntu: address("REPRO_UBUNTU_MIRROR", defaults::UBUNTU)?,
            ubuntu_keyring: variable("REPRO_UBUNTU_KEYRING").map(Into::into),
            docker_hub: variable("REPRO_DOCKER_HUB").unwrap_or(defaults::DOCKER_HUB.into()),
            conda: conda_alias()?.as_deref().map(web_address).transpose()?,
            pypi: first(&["UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"], "index-url"),
            pypi_extra: first(&["UV_EXTRA_INDEX_URL", "PIP_EXTRA_INDEX_URL"], "extra-index-url"),
        })
    }
}

/// The files that exist of the one that `name` points at, those in the home folder, and the system's.
fn configuration(name: &str, in_home: &[&str], system: &str) -> impl Iterator<Item = (PathBuf, String)> {
    let home = env::home_dir().unwrap_or_default();
    let paths: Vec<PathBuf> = variable(name)
        .map(Into::into)
        .into_iter()
        .chain(in_home.iter().map(|path| home.join(path)))
        .collect();
    paths
        .into_iter()
        .chain([system.into()])
        .filter_map(|path| Some((path.clone(), fs::read_to_string(path).ok()?)))
}

fn conda_alias() -> Result<Option<String>> {
    #[derive(Default, Deserialize)]
    struct Condarc {
        channel_alias: Option<String>,
    }
    let read = |(path, text): (PathBuf, String)| match serde_yaml::from_str::<Option<Condarc>>(&text) {
        Ok(condarc) => condarc.unwrap_or_default().channel_alias.map(Ok),
        Err(error) => Some(Err(Error::Invalid(format!("{}: {error}", path.display())))),
    };
    let mut files =
        configuration("CONDARC", &[".mambarc", ".condarc", ".config/conda/.condarc"], "/etc/conda/.condarc");
    variable("CONDA_CHANNEL_ALIAS").map(Ok).or_else(|| files.find_map(read)).transpose()
}

fn pip_setting(key: &str) -> Option<String> {
    let mut files =
        configuration("PIP_CONFIG_FILE", &[".config/pip/pip.conf", ".pip/pip.conf"], "/etc/pip.conf");
    files.find_map(|(_, text)| in_ini(&text, key))
}

/// A value goes on in the indented lines that hold an address.
fn in_ini(text: &str, key: &str) -> Option<String> {
    let mut lines = text.lines();
    let (_, first) = lines.find_map(|line| {
        line.split_once(['=', ':']).filter(|(name, _)| name.trim().replace('_', "-") == key)
    })?;
    let more = lines.take_while(|line| line.starts_with([' ', '\t']) && Url::parse(line).is_ok());
    let words: Vec<&str> = [first].into_iter().chain(more).flat_map(str::split_whitespace).collect();
    Some(words.join(" ")).filter(|value| !value.is_empty())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_setting_of_pip_may_span_lines() {
        let text = "[global]\r\nextra_index_url =\r\n  https://a.test/\r\n\thttps://b.test/\r\nindex-url: https://c.test/\r\n";
        let found =
            ["extra-index-url", "index-url", "cert"].map(|key| super::in_ini(text, key).unwrap_or_default());
        assert_eq!(found, ["https://a.test/ https://b.test/", "https://c.test/", ""]);
    }
}
