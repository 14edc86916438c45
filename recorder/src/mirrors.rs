//! The user's own indexes of PyPI, conda and npm packages.
//!
//! A step knows a mirror only by an alias. The recorder adds the login, follows redirects itself, and rewrites
//! the addresses in what comes back. So neither the login nor the real address, whose path may hold a token,
//! reaches the sandbox or the record.

use std::collections::HashMap;
use std::io::{Cursor, Read};
use std::sync::Mutex;

use hyper::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use hyper::{Method, StatusCode};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::Value;
use url::Url;

use crate::call::{Answer, Body, Outcome, Refusal, Request, text};
use crate::pypi_page::{ACCEPTED, JSON, Page};
use crate::upstream::{Chooser, Destination, MAX_REDIRECTS, redirect_of};
use crate::{Recorder, guard, locked};

const MAX_DOCUMENT_BYTES: u64 = 256 << 20;
/// The characters that pip escapes in a file's name.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
/// Only these headers go to a mirror.
const SENT: [&str; 6] =
    ["accept", "accept-encoding", "content-encoding", "content-type", "range", "user-agent"];
/// Only these headers come back from a mirror.
const RETURNED: [&str; 5] =
    ["accept-ranges", "content-encoding", "content-length", "content-range", "content-type"];

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Pypi,
    Conda,
    Npm,
}

pub struct Mirror {
    pub protocol: Protocol,
    /// The address by which steps know the mirror. Like `root`, it ends with a slash.
    pub alias: Url,
    pub root: Url,
    /// The value of the `Authorization` header.
    pub login: Option<String>,
}

#[derive(Default)]
pub struct Mirrors {
    /// The first mirror whose alias fits a request answers it.
    all: Vec<Mirror>,
    /// Maps the alias of each file that an index has listed to its real address.
    files: Mutex<HashMap<String, Url>>,
}

impl FromIterator<Mirror> for Mirrors {
    fn from_iter<I: IntoIterator<Item = Mirror>>(all: I) -> Self {
        Self { all: all.into_iter().collect(), files: Mutex::default() }
    }
}

impl Mirrors {
    pub(crate) fn find(&self, url: &Url) -> Option<&Mirror> {
        self.all.iter().find(|mirror| {
            let Some(path) = mirror.path_of(url) else { return false };
            // conda's alias is the public server, which has more than channels. `t/TOKEN` is a step's own login there.
            let is_platform = |name: &str| name == "noarch" || name.contains('-');
            mirror.protocol != Protocol::Conda
                || path.rsplit('/').nth(1).is_some_and(is_platform) && !path.starts_with("t/")
        })
    }

    fn real_file(&self, alias: &str) -> Option<Url> {
        locked(&self.files).get(alias).cloned()
    }
}

impl Mirror {
    fn path_of<'u>(&self, url: &'u Url) -> Option<&'u str> {
        url.path().strip_prefix(self.alias.path()).filter(|_| url.origin() == self.alias.origin())
    }

    fn at(&self, path: &str) -> Outcome<Url> {
        self.root.join(&format!("./{path}")).map_err(|_| not_found())
    }

    /// Reports whether the login may go to this address: the mirror's own server, also after a redirect to HTTPS.
    fn owns(&self, url: &Url) -> bool {
        let is_upgrade = url.scheme() == "https"
            && url.host() == self.root.host()
            && (url.port(), self.root.port()) == (None, None);
        url.origin() == self.root.origin() || is_upgrade
    }

    /// Drops the other addresses in a document that name the mirror or hold a login.
    fn scrub(&self, value: &mut Value) {
        let is_private = |value: &Value| {
            let url = value.as_str().filter(|text| text.starts_with("http")).map(Url::parse);
            url.and_then(Result::ok).is_some_and(|url| {
                self.path_of(&url).is_none() && (url.host() == self.root.host() || url.password().is_some())
            })
        };
        match value {
            Value::Array(items) => {
                items.retain(|item| !is_private(item));
                for item in items {
                    self.scrub(item);
                }
            }
            Value::Object(fields) => {
                fields.retain(|_, field| !is_private(field));
                for field in fields.values_mut() {
                    self.scrub(field);
                }
            }
            _ => {}
        }
    }

    fn answer(&self, mut document: Value, kind: &str) -> Answer<'static> {
        self.scrub(&mut document);
        let text = document.to_string();
        let length = text.len().to_string();
        Answer::new(StatusCode::OK, Body::Stream(Box::new(Cursor::new(text))))
            .with("content-type", kind)
            .with("content-length", &length)
    }
}

fn not_found() -> Refusal {
    Refusal::Status(StatusCode::NOT_FOUND, HeaderMap::new())
}

fn only(headers: &HeaderMap, names: &[&str]) -> HeaderMap {
    let kept = headers.iter().filter(|(name, _)| names.contains(&name.as_str()));
    kept.map(|(name, value)| (name.clone(), value.clone())).collect()
}

fn unreadable(request: &Request) -> Refusal {
    Refusal::Denied(format!("the mirror's answer for {} is no index of packages", request.url))
}

impl Recorder<'_> {
    /// Answers a request from a mirror. It passes on only what an installer reads, since the login may allow much more.
    pub(crate) fn ask_mirror(
        &self,
        mirror: &Mirror,
        request: &Request,
        body: Option<reqwest::Body>,
    ) -> Outcome<Answer<'_>> {
        let path = mirror.path_of(&request.url).unwrap_or_default();
        let decoded = percent_decode_str(path).decode_utf8_lossy();
        // A server may take any of these for a way out of the mirror's folder.
        if decoded.contains(['\\', ';', '%']) || decoded.split('/').any(|part| part == "..") {
            return Err(not_found());
        }
        let is_audit = mirror.protocol == Protocol::Npm && path.starts_with("-/npm/v1/security/");
        if request.method == Method::POST && is_audit {
            return self.send_to_mirror(mirror, request, mirror.at(path)?, body).map(|(answer, _)| answer);
        }
        if ![Method::GET, Method::HEAD].contains(&request.method) {
            return Err(Refusal::Denied(format!(
                "{} {} was not sent, because your mirrors are only read",
                request.method, request.url
            )));
        }
        let parts: Vec<&str> = decoded.split('/').collect();
        let real = match (mirror.protocol, &parts[..]) {
            (Protocol::Conda, _) => mirror.at(path)?,
            (Protocol::Pypi, [project, ""]) if !project.is_empty() => {
                return self.mirrored_page(mirror, request, project);
            }
            (Protocol::Pypi, [project, file]) => self.mirrored_file(mirror, request, project, file)?,
            (Protocol::Npm, [.., "-", file]) if file.ends_with(".tgz") => {
                let known = self.settings.mirrors.real_file(&format!("{}{decoded}", mirror.alias));
                known.map_or_else(|| mirror.at(path), Ok)?
            }
            // A package, with or without a scope and a version.
            (Protocol::Npm, [name, rest @ ..])
                if !["", "-"].contains(name) && rest.len() <= 1 + usize::from(name.starts_with('@')) =>
            {
                return self.mirrored_document(mirror, request, path);
            }
            _ => return Err(not_found()),
        };
        self.send_to_mirror(mirror, request, real, None).map(|(answer, _)| answer)
    }

    /// Returns a successful answer, and the real address that gave it.
    fn send_to_mirror(
        &self,
        mirror: &Mirror,
        request: &Request,
        mut real: Url,
        mut body: Option<reqwest::Body>,
    ) -> Outcome<(Answer<'_>, Url)> {
        let unreachable = |cause: &str| {
            Refusal::Unreachable(format!("cannot reach your mirror for {}: {cause}", request.url))
        };
        let login = mirror.login.as_deref().map(HeaderValue::from_str).transpose();
        let login = login.map_err(|_| unreachable("its login cannot be sent in a header"))?;
        for _ in 0..MAX_REDIRECTS {
            let mut headers = only(&request.headers, &SENT);
            headers.extend(login.clone().filter(|_| mirror.owns(&real)).map(|login| (AUTHORIZATION, login)));
            // A mirror elsewhere does not get to send requests to the host's own loopback.
            let is_trusted = mirror.owns(&real) || guard::names_private(&mirror.root);
            let destination = match self.destination(&real) {
                added @ Ok(Destination { chooser: Chooser::User, .. }) => added,
                _ if is_trusted => Ok(Destination { url: real.clone(), chooser: Chooser::Mirror }),
                other => other,
            };
            let hop = Request { method: request.method.clone(), url: real.clone(), headers, system: None };
            let sent = destination.and_then(|destination| {
                self.exchange(&hop, destination, body.take()).map_err(|failed| failed.cause)
            });
            let answer = sent.map_err(|cause| unreachable(&cause))?;
            match redirect_of(&answer, &real) {
                Some(next) if request.method != Method::POST => real = next,
                _ if answer.status.is_success() => {
                    return Ok((Answer { headers: only(&answer.headers, &RETURNED), ..answer }, real));
                }
                _ if answer.status == StatusCode::UNAUTHORIZED => {
                    let what = if login.is_some() { "refuses your login" } else { "wants a login" };
                    return Err(Refusal::Denied(format!("your mirror for {} {what}", request.url)));
                }
                // An error's page may repeat the real address or the login, so only its status and its wait are passed on.
                _ => return Err(Refusal::Status(answer.status, only(&answer.headers, &["retry-after"]))),
            }
        }
        Err(unreachable("it redirects too often"))
    }

    /// Returns a whole document, its type, and its real address.
    fn read_from_mirror(
        &self,
        mirror: &Mirror,
        request: &Request,
        path: &str,
    ) -> Outcome<(Vec<u8>, String, Url)> {
        let request = request.get(request.url.clone()).with("accept-encoding", "gzip");
        let (answer, real) = self.send_to_mirror(mirror, &request, mirror.at(path)?, None)?;
        let Body::Stream(stream) = answer.body else { return Err(unreadable(&request)) };
        let mut bytes = Vec::new();
        match stream.take(MAX_DOCUMENT_BYTES + 1).read_to_end(&mut bytes) {
            Ok(count) if count as u64 > MAX_DOCUMENT_BYTES => {
                Err(Refusal::Denied(format!("{} is larger than 256 MiB", request.url)))
            }
            Ok(_) => Ok((bytes, text(&answer.headers, "content-type").into(), real)),
            Err(cause) => Err(Refusal::Unreachable(format!("cannot read {}: {cause}", request.url))),
        }
    }

    /// Returns a project's page, with each file's address replaced by an alias beside the page.
    fn mirrored_page(&self, mirror: &Mirror, request: &Request, project: &str) -> Outcome<Answer<'static>> {
        let escaped = |name| utf8_percent_encode(name, ESCAPED).to_string();
        let folder = escaped(project) + "/";
        let request = &request.clone().with("accept", ACCEPTED).with_own_agent();
        let (bytes, kind, real) = self.read_from_mirror(mirror, request, &folder)?;
        let mut page = Page::read(&bytes, &kind, &real).ok_or_else(|| unreadable(request))?;
        page.files.retain(|file| file.identity().is_some());
        let mut files = locked(&self.settings.mirrors.files);
        for file in &mut page.files {
            let alias = format!("{}{folder}{}", mirror.alias, utf8_percent_encode(&file.filename, ESCAPED));
            let real = std::mem::replace(&mut file.url, alias).parse().map_err(|_| unreadable(request))?;
            files.insert(format!("{}{project}/{}", mirror.alias, file.filename), real);
        }
        drop(files);
        Ok(mirror.answer(serde_json::json!(page), JSON))
    }

    /// Returns a file's real address. If the step got its page from the store, this fetches the page to learn it.
    fn mirrored_file(&self, mirror: &Mirror, request: &Request, project: &str, name: &str) -> Outcome<Url> {
        let file = name.strip_suffix(".metadata").unwrap_or(name);
        let known = || self.settings.mirrors.real_file(&format!("{}{project}/{file}", mirror.alias));
        if known().is_none() {
            self.mirrored_page(mirror, request, project)?;
        }
        let mut real = known().ok_or_else(not_found)?;
        real.set_path(&format!("{}{}", real.path(), &name[file.len()..]));
        Ok(real)
    }

    /// Returns npm's document for a package or for one version, with an alias at the usual path for each tarball.
    fn mirrored_document(&self, mirror: &Mirror, request: &Request, path: &str) -> Outcome<Answer<'static>> {
        let (bytes, _, real) = self.read_from_mirror(mirror, request, path)?;
        let document = serde_json::from_slice(&bytes).ok();
        let mut document: Value =
            document.filter(|found: &Value| found["name"].is_string()).ok_or_else(|| unreadable(request))?;
        let name = document["name"].as_str().unwrap_or_default().to_owned();
        let rename = |release: &mut Value| {
            let version = release["version"].as_str()?.to_owned();
            let tarball = release.get_mut("dist")?.get_mut("tarball")?;
            let alias = format!("{}{name}/-/{}-{version}.tgz", mirror.alias, name.rsplit('/').next()?);
            let real = real.join(std::mem::replace(tarball, alias.as_str().into()).as_str()?).ok()?;
            locked(&self.settings.mirrors.files).insert(alias, real)
        };
        rename(&mut document);
        for release in document.get_mut("versions").and_then(Value::as_object_mut).into_iter().flatten() {
            rename(release.1);
        }
        Ok(mirror.answer(document, "application/json"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn mirror(protocol: Protocol, alias: &str) -> Mirror {
        let root = "http://mirror.test/token/".parse().unwrap();
        Mirror { protocol, alias: alias.parse().unwrap(), root, login: None }
    }

    #[test]
    fn a_login_stays_with_its_server() {
        let mirror = mirror(Protocol::Pypi, "https://alias.test/simple/");
        let addresses = [
            "http://mirror.test/f",
            "https://mirror.test/f",
            "http://mirror.test:81/",
            "http://a.mirror.test/",
        ];
        assert_eq!(addresses.map(|url| mirror.owns(&url.parse().unwrap())), [true, true, false, false]);
    }

    #[test]
    fn only_the_files_of_channels_go_to_a_conda_mirror() {
        let mirrors = Mirrors::from_iter([mirror(Protocol::Conda, "https://public.test/")]);
        let paths =
            ["forge/noarch/repodata.json", "a/label/b/linux-64/c.conda", "t/own/a/noarch/c.conda", "user"];
        let is_mirrored =
            |path| mirrors.find(&format!("https://public.test/{path}").parse().unwrap()).is_some();
        assert_eq!(paths.map(is_mirrored), [true, true, false, false]);
    }

    #[test]
    fn a_document_loses_the_addresses_that_could_hold_a_login() {
        let kept = ["https://alias.test/a.tgz", "https://home.test/", "httpx"];
        let mut document = json!({"kept": kept, "of": [{"proof": "https://mirror.test/token/a"}, "https://me:pw@cdn.test/"]});
        mirror(Protocol::Npm, "https://alias.test/").scrub(&mut document);
        assert_eq!(document, json!({"kept": kept, "of": [{}]}));
    }
}
