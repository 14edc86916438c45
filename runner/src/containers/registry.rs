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
use oci_client::errors::OciDistributionError as Fault;
use oci_client::manifest::{
    IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use repro_envs::NetworkError;
use repro_envs::image::{ImageName, Layout, MAX_DOCUMENT_BYTES, Repository, Written};
use repro_model::Digest;
use tokio::runtime::{Builder, Runtime};

use crate::Interrupt;
use crate::network::{USER_AGENT, root_cause};

const MANIFESTS: [&str; 4] = [
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
];

/// What Docker's credential file calls Docker Hub.
const HUB_ACCOUNT: &str = "https://index.docker.io/v1/";

static RUNTIME: LazyLock<io::Result<Runtime>> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build());

type Answer<T> = Result<T, NetworkError>;

/// A user and a password.
pub type Login = (String, String);

/// Nothing is set up before the first request, so an image that the store has costs nothing here.
pub struct Registry<'a> {
    pub name: &'a ImageName,
    pub docker_hub: &'a str,
    /// `--add-host`.
    pub hosts: &'a HashMap<String, String>,
    pub login: Option<&'a Login>,
    /// Without a login, the user's own for Docker may serve.
    pub may_use_own_login: bool,
    pub interrupt: &'a Interrupt,
    pub connection: OnceLock<Result<Connection, String>>,
}

pub struct Connection {
    client: Client,
    address: String,
    auth: RegistryAuth,
}

fn wait<T>(interrupt: &Interrupt, work: impl Future<Output = T>) -> Answer<T> {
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

fn explain(fault: Fault) -> NetworkError {
    let by_status = |status| match status {
        401 | 403 => NetworkError::Refused(
            "the registry refuses access: the login is missing or wrong, or the name is".into(),
        ),
        other => NetworkError::Status(other),
    };
    match fault {
        Fault::RequestError(cause) => cause
            .status()
            .map_or(NetworkError::Connection(root_cause(&cause)), |status| by_status(status.as_u16())),
        Fault::ServerError { code, .. } => by_status(code),
        Fault::UnauthorizedError { .. } | Fault::AuthenticationFailure(_) => by_status(401),
        Fault::RegistryError { envelope, .. } => {
            let said: Vec<String> = envelope.errors.into_iter().map(|error| error.message).collect();
            NetworkError::Refused(format!("the registry says: {:.300}", said.join(", ")))
        }
        other => NetworkError::Refused(format!("{:.300}", other.to_string())),
    }
}

/// Whether a registry at these addresses is on this machine, and so speaks plain HTTP, as Docker has it.
fn is_local(addresses: &[IpAddr]) -> Result<bool, String> {
    let is_loopback = |address: &IpAddr| address.to_canonical().is_loopback();
    match addresses.iter().find(|address| !is_loopback(address) && repro_recorder::is_private(**address)) {
        Some(address) => Err(format!("{address} is link-local, and no registry")),
        None => Ok(!addresses.is_empty() && addresses.iter().all(is_loopback)),
    }
}

impl Registry<'_> {
    fn auth(&self) -> Result<RegistryAuth, String> {
        let own = || docker_credential::get_credential(self.name.registry().unwrap_or(HUB_ACCOUNT));
        match self
            .login
            .cloned()
            .map(|(user, password)| Ok(DockerCredential::UsernamePassword(user, password)))
            .or_else(|| self.may_use_own_login.then(own))
        {
            Some(Ok(DockerCredential::UsernamePassword(user, password))) => {
                Ok(RegistryAuth::Basic(user, password))
            }
            Some(Ok(DockerCredential::IdentityToken(token))) => {
                Ok(RegistryAuth::Basic("<token>".into(), token))
            }
            Some(Err(CredentialRetrievalError::CredentialDecodingError)) => {
                Err("its entry in Docker's config.json is malformed".into())
            }
            _ => Ok(RegistryAuth::Anonymous),
        }
    }

    fn open(&self, operation: RegistryOperation) -> Result<Connection, String> {
        let named = self.name.registry().unwrap_or(self.docker_hub);
        let granted = self.hosts.get(named).or_else(|| self.hosts.get(named.rsplit_once(':')?.0));
        let addresses =
            || named.to_socket_addrs().or_else(|_| (named, 443).to_socket_addrs()).into_iter().flatten();
        let is_plain =
            granted.is_some() || is_local(&addresses().map(|found| found.ip()).collect::<Vec<_>>())?;
        let client = Client::try_from(ClientConfig {
            protocol: if is_plain { ClientProtocol::Http } else { ClientProtocol::Https },
            use_monolithic_push: true,
            connect_timeout: Some(Duration::from_secs(10)),
            // It would count the whole of an upload.
            read_timeout: (operation == RegistryOperation::Pull).then_some(Duration::from_secs(60)),
            user_agent: USER_AGENT,
            ..ClientConfig::default()
        });
        let address = granted.map_or(named, String::as_str).into();
        let connection =
            Connection { client: client.map_err(|cause| cause.to_string())?, address, auth: self.auth()? };
        let reference = self.reference(&connection, self.name.version());
        let signed_in = self.ask(connection.client.auth(&reference, &connection.auth, operation));
        signed_in.map(|_| connection).map_err(|cause| cause.to_string())
    }

    fn connect(&self, operation: RegistryOperation) -> Answer<&Connection> {
        let connection = self.connection.get_or_init(|| self.open(operation));
        connection.as_ref().map_err(|cause| NetworkError::Refused(cause.clone()))
    }

    fn reference(&self, connection: &Connection, version: &str) -> Reference {
        let make = if version.contains(':') { Reference::with_digest } else { Reference::with_tag };
        make(connection.address.clone(), self.name.repository().into(), version.into())
    }

    fn ask<T>(&self, request: impl Future<Output = Result<T, Fault>>) -> Answer<T> {
        wait(self.interrupt, request)?.map_err(explain)
    }

    /// Sends the blobs that the registry lacks, and then the manifest.
    pub fn push(&self, layout: &Layout, image: &Written) -> Answer<()> {
        let connection @ Connection { client, .. } = self.connect(RegistryOperation::Push)?;
        let reference = self.reference(connection, self.name.version());
        let unreadable = |cause: io::Error| NetworkError::Refused(cause.to_string());
        for (digest, size) in image.layers.iter().chain([&image.config]) {
            if !self.ask(client.blob_exists(&reference, &digest.to_string()))? {
                let mut file = fs_err::File::open(layout.blob(*digest)).map_err(unreadable)?;
                let pieces = std::iter::from_fn(move || {
                    let mut piece = Vec::new();
                    let read = file.by_ref().take(1 << 20).read_to_end(&mut piece);
                    read.map(|count| (count > 0).then(|| piece.into())).map_err(Fault::from).transpose()
                });
                let pieces = futures_util::stream::iter(pieces);
                self.ask(client.push_blob_stream(&reference, pieces, &digest.to_string(), Some(*size)))?;
            }
        }
        let manifest = fs_err::read(layout.blob(image.manifest.0)).map_err(unreadable)?;
        let kind = reqwest::header::HeaderValue::from_static(OCI_IMAGE_MEDIA_TYPE);
        self.ask(client.push_manifest_raw(&reference, manifest, kind)).map(drop)
    }
}

impl Repository for Registry<'_> {
    fn manifest(&self, version: &str) -> Answer<Vec<u8>> {
        let connection @ Connection { client, auth, .. } = self.connect(RegistryOperation::Pull)?;
        let (bytes, _) =
            self.ask(client.pull_manifest_raw(&self.reference(connection, version), auth, &MANIFESTS))?;
        (bytes.len() as u64 <= MAX_DOCUMENT_BYTES)
            .then(|| bytes.into())
            .ok_or(NetworkError::TooLarge(MAX_DOCUMENT_BYTES))
    }

    fn blob(&self, digest: Digest) -> Answer<Box<dyn Read + Send>> {
        let connection = self.connect(RegistryOperation::Pull)?;
        let (reference, digest) = (self.reference(connection, self.name.version()), digest.to_string());
        // The client does not hash a range, and the caller hashes it anyway.
        let (BlobResponse::Full(body) | BlobResponse::Partial(body)) =
            self.ask(connection.client.pull_blob_stream_partial(&reference, digest.as_str(), 0, None))?;
        Ok(Box::new(Body {
            pieces: body.stream,
            piece: Default::default(),
            interrupt: self.interrupt.clone(),
        }))
    }
}

struct Body<Piece> {
    pieces: BoxStream<'static, io::Result<Piece>>,
    piece: io::Cursor<Piece>,
    interrupt: Interrupt,
}

impl<Piece: AsRef<[u8]>> Read for Body<Piece> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.position() == self.piece.get_ref().as_ref().len() as u64 {
            let Some(piece) = wait(&self.interrupt, self.pieces.next()).map_err(io::Error::other)? else {
                return Ok(0);
            };
            self.piece = io::Cursor::new(piece.map_err(|cause| io::Error::other(root_cause(&cause)))?);
        }
        self.piece.read(buffer)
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
