//! A pinned package file.

use jiff::civil::Date;
use serde::{Deserialize, Serialize};

use crate::Digest;
use crate::digest::bare_hex;

/// One file of an archive, a channel or an index. No field names a mirror.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Package {
    pub name: String,
    pub version: String,
    /// An architecture, a conda build string, or a wheel's tags.
    pub build: String,
    /// Where the file comes from: a name such as `debian`, `conda-forge` or `pypi`, or an address that the project
    /// gave.
    pub source: String,
    /// The file's path within the source.
    pub file: String,
    pub size: u64,
    #[serde(with = "bare_hex")]
    pub sha256: Digest,
    /// The date of the package list that had the file. It selects a snapshot of Debian's archive.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub listed: Option<Date>,
    /// A short checksum of the package's files in the layer. It shows which package is at fault if a rebuild
    /// differs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub installed: Option<String>,
    /// The system of the image that apt installed the package in. It is `None` for the job's own sandbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub system: Option<String>,
}

/// A version that an index lists.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Release {
    pub version: String,
    /// The day of its first file, if the index says.
    pub day: Option<Date>,
}

impl Package {
    pub fn new(
        name: &str,
        version: &str,
        build: &str,
        source: &str,
        file: &str,
        size: u64,
        sha256: Digest,
    ) -> Self {
        let [name, version, build, source, file] = [name, version, build, source, file].map(String::from);
        Self { name, version, build, source, file, size, sha256, listed: None, installed: None, system: None }
    }

    /// Reads a package from the fields of its stanza in a Debian index.
    pub fn of_stanza<'t>(
        field: impl Fn(&str) -> Option<&'t str>,
        source: &str,
        listed: Option<Date>,
    ) -> Option<Self> {
        let [name, version, build, file, size, digest] =
            ["Package", "Version", "Architecture", "Filename", "Size", "SHA256"].map(field);
        let size = size?.parse().ok()?;
        let digest = Digest::from_hex(digest?).ok()?;
        Some(Self { listed, ..Self::new(name?, version?, build?, source, file?, size, digest) })
    }

    pub fn is_same_pin(&self, other: &Self) -> bool {
        (self.sha256, &self.system) == (other.sha256, &other.system)
    }

    pub fn file_name(&self) -> &str {
        self.file.rsplit('/').next().unwrap_or_default()
    }
}
