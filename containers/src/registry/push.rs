//! Sends an image to a registry.

use std::io::{self, Read};

use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError, OciErrorCode};
use oci_client::manifest::OCI_IMAGE_MEDIA_TYPE;
use oci_client::{Client, Reference, RegistryOperation};
use repro_core::net::Setback;
use repro_core::{Interrupt, USER_AGENT, http};
use repro_envs::NetworkError;
use repro_envs::image::{ImageName, Layout};
use repro_model::Digest;
use url::Position;

use super::connection::{CONNECT_TIMEOUT, Connection, NO_ACCESS, NetworkResult, wait};

/// One attempt to send a part of an image. Each logs in anew, since a token lasts only minutes.
pub struct Upload<'a> {
    client: Client,
    reference: Reference,
    interrupt: &'a Interrupt,
}

impl<'a> Upload<'a> {
    pub fn start(connection: &Connection, name: &ImageName, interrupt: &'a Interrupt) -> NetworkResult<Self> {
        // There is no read timeout, because that would limit the duration of the whole upload.
        let client = Client::try_from(ClientConfig {
            protocol: if connection.root.scheme() == "http" {
                ClientProtocol::Http
            } else {
                ClientProtocol::Https
            },
            use_monolithic_push: true,
            connect_timeout: Some(CONNECT_TIMEOUT),
            user_agent: USER_AGENT,
            ..ClientConfig::default()
        });
        let make = if name.version().contains(':') { Reference::with_digest } else { Reference::with_tag };
        let address = &connection.root[Position::BeforeHost..Position::AfterPort];
        let reference = make(address.into(), name.repository().into(), name.version().into());
        let upload = Self { client: client.map_err(network_error)?, reference, interrupt };
        let granted = connection.log_in_to_push()?;
        upload.request(upload.client.auth(&upload.reference, &granted, RegistryOperation::Push))?;
        Ok(upload)
    }

    fn request<T>(&self, future: impl Future<Output = Result<T, OciDistributionError>>) -> NetworkResult<T> {
        wait(self.interrupt, future)?.map_err(network_error)
    }

    /// Sends a blob, unless the registry has it.
    pub fn blob(&self, layout: &Layout, digest: Digest, size: u64) -> NetworkResult<()> {
        let _span = tracing::debug_span!("push_blob", %digest, bytes = size).entered();
        if self.request(self.client.blob_exists(&self.reference, &digest.to_string()))? {
            return Ok(());
        }
        let mut file = fs_err::File::open(layout.blob(digest)).map_err(unreadable)?;
        let chunks = std::iter::from_fn(move || {
            let mut chunk = Vec::new();
            let read = file.by_ref().take(1 << 20).read_to_end(&mut chunk);
            read.map(|count| (count > 0).then(|| chunk.into()))
                .map_err(OciDistributionError::from)
                .transpose()
        });
        let chunks = futures_util::stream::iter(chunks);
        self.request(self.client.push_blob_stream(&self.reference, chunks, &digest.to_string(), Some(size)))
            .map(drop)
    }

    pub fn manifest(&self, layout: &Layout, digest: Digest) -> NetworkResult<()> {
        let manifest = fs_err::read(layout.blob(digest)).map_err(unreadable)?;
        let kind = reqwest::header::HeaderValue::from_static(OCI_IMAGE_MEDIA_TYPE);
        let _span = tracing::debug_span!("push_manifest").entered();
        self.request(self.client.push_manifest_raw(&self.reference, manifest, kind)).map(drop)
    }
}

fn unreadable(cause: io::Error) -> NetworkError {
    NetworkError::Refused(cause.to_string())
}

fn network_error(fault: OciDistributionError) -> NetworkError {
    let by_status = |status| match Setback::of_status(status) {
        None if matches!(status, 401 | 403) => NetworkError::Refused(NO_ACCESS.into()),
        None => NetworkError::Status(status),
        busy => NetworkError::new(busy, String::new()),
    };
    match fault {
        OciDistributionError::RequestError(cause) => {
            cause.status().map_or_else(|| http::network_error(&cause), |status| by_status(status.as_u16()))
        }
        OciDistributionError::ServerError { code, .. } => by_status(code),
        OciDistributionError::UnauthorizedError { .. } => by_status(401),
        OciDistributionError::RegistryError { envelope, .. } => {
            let is_limited = envelope.errors.iter().any(|error| error.code == OciErrorCode::Toomanyrequests);
            let said: Vec<String> = envelope.errors.into_iter().map(|error| error.message).collect();
            let said = format!("the registry says: {:.300}", said.join(", "));
            NetworkError::new(Setback::of_status(429).filter(|_| is_limited), said)
        }
        other => NetworkError::Refused(format!("{:.300}", other.to_string())),
    }
}
