//! What `repro.toml` may name as a base, or as the stand-in for an image.

use std::fmt;
use std::path::PathBuf;

use globset::Glob;
use repro_envs::Base;
use repro_envs::image::ImageName;

#[derive(Debug, Clone, PartialEq)]
pub enum ImageSource {
    Base(Base),
    Registry(ImageName),
    /// An OCI layout or an archive, at a path from the project's root. Only the project's own configuration can name
    /// one.
    Local {
        shown: String,
        path: PathBuf,
        tag: Option<String>,
    },
}

/// Reads an image's name as a workflow or a command line has it.
pub fn parse_name(text: &str) -> repro_core::Result<ImageName> {
    Ok(ImageName::parse(text.trim().trim_start_matches("docker://"))?)
}

impl ImageSource {
    pub fn parse(text: &str) -> Result<Self, String> {
        let local = |place: &str| {
            let (path, tag) =
                place.split_once(':').map_or((place, None), |(path, tag)| (path, Some(tag.into())));
            Self::Local { shown: text.into(), path: path.into(), tag }
        };
        match text.split_once(':') {
            Some(("oci", place)) if place.starts_with(['.', '/']) => Ok(local(place)),
            Some(("oci-archive" | "docker-archive", place)) => Ok(local(place)),
            Some(("oci", name)) => {
                ImageName::parse(name).map(Self::Registry).map_err(|fault| fault.to_string())
            }
            _ => Base::named(text).map(Self::Base).ok_or(format!("expected a base, found `{text}`")),
        }
    }

    pub fn hint() -> String {
        let bases = Base::names().collect::<Vec<_>>().join(", ");
        format!("the bases are {bases}, and an image is oci:NAME, oci:./LAYOUT or docker-archive:FILE")
    }

    /// Looks up an image in the `[images]` table: by its exact name, or else by the longest pattern that matches.
    pub fn stand_in<'t>(table: &'t [(String, Self)], name: &ImageName) -> Option<&'t Self> {
        let shown = name.to_string();
        let whole =
            format!("{}/{}:{}", name.registry().unwrap_or("docker.io"), name.repository(), name.version());
        let fits = |key: &str| {
            let glob = Glob::new(key).ok().filter(|_| key.contains('*')).map(|glob| glob.compile_matcher());
            glob.is_some_and(|glob| glob.is_match(&shown) || glob.is_match(&whole))
        };
        let exact =
            table.iter().find(|(key, _)| ImageName::parse(key).is_ok_and(|key| key.to_string() == shown));
        let by_pattern = || table.iter().filter(|(key, _)| fits(key)).max_by_key(|(key, _)| key.len());
        exact.or_else(by_pattern).map(|(_, source)| source)
    }
}

impl fmt::Display for ImageSource {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Base(base) => base.fmt(out),
            Self::Registry(name) => write!(out, "oci:{name}"),
            Self::Local { shown, .. } => out.write_str(shown),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_goes_before_a_pattern_and_a_long_pattern_before_a_short_one() {
        let table = [("*", "oci:any"), ("team/ci:*", "debian:12"), ("docker.io/team/ci:v1", "oci:./here:v1")];
        let table = table.map(|(key, value)| (key.into(), ImageSource::parse(value).unwrap()));
        let found =
            |name| ImageSource::stand_in(&table, &ImageName::parse(name).unwrap()).unwrap().to_string();
        assert_eq!(
            ["team/ci:v1", "team/ci", "other"].map(found),
            ["oci:./here:v1", "debian:12", "oci:any:latest"]
        );
    }
}
