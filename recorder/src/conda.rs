//! conda's channels. An index shows only the pinned files of a name that has pins, and all files of any other.

use std::collections::{BTreeSet, HashSet};
use std::fmt;
use std::io::{self, BufReader, Read, Write};

use hyper::StatusCode;
use jiff::Timestamp;
use repro_model::{Digest, Manager, Package};
use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, Visitor};
use serde_json::value::RawValue;
use url::Url;

use crate::bodies::Blob;
use crate::call::{Answer, Outcome, Refusal, Request};
use crate::{Holds, Installed, Recorder};

const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];

/// Tracks what the current step has fetched from conda channels.
#[derive(Default)]
pub struct Seen {
    /// A client that reads no index follows a lock of its own, and gets no pins.
    has_index: bool,
    fetched: BTreeSet<Package>,
}

/// Returns the channel's name and the platform in an address.
fn folders(url: &Url) -> Option<(&str, &str)> {
    let mut parts = url.path_segments()?.rev().skip(1);
    let platform = parts.next().filter(|name| *name == "noarch" || name.starts_with("linux-"))?;
    Some((parts.next().or(url.host_str())?, platform))
}

/// Splits a package's file name into its name, version and build.
fn identity(file: &str) -> Option<[&str; 3]> {
    let mut parts = file.strip_suffix(".conda").or(file.strip_suffix(".tar.bz2"))?.rsplitn(3, '-');
    let build = parts.next()?;
    let version = parts.next()?;
    Some([parts.next()?, version, build])
}

fn pin_of(url: &Url, Blob { digest, size }: Blob) -> Option<Package> {
    let file = crate::call::file_name(url);
    let (channel, platform) = folders(url)?;
    let [name, version, build] = identity(&file)?;
    Some(Package::new(name, version, build, channel, &format!("{platform}/{file}"), size, digest))
}

impl Recorder<'_> {
    pub(crate) fn conda(&self, request: &Request) -> Outcome<Option<Answer<'_>>> {
        let Some((channel, platform)) = folders(&request.url) else { return Ok(None) };
        let file = request.file_name();
        if identity(&file).is_some() {
            let pin = self.settings.pins.conda.iter().find(|pin| pin.file == format!("{platform}/{file}"));
            let answer = self.immutable(request, pin.map(|pin| pin.sha256))?.expecting(pin);
            let url = request.url.clone();
            return Ok(Some(
                answer.on_complete(move |blob| self.state().conda.fetched.extend(pin_of(&url, blob))),
            ));
        }
        let answer = match file.as_str() {
            "repodata.json" | "repodata.json.zst" if request.method == "HEAD" => {
                Answer::text(StatusCode::OK, String::new())
            }
            "repodata.json" | "repodata.json.zst" => {
                self.state().conda.has_index = true;
                self.note_lookup(Manager::Conda, BTreeSet::new(), self.requested(Manager::Conda));
                let is_here =
                    |pin: &&Package| pin.source == channel && pin.file.starts_with(&format!("{platform}/"));
                let due: Vec<&Package> = self.index_pins().conda.iter().filter(is_here).collect();
                let kind = if file.ends_with(".zst") { "application/zstd" } else { "application/json" };
                Answer::whole(self.conda_index(request, &due)?).with("content-type", kind)
            }
            // Clients then fall back to the whole index, which is the one that can be narrowed.
            _ if file.contains("repodata") => Answer::text(StatusCode::NOT_FOUND, String::new()),
            _ => return Ok(None),
        };
        Ok(Some(answer.into_index()))
    }

    /// Returns a channel's index, narrowed to the pins. `due` are the pins that it should list.
    fn conda_index(&self, request: &Request, due: &[&Package]) -> Outcome<Blob> {
        let beside =
            |name| request.get(request.url.join(name).unwrap_or(request.url.clone())).with_own_agent();
        let settings = &self.settings;
        let name = self.name_of("index", &beside("repodata.json").url, "");
        let stored = if settings.offline || settings.locked { self.bodies.named(&name)? } else { None };
        let mut result = stored.map(|stored| self.narrow(request, stored, due)).transpose()?;
        // A stored index that lacks a pinned file may only be out of date.
        if result.as_ref().is_none_or(|(_, absent)| !absent.is_empty() && !settings.offline) {
            let fetched = match self.fetch(&beside("repodata.json.zst")) {
                Err(Refusal::Status(status, _)) if status.is_client_error() => {
                    self.fetch(&beside("repodata.json"))
                }
                Err(Refusal::Unreachable(_)) if settings.offline => {
                    Err(Refusal::Status(StatusCode::NOT_FOUND, Default::default()))
                }
                fetched => fetched,
            };
            let fetched = fetched?.0;
            self.bodies.name(name, fetched);
            result = Some(self.narrow(request, fetched, due)?);
        }
        let (blob, absent) = result.ok_or(Refusal::Status(StatusCode::NOT_FOUND, Default::default()))?;
        for pin in due {
            self.state().note_narrowed((Manager::Conda, pin.name.clone()), !absent.contains(pin.file_name()));
        }
        Ok(blob)
    }

    /// Copies an index without the files that pins, holds and `as_of` hide. Also returns the files of `due` that it lacks.
    fn narrow(&self, request: &Request, index: Blob, due: &[&Package]) -> Outcome<(Blob, HashSet<String>)> {
        let is_packed = request.url.path().ends_with(".zst");
        let pins = &self.index_pins().conda;
        let as_of = self.settings.as_of;
        let holds = self.settings.holds.as_deref();
        let mut start = [0; 4];
        let was_packed =
            self.bodies.open(index.digest)?.read_exact(&mut start).is_ok() && start == ZSTD_MAGIC;
        if pins.is_empty() && as_of.is_none() && holds.is_none() && is_packed == was_packed {
            return Ok((index, HashSet::new()));
        }
        let identity = format!("{index:?} {pins:?} until {as_of:?} within {holds:?} {is_packed}");
        let name = format!("index/{}", Digest::of(identity).hex());
        if let Some(known) = self.bodies.named(&name)? {
            return Ok((known, HashSet::new()));
        }
        let file = self.bodies.open(index.digest)?;
        let mut draft = self.bodies.draft()?;
        let input: Box<dyn Read> =
            if was_packed { Box::new(zstd::Decoder::new(file)?) } else { Box::new(file) };
        let out: Box<dyn Write> = if is_packed {
            Box::new(zstd::Encoder::new(&mut draft, 1)?.auto_finish())
        } else {
            Box::new(&mut draft)
        };
        let mut filter = Filter {
            out: io::BufWriter::with_capacity(128 << 10, out),
            names: pins.iter().map(|pin| pin.name.as_str()).collect(),
            files: pins.iter().map(Package::file_name).collect(),
            absent: due.iter().map(|pin| pin.file_name().into()).collect(),
            as_of,
            holds,
            has_dated: false,
            has_undated: false,
        };
        let mut reader = serde_json::Deserializer::from_reader(BufReader::with_capacity(128 << 10, input));
        let copied = ObjectCopier { filter: &mut filter, has_records: false }.deserialize(&mut reader);
        copied
            .map_err(|cause| Refusal::Denied(format!("a conda channel's index cannot be read: {cause}")))?;
        // In an index that has times, a record without one is older than conda's timestamps.
        if filter.has_undated && !filter.has_dated {
            return Err(Refusal::undated(&request.url));
        }
        let absent = std::mem::take(&mut filter.absent);
        filter.out.flush()?;
        // Dropping the encoder writes the end of its stream.
        drop(filter);
        let blob = draft.finish()?;
        // A later call takes a named index to lack nothing.
        if absent.is_empty() {
            self.bodies.name(name, blob);
        }
        Ok((blob, absent))
    }

    /// Pins what the step fetched, and what it installed from a cache of its own.
    pub(crate) fn note_conda(&self, installed: &dyn Installed) {
        let Seen { has_index: true, mut fetched } = std::mem::take(&mut self.state().conda) else { return };
        let pin = |record: serde_json::Value| {
            let digest = Digest::from_hex(record["sha256"].as_str()?).ok()?;
            let size = record["size"].as_u64()?;
            pin_of(
                &record["url"].as_str().filter(|url| url.starts_with("http"))?.parse().ok()?,
                Blob { digest, size },
            )
        };
        fetched.extend(installed.conda_records().into_iter().filter_map(pin));
        self.state().met.conda.extend(fetched);
    }
}

/// Copies an index without holding it in memory.
struct Filter<'a, W> {
    out: W,
    /// The names of the pinned packages.
    names: HashSet<&'a str>,
    /// The pinned files.
    files: HashSet<&'a str>,
    /// The pinned files that the index should list, and has not listed so far.
    absent: HashSet<String>,
    as_of: Option<Timestamp>,
    holds: Option<&'a dyn Holds>,
    /// With `as_of`, says whether any record had a time.
    has_dated: bool,
    /// With `as_of`, says whether any record of an unpinned name had no time.
    has_undated: bool,
}

impl<W> Filter<'_, W> {
    fn keeps(&mut self, file: &str, record: &RawValue) -> bool {
        #[derive(Deserialize)]
        struct Dated {
            timestamp: i64,
        }
        let released = self.as_of.and_then(|_| serde_json::from_str::<Dated>(record.get()).ok());
        self.has_dated |= released.is_some();
        let is_held = |(holds, [name, version, _]): (&dyn Holds, [&str; 3])| {
            !holds.admits(Manager::Conda, name, version)
        };
        if self.holds.zip(identity(file)).is_some_and(is_held) {
            return false;
        }
        if identity(file).is_some_and(|[name, ..]| self.names.contains(name)) {
            self.absent.remove(file);
            return self.files.contains(file);
        }
        self.has_undated |= self.as_of.is_some() && released.is_none();
        // Old records count in seconds, and new ones in milliseconds. The bound is the end of the year 9999 in seconds.
        self.as_of.zip(released).is_none_or(|(day, Dated { timestamp })| {
            timestamp <= if timestamp < 253_402_300_799 { day.as_second() } else { day.as_millisecond() }
        })
    }
}

/// Copies one JSON object: the whole index, or one of its maps from file names to records.
struct ObjectCopier<'f, 'a, W> {
    filter: &'f mut Filter<'a, W>,
    has_records: bool,
}

impl<'de, W: Write> DeserializeSeed<'de> for ObjectCopier<'_, '_, W> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_map(self)
    }
}

impl<'de, W: Write> Visitor<'de> for ObjectCopier<'_, '_, W> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<(), M::Error> {
        let filter = self.filter;
        let mut separator = "";
        filter.out.write_all(b"{").map_err(M::Error::custom)?;
        while let Some(key) = map.next_key::<String>()? {
            let is_list = !self.has_records && ["packages", "packages.conda"].contains(&key.as_str());
            let value = if is_list { None } else { Some(map.next_value::<Box<RawValue>>()?) };
            if value.as_ref().is_some_and(|record| self.has_records && !filter.keeps(&key, record)) {
                continue;
            }
            let key = serde_json::Value::from(key);
            let text = value.as_ref().map_or("", |value| value.get());
            write!(filter.out, "{separator}{key}:{text}").map_err(M::Error::custom)?;
            separator = ",";
            if is_list {
                map.next_value_seed(ObjectCopier { filter, has_records: true })?;
            }
        }
        filter.out.write_all(b"}").map_err(M::Error::custom)
    }
}
