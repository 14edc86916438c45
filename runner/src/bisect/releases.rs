//! Finds the releases that lie between the two sides of a change, in the indexes that the runs used.

use std::collections::{BTreeMap, BTreeSet};

use jiff::civil::Date;
use repro_cache::Lease;
use repro_core::{Error, Host, Result};
use repro_envs::releases::{between, default_python_index};
use repro_model::{INDEX_HEADER, Manager, Release, normalised};
use repro_plan::fetch;
use repro_recorder::{IndexReader, Mirror, Protocol, Settings};
use url::Url;

use super::changes::{Change, Kind};
use crate::recorded::Recorded;

#[derive(Default)]
pub struct History {
    /// The versions or tags in between, from the green side to the red one.
    pub between: Vec<String>,
    days: BTreeMap<String, Date>,
    /// The tags of an action's two commits.
    pub tags: BTreeMap<String, String>,
}

impl History {
    pub fn day_of(&self, version: &str) -> Option<Date> {
        self.days.get(version.split(' ').next()?).copied()
    }
}

pub struct Catalog<'c> {
    pub host: Host<'c>,
    pub lease: &'c Lease<'c>,
    pub runs: [&'c Recorded; 2],
}

impl Catalog<'_> {
    pub fn history(&self, change: &Change) -> Result<History> {
        let (manager, releases) = match change.kind {
            Kind::Pypi => (Manager::Pypi, self.of_pypi(&change.name)?),
            Kind::Conda => (Manager::Conda, self.of_conda(&change.name)?),
            Kind::Action => return self.of_action(change),
            _ => return Ok(History::default()),
        };
        let mut days = BTreeMap::new();
        for Release { version, day } in &releases {
            let Some(day) = *day else { continue };
            days.entry(version.clone())
                .and_modify(|first: &mut Date| *first = day.min(*first))
                .or_insert(day);
        }
        let between = change.range().map(|[from, to]| between(manager, &releases, from, to));
        Ok(History { between: between.unwrap_or_default(), days, tags: BTreeMap::new() })
    }

    /// The addresses of the indexes that steps read.
    fn indexes(&self) -> BTreeSet<Url> {
        let exchanges = self.runs.iter().flat_map(|run| &run.inputs.exchanges);
        let read = exchanges.filter(|exchange| exchange.status == 200);
        let indexes = read.filter(|exchange| exchange.headers.iter().any(|(name, _)| name == INDEX_HEADER));
        indexes.filter_map(|exchange| exchange.url.parse().ok()).collect()
    }

    /// `own` are indexes that the user's own settings name, which may lie on a private network.
    fn reader(&self, own: &[Url]) -> Result<IndexReader<'_>> {
        let indexes = &self.host.sources.indexes;
        let direct = |root: &Url| Mirror {
            protocol: Protocol::Pypi,
            alias: root.clone(),
            root: root.clone(),
            login: None,
        };
        let settings = Settings {
            hosts: self.host.network.hosts.clone(),
            offline: self.host.pins.policy.offline,
            mirrors: repro_core::http::mirrors::listed(indexes).chain(own.iter().map(direct)).collect(),
            ..Settings::default()
        };
        Ok(IndexReader::new(self.lease, settings)?)
    }

    fn of_pypi(&self, name: &str) -> Result<Vec<Release>> {
        let is_its = |page: &Url| {
            page.path().trim_end_matches('/').rsplit('/').next().map(normalised).as_deref() == Some(name)
        };
        let mut pages: BTreeSet<Url> = self.indexes().into_iter().filter(is_its).collect();
        let red = self.runs[1];
        let layers = &red.inputs.environment.layers;
        let mut own = Vec::new();
        let of_pip = layers.iter().filter(|layer| Manager::of_layer(&layer.key) == Manager::Pypi);
        for layer in of_pip.filter(|layer| layer.packages.iter().any(|package| package.name == name)) {
            let options =
                layer.request.iter().filter(|line| line.starts_with("-i ") || line.contains("index-url"));
            let named = options.filter_map(|line| line.rsplit([' ', '=']).next());
            let named: Vec<Url> =
                named.filter_map(|root| format!("{}/", root.trim_end_matches('/')).parse().ok()).collect();
            own.extend(named.iter().filter(|_| !red.record.is_foreign).cloned());
            let python = &self.host.sources.indexes.python;
            let mut roots: Vec<Url> =
                named.into_iter().chain(python.all.iter().map(|index| index.alias.clone())).collect();
            let replaces = |line: &String| line.starts_with("-i ") || line.starts_with("--index-url");
            if !python.replaces_pypi() && !layer.request.iter().any(replaces) {
                roots.extend(default_python_index(self.host.store, layers)?);
            }
            pages.extend(roots.iter().filter_map(|root| root.join(&format!("{name}/")).ok()));
        }
        let reader = self.reader(&own)?;
        // Most of several indexes lack the project.
        let (found, faults): (Vec<_>, Vec<_>) =
            pages.iter().map(|page| reader.python_releases(page, name)).partition(|read| read.is_ok());
        match faults.into_iter().find_map(|read| read.err()).filter(|_| found.is_empty()) {
            Some(cause) => Err(Error::Machine(cause)),
            None => Ok(found.into_iter().flatten().flatten().collect()),
        }
    }

    fn of_conda(&self, name: &str) -> Result<Vec<Release>> {
        let session = self.host.session(self.lease);
        let mut releases = Vec::new();
        let layers = self.runs.iter().flat_map(|run| &run.inputs.environment.layers);
        let of_layers = layers
            .filter(|layer| Manager::of_layer(&layer.key) == Manager::Conda)
            .flat_map(|layer| &layer.packages);
        let channels: BTreeSet<&String> =
            of_layers.filter(|pin| pin.name == name).map(|pin| &pin.source).collect();
        for channel in channels {
            releases.extend(session.conda_releases(channel, name)?);
        }
        let of_steps = self.runs.iter().flat_map(|run| &run.inputs.met.conda).filter(|pin| pin.name == name);
        let channels: BTreeSet<&str> = of_steps.map(|pin| pin.source.as_str()).collect();
        let folders = self.indexes().into_iter().filter(|index| index.path().contains("/repodata.json"));
        let is_its = |folder: &Url| {
            let channel =
                folder.path().rsplit('/').nth(2).filter(|channel| !channel.is_empty()).or(folder.host_str());
            channel.is_some_and(|channel| channels.contains(channel))
        };
        let folders: BTreeSet<Url> =
            folders.filter_map(|index| index.join(".").ok()).filter(is_its).collect();
        let reader = self.reader(&[])?;
        for folder in folders {
            releases.extend(session.conda_releases_in(
                reader.conda_index(&folder).map_err(Error::Machine)?,
                &folder,
                name,
            )?);
        }
        Ok(releases)
    }

    /// An action's releases are its tags of the form `v1.2.3`.
    fn of_action(&self, change: &Change) -> Result<History> {
        let Some([before, after]) = change.range() else { return Ok(History::default()) };
        let mut all = fetch::tags(&self.host, repository_of(&change.name))?;
        let version = |tag: &str| tag.trim_start_matches('v').to_owned();
        all.retain(|(tag, _)| {
            tag.contains('.') && version(tag).bytes().all(|byte| byte.is_ascii_digit() || byte == b'.')
        });
        // `v1.2` follows `v1.2.3`, so of a commit's tags the longest counts.
        all.sort_by_key(|(tag, _)| tag.len());
        let tags: BTreeMap<String, String> = all.into_iter().map(|(tag, commit)| (commit, tag)).collect();
        let releases: Vec<Release> =
            tags.values().map(|tag| Release { version: version(tag), day: None }).collect();
        let ends = tags.get(before).zip(tags.get(after));
        let versions =
            ends.map(|(from, to)| between(Manager::Conda, &releases, &version(from), &version(to)));
        let tag_of = |wanted: String| tags.values().find(|tag| version(tag) == wanted).cloned();
        let between = versions.into_iter().flatten().filter_map(tag_of).collect();
        Ok(History { between, days: BTreeMap::new(), tags })
    }
}

/// Returns the `owner/repository` of an action's name in the lock.
pub fn repository_of(action: &str) -> &str {
    action.split('@').next().unwrap_or(action)
}
