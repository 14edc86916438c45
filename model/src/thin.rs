//! What a thin bundle says of the content that it leaves out.

use jiff::civil::Date;
use serde::{Deserialize, Serialize};

use crate::{Digest, LayerId, Package};

/// The files that a thin bundle lacks. Its layers, images and actions are described by the run's own inputs.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Omissions {
    pub files: Vec<RemoteFile>,
    /// The index that the run's pip uses unless it is given another.
    pub python_index: Option<String>,
}

/// A file that can be fetched again, and checked.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RemoteFile {
    /// What messages call the file, such as `numpy 2.1.0`.
    pub name: String,
    pub digest: Digest,
    pub size: u64,
    pub location: FileLocation,
}

/// Where to ask for a file. An `url` beside a package's name is tried after the reader's own indexes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum FileLocation {
    Address {
        url: String,
    },
    /// A path in an archive of Debian or Ubuntu, and a day on which the archive had it.
    Apt {
        archive: String,
        path: String,
        listed: Option<Date>,
    },
    Pypi {
        project: String,
        file: String,
        url: Option<String>,
    },
    Npm {
        package: String,
        file: String,
        url: Option<String>,
    },
}

/// What a recipe needs, beside the packages, to build a recorded layer again. `below` lists the layers that it was
/// built on, from the bottom up.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum RecipeParameters {
    Base {
        release: String,
    },
    Apt {
        below: Vec<LayerId>,
        provided: Option<String>,
        /// The scripts that run before and after apt, for a layer of new files only.
        scripts: Option<[String; 2]>,
    },
    Conda {
        prefix: String,
        finish: Option<String>,
        leaves_prefix: bool,
        is_hosted_python: bool,
    },
    Pip {
        /// The last of these has the Python.
        below: Vec<LayerId>,
        prefix: String,
        /// The packages of the layer with uv. There are none if the Python's own pip installs.
        uv: Vec<Package>,
    },
}

/// How a run that came in a thin bundle differs from the run that was bundled.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Thinned {
    /// The run had a snapshot of its failure, which a replay has yet to make again.
    pub lacks_failure: bool,
    /// The roles of the layers that were built again from their packages, and got another digest.
    pub differing_layers: Vec<String>,
}

impl Thinned {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl Package {
    /// Describes the package as a file to fetch.
    pub fn at(&self, location: FileLocation) -> RemoteFile {
        let name = format!("{} {}", self.name, self.version);
        RemoteFile { name, digest: self.sha256, size: self.size, location }
    }

    /// Returns where a package of Debian or Ubuntu is.
    pub fn in_archive(&self) -> FileLocation {
        FileLocation::Apt { archive: self.source.clone(), path: self.file.clone(), listed: self.listed }
    }
}
