//! Channels, and their indexes.

use std::collections::BTreeSet;
use std::io::{self, BufRead};
use std::path::Path;
use std::time::Duration;

use rattler_conda_types::{Channel, PackageName};
use rattler_repodata_gateway::sparse::{PackageFormatSelection, SparseRepoData};
use tracing::debug;
use url::Url;

use super::SUBDIR;
use crate::address::{join, redacted, web_address};
use crate::error::failed_to;
use crate::indexes::public_root;
use crate::{Error, Indexes, NetworkError, Result, Session, download};

/// For this long an index is used without asking the channel.
const MAX_AGE: Duration = Duration::from_secs(3600);
const MAX_INDEX_BYTES: u64 = 4 << 30;

/// Returns a channel's address on this machine, with the login.
pub fn address(channel: &str, indexes: &Indexes) -> Result<Url> {
    // Anaconda publishes `defaults` under this name too.
    let name = if channel == "defaults" { "main" } else { channel };
    let public = match channel.contains("://") {
        true => web_address(channel)?,
        false => join(&public_root(), &format!("{}/", name.trim_matches('/')))?,
    };
    Ok(indexes.conda_address(public))
}

/// Returns a channel's address on a machine that has no mirrors.
pub fn public_address(channel: &str) -> Result<Url> {
    address(channel, &Indexes::default())
}

/// Loads each channel's index for this platform and for `noarch`, in order and with the channel's name. With
/// `is_dated`, a channel without timestamps is an error.
pub fn indexes(
    session: &Session,
    channels: &[String],
    is_dated: bool,
) -> Result<Vec<(String, SparseRepoData)>> {
    let wanted = channels.iter().flat_map(|channel| [(channel, SUBDIR), (channel, "noarch")]).collect();
    download::in_parallel(wanted, |(channel, subdir)| {
        Ok((channel.clone(), index(session, channel, subdir, is_dated)?))
    })
}

fn index(session: &Session, channel: &str, subdir: &str, is_dated: bool) -> Result<SparseRepoData> {
    let root = address(channel, &session.sources.indexes)?;
    let url = join(&root, &format!("{subdir}/repodata.json"))?;
    let path = session.lease.kept_directory("repodata", url.as_str())?.join("repodata.json");
    let _alone = session.exclusively(&format!("repodata {url}"), "a conda index")?;
    // A fresh index is one that was fetched since this process read the lock.
    let fresh = if session.pins.needs_fresh_indexes() { session.pins.opened.elapsed() } else { MAX_AGE };
    let age = path.metadata().and_then(|file| file.modified()).ok().and_then(|time| time.elapsed().ok());
    if !age.is_some_and(|age| session.pins.policy.offline || age < fresh) {
        debug!(host = url.host_str(), subdir, "refreshing a conda index");
        let fetch = |url: &Url, is_packed| {
            session.with_retries(url, MAX_INDEX_BYTES, |body| {
                let mut file =
                    io::BufWriter::new(tempfile::NamedTempFile::new_in(session.lease.directory("index")?)?);
                if is_packed {
                    zstd::stream::copy_decode(body, &mut file)?;
                } else {
                    io::copy(body, &mut file)?;
                }
                // The index is synced and then renamed into place, so that a crash never leaves half of one.
                let file = file.into_inner().map_err(io::Error::from)?;
                file.as_file().sync_all().map_err(failed_to("sync", file.path()))?;
                file.persist(&path).map_err(failed_to("replace", &path))?;
                Ok(())
            })
        };
        let fetched = match fetch(&join(&url, "repodata.json.zst")?, true) {
            Err(Error::Download { cause: NetworkError::Status(400..500), .. }) => fetch(&url, false),
            fetched => fetched,
        };
        match fetched {
            // A channel need have only `noarch`.
            Err(Error::Download { cause: NetworkError::Status(404), .. }) if subdir != "noarch" => {
                let empty = session.lease.directory("index")?.join("empty");
                fs_err::write(&empty, "{}")?;
                fs_err::rename(&empty, &path)?;
            }
            fetched => fetched?,
        }
        if age.is_none() {
            session.lease.count_growth(fs_err::metadata(&path)?.len())?;
        }
    }
    if is_dated && !has_times(&path)? {
        return Err(Error::Undated(format!(
            "the conda channel {channel} does not say when its packages were released"
        )));
    }
    SparseRepoData::from_file(Channel::from_url(root), subdir, &path, None)
        .map_err(|error| Error::InvalidIndex(format!("{}: {error}", redacted(&url))))
}

/// Whether an index has any timestamp, or has no packages. In such an index, an undated package is older than
/// conda's timestamps.
fn has_times(index: &Path) -> Result<bool> {
    let mut has_packages = false;
    // An index may be one long line, so it is read from key to key.
    for piece in io::BufReader::new(fs_err::File::open(index)?).split(b'"') {
        match &piece?[..] {
            b"timestamp" => return Ok(true),
            b"build" => has_packages = true,
            _ => {}
        }
    }
    Ok(!has_packages)
}

/// Lists the `MAJOR.MINOR` versions that the channels have of a package.
pub fn versions(session: &Session, channels: &[String], name: &str) -> Result<BTreeSet<(u64, u64)>> {
    let mut versions = BTreeSet::new();
    for (_, index) in indexes(session, channels, false)? {
        let records =
            index.load_records(&PackageName::new_unchecked(name), PackageFormatSelection::default())?;
        versions.extend(records.iter().filter_map(|record| record.package_record.version.as_major_minor()));
    }
    Ok(versions)
}
