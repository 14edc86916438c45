//! The releases of a package, and their order.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read};
use std::str::FromStr;

use rattler_conda_types::{Channel, PackageName};
use rattler_repodata_gateway::sparse::{PackageFormatSelection, SparseRepoData};
use repro_cache::Store;
use repro_model::{Manager, RecordedLayer, Release};
use url::Url;

use crate::{Error, Result, Session, conda, decompressed};

const MAX_INDEX_BYTES: u64 = 4 << 30;

/// Lists the versions that lie strictly between two others, from `from` towards `to`. It leaves pre-releases out,
/// since an installer would not have chosen them.
pub fn between(manager: Manager, releases: &[Release], from: &str, to: &str) -> Vec<String> {
    match manager {
        Manager::Pypi => {
            ordered(releases, from, to, |version: &pep440_rs::Version| !version.any_prerelease())
        }
        _ => ordered(releases, from, to, |version: &rattler_conda_types::Version| !version.is_dev()),
    }
}

/// Whether `version` comes after `other`.
pub fn is_newer(manager: Manager, version: &str, other: &str) -> bool {
    fn holds<V: FromStr + Ord>(version: &str, other: &str) -> bool {
        version.parse::<V>().ok().zip(other.parse().ok()).is_some_and(|(version, other)| version > other)
    }
    match manager {
        Manager::Pypi => holds::<pep440_rs::Version>(version, other),
        _ => holds::<rattler_conda_types::Version>(version, other),
    }
}

fn ordered<V: FromStr + Ord>(
    releases: &[Release],
    from: &str,
    to: &str,
    counts: fn(&V) -> bool,
) -> Vec<String> {
    let (Ok(from), Ok(to)) = (from.parse::<V>(), to.parse::<V>()) else { return Vec::new() };
    let parsed =
        releases.iter().filter_map(|release| Some((release.version.parse().ok()?, &release.version)));
    let is_within = |version: &V| (&from).min(&to) < version && version < (&from).max(&to);
    let within: BTreeMap<V, &String> =
        parsed.filter(|(version, _)| counts(version) && is_within(version)).collect();
    let mut versions: Vec<String> = within.into_values().cloned().collect();
    if to < from {
        versions.reverse();
    }
    versions
}

fn releases_in(index: &SparseRepoData, name: &str) -> Result<Vec<Release>> {
    let records = index.load_records(&PackageName::new_unchecked(name), PackageFormatSelection::default())?;
    let release = |record: rattler_conda_types::RepoDataRecord| {
        let record = record.package_record;
        let time =
            record.timestamp.and_then(|time| jiff::Timestamp::from_millisecond(time.timestamp_millis()).ok());
        Release {
            version: record.version.to_string(),
            day: time.map(|time| time.to_zoned_datetime(jiff::tz::TimeZone::UTC).date()),
        }
    };
    Ok(records.into_iter().map(release).collect())
}

impl Session<'_> {
    /// Lists a release for each file that a channel has of the package.
    pub fn conda_releases(&self, channel: &str, name: &str) -> Result<Vec<Release>> {
        let indexes = conda::indexes(self, &[channel.into()], false)?;
        Ok(indexes.iter().map(|(_, index)| releases_in(index, name)).collect::<Result<Vec<_>>>()?.concat())
    }

    /// The same, for an index that came from `address` in another way. It may be compressed.
    pub fn conda_releases_in(&self, index: impl Read, address: &Url, name: &str) -> Result<Vec<Release>> {
        let path = self.lease.directory("index")?.join("repodata.json");
        let mut plain = decompressed(BufReader::new(index))?.take(MAX_INDEX_BYTES);
        io::copy(&mut plain, &mut fs_err::File::create(&path)?)?;
        let index = SparseRepoData::from_file(Channel::from_url(address.clone()), "noarch", &path, None)
            .map_err(|error| Error::InvalidIndex(error.to_string()))?;
        releases_in(&index, name)
    }
}

/// Reads the address of PyPI from the pip in these layers. A layer's pins have no addresses.
pub fn default_python_index(store: &Store, layers: &[RecordedLayer]) -> Result<Option<Url>> {
    for layer in layers.iter().rev() {
        let tree = store.read_tree(layer.id.0)?;
        let module =
            tree.entries().iter().find(|entry| entry.path.ends_with("pip/_internal/models/index.py"));
        if let Some((digest, _)) = module.and_then(|entry| entry.node.object()) {
            return Ok(index_in(&String::from_utf8_lossy(&store.read_object(digest)?)));
        }
    }
    Ok(None)
}

fn index_in(module: &str) -> Option<Url> {
    let root = module.split_once("\nPyPI = ")?.1.split(['"', '\'']).nth(1)?;
    format!("{}/simple/", root.trim_end_matches('/')).parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pips_default_index_is_read_in_its_old_and_its_new_form() {
        let old = "x\nPyPI = PackageIndex(\n    'https://index.test/', file_storage_domain='files.test'\n)\nTestPyPI = y('z')";
        let new = "x\nPyPI = PackageIndex(\"https://index.test/\", file_storage_domain=\"files.test\")";
        for text in [old, new] {
            assert_eq!(index_in(text).unwrap().as_str(), "https://index.test/simple/");
        }
        assert_eq!(index_in(""), None);
    }

    #[test]
    fn releases_between_two_are_in_the_order_of_the_walk() {
        let releases = ["1.10", "1.2", "2.0rc1", "1.2.0", "1.0", "2.0", "2.1", "1.9.post1", "odd one"]
            .map(|version| Release { version: version.into(), day: None });
        assert_eq!(between(Manager::Pypi, &releases, "1.0", "2.0"), ["1.2.0", "1.9.post1", "1.10"]);
        assert_eq!(between(Manager::Pypi, &releases, "2.1", "1.9.post1"), ["2.0", "1.10"]);
        assert!(between(Manager::Conda, &releases, "2.0", "2.0").is_empty());
        assert!(is_newer(Manager::Conda, "1.10", "1.9") && !is_newer(Manager::Pypi, "2.0rc1", "2.0"));
    }
}
