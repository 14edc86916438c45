//! One line of apt's sources, and its package lists, each verified back to a signature.

use std::collections::HashMap;

use deb822_fast::Paragraph;
use jiff::civil::{Date, date};
use jiff::{Timestamp, ToSpan};
use repro_cache::Content;
use repro_model::Digest;
use url::Url;

use super::deb;
use super::signature::Keys;
use crate::address::{join, redacted, web_address};
use crate::base::ARCHITECTURE;
use crate::download::Download;
use crate::{Base, Error, Mirror, NetworkError, Result, Session, Sources, mirror};

const MAX_RELEASE_BYTES: u64 = 16 << 20;
/// Ubuntu's snapshots begin on this day. Its older lists are those of releases, which never change.
pub const FIRST_UBUNTU_SNAPSHOT: Date = date(2023, 3, 2);

/// A repository of a third party.
#[derive(Debug, Clone, PartialEq)]
pub struct AptSource {
    /// Its line for apt's sources: `deb ADDRESS SUITE [COMPONENT...]`.
    pub line: String,
    /// The public key that signs it.
    pub key: Vec<u8>,
}

pub struct Suite {
    /// What the lock calls the archive.
    pub source: String,
    pub root: Url,
    /// The suite's name. A flat repository has a name that ends with a slash, and no components.
    pub name: String,
    pub components: Vec<String>,
    keys: Keys,
    /// Whether the suite belongs to the base's distribution, and not to a third party.
    is_own: bool,
    /// Whether the release has ended, so that its last lists are right though they have expired.
    has_ended: bool,
}

/// A suite whose lists the lease holds.
pub struct Fetched {
    pub suite: Suite,
    pub in_release: Vec<u8>,
    pub date: Option<Date>,
    /// The fields of `InRelease` that identify the suite, such as `Origin` and `Codename`.
    pub description: String,
    /// The uncompressed `Packages` files, in the order of the components.
    pub lists: Vec<Download>,
    /// The other architectures that the suite has.
    pub foreign_architectures: Vec<String>,
    /// The lines of `InRelease` that give the digests of those architectures' lists.
    pub foreign_lists: String,
}

/// Returns the address of the archive that the lock calls `source`.
pub fn root_of(sources: &Sources, source: &str) -> Result<Url> {
    match source {
        "debian" | "debian-security" => sources.debian.address(source, &sources.debian_snapshots),
        "ubuntu" => Ok(sources.ubuntu.clone()),
        address => web_address(address),
    }
}

/// Does the same for `base`. A Debian that has ended is the snapshot of its last day.
pub fn root_for(sources: &Sources, source: &str, base: Base) -> Result<Url> {
    match base.ended_on().filter(|_| source != "ubuntu") {
        Some(day) => mirror::snapshot(&sources.debian_snapshots, source, day),
        None => root_of(sources, source),
    }
}

/// Does the same for a cell on `base`. Under `--as-of`, Ubuntu's archive is a snapshot: that day's, or the first that
/// has the release.
pub fn dated_root_of(session: &Session, source: &str, base: Base) -> Result<Url> {
    let Some(day) = session.pins.as_of().filter(|_| source == "ubuntu") else {
        return root_for(session.sources, source, base);
    };
    let first = match base {
        Base::Ubuntu2604 => date(2026, 4, 24),
        Base::Ubuntu2404 => date(2024, 4, 26),
        _ => FIRST_UBUNTU_SNAPSHOT,
    };
    mirror::snapshot(&session.sources.ubuntu_snapshots, source, day.saturating_add(1.day()).max(first))
}

/// Fails within seconds unless the base's archive answers.
pub fn probe(session: &Session, base: Base) -> Result<()> {
    let url = Suite::of_base(session, base)?[0].url("InRelease")?;
    match session.network.probe(&url) {
        // A busy archive is worth the wait, since a stand-in would stay in the lock.
        Ok(()) | Err(NetworkError::Busy { .. }) => Ok(()),
        Err(cause) => Err(Error::Download { url: redacted(&url), cause }),
    }
}

/// Whether the base has ended, and its snapshot is out of reach. A network that lets only a mirror be reached may well have
/// kept the release there.
fn lacks_snapshot(session: &Session, base: Base) -> Result<bool> {
    if base.ended_on().is_none() || session.sources.debian == Mirror::Snapshots || session.pins.policy.offline
    {
        return Ok(false);
    }
    let url = join(
        &root_for(session.sources, "debian", base)?,
        &format!("dists/{}/InRelease", base.release().codename),
    )?;
    let Err(NetworkError::Unreachable(cause)) = session.network.probe(&url) else { return Ok(false) };
    session.note(format!(
        "{base} has ended, but comes from the mirror, because the snapshot service is out of reach: {cause}"
    ));
    Ok(true)
}

impl Suite {
    /// Lists the base's suites: the release, its updates and its security fixes.
    pub fn of_base(session: &Session, base: Base) -> Result<Vec<Self>> {
        let sources = if base.is_ubuntu() { ["ubuntu"; 3] } else { ["debian", "debian", "debian-security"] };
        let components =
            if base.is_ubuntu() { "main universe restricted multiverse" } else { "main contrib non-free" };
        let keys = match &session.sources.ubuntu_keyring {
            _ if !base.is_ubuntu() => Keys::debian(),
            Some(path) => read_keys(&fs_err::read(path)?, &path.to_string_lossy())?,
            None => Keys::ubuntu(),
        };
        let takes_mirror = lacks_snapshot(session, base)?;
        let root = |source| {
            if takes_mirror { root_of(session.sources, source) } else { dated_root_of(session, source, base) }
        };
        let suite = |(source, suffix): (&'static str, &str)| {
            Ok(Self {
                source: source.into(),
                root: root(source)?,
                name: format!("{}{suffix}", base.release().codename),
                components: components.split(' ').map(String::from).collect(),
                keys: keys.clone(),
                is_own: true,
                has_ended: base.ended_on().is_some(),
            })
        };
        sources.into_iter().zip(["", "-updates", "-security"]).map(suite).collect()
    }

    pub fn third_party(given: &AptSource) -> Result<Self> {
        let invalid = || {
            Error::Invalid(format!(
                "`{}` is not `deb ADDRESS SUITE COMPONENT...` or `deb ADDRESS FOLDER/`",
                given.line
            ))
        };
        let rest = given.line.trim().strip_prefix("deb ").ok_or_else(invalid)?.trim();
        let rest =
            rest.strip_prefix('[').and_then(|options| options.split_once(']')).map_or(rest, |(_, rest)| rest);
        let words: Vec<String> = rest.split_whitespace().map(String::from).collect();
        let [address, name, components @ ..] = &words[..] else { return Err(invalid()) };
        if name.ends_with('/') != components.is_empty() {
            return Err(invalid());
        }
        let root = web_address(address)?;
        let keys = read_keys(&given.key, &format!("the key of {address}"))?;
        Ok(Self {
            source: root.to_string(),
            root,
            name: name.clone(),
            components: components.into(),
            keys,
            is_own: false,
            has_ended: false,
        })
    }

    /// Formats the line for `sources.list`. With `trusted`, apt relies on repro's check of the signature, since
    /// it may not know the key.
    pub fn line(&self, trusted: bool) -> String {
        let options = match (trusted, self.has_ended) {
            (true, true) => "[trusted=yes check-valid-until=no] ",
            (true, false) => "[trusted=yes] ",
            (false, true) => "[check-valid-until=no] ",
            (false, false) => "",
        };
        format!("deb {options}{} {} {}\n", self.root, self.name, self.components.join(" "))
    }

    pub fn url(&self, path: &str) -> Result<Url> {
        let folder = if self.components.is_empty() {
            self.name.trim_start_matches('/').into()
        } else {
            format!("dists/{}/", self.name)
        };
        join(&self.root, &format!("{folder}{path}"))
    }

    /// Spells the address of one of this suite's files as apt does, which keeps the `./` of a flat repository.
    pub fn apt_address(&self, url: &Url) -> String {
        let dotted = self.name.starts_with("./");
        url.as_str().replacen(
            self.root.as_str(),
            &format!("{}{}", self.root, if dotted { "./" } else { "" }),
            1,
        )
    }

    pub fn fetch(self, session: &Session) -> Result<Fetched> {
        let url = self.url("InRelease")?;
        let in_release = session.fetch(&url, MAX_RELEASE_BYTES)?;
        let untrusted = |cause: String| Error::Untrusted { url: redacted(&url), cause };
        let text = self.keys.verified_text(&in_release).map_err(untrusted)?;
        let release: Paragraph = text.parse().map_err(|error| untrusted(format!("{error}")))?;
        let field = |name| release.get(name).unwrap_or_default();
        // One key signs several releases, so a valid signature does not prove that this is the right one.
        if self.is_own && ![field("Codename"), field("Suite")].contains(&self.name.as_str()) {
            return Err(untrusted(format!("it describes `{}`, not `{}`", field("Codename"), self.name)));
        }
        let time = |name| jiff::fmt::rfc2822::parse(&field(name).replace("UTC", "+0000")).ok();
        if !self.has_ended && time("Valid-Until").is_some_and(|expiry| expiry.timestamp() < Timestamp::now())
        {
            session.warn(format!(
                "the mirror is out of date: {} expired on {}",
                redacted(&url),
                field("Valid-Until")
            ));
        }

        let files: HashMap<&str, (Digest, u64)> = field("SHA256").lines().filter_map(listed_file).collect();
        let mut paths: Vec<_> =
            self.components.iter().map(|name| format!("{name}/binary-{ARCHITECTURE}/Packages")).collect();
        if paths.is_empty() {
            paths.push("Packages".into());
        }
        let lists = paths.iter().map(|path| self.list(session, path, &files)).collect::<Result<_>>()?;
        let date = time("Date").filter(|_| self.is_own).map(|time| time.date());
        let line = |name| Some(format!("{name}: {}\n", release.get(name)?.replace(" UTC", " +0000")));
        let description = ["Origin", "Label", "Suite", "Version", "Codename", "Date"]
            .into_iter()
            .filter_map(line)
            .collect();
        let is_foreign = |name: &&str| ![ARCHITECTURE, "all"].contains(name);
        let foreign_architectures: Vec<String> =
            field("Architectures").split_whitespace().filter(is_foreign).map(String::from).collect();
        let mut foreign_lists = String::new();
        for architecture in &foreign_architectures {
            for (component, suffix) in self.components.iter().flat_map(|name| [(name, ""), (name, ".xz")]) {
                let path = format!("{component}/binary-{architecture}/Packages{suffix}");
                foreign_lists.extend(
                    files
                        .get(path.as_str())
                        .map(|(digest, size)| format!(" {} {size} {path}\n", digest.hex())),
                );
            }
        }
        Ok(Fetched {
            suite: self,
            in_release,
            date,
            description,
            lists,
            foreign_architectures,
            foreign_lists,
        })
    }

    fn list(&self, session: &Session, path: &str, files: &HashMap<&str, (Digest, u64)>) -> Result<Download> {
        let plain = files.get(path).copied();
        let (digest, size) = match plain {
            Some((digest, size)) if session.lease.hold(Content::Object(digest))? => (digest, size),
            _ => {
                let mut names = [".xz", ".gz", ""].into_iter().map(|suffix| format!("{path}{suffix}"));
                let found = names.find_map(|name| files.get(name.as_str()).map(|file| (name, *file)));
                let (name, (digest, size)) =
                    found.ok_or_else(|| Error::InvalidIndex(format!("no `{path}` is listed")))?;
                let packed = Download { url: self.url(&name)?, digest, size };
                // Fetching by hash gives the list that was signed, even while the mirror updates.
                let url = join(&packed.url, &format!("by-hash/SHA256/{}", digest.hex()))?;
                match session.download(&Download { url, ..packed.clone() }) {
                    Err(Error::Download { cause: NetworkError::Status(400..500), .. }) => {
                        session.download(&packed)?
                    }
                    result => result?,
                }
                let batch = session.lease.batch()?;
                let unpacked =
                    batch.add(deb::decoded(&name, session.lease.store().open_object(digest)?)?.1)?;
                batch.commit(Content::Object(unpacked.0))?;
                unpacked
            }
        };
        Ok(Download { url: self.url(path)?, digest, size })
    }
}

fn read_keys(file: &[u8], name: &str) -> Result<Keys> {
    Keys::read(file).ok_or_else(|| Error::Invalid(format!("{name} holds no OpenPGP public key")))
}

fn listed_file(line: &str) -> Option<(&str, (Digest, u64))> {
    let [digest, size, path] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    Some((path, (Digest::from_hex(digest).ok()?, size.parse().ok()?)))
}
