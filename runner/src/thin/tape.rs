//! Thins a run's responses: it finds where each file can be fetched again, and cuts the indexes down.

use std::collections::{HashMap, HashSet};

use jiff::tz::TimeZone;
use percent_encoding::percent_decode_str;
use repro_cache::{Content, Lease};
use repro_core::Result;
use repro_envs::{APT_HOST, ARCHIVES};
use repro_model::{
    Digest, Exchange, FileLocation, INDEX_HEADER, PRIVATE_HEADER, Package, TRIMMED_HEADER, Taken, normalised,
    npm_package,
};
use repro_recorder::{ListedFile, PythonPage, trim_conda_index, trim_npm_document};
use url::Url;

use super::mentions::Mentions;
use crate::Recorded;

/// A smaller download stays in the bundle. It is likely a script, which costs little and may change any day.
const MIN_DOWNLOAD_BYTES: u64 = 64_000;
/// A larger page or document is not read into memory, and stays as it is.
const MAX_PAGE_BYTES: u64 = 256 << 20;

pub struct ThinTape {
    /// The lease holds their bodies, except those that are in `locations`.
    pub exchanges: Vec<Exchange>,
    /// The name and the location of each file that can be fetched again, whether a step fetched it or not.
    pub locations: HashMap<Digest, (String, FileLocation)>,
    /// Whether these exchanges answer the steps whose stored results the run reused.
    pub serves_reused_steps: bool,
}

struct Thinner<'a> {
    run: &'a Recorded,
    lease: &'a Lease<'a>,
    mentions: &'a Mentions,
    /// The names of the files that steps fetched or installed.
    used_files: HashSet<String>,
    /// The versions of all the npm packages that steps fetched.
    npm_versions: HashSet<&'a str>,
    /// The addresses whose answers are on the tape, or have been added to it.
    answered: HashSet<String>,
    /// The addresses that another user may not get an answer from.
    private: HashSet<&'a str>,
    /// The packages that steps installed, and that the tape has no request for.
    unrequested: Vec<&'a Package>,
    thin: ThinTape,
}

impl ThinTape {
    pub fn of(run: &Recorded, lease: &Lease, mentions: &Mentions) -> Result<Self> {
        let inputs = &run.inputs;
        let urls = || inputs.exchanges.iter().map(|exchange| exchange.url.as_str());
        let fetched = urls().map(|url| file_name(url.trim_end_matches(".metadata")));
        let of_layers = inputs.environment.layers.iter().flat_map(|layer| &layer.packages);
        let installed = inputs.met.packages().chain(of_layers).map(|package| package.file_name().into());
        let bodies: HashSet<Digest> =
            inputs.exchanges.iter().filter_map(|known| Some(known.body?.0)).collect();
        // A stored step may have run with a warm cache of pip or conda, which its replay does not have.
        let cached = inputs.met.pypi.iter().chain(&inputs.met.conda).filter(|_| !inputs.reused.is_empty());
        let private = inputs.exchanges.iter().filter(|known| !is_public(known));
        let mut thinner = Thinner {
            run,
            lease,
            mentions,
            used_files: fetched.chain(installed).collect(),
            npm_versions: urls().filter_map(npm_package).map(|(_, version)| version).collect(),
            answered: urls().map(String::from).collect(),
            private: private.map(|known| known.url.as_str()).collect(),
            unrequested: cached.filter(|package| !bodies.contains(&package.sha256)).collect(),
            thin: Self { exchanges: Vec::new(), locations: HashMap::new(), serves_reused_steps: true },
        };
        for exchange in &inputs.exchanges {
            thinner.add(exchange)?;
        }
        thinner.thin.serves_reused_steps &= thinner.unrequested.is_empty();
        Ok(thinner.thin)
    }
}

impl Thinner<'_> {
    fn add(&mut self, exchange: &Exchange) -> Result<()> {
        let is_index = exchange.header(INDEX_HEADER).is_some();
        let url = Url::parse(&exchange.url).ok();
        let is_of_apt = url.as_ref().is_some_and(|url| url.host_str() == Some(APT_HOST));
        if is_of_apt && is_index {
            // The recorder answers from the run's lists instead, which are trimmed too.
            if !(exchange.is_whole() && exchange.url.ends_with(".xz")) {
                return Ok(());
            }
            // Another architecture's list is checked against the release file, which a stored step had an older one of.
            self.thin.serves_reused_steps = false;
        }
        let mut exchange = exchange.clone();
        let is_plain = exchange.is_whole() && exchange.range.is_none() && exchange.request.is_none();
        if let (Some(url), Some((digest, size)), true) = (url, exchange.body, is_plain) {
            if !is_index {
                self.locate(&exchange, &url, digest, size);
            } else if let Some(body) = self.trim(&exchange, &url, digest, size)? {
                self.set_trimmed_body(&mut exchange, &body)?;
            }
        }
        if is_of_apt && !is_index && !self.run.inputs.reused.is_empty() {
            self.offer_as_pinned(&exchange);
        }
        self.thin.exchanges.push(exchange);
        Ok(())
    }

    /// Notes where the body of this exchange can be fetched again, if it is a file that does not change.
    fn locate(&mut self, exchange: &Exchange, url: &Url, digest: Digest, size: u64) {
        let met = &self.run.inputs.met;
        let file = file_name(url.as_str());
        let package = met.packages().find(|package| package.sha256 == digest);
        let name = package.map_or(file.clone(), |package| format!("{} {}", package.name, package.version));
        let address = || FileLocation::Address { url: url.to_string() };
        let found = if let Some(download) = met.downloads.iter().find(|download| download.sha256 == digest) {
            // The download may have needed a login that the recorder does not know as one, or at its first address.
            let is_open = !self.run.had_own_secrets() && !self.private.contains(download.url.as_str());
            let location = FileLocation::Address { url: download.url.clone() };
            (is_open && size >= MIN_DOWNLOAD_BYTES).then(|| (download.url.clone(), location))
        } else if url.host_str() == Some(APT_HOST) {
            let ran = self.run.record.started.to_zoned_datetime(TimeZone::UTC).date();
            let day = self.run.inputs.environment.as_of.or(Some(ran));
            let own = package.filter(|package| ARCHIVES.contains(&package.source.as_str()));
            own.map(|own| (name, Package { listed: own.listed.or(day), ..own.clone() }.in_archive()))
        } else if let Some(project) = python_project(package.filter(|one| met.pypi.contains(one)), &file) {
            Some((name, FileLocation::Pypi { project, file, url: direct(url.as_str()) }))
        } else if let Some((package, version)) =
            npm_package(&percent_decode_str(url.as_str()).decode_utf8_lossy())
        {
            Some((
                format!("{package} {version}"),
                FileLocation::Npm { package, file, url: direct(url.as_str()) },
            ))
        } else {
            // These come from clients with locks of their own, such as pixi and cargo.
            let is_package = [".conda", ".tar.bz2", ".crate"].iter().any(|end| file.ends_with(end))
                || file == "download" && url.path().contains("/crates/");
            (package.is_some() || is_package && url.query().is_none()).then(|| (name, address()))
        };
        if let Some(found) =
            found.filter(|_| is_public(exchange) && exchange.header("content-encoding").is_none())
        {
            self.thin.locations.insert(digest, found);
        }
    }

    /// Returns what the run needs of an index, or `None` if the index must stay as it is.
    fn trim(&mut self, exchange: &Exchange, url: &Url, digest: Digest, size: u64) -> Result<Option<Vec<u8>>> {
        let store = self.lease.store();
        let file = file_name(url.as_str());
        if ["repodata.json", "repodata.json.zst"].contains(&file.as_str()) {
            let is_used =
                |file: &str| self.used_files.contains(file) || self.mentions.has_conda_package(file);
            let trimmed = trim_conda_index(store.open_object(digest)?, file.ends_with(".zst"), &is_used).ok();
            self.add_conda_requests(exchange, url);
            return Ok(trimmed);
        }
        let kind = exchange.header("content-type").unwrap_or_default();
        if size > MAX_PAGE_BYTES || !(kind.contains("json") || kind.contains("html")) {
            return Ok(None);
        }
        let body = store.read_object(digest)?;
        if let Some(page) = PythonPage::read(&body, kind, url) {
            return Ok(Some(self.trim_page(exchange, page)));
        }
        // npm makes no request for a package that its cache has, so with a cache nothing tells what it used.
        let inputs = &self.run.inputs;
        let is_restored = |taken: &Taken| matches!(taken, Taken::Cache { found: Some(_) });
        let had_cache = inputs.taken.values().flatten().any(is_restored)
            || inputs.lookups.values().flatten().any(|found| !found.is_empty())
            || inputs.resumed.is_some();
        // The packages for other platforms are looked at and never fetched, but share their version with one that is.
        let is_used = |version: &str| self.npm_versions.contains(version) || self.mentions.has(version);
        Ok(if had_cache || self.npm_versions.is_empty() { None } else { trim_npm_document(&body, &is_used) })
    }

    fn trim_page(&mut self, exchange: &Exchange, mut page: PythonPage) -> Vec<u8> {
        let files: Vec<ListedFile> = page.files().collect();
        // A restored cache may hold any of these files.
        for ListedFile { project, version, name, url, digest } in
            files.into_iter().filter(|_| is_public(exchange))
        {
            let cached = self.unrequested.extract_if(.., |package| package.file == name).next();
            if let Some(package) = cached {
                self.add_request(exchange, url.clone(), package);
                if !self.answered.contains(&format!("{url}.metadata")) {
                    page.hide_metadata(&url);
                }
            }
            let is_open = !self.private.contains(url.as_str());
            if let Some(digest) = cached.map(|package| package.sha256).or(digest).filter(|_| is_open) {
                let shown = format!("{project} {version}");
                let location = FileLocation::Pypi { project, file: name, url: direct(&url) };
                self.thin.locations.entry(digest).or_insert((shown, location));
            }
        }
        let is_used =
            |file: &ListedFile| self.used_files.contains(&file.name) || self.mentions.has(&file.version);
        page.trim(&is_used);
        page.body()
    }

    /// Adds a request for each package of this index's channel and platform that a step took from its cache.
    fn add_conda_requests(&mut self, index: &Exchange, url: &Url) {
        let address = |package: &Package| {
            let own = url.join(&format!("./{}", package.file_name())).ok()?;
            own.path().ends_with(&format!("/{}/{}", package.source, package.file)).then(|| String::from(own))
        };
        let is_here = |package: &mut &Package| is_public(index) && address(package).is_some();
        for package in self.unrequested.extract_if(.., is_here).collect::<Vec<_>>() {
            let url = address(package).unwrap_or_default();
            let file = package.at(FileLocation::Address { url: url.clone() });
            self.thin.locations.insert(file.digest, (file.name, file.location));
            self.add_request(index, url, package);
        }
    }

    /// Adds the exchange that a step with a cold cache would have had, after it read this index.
    fn add_request(&mut self, index: &Exchange, url: String, package: &Package) {
        // The tag tells the recorder that this is a whole file, of which it may serve any part.
        let headers = [
            ("content-type", "application/octet-stream".into()),
            ("etag", format!("\"{}\"", package.sha256.hex())),
        ];
        self.answered.insert(url.clone());
        self.thin.exchanges.push(Exchange {
            url,
            headers: headers.map(|(name, value)| (name.into(), value)).into(),
            body: Some((package.sha256, package.size)),
            ..index.clone()
        });
    }

    /// A stored step may have had a package from the archive that this run's lists have only among its pins.
    fn offer_as_pinned(&mut self, exchange: &Exchange) {
        let root = format!("http://{APT_HOST}/");
        let Some((_, path)) = exchange.url.strip_prefix(&root).and_then(|rest| rest.split_once('/')) else {
            return;
        };
        let url = format!("{root}pinned/{path}");
        if self.answered.insert(url.clone()) {
            self.thin.exchanges.push(Exchange { url, ..exchange.clone() });
        }
    }

    fn set_trimmed_body(&self, exchange: &mut Exchange, body: &[u8]) -> Result<()> {
        let batch = self.lease.batch()?;
        let (digest, size) = batch.add(body)?;
        batch.commit(Content::Object(digest))?;
        exchange.body = Some((digest, size));
        exchange.headers.retain(|(name, _)| name != "content-length" && name != TRIMMED_HEADER);
        exchange.headers.push(("content-length".into(), size.to_string()));
        exchange.headers.push((TRIMMED_HEADER.into(), "1".into()));
        Ok(())
    }
}

/// Whether anyone can repeat the request.
fn is_public(exchange: &Exchange) -> bool {
    exchange.header(PRIVATE_HEADER).is_none() && !exchange.url.contains("***")
}

/// Returns the address, unless it is the alias of one of the user's indexes, which means nothing on another machine.
fn direct(url: &str) -> Option<String> {
    let is_alias =
        Url::parse(url).is_ok_and(|url| url.host_str().is_some_and(|host| host.ends_with(".repro.internal")));
    (!is_alias).then(|| url.into())
}

fn file_name(url: &str) -> String {
    let path = url.split(['?', '#']).next().unwrap_or_default();
    percent_decode_str(path.rsplit('/').next().unwrap_or_default()).decode_utf8_lossy().into()
}

/// Returns the project of a Python package. A client with a lock of its own fetches wheels that no pin names.
fn python_project(pin: Option<&Package>, file: &str) -> Option<String> {
    let of_wheel = || Some(normalised(file.strip_suffix(".whl")?.split_once('-')?.0));
    pin.map(|pin| pin.name.clone()).or_else(of_wheel)
}
