//! One repository of a registry, reached from the host.

mod connection;
mod push;

use std::io::Read;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::OnceLock;

use docker_credential::{CredentialRetrievalError, DockerCredential};
use repro_core::Host;
use repro_core::net::Patience;
use repro_envs::image::{ImageName, Layout, Repository, Written};
use repro_envs::{NetworkError, Watched};
use repro_model::Digest;

pub use self::connection::Login;
use self::connection::{Connection, NetworkResult};

const MANIFESTS: [&str; 4] = [
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    push::OCI_MANIFEST,
    "application/vnd.docker.distribution.manifest.v2+json",
];

/// The name of Docker Hub in Docker's credential file.
pub const HUB_ACCOUNT: &str = "https://index.docker.io/v1/";

/// A client for one repository. It connects at the first request, so an image that the store has needs no network.
pub struct Registry<'a> {
    pub name: &'a ImageName,
    pub host: &'a Host<'a>,
    pub login: Option<&'a Login>,
    /// Whether the user's own Docker login may be used if `login` is `None`.
    pub may_use_host_login: bool,
    pub connection: OnceLock<Result<Connection, String>>,
}

/// Whether a registry at these addresses is on this machine. Like Docker, repro speaks plain HTTP to such a registry.
fn is_local(addresses: &[IpAddr]) -> Result<bool, String> {
    let is_loopback = |address: &IpAddr| address.to_canonical().is_loopback();
    match addresses.iter().find(|address| !is_loopback(address) && repro_recorder::is_private(**address)) {
        Some(address) => Err(format!("{address} is link-local, and no registry")),
        None => Ok(!addresses.is_empty() && addresses.iter().all(is_loopback)),
    }
}

impl Registry<'_> {
    fn find_login(&self) -> Result<Option<Login>, String> {
        if self.login.is_some() || !self.may_use_host_login {
            return Ok(self.login.cloned());
        }
        // Docker's settings may name a credential helper, which runs as a child process.
        let _span = tracing::debug_span!("read_docker_login").entered();
        match docker_credential::get_credential(self.name.registry().unwrap_or(HUB_ACCOUNT)) {
            Ok(DockerCredential::UsernamePassword(user, password)) => Ok(Some((user, password))),
            Ok(DockerCredential::IdentityToken(token)) => Ok(Some(("<token>".into(), token))),
            Err(CredentialRetrievalError::CredentialDecodingError) => {
                Err("its entry in Docker's config.json is malformed".into())
            }
            _ => Ok(None),
        }
    }

    fn server_name(&self) -> &str {
        self.name.registry().unwrap_or(&self.host.sources.docker_hub)
    }

    fn open(&self) -> Result<Connection, String> {
        let named = self.server_name();
        let hosts = &self.host.network.hosts;
        let _span = tracing::debug_span!("connect_to_registry", host = named).entered();
        let granted = hosts.get(named).or_else(|| hosts.get(named.rsplit_once(':')?.0));
        let addresses =
            || named.to_socket_addrs().or_else(|_| (named, 443).to_socket_addrs()).into_iter().flatten();
        let is_plain =
            granted.is_some() || is_local(&addresses().map(|found| found.ip()).collect::<Vec<_>>())?;
        let scheme = if is_plain { "http" } else { "https" };
        let root = format!("{scheme}://{}/v2/", granted.map_or(named, String::as_str));
        let root = root.parse().map_err(|cause| format!("`{named}` names no registry: {cause}"))?;
        Connection::new(root, self.name.repository(), self.find_login()?, self.host.interrupt)
    }

    fn connect(&self) -> NetworkResult<&Connection> {
        let connection = self.connection.get_or_init(|| self.open());
        connection.as_ref().map_err(|cause| NetworkError::Refused(cause.clone()))
    }

    /// Calls `work` again while the registry has a fault that may pass.
    pub fn retry<T>(&self, work: impl Fn() -> NetworkResult<T>) -> NetworkResult<T> {
        Patience::usual().retry(self.server_name(), &Watched(self.host), NetworkError::setback, work)
    }

    /// Sends the blobs that the registry lacks, and then the manifest.
    pub fn push(&self, layout: &Layout, image: &Written) -> NetworkResult<()> {
        let connection = self.connect()?;
        for (digest, size) in image.layers.iter().chain([&image.config]) {
            self.retry(|| push::blob(connection, layout, *digest, *size))?;
        }
        self.retry(|| push::manifest(connection, layout, image.manifest.0, self.name.version()))
    }
}

impl Repository for Registry<'_> {
    fn manifest(&self, version: &str) -> NetworkResult<Vec<u8>> {
        let _span = tracing::debug_span!("pull_manifest").entered();
        self.connect()?.get(&format!("manifests/{version}"), &MANIFESTS.join(", "))?.document()
    }

    fn blob(&self, digest: Digest) -> NetworkResult<Box<dyn Read + Send>> {
        let _span = tracing::debug_span!("pull_blob", %digest).entered();
        Ok(Box::new(self.connect()?.get(&format!("blobs/{digest}"), "*/*")?))
    }

    fn server(&self) -> Option<&str> {
        Some(self.server_name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_machine_gets_plain_http_and_link_local_addresses_nothing() {
        let judge = |all: &str| {
            is_local(&all.split_whitespace().map(|it| it.parse().unwrap()).collect::<Vec<_>>()).ok()
        };
        assert_eq!(
            ["127.0.0.1 ::1", "192.0.2.1", "127.0.0.1 192.0.2.1", ""].map(judge),
            [true, false, false, false].map(Some)
        );
        assert_eq!(["169.254.0.1", "192.0.2.1 fe80::1", "0.0.0.0"].map(judge), [None; 3]);
    }
}
