//! The newest version of each package in some `Packages` files.

use std::collections::BTreeMap;
use std::io::BufRead;

use deb822_fast::{Deb822, Paragraph};
use debversion::Version;
use repro_model::Digest;
use url::Url;

use crate::download::Download;
use crate::{Error, Result};

#[derive(Debug, Clone)]
pub struct Package {
    pub name: String,
    pub version: Version,
    pub essential: bool,
    /// `Pre-Depends` and `Depends`, as written.
    pub depends: String,
    pub provides: String,
    pub file: Download,
}

#[derive(Default)]
pub struct Index(BTreeMap<String, Package>);

impl Index {
    /// Adds the packages of one list. Their file names start from `root`.
    pub fn read(&mut self, list: impl BufRead, root: &Url) -> Result<()> {
        for stanza in Deb822::iter_paragraphs_from_reader(list) {
            let stanza = stanza.map_err(|error| Error::InvalidIndex(error.to_string()))?;
            let package = package(&stanza, root).ok_or_else(|| {
                Error::InvalidIndex(format!(
                    "the entry of `{}` is incomplete",
                    stanza.get("Package").unwrap_or("?")
                ))
            })?;
            if self.0.get(&package.name).is_none_or(|known| known.version < package.version) {
                self.0.insert(package.name.clone(), package);
            }
        }
        Ok(())
    }

    pub fn get(&self, name: &str) -> Option<&Package> {
        self.0.get(name)
    }

    /// In the order of their names.
    pub fn packages(&self) -> impl Iterator<Item = &Package> {
        self.0.values()
    }
}

fn package(stanza: &Paragraph, root: &Url) -> Option<Package> {
    let depends: Vec<&str> =
        ["Pre-Depends", "Depends"].into_iter().filter_map(|field| stanza.get(field)).collect();
    Some(Package {
        name: stanza.get("Package")?.into(),
        version: stanza.get("Version")?.parse().ok()?,
        essential: stanza.get("Essential") == Some("yes"),
        depends: depends.join(", "),
        provides: stanza.get("Provides").unwrap_or_default().into(),
        file: Download {
            url: root.join(stanza.get("Filename")?).ok()?,
            digest: Digest::from_hex(stanza.get("SHA256")?).ok()?,
            size: stanza.get("Size")?.parse().ok()?,
        },
    })
}
