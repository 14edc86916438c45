//! From an image's index or manifest to its configuration and the list of its layers.

use std::io::Read;

use repro_model::{Digest, ImageConfig};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tracing::debug;

use crate::base::ARCHITECTURE;
use crate::{Error, NetworkError, Observer, Result, Watched};

pub const MAX_DOCUMENT_BYTES: u64 = 8 << 20;
const MAX_LAYERS: usize = 500;
const MAX_NESTING: usize = 4;

/// One repository of a registry, or one file of images.
pub trait Repository: Sync {
    /// Returns the manifest or index that has this tag or digest.
    fn manifest(&self, version: &str) -> Result<Vec<u8>, NetworkError>;

    fn blob(&self, digest: Digest) -> Result<Box<dyn Read + Send>, NetworkError>;

    /// Names the server that has the repository. A file has none, and its faults do not pass.
    fn server(&self) -> Option<&str> {
        None
    }
}

/// The fields that repro needs from a manifest or an index. The OCI's and Docker's formats agree on them.
#[derive(Deserialize)]
struct Manifest {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
pub struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    platform: Option<Platform>,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
}

#[derive(Deserialize)]
struct Configuration {
    #[serde(flatten)]
    platform: Platform,
    author: Option<String>,
    config: Option<ImageConfig>,
}

pub struct Contents {
    pub config: ImageConfig,
    pub author: Option<String>,
    pub layers: Vec<Descriptor>,
}

impl Platform {
    fn fits(&self) -> bool {
        ["linux", ""].contains(&self.os.as_str()) && [ARCHITECTURE, ""].contains(&self.architecture.as_str())
    }
}

/// An image in a repository. `shown` is its name.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub repository: &'a dyn Repository,
    pub shown: &'a str,
    pub observer: &'a dyn Observer,
}

impl Source<'_> {
    pub fn failed(&self, cause: NetworkError) -> Error {
        Error::Image { name: self.shown.into(), cause }
    }

    pub fn retry<T>(&self, work: impl Fn() -> Result<T>) -> Result<T> {
        match self.repository.server() {
            Some(server) => Watched(self.observer).retry(server, work),
            None => work(),
        }
    }

    pub fn check(&self, expected: Digest, found: Digest) -> Result<()> {
        if expected != found {
            return Err(Error::WrongDigest { url: format!("a part of {}", self.shown), expected, found });
        }
        Ok(())
    }

    fn unusable(&self, why: impl std::fmt::Display) -> Error {
        Error::Unavailable(format!("the image {} cannot be used: {why}", self.shown))
    }

    fn parse<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T> {
        serde_json::from_slice(bytes)
            .map_err(|cause| self.unusable(format!("its description is malformed: {cause}")))
    }

    pub fn manifest(&self, version: &str) -> Result<Vec<u8>> {
        debug!(version, "reading a manifest");
        let bytes = self.retry(|| self.repository.manifest(version).map_err(|cause| self.failed(cause)))?;
        if let Ok(expected) = version.parse() {
            self.check(expected, Digest::of(&bytes))?;
        }
        Ok(bytes)
    }

    /// Follows indexes to the image for this machine.
    pub fn contents(&self, top: &[u8]) -> Result<Contents> {
        let mut manifest: Manifest = self.parse(top)?;
        let wanted = format!("linux/{ARCHITECTURE}");
        for _ in 0..MAX_NESTING {
            let Some(choices) = manifest.manifests.take() else { break };
            let chosen = choices.iter().find(|choice| choice.platform.as_ref().is_none_or(Platform::fits));
            let offered =
                choices.iter().filter_map(|choice| choice.platform.as_ref()).filter(|it| it.os != "unknown");
            let offered: Vec<String> = offered.map(|it| format!("{}/{}", it.os, it.architecture)).collect();
            let chosen = chosen
                .ok_or_else(|| self.unusable(format!("it is for {}, not {wanted}", offered.join(", "))))?;
            manifest = self.parse(&self.manifest(&chosen.digest.to_string())?)?;
        }
        let digest = manifest.config.ok_or_else(|| self.unusable("its manifest is of no known kind"))?.digest;
        let bytes = self.retry(|| {
            let blob = self.repository.blob(digest).map_err(|cause| self.failed(cause))?;
            let mut bytes = Vec::new();
            blob.take(MAX_DOCUMENT_BYTES)
                .read_to_end(&mut bytes)
                .map_err(|cause| self.failed(NetworkError::Connection(cause.to_string())))?;
            Ok(bytes)
        })?;
        self.check(digest, Digest::of(&bytes))?;
        let Configuration { platform, author, config } = self.parse(&bytes)?;
        let layers = manifest.layers.unwrap_or_default();
        if !platform.fits() {
            return Err(
                self.unusable(format!("it is for {}/{}, not {wanted}", platform.os, platform.architecture))
            );
        }
        if layers.len() > MAX_LAYERS {
            return Err(self.unusable(format!("it has more than {MAX_LAYERS} layers")));
        }
        Ok(Contents { config: config.unwrap_or_default(), author, layers })
    }
}
