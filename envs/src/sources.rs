//! Where this machine gets packages from. The lock names none of these addresses.

use std::env;
use std::path::{Path, PathBuf};

use url::Url;

use crate::address::web_address;
use crate::{Indexes, Mirror, Result, defaults, mirror};

/// The `Debug` text of this type is part of the key under which solutions are stored.
#[derive(Debug, Clone)]
pub struct Sources {
    pub debian: Mirror,
    pub debian_snapshots: Url,
    pub ubuntu: Url,
    pub ubuntu_snapshots: Url,
    /// Keys to trust instead of Ubuntu's, for a mirror that signs the archive anew.
    pub ubuntu_keyring: Option<PathBuf>,
    pub indexes: Indexes,
    /// The `HOST[:PORT]` of the registry of images whose names give none.
    pub docker_hub: String,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

impl Sources {
    /// Reads repro's variables, and the usual configuration of apt, conda, npm, uv and pip.
    pub fn discover() -> Result<Self> {
        let debian = match variable("REPRO_DEBIAN_MIRROR") {
            Some(main) => Mirror::at(&main, variable("REPRO_DEBIAN_SECURITY_MIRROR").as_deref())?,
            None => Mirror::from_apt(Path::new("/etc/apt")).unwrap_or(Mirror::Snapshots),
        };
        let of_host = mirror::ubuntu_from_apt(Path::new("/etc/apt"));
        let address = |name, default: &str| web_address(&variable(name).unwrap_or(default.into()));
        Ok(Self {
            debian,
            debian_snapshots: address("REPRO_DEBIAN_SNAPSHOTS", defaults::DEBIAN_SNAPSHOTS)?,
            ubuntu: address("REPRO_UBUNTU_MIRROR", of_host.as_ref().map_or(defaults::UBUNTU, Url::as_str))?,
            ubuntu_snapshots: address("REPRO_UBUNTU_SNAPSHOTS", defaults::UBUNTU_SNAPSHOTS)?,
            ubuntu_keyring: variable("REPRO_UBUNTU_KEYRING").map(Into::into),
            docker_hub: variable("REPRO_DOCKER_HUB").unwrap_or(defaults::DOCKER_HUB.into()),
            indexes: Indexes::discover()?,
        })
    }
}
