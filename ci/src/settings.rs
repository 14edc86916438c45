//! The settings that a driver was generated with. Its heading records them, so that it can be generated again.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::Path;

use repro_core::net::Patience;
use repro_core::{Error, Result};
use repro_envs::{Network, NetworkError};
use repro_model::Digest;
use repro_plan::DRIVER_FIRST_LINE;
use repro_workflow::{Arch, read_document, write_document};
use serde::{Deserialize, Serialize};

const FORMAT: u64 = 1;
const MARGIN: &str = "#   ";
const MAX_BINARY_BYTES: u64 = 2 << 30;

pub const CHECKOUT: &str = "actions/checkout";
pub const UPLOAD: &str = "actions/upload-artifact";
pub const DOWNLOAD: &str = "actions/download-artifact";
/// GitHub's actions that a driver uses, each with its ref unless the user pins another.
pub const GITHUB_ACTIONS: [(&str, &str); 3] = [(CHECKOUT, "v7"), (UPLOAD, "v7"), (DOWNLOAD, "v8")];

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Settings {
    pub original: String,
    /// The repository that has repro's actions, as `OWNER/REPO@REF`.
    pub actions: String,
    pub binary: Binary,
    /// The server to use unless the variable `REPRO_REMOTE` names one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remote: Option<String>,
    /// The jobs that keep their own steps, whatever they seem to do.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub native: Vec<String>,
    /// The jobs that run under `repro`, whatever they seem to do.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sandboxed: Vec<String>,
    /// A driver from before this setting has none, and so stays as it is.
    #[serde(default, rename = "id-token", skip_serializing_if = "IdToken::is_none")]
    pub id_token: IdToken,
    /// The refs that the user has pinned, for some of [`GITHUB_ACTIONS`].
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub uses: BTreeMap<String, String>,
}

/// Which jobs may sign in to the server with an ID token.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IdToken {
    #[default]
    None,
    /// Those whose steps all run under `repro`.
    Sandboxed,
    /// Also those that keep their steps in some cells. Those steps can then get ID tokens too.
    Mixed,
}

impl IdToken {
    fn is_none(&self) -> bool {
        *self == Self::None
    }
}

/// The `repro` binary that a driver installs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Binary {
    pub url: String,
    pub sha256: String,
    /// The binary's processor, as `runner.arch` spells it.
    pub arch: String,
}

pub fn is_driver(source: &str) -> bool {
    source.starts_with(DRIVER_FIRST_LINE)
}

impl Settings {
    pub(super) fn heading(&self) -> String {
        let document = serde_json::json!(self).as_object().map(write_document).unwrap_or_default();
        let document = format!("format: {FORMAT}\n{document}");
        let lines: String = document.lines().map(|line| format!("{MARGIN}{line}\n")).collect();
        format!("{DRIVER_FIRST_LINE} Do not edit it: edit the original, and run that command again.\n{lines}")
    }

    /// Reads the settings from the driver at `path`. Returns `None` if its heading is damaged.
    pub(super) fn read(path: &str, source: &str) -> Result<Option<Self>> {
        let lines = source.lines().skip(1).map_while(|line| line.strip_prefix(MARGIN));
        let heading = read_document(&lines.collect::<Vec<_>>().join("\n")).unwrap_or_default();
        repro_core::check_format(path, &heading, FORMAT)?;
        Ok(serde_json::from_value(heading).ok())
    }

    /// Returns the `uses:` value for one of [`GITHUB_ACTIONS`].
    pub(super) fn github_action(&self, name: &str) -> String {
        let usual = GITHUB_ACTIONS.iter().find(|(known, _)| *known == name).map(|(_, git_ref)| *git_ref);
        format!("{name}@{}", self.uses.get(name).map(String::as_str).or(usual).unwrap_or_default())
    }

    /// Returns the `uses:` value for one of repro's own actions.
    pub(super) fn action(&self, name: &str) -> String {
        let (repository, git_ref) = self.actions.split_once('@').unwrap_or_default();
        format!("{repository}/actions/{name}@{git_ref}")
    }
}

impl Binary {
    /// Downloads the binary at `url` and pins it. A failed download is an [`Error::Machine`].
    pub fn download(url: &str) -> Result<Self> {
        let failed = |cause: String| Error::Machine(format!("cannot download {url}: {cause}"));
        let address = url::Url::parse(url).map_err(|cause| failed(cause.to_string()))?;
        let _span = tracing::info_span!("download_binary", host = address.host_str()).entered();
        let attempt = || {
            let mut content = Vec::new();
            let read = repro_core::HTTP.get(&address)?.take(MAX_BINARY_BYTES).read_to_end(&mut content);
            read.map(|_| content).map_err(|cause| NetworkError::Connection(cause.to_string()))
        };
        let server = address.host_str().unwrap_or_default();
        let content = Patience::usual().retry(server, &|| false, NetworkError::setback, attempt);
        Self::of(url, content.map_err(|cause| failed(cause.to_string()))?.as_slice())
    }

    /// Pins a file that is to be served at `url`.
    pub fn of_file(url: &str, path: &Path) -> Result<Self> {
        Self::of(url, fs_err::File::open(path)?)
    }

    /// Pins a binary by its checksum alone, and assumes that it is for this machine's processor.
    pub fn with_checksum(url: &str, sha256: &str) -> Self {
        Self { url: url.into(), sha256: sha256.to_lowercase(), arch: Arch::HOST.name().into() }
    }

    fn of(url: &str, mut content: impl Read) -> Result<Self> {
        let broken = |cause: io::Error| Error::Machine(format!("cannot download {url}: {cause}"));
        // The first 20 bytes of an ELF header end with `e_machine`.
        let mut start = Vec::new();
        content.by_ref().take(20).read_to_end(&mut start).map_err(broken)?;
        let arch = match start[..] {
            [0x7f, b'E', b'L', b'F', .., 62, 0] => Arch::X64,
            [0x7f, b'E', b'L', b'F', .., 183, 0] => Arch::Arm64,
            _ => {
                let message = format!("{url} is not a Linux program for x86-64 or ARM64");
                return Err(Error::with_hint(
                    message,
                    "serve the file `repro` itself, not an archive or a page",
                ));
            }
        };
        let (digest, size) =
            Digest::of_reader(start.chain(content).take(MAX_BINARY_BYTES)).map_err(broken)?;
        if size == MAX_BINARY_BYTES {
            return Err(Error::input(format!("{url} is larger than 2 GiB")));
        }
        Ok(Self { url: url.into(), sha256: digest.hex(), arch: arch.name().into() })
    }
}
