//! Cuts a recorded index down to what a run used of it, for a thin bundle.
//!
//! A resolver that is offered fewer releases, among them all that it chose or tried, repeats its choice.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::io::{self, BufReader, Read};

use repro_model::Digest;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::{Map, Value};
use url::Url;

use crate::pypi_page::{File, Page};

/// A file on a page of a Python index.
pub struct ListedFile {
    pub project: String,
    pub version: String,
    pub name: String,
    pub url: String,
    pub digest: Option<Digest>,
}

/// A recorded page of a Python index.
pub struct PythonPage {
    page: Page,
    is_json: bool,
}

impl PythonPage {
    /// Returns `None` for a body that lists no Python packages.
    pub fn read(body: &[u8], content_type: &str, url: &Url) -> Option<Self> {
        let page = Page::read(body, content_type, url).filter(|page| !page.projects().is_empty())?;
        Some(Self { page, is_json: content_type.contains("json") })
    }

    pub fn files(&self) -> impl Iterator<Item = ListedFile> {
        self.page.files.iter().filter_map(listed)
    }

    /// Keeps every file of each release that has a used one. A project's last release stays too, for commands that
    /// only ask what is newest.
    pub fn trim(&mut self, is_used: &dyn Fn(&ListedFile) -> bool) {
        let release = |file: ListedFile| (file.project, file.version);
        let last: BTreeMap<String, String> = self.files().map(release).collect();
        let kept: HashSet<_> = self.files().filter(is_used).map(release).chain(last).collect();
        self.page.files.retain(|file| listed(file).is_some_and(|file| kept.contains(&release(file))));
    }

    /// Makes clients read this file's metadata from the file itself.
    pub fn hide_metadata(&mut self, url: &str) {
        self.page.files.iter_mut().filter(|file| file.url == url).for_each(File::hide_metadata);
    }

    pub fn body(&self) -> Vec<u8> {
        if self.is_json { self.page.json() } else { self.page.html().into() }
    }
}

fn listed(file: &File) -> Option<ListedFile> {
    let [project, version, _] = file.identity()?;
    Some(ListedFile {
        project,
        version,
        name: file.filename.clone(),
        url: file.url.clone(),
        digest: file.digest(),
    })
}

/// Keeps the versions of an npm package that are used, and those that its tags name. Returns `None` if the body is no
/// such document, or if no version is used: then nothing tells which ones npm looked at.
pub fn trim_npm_document(body: &[u8], is_used: &dyn Fn(&str) -> bool) -> Option<Vec<u8>> {
    let mut document: Value = serde_json::from_slice(body).ok()?;
    let tags = document.get("dist-tags").and_then(Value::as_object).cloned().unwrap_or_default();
    let versions = document.get_mut("versions")?.as_object_mut()?;
    versions.keys().find(|version| is_used(version))?;
    versions.retain(|version, _| is_used(version) || tags.values().any(|tagged| tagged == version));
    let kept: HashSet<String> = versions.keys().cloned().collect();
    if let Some(times) = document.get_mut("time").and_then(Value::as_object_mut) {
        times.retain(|key, _| kept.contains(key) || !key.starts_with(|first: char| first.is_ascii_digit()));
    }
    Some(document.to_string().into())
}

/// Keeps the records of a conda channel's index whose files are used. The index is never held in memory.
pub fn trim_conda_index(
    index: impl Read,
    is_packed: bool,
    is_used: &dyn Fn(&str) -> bool,
) -> io::Result<Vec<u8>> {
    let plain: Box<dyn Read> = if is_packed { Box::new(zstd::Decoder::new(index)?) } else { Box::new(index) };
    let mut reader = serde_json::Deserializer::from_reader(BufReader::with_capacity(128 << 10, plain));
    let text = serde_json::to_vec(&Sieve { is_used, has_records: false }.deserialize(&mut reader)?)?;
    if is_packed { zstd::encode_all(text.as_slice(), 0) } else { Ok(text) }
}

/// Reads one JSON object: the whole index, or one of its maps from file names to records.
struct Sieve<'a> {
    is_used: &'a dyn Fn(&str) -> bool,
    has_records: bool,
}

impl<'de> DeserializeSeed<'de> for Sieve<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Sieve<'_> {
    type Value = Value;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a conda index")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Value, M::Error> {
        let mut kept = Map::new();
        while let Some(key) = map.next_key::<String>()? {
            // `removed` names the thousands of files that the channel has withdrawn.
            let is_dropped = if self.has_records { !(self.is_used)(&key) } else { key == "removed" };
            if is_dropped {
                map.next_value::<IgnoredAny>()?;
            } else if !self.has_records && key.starts_with("packages") {
                kept.insert(key, map.next_value_seed(Sieve { has_records: true, ..self })?);
            } else {
                kept.insert(key, map.next_value()?);
            }
        }
        Ok(kept.into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_page_keeps_the_used_releases_and_the_last() {
        let names = ["a-1.tar.gz", "a-2-py3-none-any.whl", "a-2.tar.gz", "a-3.tar.gz", "a-4.tar.gz"];
        let html = names.map(|name| format!("<a href='{name}' data-core-metadata='true'>x</a>")).concat();
        let url = &"https://index.test/simple/a/".parse().unwrap();
        let mut page = PythonPage::read(html.as_bytes(), "text/html", url).unwrap();
        page.trim(&|file| file.name == names[1]);
        page.hide_metadata("https://index.test/simple/a/a-2.tar.gz");
        let body = page.body();
        let kept = PythonPage::read(&body, "text/html", url).unwrap();
        assert_eq!(kept.files().map(|file| file.name).collect::<Vec<_>>(), [names[1], names[2], names[4]]);
        assert_eq!(String::from_utf8(body).unwrap().matches("data-core-metadata").count(), 2);
        assert!(PythonPage::read(b"<a href='/news'>x</a>", "text/html", url).is_none());
    }

    #[test]
    fn a_conda_index_keeps_the_used_records_in_its_packing() {
        let index = json!({"info": {"subdir": "noarch"}, "packages": {"a": {"n": 1}}, "removed": ["x"],
                           "packages.conda": {"b": {"n": 2}, "c": {"n": 3}}});
        let packed = zstd::encode_all(index.to_string().as_bytes(), 0).unwrap();
        let trimmed = trim_conda_index(packed.as_slice(), true, &|file| file == "b").unwrap();
        let trimmed: Value = serde_json::from_slice(&zstd::decode_all(trimmed.as_slice()).unwrap()).unwrap();
        assert_eq!(
            trimmed,
            json!({"info": {"subdir": "noarch"}, "packages": {}, "packages.conda": {"b": {"n": 2}}})
        );
        assert!(trim_conda_index(b"[]".as_slice(), false, &|_| true).is_err());
    }

    #[test]
    fn an_npm_document_keeps_the_used_and_the_tagged_versions() {
        let document = json!({"dist-tags": {"latest": "3"}, "versions": {"1": {}, "2": {}, "3": {}},
                              "time": {"created": "c", "1": "x", "2": "y"}})
        .to_string();
        let trimmed = trim_npm_document(document.as_bytes(), &|version| version == "1").unwrap();
        let expected = json!({"dist-tags": {"latest": "3"}, "versions": {"1": {}, "3": {}}, "time": {"created": "c", "1": "x"}});
        assert_eq!(serde_json::from_slice::<Value>(&trimmed).unwrap(), expected);
        assert_eq!(trim_npm_document(document.as_bytes(), &|_| false), None);
    }
}
