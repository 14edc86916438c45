//! The names of images.

use std::fmt;

use oci_spec::distribution::Reference;

use crate::{Error, Result};

/// The registry that the parser gives to a name without one.
const HUB: &str = "docker.io";

/// An image in a registry. All spellings of one name are shown alike, and as short as Docker shows them.
#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct ImageName(Reference);

impl ImageName {
    pub fn parse(text: &str) -> Result<Self> {
        let invalid = |cause| Error::Invalid(format!("`{text}` is not the name of an image: {cause}"));
        text.parse().map(Self).map_err(invalid)
    }

    /// Returns the registry's host, or `None` for Docker Hub.
    pub fn registry(&self) -> Option<&str> {
        Some(self.0.registry()).filter(|registry| *registry != HUB)
    }

    pub fn repository(&self) -> &str {
        self.0.repository()
    }

    /// Returns the digest if the name has one, else the tag.
    pub fn version(&self) -> &str {
        self.0.digest().or(self.0.tag()).unwrap_or("latest")
    }
}

impl fmt::Display for ImageName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.registry() {
            Some(registry) => write!(out, "{registry}/{}", self.repository())?,
            None => out.write_str(self.repository().strip_prefix("library/").unwrap_or(self.repository()))?,
        }
        write!(out, "{}{}", if self.0.digest().is_some() { '@' } else { ':' }, self.version())
    }
}

/// Removes the tag or digest from an image's displayed name.
pub fn unversioned(name: &str) -> &str {
    let tagged = || name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
    name.split_once('@').or_else(tagged).map_or(name, |(repository, _)| repository)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_name_are_shown_alike() {
        for (text, shown, repository) in [
            ("ubuntu", "ubuntu:latest", "ubuntu"),
            ("docker.io/library/ubuntu:22.04", "ubuntu:22.04", "ubuntu"),
            ("index.docker.io/nvidia/cuda:12", "nvidia/cuda:12", "nvidia/cuda"),
            ("localhost:5000/app", "localhost:5000/app:latest", "localhost:5000/app"),
        ] {
            assert_eq!(ImageName::parse(text).unwrap().to_string(), shown);
            assert_eq!(unversioned(shown), repository);
        }
        assert!(["", "Team/App", "a b", "app:"].iter().all(|text| ImageName::parse(text).is_err()));
    }
}
