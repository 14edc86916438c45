//! What a driver was written with. Its heading keeps that, so that it can be written again.

use std::io::{self, Read};
use std::path::Path;

use repro_envs::Network;
use repro_model::Digest;
use repro_workflow::{Arch, read_document, write_document};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const FIRST_LINE: &str = "# Written by `repro ci init`.";
const FORMAT: u64 = 1;
const MARGIN: &str = "#   ";
const MAX_BINARY_BYTES: u64 = 2 << 30;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Settings {
    pub original: String,
    /// `OWNER/REPO@REF`
    pub actions: String,
    pub binary: Binary,
    /// The server, where the variable `REPRO_REMOTE` names none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remote: Option<String>,
    /// The jobs that keep their steps, and those that run under `repro`, whatever they seem to do.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub native: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sandboxed: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Binary {
    pub url: String,
    pub sha256: String,
    /// As `runner.arch` spells it.
    pub arch: String,
}

pub fn is_driver(source: &str) -> bool {
    source.starts_with(FIRST_LINE)
}

impl Settings {
    pub(super) fn heading(&self) -> String {
        let document = serde_json::json!(self).as_object().map(write_document).unwrap_or_default();
        let document = format!("format: {FORMAT}\n{document}");
        let lines: String = document.lines().map(|line| format!("{MARGIN}{line}\n")).collect();
        format!("{FIRST_LINE} Do not edit it: edit the original, and run that command again.\n{lines}")
    }

    /// `None` if the heading of the driver at `path` is damaged.
    pub(super) fn read(path: &str, source: &str) -> Result<Option<Self>> {
        let lines = source.lines().skip(1).map_while(|line| line.strip_prefix(MARGIN));
        let heading = read_document(&lines.collect::<Vec<_>>().join("\n")).unwrap_or_default();
        super::check_format(path, &heading, FORMAT)?;
        Ok(serde_json::from_value(heading).ok())
    }

    /// What `uses:` calls one of our actions.
    pub(super) fn action(&self, name: &str) -> String {
        let (repository, git_ref) = self.actions.split_once('@').unwrap_or_default();
        format!("{repository}/actions/{name}@{git_ref}")
    }
}

impl Binary {
    /// Pins what is served at `url`. It is [`Error::Machine`] if nothing is.
    pub fn download(url: &str) -> Result<Self> {
        let failed = |cause: String| Error::Machine(format!("cannot download {url}: {cause}"));
        let address = url::Url::parse(url).map_err(|cause| failed(cause.to_string()))?;
        Self::of(url, crate::network::HTTP.get(&address).map_err(|cause| failed(cause.to_string()))?)
    }

    /// Pins a file that is to be served at `url`.
    pub fn of_file(url: &str, path: &Path) -> Result<Self> {
        Self::of(url, fs_err::File::open(path)?)
    }

    /// One that cannot be looked at is taken to be for this machine's processor.
    pub fn with_checksum(url: &str, sha256: &str) -> Self {
        Self { url: url.into(), sha256: sha256.to_lowercase(), arch: Arch::HOST.name().into() }
    }

    fn of(url: &str, mut content: impl Read) -> Result<Self> {
        let broken = |cause: io::Error| Error::Machine(format!("cannot download {url}: {cause}"));
        // An ELF header, up to and with `e_machine`.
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
