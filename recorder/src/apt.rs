//! Serves apt's lists and packages.
//!
//! The sandbox's own sources name the recorder. It serves lists whose signatures were checked before the run, and
//! fetches their packages from the user's mirror. A third party's lists are signed, and pass through unchanged.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use hyper::StatusCode;
use jiff::civil::Date;
use repro_model::{Digest, Package};

use crate::bodies::Blob;
use crate::call::{Answer, Expected, Outcome, Refusal, Request};
use crate::deliver::check;
use crate::{Recorder, locked};

#[derive(Default)]
pub struct Lists {
    /// Holds the files of apt's folders of lists, by their names there.
    files: HashMap<String, Blob>,
    /// Maps `ARCHIVE/PATH` to a package. It is built from the lists when the first package is requested.
    index: Option<Arc<HashMap<String, Package>>>,
}

impl Recorder<'_> {
    /// Serves these files of a folder of lists, each with its digest and size.
    pub fn add_lists(&self, files: impl IntoIterator<Item = (String, (Digest, u64))>) {
        let mut lists = locked(&self.lists);
        // The index is stale once any list is new or has changed.
        for (name, (digest, size)) in files {
            if lists.files.insert(name, Blob { digest, size }) != Some(Blob { digest, size }) {
                lists.index = None;
            }
        }
    }

    pub(crate) fn apt(&self, request: &Request) -> Outcome<Option<Answer<'_>>> {
        let archives = &self.settings.archives;
        let Some((archive, path)) = archives.split(&request.url) else { return self.third_party(request) };
        // apt names a stored list after its address, with `_` for each `/`.
        let name = format!("{}_{archive}_{}", archives.host, path.replace('/', "_"));
        if let Some(list) = locked(&self.lists).files.get(&name) {
            return Ok(Some(Answer::whole(*list).into_index()));
        }
        if let Some(list) = self.foreign_list(request, archive, path)? {
            return Ok(Some(Answer::whole(list).into_index()));
        }
        let path = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
        let system = self.system_of(request);
        let pinned = self.apt_pin(&path, &system).filter(|pin| archive == "pinned" || archive == pin.source);
        let listed = || self.apt_index().get(&format!("{archive}/{path}")).cloned();
        let mut package = pinned.cloned().or_else(listed);
        // apt may have another architecture's lists from a stored step, or from the run that this one resumes.
        if package.is_none()
            && let Some((_, architecture)) = path.strip_suffix(".deb").and_then(|stem| stem.rsplit_once('_'))
        {
            self.add_foreign_lists(request, archive, architecture)?;
            package = listed();
        }
        let Some(package) = package else {
            return Ok(Some(Answer::text(StatusCode::NOT_FOUND, String::new()).into_index()));
        };
        let answer = self.immutable(request, Some(package.sha256))?;
        Ok(Some(answer.on_complete(move |_| self.meet_deb(&package, system))))
    }

    /// Returns the lines of each release file of an archive that describe a compressed list, as that list's path in
    /// the archive and its digest. Those are the lists of other architectures.
    fn foreign_lists(&self, archive: &str) -> Vec<(String, Digest)> {
        let start = format!("{}_{archive}_dists_", self.settings.archives.host);
        let mut found = Vec::new();
        for (name, release) in &locked(&self.lists).files {
            let Some(suite) = name.strip_prefix(&start).and_then(|rest| rest.strip_suffix("_Release")) else {
                continue;
            };
            let text = self.bodies.read(*release).unwrap_or_default();
            found.extend(String::from_utf8_lossy(&text).lines().filter_map(|line| {
                let [digest, _, path] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
                Some((format!("dists/{suite}/{path}"), Digest::from_hex(digest).ok()?))
                    .filter(|_| path.ends_with(".xz"))
            }));
        }
        found
    }

    /// Returns the compressed list at `path`, if it is one of another architecture. Its packages join the index.
    fn foreign_list(&self, request: &Request, archive: &str, path: &str) -> Outcome<Option<Blob>> {
        let Some(plain_path) = path.strip_suffix(".xz") else { return Ok(None) };
        let Some((_, digest)) = self.foreign_lists(archive).into_iter().find(|(listed, _)| listed == path)
        else {
            return Ok(None);
        };
        let host = &self.settings.archives.host;
        let fetch = |path: &str| {
            let url = request.url.join(&format!("/{archive}/{path}")).unwrap_or_else(|_| request.url.clone());
            self.fetch(&request.get(url)).map(|(list, ..)| list)
        };
        let list = match self.bodies.find(digest)? {
            Some(stored) => stored,
            None => {
                // Fetching by hash gives the list that was signed, even after the mirror has moved on.
                let folder = path.rsplit_once('/').unwrap_or_default().0;
                match fetch(&format!("{folder}/by-hash/SHA256/{}", digest.hex())) {
                    Err(Refusal::Status(..)) => fetch(path)?,
                    fetched => fetched?,
                }
            }
        };
        check(request, Some(Expected { digest, pin: None }), list)?;
        let mut plain = self.bodies.draft()?;
        std::io::copy(&mut liblzma::read::XzDecoder::new(self.bodies.open(digest)?), &mut plain)?;
        let Blob { digest, size } = plain.finish()?;
        self.add_lists([(format!("{host}_{archive}_{}", plain_path.replace('/', "_")), (digest, size))]);
        Ok(Some(list))
    }

    fn add_foreign_lists(&self, request: &Request, archive: &str, architecture: &str) -> Outcome<()> {
        let folder = format!("/binary-{architecture}/");
        let paths = self.foreign_lists(archive).into_iter().filter(|(path, _)| path.contains(&folder));
        paths.into_iter().try_for_each(|(path, _)| self.foreign_list(request, archive, &path).map(drop))
    }

    fn system_of(&self, request: &Request) -> Option<String> {
        request.system.clone().or_else(|| self.state().system.clone())
    }

    /// Finds the pin of a file. Two systems may have different bytes under one name.
    fn apt_pin(&self, file: &str, system: &Option<String>) -> Option<&Package> {
        self.settings.pins.apt.iter().find(|pin| pin.file == file && pin.system == *system)
    }

    fn meet_deb(&self, package: &Package, system: Option<String>) {
        self.state().met.apt.insert(Package { system, ..package.clone() });
    }

    /// Answers apt's request to an archive that a step has added.
    fn third_party(&self, request: &Request) -> Outcome<Option<Answer<'_>>> {
        if !request.header("user-agent").contains("APT-") {
            return Ok(None);
        }
        let file = request.file_name();
        let Some([name, version, build]) = file
            .strip_suffix(".deb")
            .and_then(|stem| <[&str; 3]>::try_from(stem.split('_').collect::<Vec<_>>()).ok())
        else {
            return self.forward(request, None).map(|answer| Some(answer.into_index()));
        };
        let source = request.url.join(".").map(String::from).unwrap_or_default();
        // The size and the digest are filled in once the body has arrived.
        let pin = Package::new(name, version, build, &source, &file, 0, Digest([0; 32]));
        let system = self.system_of(request);
        let pinned = self.apt_pin(&file, &system);
        let answer = self.immutable(request, pinned.map(|pin| pin.sha256))?.expecting(pinned);
        Ok(Some(answer.on_complete(move |Blob { digest, size }| {
            self.meet_deb(&Package { sha256: digest, size, ..pin }, system)
        })))
    }

    fn apt_index(&self) -> Arc<HashMap<String, Package>> {
        let Lists { files, index } = &mut *locked(&self.lists);
        Arc::clone(index.get_or_insert_with(|| {
            let archives = &self.settings.archives;
            let mut index = HashMap::new();
            let read = |list: &Blob| self.bodies.read(*list).unwrap_or_default();
            for (name, list) in files.iter().filter(|(name, _)| name.ends_with("_Packages")) {
                // The name starts with `HOST_ARCHIVE_dists_SUITE`, as does that of its release file.
                let parts: Vec<&str> = name.split('_').collect();
                let Some([_, archive, ..]) =
                    parts.get(..4).filter(|parts| archives.mirrors.contains_key(parts[1]))
                else {
                    continue;
                };
                let release =
                    files.get(&format!("{}_Release", parts[..4].join("_"))).map(read).unwrap_or_default();
                let day = field(&release, "\nDate: ")
                    .and_then(|date| jiff::fmt::rfc2822::parse(date).ok())
                    .map(|time| time.date());
                let text = read(list);
                let mut start = 0;
                for end in memchr::memmem::find_iter(&text, "\n\n").chain([text.len()]) {
                    let stanza = &text[start.min(end)..end];
                    start = end + 1;
                    let package = package(stanza, archive, day.filter(|_| archive.starts_with("debian")));
                    if let Some(package) = package {
                        index.insert(format!("{archive}/{}", package.file), package);
                    }
                }
            }
            index.into()
        }))
    }

    /// Pins what dpkg installed from apt's own cache.
    pub(crate) fn note_debs(&self, installed: &BTreeSet<[String; 3]>, system: Option<String>) {
        let identity =
            |package: &Package| [&package.name, &package.version, &package.build].map(String::clone);
        let mut unseen = installed.clone();
        let state = self.state();
        for package in state.met.apt.iter().filter(|package| package.system == system) {
            unseen.remove(&identity(package));
        }
        drop(state);
        if !unseen.is_empty() {
            let index = self.apt_index();
            let mut listed: Vec<&Package> =
                index.values().filter(|package| unseen.contains(&identity(package))).collect();
            listed.sort();
            // Pins come first, so that a pinned package keeps its pin.
            for package in self.settings.pins.apt.iter().chain(listed) {
                if unseen.remove(&identity(package)) {
                    self.meet_deb(package, system.clone());
                }
            }
        }
    }
}

fn field<'t>(text: &'t [u8], label: &str) -> Option<&'t str> {
    let rest = &text[memchr::memmem::find(text, label.as_bytes())? + label.len()..];
    str::from_utf8(&rest[..memchr::memchr(b'\n', rest).unwrap_or(rest.len())]).ok()
}

fn package(stanza: &[u8], source: &str, listed: Option<Date>) -> Option<Package> {
    let label = |name: &str| format!("{}{name}: ", if name == "Package" { "" } else { "\n" });
    Package::of_stanza(|name| field(stanza, &label(name)), source, listed)
}
