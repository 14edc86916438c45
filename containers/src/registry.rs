//! One repository of a registry, reached from the host.

use std::collections::HashMap;
use std::io::{self, Read};
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use docker_credential::{CredentialRetrievalError, DockerCredential};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use oci_client::client::{BlobResponse, ClientConfig, ClientProtocol};
use oci_client::errors::OciDistributionError;
use oci_client::manifest::{
    IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use repro_core::{Interrupt, USER_AGENT};
use repro_envs::NetworkError;
use repro_envs::image::{ImageName, Layout, MAX_DOCUMENT_BYTES, Repository, Written};
use repro_model::{Digest, root_cause};
use tokio::runtime::{Builder, Runtime};

const MANIFESTS: [&str; 4] = [
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
];

/// The name of Docker Hub in Docker's credential file.
pub const HUB_ACCOUNT: &str = "https://index.docker.io/v1/";

static RUNTIME: LazyLock<io::Result<Runtime>> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build());

type NetworkResult<T> = Result<T, NetworkError>;

/// A user and a password.
pub type Login = (String, String);

/// A client for one repository. It connects at the first request, so an image that the store has needs no network.
pub struct Registry<'a> {
    pub name: &'a ImageName,
    pub docker_hub: &'a str,
    /// The addresses that `--add-host` gives, by host name.
    pub hosts: &'a HashMap<String, String>,
    pub login: Option<&'a Login>,
    /// Whether the user's own Docker login may be used if `login` is `None`.
    pub may_use_host_login: bool,
    pub interrupt: &'a Interrupt,
    pub connection: OnceLock<Result<Connection, String>>,
}

pub struct Connection {
    client: Client,
    address: String,
    auth: RegistryAuth,
}

/// Blocks until `work` is done, and checks regularly whether the run was interrupted.
fn wait<T>(interrupt: &Interrupt, work: impl Future<Output = T>) -> NetworkResult<T> {
    let runtime = RUNTIME.as_ref().map_err(|cause| NetworkError::Refused(cause.to_string()))?;
    runtime.block_on(async {
        let mut work = std::pin::pin!(work);
        while !interrupt.is_cancelled() {
            if let Ok(done) = tokio::time::timeout(Duration::from_millis(50), &mut work).await {
                return Ok(done);
            }
        }
        Err(NetworkError::Refused("interrupted".into()))
    })
}

fn network_error(fault: OciDistributionError) -> NetworkError {
    let by_status = |status| match status {
        401 | 403 => NetworkError::Refused(
            "the registry refuses access: the login is missing or wrong, or the name is".into(),
        ),
        other => NetworkError::Status(other),
    };
    match fault {
        OciDistributionError::RequestError(cause) => cause
            .status()
            .map_or(NetworkError::Connection(root_cause(&cause)), |status| by_status(status.as_u16())),
        OciDistributionError::ServerError { code, .. } => by_status(code),
        OciDistributionError::UnauthorizedError { .. } | OciDistributionError::AuthenticationFailure(_) => {
            by_status(401)
        }
        OciDistributionError::RegistryError { envelope, .. } => {
            let said: Vec<String> = envelope.errors.into_iter().map(|error| error.message).collect();
            NetworkError::Refused(format!("the registry says: {:.300}", said.join(", ")))
        }
        other => NetworkError::Refused(format!("{:.300}", other.to_string())),
    }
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
    fn auth(&self) -> Result<RegistryAuth, String> {
        if let Some((user, password)) = self.login {
            return Ok(RegistryAuth::Basic(user.clone(), password.clone()));
        }
        if !self.may_use_host_login {
            return Ok(RegistryAuth::Anonymous);
        }
        // Docker's settings may name a credential helper, which runs as a child process.
        let _span = tracing::debug_span!("read_docker_login").entered();
        match docker_credential::get_credential(self.name.registry().unwrap_or(HUB_ACCOUNT)) {
            Ok(DockerCredential::UsernamePassword(user, password)) => Ok(RegistryAuth::Basic(user, password)),
            Ok(DockerCredential::IdentityToken(token)) => Ok(RegistryAuth::Basic("<token>".into(), token)),
            Err(CredentialRetrievalError::CredentialDecodingError) => {
                Err("its entry in Docker's config.json is malformed".into())
            }
            _ => Ok(RegistryAuth::Anonymous),
        }
    }

    fn open(&self, operation: RegistryOperation) -> Result<Connection, String> {
        let named = self.name.registry().unwrap_or(self.docker_hub);
        let _span = tracing::debug_span!("connect_to_registry", host = named).entered();
        let granted = self.hosts.get(named).or_else(|| self.hosts.get(named.rsplit_once(':')?.0));
        let addresses =
            || named.to_socket_addrs().or_else(|_| (named, 443).to_socket_addrs()).into_iter().flatten();
        let is_plain =
            granted.is_some() || is_local(&addresses().map(|found| found.ip()).collect::<Vec<_>>())?;
        let client = Client::try_from(ClientConfig {
            protocol: if is_plain { ClientProtocol::Http } else { ClientProtocol::Https },
            use_monolithic_push: true,
            connect_timeout: Some(Duration::from_secs(10)),
            // A push gets no read timeout, because that would limit the duration of the whole upload.
            read_timeout: (operation == RegistryOperation::Pull).then_some(Duration::from_secs(60)),
            user_agent: USER_AGENT,
            ..ClientConfig::default()
        });
        let address = granted.map_or(named, String::as_str).into();
        let connection =
            Connection { client: client.map_err(|cause| cause.to_string())?, address, auth: self.auth()? };
        let reference = self.reference(&connection, self.name.version());
        self.request(connection.client.auth(&reference, &connection.auth, operation))
            .map_err(|cause| cause.to_string())?;
        Ok(connection)
    }

    fn connect(&self, operation: RegistryOperation) -> NetworkResult<&Connection> {
        let connection = self.connection.get_or_init(|| self.open(operation));
        connection.as_ref().map_err(|cause| NetworkError::Refused(cause.clone()))
    }

    fn reference(&self, connection: &Connection, version: &str) -> Reference {
        let make = if version.contains(':') { Reference::with_digest } else { Reference::with_tag };
        make(connection.address.clone(), self.name.repository().into(), version.into())
    }

    fn request<T>(&self, future: impl Future<Output = Result<T, OciDistributionError>>) -> NetworkResult<T> {
        wait(self.interrupt, future)?.map_err(network_error)
    }

    /// Sends the blobs that the registry lacks, and then the manifest.
    pub fn push(&self, layout: &Layout, image: &Written) -> NetworkResult<()> {
        let connection @ Connection { client, .. } = self.connect(RegistryOperation::Push)?;
        let reference = self.reference(connection, self.name.version());
        let unreadable = |cause: io::Error| NetworkError::Refused(cause.to_string());
        for (digest, size) in image.layers.iter().chain([&image.config]) {
            let _span = tracing::debug_span!("push_blob", %digest, bytes = size).entered();
            if !self.request(client.blob_exists(&reference, &digest.to_string()))? {
                let mut file = fs_err::File::open(layout.blob(*digest)).map_err(unreadable)?;
                let chunks = std::iter::from_fn(move || {
                    let mut chunk = Vec::new();
                    let read = file.by_ref().take(1 << 20).read_to_end(&mut chunk);
                    read.map(|count| (count > 0).then(|| chunk.into()))
                        .map_err(OciDistributionError::from)
                        .transpose()
                });
                let chunks = futures_util::stream::iter(chunks);
                self.request(client.push_blob_stream(&reference, chunks, &digest.to_string(), Some(*size)))?;
            }
        }
        let manifest = fs_err::read(layout.blob(image.manifest.0)).map_err(unreadable)?;
        let kind = reqwest::header::HeaderValue::from_static(OCI_IMAGE_MEDIA_TYPE);
        let _span = tracing::debug_span!("push_manifest").entered();
        self.request(client.push_manifest_raw(&reference, manifest, kind))?;
        Ok(())
    }
}

impl Repository for Registry<'_> {
    fn manifest(&self, version: &str) -> NetworkResult<Vec<u8>> {
        let connection @ Connection { client, auth, .. } = self.connect(RegistryOperation::Pull)?;
        let _span = tracing::debug_span!("pull_manifest").entered();
        let (bytes, _) =
            self.request(client.pull_manifest_raw(&self.reference(connection, version), auth, &MANIFESTS))?;
        if bytes.len() as u64 > MAX_DOCUMENT_BYTES {
            return Err(NetworkError::TooLarge(MAX_DOCUMENT_BYTES));
        }
        Ok(bytes.into())
    }

    fn blob(&self, digest: Digest) -> NetworkResult<Box<dyn Read + Send>> {
        let connection = self.connect(RegistryOperation::Pull)?;
        let _span = tracing::debug_span!("pull_blob", %digest).entered();
        let reference = self.reference(connection, self.name.version());
        let digest = digest.to_string();
        // Asking for a range from offset 0 keeps the client from hashing the blob, which the caller does anyway.
        let (BlobResponse::Full(body) | BlobResponse::Partial(body)) =
            self.request(connection.client.pull_blob_stream_partial(&reference, digest.as_str(), 0, None))?;
        Ok(Box::new(BlobReader {
            chunks: body.stream,
            chunk: Default::default(),
            interrupt: self.interrupt.clone(),
        }))
    }
}

/// Adapts a blob's stream of chunks to blocking reads.
struct BlobReader<Chunk> {
    chunks: BoxStream<'static, io::Result<Chunk>>,
    chunk: io::Cursor<Chunk>,
    interrupt: Interrupt,
}

impl<Chunk: AsRef<[u8]>> Read for BlobReader<Chunk> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.position() == self.chunk.get_ref().as_ref().len() as u64 {
            let Some(chunk) = wait(&self.interrupt, self.chunks.next()).map_err(io::Error::other)? else {
                return Ok(0);
            };
            self.chunk = io::Cursor::new(chunk.map_err(|cause| io::Error::other(root_cause(&cause)))?);
        }
        self.chunk.read(buffer)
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
