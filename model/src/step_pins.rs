//! What a cell's steps install and download.

use std::collections::BTreeSet;

use jiff::civil::Date;
use serde::{Deserialize, Serialize};

use crate::{Digest, Manager, Package, PinRequest};

/// The pins that all steps of a cell share. A resolver that sees only these files repeats each step's choice.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StepPins {
    pub apt: BTreeSet<Package>,
    pub conda: BTreeSet<Package>,
    pub pypi: BTreeSet<Package>,
    pub downloads: BTreeSet<Download>,
    /// The requests that led to these pins. A lock of format 1 has none.
    pub requests: BTreeSet<PinRequest>,
    /// The last day on which all of these pins were the newest versions. Only the lock records it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resolved: Option<Date>,
}

/// A file that no index describes.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Download {
    /// The address as the step gave it, before any redirect.
    pub url: String,
    pub size: u64,
    #[serde(with = "crate::digest::bare_hex")]
    pub sha256: Digest,
    /// The `Content-Type` header, by which clients decide how to read the file.
    #[serde(default, rename = "type", skip_serializing_if = "Option::is_none")]
    pub content_type: Option<String>,
    /// The `Content-Disposition` header, by which clients name the file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disposition: Option<String>,
}

impl StepPins {
    pub fn is_empty(&self) -> bool {
        self.names().next().is_none()
    }

    pub fn by_manager(&self) -> [(Manager, &BTreeSet<Package>); 3] {
        [(Manager::Apt, &self.apt), (Manager::Conda, &self.conda), (Manager::Pypi, &self.pypi)]
    }

    pub fn by_manager_mut(&mut self) -> [(Manager, &mut BTreeSet<Package>); 3] {
        [(Manager::Apt, &mut self.apt), (Manager::Conda, &mut self.conda), (Manager::Pypi, &mut self.pypi)]
    }

    pub fn packages(&self) -> impl Iterator<Item = &Package> {
        self.by_manager().into_iter().flat_map(|(_, packages)| packages)
    }

    /// The names of all that is pinned or asked for. A download's name is its address.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        let files = self.downloads.iter().map(|file| &file.url);
        let requests = self.requests.iter().map(|request| &request.name);
        self.packages().map(|package| &package.name).chain(files).chain(requests)
    }

    pub fn without(mut self, is_dropped: impl Fn(Manager, &str) -> bool) -> Self {
        for (manager, packages) in self.by_manager_mut() {
            packages.retain(|package| !is_dropped(manager, &package.name));
        }
        self.downloads.retain(|file| !is_dropped(Manager::Download, &file.url));
        self.requests.retain(|request| !is_dropped(request.manager, &request.name));
        self
    }

    /// Keeps only the pins and requests that `known` lacks.
    pub fn beyond(mut self, known: &Self) -> Self {
        for (own, known) in
            [(&mut self.apt, &known.apt), (&mut self.conda, &known.conda), (&mut self.pypi, &known.pypi)]
        {
            own.retain(|package| !known.iter().any(|other| other.is_same_pin(package)));
        }
        self.downloads.retain(|file| !known.downloads.iter().any(|other| other.url == file.url));
        self.requests.retain(|request| !known.requests.iter().any(|other| other.repeats(request)));
        self
    }

    /// Whether `known` would have led to the same files: it pins none of these names to another file.
    pub fn agrees_with(&self, known: &Self) -> bool {
        let new = self.clone().beyond(known);
        let mut managers = new.by_manager().into_iter().zip(known.by_manager());
        let is_rival =
            |one: &Package, other: &Package| (&one.name, &one.system) == (&other.name, &other.system);
        let has_moved = |file: &Download| {
            known.downloads.iter().any(|pin| pin.url == file.url && pin.sha256 != file.sha256)
        };
        let is_answered_otherwise =
            |request: &PinRequest| known.requests.iter().any(|other| other.asks_as(request));
        !self.downloads.iter().any(has_moved)
            && !new.requests.iter().any(is_answered_otherwise)
            && !managers.any(|((_, new), (_, known))| {
                new.iter().any(|one| known.iter().any(|other| is_rival(one, other)))
            })
    }

    /// Returns apt's pins for the images with this system, or for the job's own sandbox if `system` is `None`.
    pub fn apt_in(&self, system: Option<&str>) -> Vec<Package> {
        self.apt.iter().filter(|pin| pin.system.as_deref() == system).cloned().collect()
    }

    /// Adds pins. One that is already here is left unchanged, so that its line in the lock stays the same.
    pub fn add(&mut self, more: Self) {
        let Self { apt, conda, pypi, downloads, requests, resolved: _ } = more.beyond(self);
        self.apt.extend(apt);
        self.conda.extend(conda);
        self.pypi.extend(pypi);
        self.downloads.extend(downloads);
        self.requests.extend(requests);
    }
}

/// The value of [`Package::build`] for a PyPI source distribution.
pub const SOURCE: &str = "source";

/// A package's name as PEP 503 spells it.
pub fn normalised(name: &str) -> String {
    name.split(['-', '_', '.']).filter(|part| !part.is_empty()).collect::<Vec<_>>().join("-").to_lowercase()
}
