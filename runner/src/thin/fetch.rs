//! Fetches the files that a thin bundle left out, from the user's own mirrors first.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rayon::prelude::*;
use repro_cache::{Lease, size};
use repro_core::http::mirrors;
use repro_core::net::Patience;
use repro_core::{Error, Event, Host, Result};
use repro_envs::{APT_HOST, Observer, Progress, Watched, archive_roots};
use repro_model::{FileLocation, RemoteFile};
use repro_recorder::{Archives, Authority, FileSource, Recorder, Settings, Unfetched};
use url::Url;

const CONNECTIONS: usize = 8;
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// A bundle of a few bytes must not be able to fill the disk, or to send requests without end.
const MAX_BYTES: u64 = 50_000_000_000;
const MAX_FILES: usize = 50_000;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// Makes the lease hold the files. Returns a line for each that is not to be had, with its name and the causes.
pub fn fetch_all(
    host: &Host,
    lease: &Lease,
    files: &[RemoteFile],
    python_index: Option<&str>,
) -> Result<Vec<String>> {
    let total = files.iter().fold(0, |sum: u64, file| sum.saturating_add(file.size));
    if total > MAX_BYTES || files.len() > MAX_FILES {
        let limits = format!("{MAX_FILES} files or {}", size(MAX_BYTES));
        return Err(Error::input(format!(
            "the bundle leaves out more than {limits}, which is too much to fetch"
        )));
    }
    let mut places = Places { host, lease, python_index, archives: HashMap::new() };
    let wanted =
        files.iter().map(|file| Ok((file, places.of(&file.location)?))).collect::<Result<Vec<_>>>()?;
    let settings = Settings {
        hosts: host.network.hosts.clone(),
        offline: host.pins.policy.offline,
        limits_silence: true,
        archives: Archives {
            host: APT_HOST.into(),
            mirrors: places.archives.into_iter().map(|(name, root)| (name, vec![root])).collect(),
        },
        mirrors: mirrors::for_steps(&host.sources.indexes),
        ..Settings::default()
    };
    let recorder = &Recorder::new(lease, settings, Authority::of_store(lease)?, Ipv4Addr::LOCALHOST)?;
    let mut lacking = Vec::new();
    for (file, sources) in wanted {
        let mut known = sources.iter().map(|source| recorder.has_fetched(source, file));
        if known.find(|known| !matches!(known, Ok(false))).transpose()?.is_none() {
            lacking.push((file, sources));
        }
    }
    if lacking.is_empty() {
        return Ok(Vec::new());
    }
    lacking.sort_by_key(|(file, _)| std::cmp::Reverse(file.size));
    let title = format!("Fetching {} of the files that the bundle left out", lacking.len());
    host.progress(Progress::Task { title, bytes: Some(lacking.iter().map(|(file, _)| file.size).sum()) });
    let pool =
        rayon::ThreadPoolBuilder::new().num_threads(CONNECTIONS).build().map_err(std::io::Error::other)?;
    let fetch_each = || {
        let each = lacking.par_iter().with_max_len(1);
        each.map(|(file, sources)| fetch(host, recorder, file, sources)).collect::<Result<Vec<_>>>()
    };
    let gone = std::thread::scope(|scope| {
        let fetching = scope.spawn(|| pool.install(fetch_each));
        // The recorder drops its requests when this returns, so an interruption ends even one that has stalled.
        recorder.serve_during(|| {
            while !fetching.is_finished() && !host.interrupt.is_cancelled() {
                std::thread::sleep(POLL_INTERVAL);
            }
        });
        fetching.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    });
    host.report(Event::TaskEnded);
    Ok(gone?.into_iter().flatten().collect())
}

/// Tries each source in turn. Returns the file's name and the causes, if none gives it.
fn fetch(
    host: &Host,
    recorder: &Recorder,
    file: &RemoteFile,
    sources: &[FileSource],
) -> Result<Option<String>> {
    if host.pins.policy.offline {
        return Ok(Some(format!("{}: the network is off", file.name)));
    }
    let mut causes = Vec::new();
    for source in sources {
        let attempt = || recorder.refetch(source, file, &|bytes| host.progress(Progress::Bytes(bytes)));
        let judge = |fault: &Unfetched| {
            if let Unfetched::Passing(_, setback) = fault { Some(*setback) } else { None }
        };
        let server = source.url().host_str().unwrap_or_default();
        match Patience::usual().retry(server, &Watched(host), judge, attempt) {
            _ if host.interrupt.is_cancelled() => return Err(Error::Interrupted),
            Ok(()) => return Ok(None),
            Err(Unfetched::Store(error)) => return Err(error.into()),
            Err(Unfetched::Absent(cause) | Unfetched::Passing(cause, _)) => causes.push(cause),
        }
    }
    causes.dedup();
    if causes.is_empty() {
        causes.push("this machine's settings name no index that could have it".into());
    }
    Ok(Some(format!("{}: {}", file.name, causes.join(", and "))))
}

/// Turns locations into the addresses that a step of this machine would use.
struct Places<'a> {
    host: &'a Host<'a>,
    lease: &'a Lease<'a>,
    python_index: Option<&'a str>,
    /// The mirrors and snapshots of apt that have come up, by the names that the recorder is to know them by.
    archives: HashMap<String, Url>,
}

impl Places<'_> {
    fn of(&mut self, location: &FileLocation) -> Result<Vec<FileSource>> {
        let indexes = &self.host.sources.indexes;
        let file_at = |url: &String| Url::parse(url).ok().map(FileSource::File);
        let escaped = |name| utf8_percent_encode(name, ESCAPED);
        Ok(match location {
            FileLocation::Address { url } => file_at(url).into_iter().collect(),
            FileLocation::Apt { archive, path, listed } => {
                let roots = archive_roots(&self.host.session(self.lease), archive, *listed)?;
                let names = roots.into_iter().map(|root| self.name_archive(archive, root));
                names.filter_map(|name| file_at(&format!("http://{APT_HOST}/{name}/{path}"))).collect()
            }
            FileLocation::Pypi { project, file, url } => {
                let own = indexes.python.all.iter();
                let own = own.map(|index| format!("{}{}/{}", index.alias, escaped(project), escaped(file)));
                // A user who has replaced PyPI does not want it asked for a name, which may be a private one.
                let public = self.python_index.filter(|_| url.is_none() && !indexes.python.replaces_pypi());
                let page = public.and_then(|index| Url::parse(&format!("{index}{}/", escaped(project))).ok());
                let page = page.map(|page| FileSource::PythonPage(page, file.clone()));
                own.chain(url.clone()).filter_map(|url| file_at(&url)).chain(page).collect()
            }
            FileLocation::Npm { package, file, url } => {
                let scope = package.split_once('/').map_or("", |(scope, _)| scope);
                let own = indexes.npm.get(scope).or(indexes.npm.get(""));
                let own = own.map(|registry| format!("{}{package}/-/{file}", registry.alias));
                own.iter().chain(url).filter_map(file_at).collect()
            }
        })
    }

    /// The user's mirror keeps the archive's own name, under which the store may know files that steps fetched.
    fn name_archive(&mut self, archive: &str, root: Url) -> String {
        let is_first = self.archives.get(archive).is_none_or(|first| *first == root);
        let name = match is_first {
            true => archive.into(),
            false => format!("{archive}-snapshot-{:.8}", repro_model::Digest::of(root.as_str()).hex()),
        };
        self.archives.insert(name.clone(), root);
        name
    }
}
