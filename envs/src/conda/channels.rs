//! Channels, and their indexes.

use std::collections::BTreeSet;
use std::io::{self, BufRead, Write};
use std::path::Path;
use std::time::Duration;

use rattler_conda_types::{Channel, ChannelConfig, PackageName};
use rattler_repodata_gateway::sparse::{PackageFormatSelection, SparseRepoData};
use url::Url;

use super::SUBDIR;
use crate::download::{self, join, shown, web_address};
use crate::{Error, Indexes, NetworkError, Result, Session};

/// For this long an index is used without asking the channel.
const MAX_AGE: Duration = Duration::from_secs(3600);
const MAX_INDEX_BYTES: u64 = 4 << 30;

/// What channel names are joined to, unless the machine has a mirror.
pub fn public_root() -> Url {
    let mut root = ChannelConfig::default_with_root_dir("/".into()).channel_alias;
    root.set_path("/");
    root
}

/// Where this machine finds a channel, with the login.
pub fn address(channel: &str, indexes: &Indexes) -> Result<Url> {
    // Anaconda publishes `defaults` under this name too.
    let name = if channel == "defaults" { "main" } else { channel };
    let public = match channel.contains("://") {
        true => web_address(channel)?,
        false => join(&public_root(), &format!("{}/", name.trim_matches('/')))?,
    };
    Ok(indexes.conda_address(public))
}

/// For each channel, in order: its name, and the indexes of this platform and of `noarch`.
/// Where a day must be kept, a channel without times is an error.
pub fn indexes(
    session: &Session,
    channels: &[String],
    is_dated: bool,
) -> Result<Vec<(String, SparseRepoData)>> {
    let wanted = channels.iter().flat_map(|channel| [(channel, SUBDIR), (channel, "noarch")]).collect();
    download::each(wanted, |(channel, subdir)| {
        Ok((channel.clone(), index(session, channel, subdir, is_dated)?))
    })
}

fn index(session: &Session, channel: &str, subdir: &str, is_dated: bool) -> Result<SparseRepoData> {
    let root = address(channel, &session.sources.indexes)?;
    let url = join(&root, &format!("{subdir}/repodata.json"))?;
    let path = session.lease.kept_directory("repodata", url.as_str())?.join("repodata.json");
    let _alone = session.exclusively(&format!("repodata {url}"), "a conda index")?;
    let fresh = if session.pins.needs_fresh_indexes() { session.pins.opened.elapsed() } else { MAX_AGE };
    let age = path.metadata().and_then(|file| file.modified()).ok().and_then(|time| time.elapsed().ok());
    if !age.is_some_and(|age| session.pins.policy.offline || age < fresh) {
        let fetch = |url: &Url, is_packed| {
            session.with_retries(url, MAX_INDEX_BYTES, |body| {
                let mut file =
                    io::BufWriter::new(tempfile::NamedTempFile::new_in(session.lease.directory("index")?)?);
                if is_packed {
                    zstd::stream::copy_decode(body, &mut file)
                } else {
                    io::copy(body, &mut file).map(drop)
                }?;
                file.flush().and_then(|()| file.get_ref().as_file().sync_all())?;
                Ok(file
                    .into_inner()
                    .map_err(io::Error::from)?
                    .persist(&path)
                    .map(drop)
                    .map_err(io::Error::from)?)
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
                fs_err::write(&empty, "{}").and_then(|()| fs_err::rename(&empty, &path))?;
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
        .map_err(|error| Error::InvalidIndex(format!("{}: {error}", shown(&url))))
}

/// Whether an index dates its packages, or has none. Those that it leaves undated are older than conda's timestamps.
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

/// The `MAJOR.MINOR` versions that the channels have of a package.
pub fn versions(session: &Session, channels: &[String], name: &str) -> Result<BTreeSet<(u64, u64)>> {
    let mut versions = BTreeSet::new();
    for (_, index) in indexes(session, channels, false)? {
        let records =
            index.load_records(&PackageName::new_unchecked(name), PackageFormatSelection::default())?;
        versions.extend(records.iter().filter_map(|record| record.package_record.version.as_major_minor()));
    }
    Ok(versions)
}
