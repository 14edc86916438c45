//! Python's indexes. A page shows only the pinned files of a project that has pins.

use std::collections::{BTreeSet, HashMap};

use repro_model::{Manager, Package, normalised};

use crate::bodies::Blob;
use crate::call::{Answer, Outcome, Refusal, Request, text};
use crate::pypi_page::{ACCEPTED, File, JSON, Page};
use crate::{Installed, Recorder};

/// An installed Python package, as its `dist-info` folder describes it.
pub struct Distribution {
    pub name: String,
    pub version: String,
    /// The wheel's tags, each as `PYTHON-ABI-PLATFORM`.
    pub tags: Vec<String>,
}

#[derive(Default)]
pub struct Seen {
    /// Maps the address of each file that a page has listed to the file, and to the request for that page.
    offered: HashMap<String, (File, std::sync::Arc<Request>)>,
    /// Whether the current step has read a page.
    has_page: bool,
    /// The files that the current step has fetched.
    fetched: BTreeSet<Package>,
}

fn is_page(request: &Request) -> bool {
    let parts: Vec<&str> = request.url.path().rsplit('/').take(3).collect();
    request.header("accept").contains("vnd.pypi.simple")
        || matches!(parts[..], ["", _, "simple" | "+simple"])
        || request.header("accept") == "text/html" && request.header("user-agent").starts_with("pip/")
}

impl Recorder<'_> {
    pub(crate) fn pypi(&self, request: &Request) -> Outcome<Option<Answer<'_>>> {
        if is_page(request) && request.method == "GET" {
            // `uv --offline` needs the pages that it has seen. Online, it asks for a stale one again.
            let rule = if request.header("user-agent").starts_with("uv/") { "max-age=0" } else { "no-store" };
            return Ok(Some(self.pypi_page(request)?.into_index().with("cache-control", rule)));
        }
        let url = request.url.as_str();
        let offered = |url: &str| self.state().pypi.offered.get(url).map(|(file, _)| file.clone());
        if let Some(file) = offered(url) {
            let answer = self.immutable(request, file.digest())?.expecting(self.pin_for(&file));
            return Ok(Some(answer.on_complete(move |blob| self.meet_file(&file, blob))));
        }
        // A client with a lock of its own reads no page. A path that holds the file's hash still never changes.
        let is_hashed = request
            .url
            .path()
            .split('/')
            .any(|part| part.len() >= 60 && part.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let is_metadata = url.strip_suffix(".metadata").is_some_and(|url| offered(url).is_some());
        if is_metadata || is_hashed && url.contains("/packages/") {
            return self.immutable(request, None).map(Some);
        }
        Ok(None)
    }

    fn pin_for(&self, file: &File) -> Option<&Package> {
        self.settings.pins.pypi.iter().find(|pin| pin.file == file.filename)
    }

    fn meet_file(&self, file: &File, Blob { digest, size }: Blob) {
        let pin = |[name, version, build]: [String; 3]| {
            Package::new(&name, &version, &build, "pypi", &file.filename, size, digest)
        };
        let pin = file.identity().map(pin);
        let mut state = self.state();
        state.pypi.fetched.extend(pin.clone());
        state.met.pypi.extend(pin);
    }

    fn pypi_page(&self, request: &Request) -> Outcome<Answer<'_>> {
        // If the index is slow, the client may have given up and ended by the time that the page is here.
        let requested = self.requested(Manager::Pypi);
        let pins = &self.index_pins().pypi;
        let name = self.name_of("index", &request.url, "pypi");
        // A stored page is as good as a new one if every project on it is pinned, and it lists the pinned files.
        let has_its_pins = |page: &Page| {
            let projects = page.projects();
            let due = || pins.iter().filter(|pin| projects.contains(&pin.name));
            projects.iter().all(|project| due().any(|pin| pin.name == *project))
                && due().all(|pin| page.files.iter().any(|file| file.filename == pin.file))
        };
        let stored = self.bodies.named(&name)?.map(|blob| self.bodies.read(blob)).transpose()?;
        let stored = stored.and_then(|bytes| serde_json::from_slice::<Page>(&bytes).ok());
        let mut page = match stored.filter(|page| self.settings.offline || has_its_pins(page)) {
            Some(page) => page,
            None => {
                let asked = request.get(request.url.clone()).with("accept", ACCEPTED).with_own_agent();
                let (blob, headers, url) = self.fetch(&asked)?;
                let kind = text(&headers, "content-type");
                let Some(page) = Page::read(&self.bodies.read(blob)?, kind, &url)
                    .filter(|page| !page.projects().is_empty())
                else {
                    return Ok(Answer::whole(blob).with("content-type", kind));
                };
                self.bodies.name(name, self.bodies.add(&page.json())?);
                page
            }
        };
        self.note_lookup(Manager::Pypi, page.projects(), requested);
        self.narrow_page(&mut page, request)?;
        let (kind, bytes) = if request.header("accept").contains(JSON) {
            (JSON, page.json())
        } else {
            ("text/html", page.html().into())
        };
        Ok(Answer::whole(self.bodies.add(&bytes)?).with("content-type", kind))
    }

    fn narrow_page(&self, page: &mut Page, request: &Request) -> Outcome<()> {
        let pins = &self.index_pins().pypi;
        let projects = page.projects();
        let mut state = self.state();
        let due: Vec<&Package> = pins.iter().filter(|pin| projects.contains(&pin.name)).collect();
        for pin in &due {
            let is_listed = page.files.iter().any(|file| file.filename == pin.file);
            state.note_narrowed((Manager::Pypi, pin.name.clone()), is_listed);
        }
        let is_unpinned =
            |file: &&File| file.identity().is_some_and(|[name, ..]| due.iter().all(|pin| pin.name != name));
        if self.settings.as_of.is_some()
            && page.files.iter().filter(is_unpinned).any(|file| file.uploaded().is_none())
        {
            return Err(Refusal::undated(&request.url));
        }
        page.files.retain_mut(|file| match due.iter().find(|pin| pin.file == file.filename) {
            Some(pin) => {
                file.pin(pin.sha256);
                true
            }
            None if file.identity().is_some_and(|[name, ..]| due.iter().any(|pin| pin.name == name)) => false,
            None => self.settings.as_of.zip(file.uploaded()).is_none_or(|(day, uploaded)| uploaded <= day),
        });
        if let Some(holds) = &self.settings.holds {
            page.files.retain_mut(|file| {
                let Some([name, version, _]) = file.identity() else { return true };
                if holds.is_exact(Manager::Pypi, &name) {
                    file.unyank();
                }
                holds.admits(Manager::Pypi, &name, &version)
            });
        }
        let request = std::sync::Arc::new(request.clone());
        state.pypi.has_page = true;
        state
            .pypi
            .offered
            .extend(page.files.iter().map(|file| (file.url.clone(), (file.brief(), request.clone()))));
        Ok(())
    }

    /// Pins what the step installed from a cache of its own.
    pub(crate) fn note_pypi(&self, installed: &dyn Installed) {
        let fetched = std::mem::take(&mut self.state().pypi.fetched);
        if !std::mem::take(&mut self.state().pypi.has_page) {
            return;
        }
        let installed = installed.distributions();
        self.remember_build_tools(fetched, &installed);
        for Distribution { name, version, tags } in installed {
            let name = normalised(&name);
            let mut state = self.state();
            state.installed.entry((Manager::Pypi, name.clone())).or_default().insert(version.clone());
            if state.met.pypi.iter().any(|pin| pin.name == name && pin.version == version) {
                continue;
            }
            // Prefer the wheel with the installed tags. Otherwise the package was built from its source.
            let rank = |file: &File| {
                let [_, _, build] = file
                    .identity()
                    .filter(|[project, release, _]| *project == name && *release == version)?;
                let parts: Vec<BTreeSet<&str>> =
                    build.split('-').map(|part| part.split('.').collect()).collect();
                let has = |tag: &String| {
                    tag.split('-').count() == parts.len()
                        && tag.split('-').zip(&parts).all(|(part, known)| known.contains(part))
                };
                if tags.iter().all(has) { Some(0) } else { (build == repro_model::SOURCE).then_some(1) }
            };
            // Compare the start of the name first, which is much cheaper than ranking every file.
            let start = name.split('-').next().unwrap_or_default();
            let near = state.pypi.offered.values().filter(|(file, _)| {
                file.filename.get(..start.len()).is_some_and(|own| own.eq_ignore_ascii_case(start))
            });
            let best = near
                .filter_map(|offer| Some((rank(&offer.0)?, offer)))
                .min_by_key(|(rank, (file, _))| (*rank, &file.url));
            let best = best.map(|(_, offer)| offer.clone());
            drop(state);
            if let Some((file, page)) = best
                && let Some(blob) = self.content_of(&file, &page)
            {
                self.meet_file(&file, blob);
                self.meet_build_tools(blob);
            }
        }
        self.state().pypi.fetched.clear();
    }

    /// Remembers the tools that were fetched only to build this step's source packages. A later run may have the built
    /// wheels in its cache and fetch none of those tools, but must still pin them.
    fn remember_build_tools(&self, fetched: BTreeSet<Package>, installed: &[Distribution]) {
        let is_installed = |pin: &Package| {
            installed.iter().any(|one| normalised(&one.name) == pin.name && one.version == pin.version)
        };
        let (kept, helpers): (Vec<_>, Vec<_>) = fetched.into_iter().partition(is_installed);
        for source in kept.iter().filter(|pin| pin.build == repro_model::SOURCE) {
            if let Some(blob) = serde_json::to_vec(&helpers).ok().and_then(|list| self.bodies.add(&list).ok())
            {
                self.bodies.name(format!("helpers/{}", source.sha256.hex()), blob);
            }
        }
    }

    /// Counts the remembered build tools of a source package as met.
    fn meet_build_tools(&self, source: Blob) -> Option<()> {
        let list = self.bodies.named(&format!("helpers/{}", source.digest.hex())).ok()??;
        let mut helpers: Vec<Package> = serde_json::from_slice(&self.bodies.read(list).ok()?).ok()?;
        // Where there are pins, they are the ones that a build would get.
        let pins = &self.index_pins().pypi;
        helpers
            .retain(|helper| !pins.iter().any(|pin| pin.sha256 == source.digest || pin.name == helper.name));
        self.state().met.pypi.extend(helpers);
        Some(())
    }

    /// Finds a file's digest and size. It fetches the file only if no pin, page or store gives them.
    fn content_of(&self, file: &File, page: &Request) -> Option<Blob> {
        let pinned = self.pin_for(file).map(|pin| Blob { digest: pin.sha256, size: pin.size });
        let listed = || Some(Blob { digest: file.digest()?, size: file.size? });
        let stored = || self.bodies.find(file.digest()?).ok()?;
        let fetched = || Some(self.fetch(&page.get(file.url.parse().ok()?)).ok()?.0);
        pinned.or_else(listed).or_else(stored).or_else(fetched)
    }
}
