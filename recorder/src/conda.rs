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
use crate::{Installed, Recorder};

const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];

/// What the current step has asked for.
#[derive(Default)]
pub struct Seen {
    /// A client that reads no index follows a lock of its own, and gets no pins.
    has_index: bool,
    fetched: BTreeSet<Package>,
}

/// The channel's name, and the platform.
fn folders(url: &Url) -> Option<(&str, &str)> {
    let mut parts = url.path_segments()?.rev().skip(1);
    let platform = parts.next().filter(|name| *name == "noarch" || name.starts_with("linux-"))?;
    Some((parts.next().or(url.host_str())?, platform))
}

/// The name, version and build in a file's name.
fn identity(file: &str) -> Option<[&str; 3]> {
    let mut parts = file.strip_suffix(".conda").or(file.strip_suffix(".tar.bz2"))?.rsplitn(3, '-');
    let (build, version) = (parts.next()?, parts.next()?);
    Some([parts.next()?, version, build])
}

fn pin_of(url: &Url, Blob { digest, size }: Blob) -> Option<Package> {
    let (file, (channel, platform)) = (crate::call::file_name(url), folders(url)?);
    let [name, version, build] = identity(&file)?;
    Some(Package::new(name, version, build, channel, &format!("{platform}/{file}"), size, digest))
}

impl Recorder<'_> {
    pub(crate) fn conda(&self, request: &Request) -> Outcome<Option<Answer<'_>>> {
        let (file, Some((channel, platform))) = (request.file_name(), folders(&request.url)) else {
            return Ok(None);
        };
        if identity(&file).is_some() {
            let pin = self.settings.pins.conda.iter().find(|pin| pin.file == format!("{platform}/{file}"));
            let (answer, url) =
                (self.immutable(request, pin.map(|pin| pin.sha256))?.expecting(pin), request.url.clone());
            return Ok(Some(
                answer.and_then(move |blob| self.state().conda.fetched.extend(pin_of(&url, blob))),
            ));
        }
        let answer = match file.as_str() {
            "repodata.json" | "repodata.json.zst" if request.method == "HEAD" => {
                Answer::text(StatusCode::OK, String::new())
            }
            "repodata.json" | "repodata.json.zst" => {
                self.state().conda.has_index = true;
                self.note_lookup(Manager::Conda, BTreeSet::new());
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

    /// `due` are the pins that it should have.
    fn conda_index(&self, request: &Request, due: &[&Package]) -> Outcome<Blob> {
        let beside = |name| request.get(request.url.join(name).unwrap_or(request.url.clone())).in_own_name();
        let (settings, name) = (&self.settings, self.name_of("index", &beside("repodata.json").url, ""));
        let stored =
            (settings.offline || settings.locked).then(|| self.bodies.named(&name)).transpose()?.flatten();
        let mut result = stored.map(|stored| self.narrow(request, stored, due)).transpose()?;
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
        due.iter().for_each(|pin| {
            self.state().note_narrowed((Manager::Conda, pin.name.clone()), !absent.contains(pin.file_name()))
        });
        Ok(blob)
    }

    /// Also returns the files of `due` that the index lacks.
    fn narrow(&self, request: &Request, index: Blob, due: &[&Package]) -> Outcome<(Blob, HashSet<String>)> {
        let is_packed = request.url.path().ends_with(".zst");
        let (pins, as_of, mut start) = (&self.index_pins().conda, self.settings.as_of, [0; 4]);
        let was_packed =
            self.bodies.open(index.digest)?.read_exact(&mut start).is_ok() && start == ZSTD_MAGIC;
        if pins.is_empty() && as_of.is_none() && is_packed == was_packed {
            return Ok((index, HashSet::new()));
        }
        let name =
            format!("index/{}", Digest::of(format!("{index:?} {pins:?} until {as_of:?} {is_packed}")).hex());
        if let Some(known) = self.bodies.named(&name)? {
            return Ok((known, HashSet::new()));
        }
        let (file, mut draft) = (self.bodies.open(index.digest)?, self.bodies.draft()?);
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
            has_dated: false,
            has_undated: false,
        };
        let mut reader = serde_json::Deserializer::from_reader(BufReader::with_capacity(128 << 10, input));
        let copied = Level { filter: &mut filter, has_records: false }.deserialize(&mut reader);
        copied
            .map_err(|cause| Refusal::Denied(format!("a conda channel's index cannot be read: {cause}")))?;
        // In an index that has times, a record without one is older than conda's timestamps.
        if filter.has_undated && !filter.has_dated {
            return Err(Refusal::undated(&request.url));
        }
        let absent = std::mem::take(&mut filter.absent);
        filter.out.flush()?;
        drop(filter);
        let blob = draft.finish()?;
        if absent.is_empty() {
            self.bodies.name(name, blob);
        }
        Ok((blob, absent))
    }

    pub(crate) fn note_conda(&self, installed: &dyn Installed) {
        let Seen { has_index: true, mut fetched } = std::mem::take(&mut self.state().conda) else { return };
        let pin = |record: serde_json::Value| {
            let (digest, size) =
                (Digest::from_hex(record["sha256"].as_str()?).ok()?, record["size"].as_u64()?);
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
    names: HashSet<&'a str>,
    files: HashSet<&'a str>,
    absent: HashSet<String>,
    as_of: Option<Timestamp>,
    /// With `as_of`: whether any record had a time, and whether any that is not pinned had none.
    has_dated: bool,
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
        if identity(file).is_some_and(|[name, ..]| self.names.contains(name)) {
            self.absent.remove(file);
            return self.files.contains(file);
        }
        self.has_undated |= self.as_of.is_some() && released.is_none();
        // Old records count in seconds.
        self.as_of.zip(released).is_none_or(|(day, Dated { timestamp })| {
            timestamp <= if timestamp < 253_402_300_799 { day.as_second() } else { day.as_millisecond() }
        })
    }
}

/// The index's top, or one of its maps from file names to records.
struct Level<'f, 'a, W> {
    filter: &'f mut Filter<'a, W>,
    has_records: bool,
}

impl<'de, W: Write> DeserializeSeed<'de> for Level<'_, '_, W> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_map(self)
    }
}

impl<'de, W: Write> Visitor<'de> for Level<'_, '_, W> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<(), M::Error> {
        let (filter, mut separator) = (self.filter, "");
        filter.out.write_all(b"{").map_err(M::Error::custom)?;
        while let Some(key) = map.next_key::<String>()? {
            let is_list = !self.has_records && ["packages", "packages.conda"].contains(&key.as_str());
            let value = if is_list { None } else { Some(map.next_value::<Box<RawValue>>()?) };
            if value.as_ref().is_some_and(|record| self.has_records && !filter.keeps(&key, record)) {
                continue;
            }
            let (key, text) = (serde_json::Value::from(key), value.as_ref().map_or("", |value| value.get()));
            write!(filter.out, "{}{key}:{text}", std::mem::replace(&mut separator, ","))
                .map_err(M::Error::custom)?;
            if is_list {
                map.next_value_seed(Level { filter, has_records: true })?;
            }
        }
        filter.out.write_all(b"}").map_err(M::Error::custom)
    }
}
