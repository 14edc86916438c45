//! Where this machine gets packages from. The lock names none of these addresses.

use std::env;
use std::path::{Path, PathBuf};

use url::Url;

use crate::address::web_address;
use crate::user_config::{self, Address};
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
    /// Reads repro's variables, then the user's file, then the usual configuration of apt, conda, npm, uv and pip.
    pub fn discover() -> Result<Self> {
        let file = user_config::Mirrors::read()?;
        let security = variable("REPRO_DEBIAN_SECURITY_MIRROR");
        let debian = match (variable("REPRO_DEBIAN_MIRROR"), file.debian) {
            (Some(main), _) => Mirror::at(&main, security.as_deref())?,
            (None, Some(main)) => {
                Mirror::at(&main.0, security.or(file.debian_security.map(|it| it.0)).as_deref())?
            }
            (None, None) => Mirror::from_apt(Path::new("/etc/apt")).unwrap_or(Mirror::Snapshots),
        };
        let of_host = mirror::ubuntu_from_apt(Path::new("/etc/apt"));
        let address = |name, in_file: Option<Address>, default: &str| {
            web_address(&variable(name).or(in_file.map(|it| it.0)).unwrap_or(default.into()))
        };
        Ok(Self {
            debian,
            debian_snapshots: address(
                "REPRO_DEBIAN_SNAPSHOTS",
                file.debian_snapshots,
                defaults::DEBIAN_SNAPSHOTS,
            )?,
            ubuntu: address(
                "REPRO_UBUNTU_MIRROR",
                file.ubuntu,
                of_host.as_ref().map_or(defaults::UBUNTU, Url::as_str),
            )?,
            ubuntu_snapshots: address(
                "REPRO_UBUNTU_SNAPSHOTS",
                file.ubuntu_snapshots,
                defaults::UBUNTU_SNAPSHOTS,
            )?,
            ubuntu_keyring: variable("REPRO_UBUNTU_KEYRING").map(Into::into).or(file.ubuntu_keyring),
            docker_hub: variable("REPRO_DOCKER_HUB")
                .or(file.docker_hub.map(|it| it.0))
                .unwrap_or(defaults::DOCKER_HUB.into()),
            indexes: Indexes::discover()?,
        })
    }

    /// Makes this process pace its requests to Debian's snapshot service, and reach the archives as apt does.
    pub fn adopt(self) -> Self {
        repro_net::pace::expect_limit(&self.debian_snapshots);
        let mut archives = vec![&self.debian_snapshots, &self.ubuntu, &self.ubuntu_snapshots];
        if let Mirror::At { main, security } = &self.debian {
            archives.extend([main, security]);
        }
        repro_net::apt_proxy::serve(archives.into_iter().cloned());
        self
    }
}
