//! A page of a Python index, in the JSON of PEP 691 or the HTML of PEP 503.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use html_escape::{decode_html_entities, encode_double_quoted_attribute as quoted};
use jiff::Timestamp;
use repro_model::{Digest, SOURCE, normalised};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use url::Url;

pub const JSON: &str = "application/vnd.pypi.simple.v1+json";
/// The `Accept` header that the recorder sends to an index. JSON is more likely to have upload times.
pub const ACCEPTED: &str =
    "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html;q=0.1, text/html;q=0.01";
/// The fields that HTML has as `data-` attributes.
const ATTRIBUTES: [&str; 4] = ["requires-python", "yanked", "core-metadata", "upload-time"];

#[derive(Serialize, Deserialize)]
pub struct Page {
    pub files: Vec<File>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct File {
    pub filename: String,
    /// The file's absolute address, without a fragment.
    pub url: String,
    hashes: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<u64>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl Page {
    pub fn read(bytes: &[u8], content_type: &str, address: &Url) -> Option<Self> {
        let mut page = match content_type.contains("json") {
            true => serde_json::from_slice(bytes).ok()?,
            false => Self::from_html(&String::from_utf8_lossy(bytes), address)?,
        };
        for file in &mut page.files {
            let mut url = address.join(&file.url).ok()?;
            url.set_fragment(None);
            file.url = url.into();
        }
        Some(page)
    }

    fn from_html(text: &str, address: &Url) -> Option<Self> {
        let document = tl::parse(text, tl::ParserOptions::default()).ok()?;
        let tags = |name: &'static str| {
            document
                .nodes()
                .iter()
                .filter_map(tl::Node::as_tag)
                .filter(move |tag| tag.name().as_bytes().eq_ignore_ascii_case(name.as_bytes()))
        };
        let attribute = |tag: &tl::HTMLTag, name: &str| {
            let (_, value) = tag.attributes().iter().find(|(known, _)| known.eq_ignore_ascii_case(name))?;
            Some(decode_html_entities(&value.unwrap_or_default()).into_owned())
        };
        let base = tags("base")
            .find_map(|tag| address.join(&attribute(tag, "href")?).ok())
            .unwrap_or(address.clone());
        let hash = |text: &str| text.split_once('=').map(|(name, hash)| (name.to_owned(), hash.to_owned()));
        let file = |tag: &tl::HTMLTag| {
            let url = base.join(&attribute(tag, "href")?).ok()?;
            let field = |name: &str| {
                let value = attribute(tag, &format!("data-{name}"))?;
                Some((
                    name.to_owned(),
                    match name {
                        "core-metadata" => {
                            hash(&value).map_or(json!(true), |(name, hash)| json!({name: hash}))
                        }
                        "yanked" if value.is_empty() => json!(true),
                        _ => json!(value),
                    },
                ))
            };
            let hashes = url.fragment().and_then(hash).into_iter().collect();
            let rest = ATTRIBUTES.into_iter().filter_map(field).collect();
            Some(File { filename: crate::call::file_name(&url), url: url.into(), hashes, size: None, rest })
        };
        let name = address.path().trim_end_matches('/').rsplit('/').next();
        let rest =
            Map::from_iter([("meta".into(), json!({"api-version": "1.0"})), ("name".into(), json!(name))]);
        Some(Self { files: tags("a").filter_map(file).collect(), rest })
    }

    pub fn projects(&self) -> BTreeSet<String> {
        self.files.iter().filter_map(File::identity).map(|[name, ..]| name).collect()
    }

    pub fn json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a page has only text keys")
    }

    pub fn html(&self) -> String {
        let mut html = String::from("<!DOCTYPE html>\n<html><body>\n");
        for File { filename, url, hashes, rest, .. } in &self.files {
            let hash = hashes
                .get_key_value("sha256")
                .or(hashes.first_key_value())
                .map(|(name, hash)| format!("#{name}={hash}"));
            write!(html, "<a href=\"{}\"", quoted(&format!("{url}{}", hash.unwrap_or_default()))).ok();
            for name in ATTRIBUTES {
                let value = match rest.get(name) {
                    Some(Value::String(text)) => text.as_str(),
                    Some(Value::Bool(true) | Value::Object(_)) => "true",
                    _ => continue,
                };
                write!(html, " data-{name}=\"{}\"", quoted(value)).ok();
            }
            writeln!(html, ">{}</a><br>", quoted(filename)).ok();
        }
        html + "</body></html>\n"
    }
}

impl File {
    /// Returns the project, the version, and either a wheel's tags or [`SOURCE`].
    pub fn identity(&self) -> Option<[String; 3]> {
        if let Some(stem) = self.filename.strip_suffix(".whl") {
            let parts: Vec<&str> = stem.split('-').collect();
            let [name, version, .., python, abi, platform] = parts[..] else { return None };
            return Some([normalised(name), version.into(), format!("{python}-{abi}-{platform}")]);
        }
        let stem = [".tar.gz", ".zip", ".tar.bz2", ".tgz", ".tar.xz"]
            .iter()
            .find_map(|end| self.filename.strip_suffix(end))?;
        let (name, version) = stem
            .rsplit_once('-')
            .filter(|(_, version)| version.starts_with(|first: char| first.is_ascii_digit()))?;
        Some([normalised(name), version.into(), SOURCE.into()])
    }

    pub fn digest(&self) -> Option<Digest> {
        Digest::from_hex(self.hashes.get("sha256")?).ok()
    }

    pub fn uploaded(&self) -> Option<Timestamp> {
        self.rest.get("upload-time")?.as_str()?.parse().ok()
    }

    /// Makes the client expect the pinned digest. A pinned file stays installable even if it has been yanked since.
    pub fn pin(&mut self, digest: Digest) {
        self.hashes = [("sha256".into(), digest.hex())].into();
        self.unyank();
    }

    pub fn unyank(&mut self) {
        self.rest.remove("yanked");
    }

    /// Drops the offer of a separate file with this one's metadata, under each name that indexes give it.
    pub fn hide_metadata(&mut self) {
        self.rest.retain(|name, _| !name.ends_with("-metadata"));
    }

    /// Returns a copy with only the fields that identify the file.
    pub fn brief(&self) -> Self {
        Self {
            filename: self.filename.clone(),
            url: self.url.clone(),
            hashes: self.hashes.clone(),
            size: self.size,
            rest: Map::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn html_survives_the_way_through_json() {
        let html = r#"<A HREF="../../f/My.Tool-1.0%2Bcpu-1-py2.py3-none-any.whl#sha256=ab" data-requires-python="&gt;=3.8" data-yanked>x</A>
            <a href='https://files.test/my-tool-0.9.tar.gz'>y</a> <a href="../">up</a>"#;
        let address = "https://index.test/simple/my-tool/".parse().unwrap();
        let first = Page::read(html.as_bytes(), "text/html", &address).unwrap();
        let page = Page::read(
            Page::read(&first.json(), JSON, &address).unwrap().html().as_bytes(),
            "text/html",
            &address,
        )
        .unwrap();
        let identities: Vec<_> = page.files.iter().filter_map(File::identity).collect();
        assert_eq!(identities, [["my-tool", "1.0+cpu", "py2.py3-none-any"], ["my-tool", "0.9", "source"]]);
        let File { url, hashes, rest, .. } = &page.files[0];
        assert_eq!(
            (url.as_str(), hashes["sha256"].as_str()),
            ("https://index.test/f/My.Tool-1.0%2Bcpu-1-py2.py3-none-any.whl", "ab")
        );
        assert_eq!(json!(rest), json!({"requires-python": ">=3.8", "yanked": "true"}));
    }
}
