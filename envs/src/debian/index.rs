//! One version of each package in some `Packages` files.

use std::collections::BTreeMap;
use std::io::BufRead;

use deb822_fast::{Deb822, Paragraph};
use debversion::Version;
use jiff::civil::Date;
use repro_model::Package as Pin;

use crate::{Error, Result};

#[derive(Debug, Clone)]
pub struct Package {
    pub pin: Pin,
    pub version: Version,
    pub essential: bool,
    /// `Pre-Depends` and `Depends`, as written.
    pub depends: String,
    pub provides: String,
}

#[derive(Default)]
pub struct Index(BTreeMap<String, Package>);

impl Index {
    /// Adds the packages of one list, where they are newer than those known.
    pub fn read(&mut self, list: impl BufRead, source: &str, listed: Option<Date>) -> Result<()> {
        for stanza in Deb822::iter_paragraphs_from_reader(list) {
            let stanza = stanza.map_err(|error| Error::InvalidIndex(error.to_string()))?;
            let package = package(&stanza, source, listed).ok_or_else(|| {
                Error::InvalidIndex(format!(
                    "the entry of `{}` is incomplete",
                    stanza.get("Package").unwrap_or("?")
                ))
            })?;
            if self.0.get(&package.pin.name).is_none_or(|known| known.version < package.version) {
                self.0.insert(package.pin.name.clone(), package);
            }
        }
        Ok(())
    }

    /// Puts `package` in the place of any other version, and returns that one.
    pub fn replace(&mut self, package: Package) -> Option<Package> {
        self.0.insert(package.pin.name.clone(), package)
    }

    pub fn get(&self, name: &str) -> Option<&Package> {
        self.0.get(name)
    }

    /// Iterates over the packages in the order of their names.
    pub fn packages(&self) -> impl Iterator<Item = &Package> {
        self.0.values()
    }
}

fn package(stanza: &Paragraph, source: &str, listed: Option<Date>) -> Option<Package> {
    let depends: Vec<&str> =
        ["Pre-Depends", "Depends"].into_iter().filter_map(|field| stanza.get(field)).collect();
    let pin = Pin::of_stanza(|field| stanza.get(field), source, listed)?;
    Some(Package {
        version: pin.version.parse().ok()?,
        pin,
        essential: stanza.get("Essential") == Some("yes"),
        depends: depends.join(", "),
        provides: stanza.get("Provides").unwrap_or_default().into(),
    })
}
