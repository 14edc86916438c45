//! The cache as a step's action sees it. A restore or a save that fails is only a warning, as on GitHub.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

use repro_cache::{CacheEntry, CacheRequest, KeyOrigin, KeyPart, Tree};
use repro_model::{Digest, Taken};

use super::{ActionStep, Purpose, Request, StepError, StepResult};
use crate::caching::{Cache, Saved, check_keys, path_list};
use crate::github::HOME;
use crate::glob::Glob;
use crate::{Error, Result};

/// What a job remembers between its cache steps.
#[derive(Default)]
pub struct Caches {
    /// The file of stamps for each list of paths.
    stamps: HashMap<Vec<String>, PathBuf>,
    /// What each key was first made of. A later step may get it whole, from an output.
    origins: HashMap<String, KeyOrigin>,
}

/// A key, as its parts: each with the expression that gave it, unless it is literal text.
#[derive(Clone, Default)]
pub struct Keyed(Vec<(Option<String>, String)>);

#[derive(Clone)]
pub struct Wanted {
    pub key: Keyed,
    pub restore_keys: Vec<String>,
    /// One pattern a line.
    pub paths: String,
}

impl Keyed {
    pub fn text(mut self, text: &str) -> Self {
        self.0.push((None, text.into()));
        self
    }

    /// A miss may say that `name` changed.
    pub fn value(mut self, name: &str, value: &str) -> Self {
        self.0.push((Some(name.into()), value.into()));
        self
    }

    /// Gives the last part another value.
    pub fn with_last(mut self, value: &str) -> Self {
        self.0.last_mut().into_iter().for_each(|last| last.1 = value.into());
        self
    }

    pub fn then(mut self, rest: Self) -> Self {
        self.0.extend(rest.0);
        self
    }

    pub fn whole(&self) -> String {
        self.0.iter().map(|(_, value)| value.as_str()).collect::<String>().trim().into()
    }
}

impl Request<'_> {
    /// With `--skip` or `--as-of`, the cached folders get other content under the same key. Such entries have a scope of
    /// their own, so that only runs with the same options find them.
    fn scopes_of_entries(&self) -> Vec<String> {
        let options = self.runner.options;
        let skipped: BTreeSet<_> = options.skip.iter().map(|step| format!(" --skip {step}")).collect();
        let dated = options.pins.policy.as_of.map(|day| format!(" --as-of {day}"));
        let unusual: String = skipped.into_iter().chain(dated).collect();
        let scopes = self.cache_scopes();
        let own = scopes.first().filter(|_| !unusual.is_empty()).map(|own| format!("{own} with{unusual}"));
        // Today's entries would bring today's packages into a run of another day.
        let usual = scopes.into_iter().filter(|_| options.pins.policy.as_of.is_none());
        own.into_iter().chain(usual).collect()
    }
}

impl ActionStep<'_, '_> {
    /// The input `key`.
    pub fn key(&self) -> Keyed {
        let parts = Keyed(self.inputs.key_parts.clone());
        if parts.whole() == self.input("key") { parts } else { Keyed::default().text(self.input("key")) }
    }

    /// `hashFiles` of patterns, one a line.
    pub fn hash_files(&self, patterns: &str) -> StepResult<String> {
        self.job.hashes.hash(self.files(), self.workspace(), &[patterns.into()]).map_err(StepError::Failed)
    }

    /// Returns the key of the entry that was found.
    pub fn restore_cache(&mut self, wanted: &Wanted, lookup_only: bool) -> StepResult<Option<String>> {
        if !self.may_use_cache("read")? {
            return Ok(None);
        }
        let found = match self.recorded().next() {
            Some(Taken::Cache { found: Some((key, tree)) }) => {
                self.with_cache(wanted, "restored", |cache| Ok(cache.write(*tree)?))?;
                self.print(&format!("Cache `{key}` restored from the record"))?;
                Some((key.clone(), *tree))
            }
            _ if self.request().repeat.is_some_and(|repeat| repeat.is_sealed()) => None,
            _ => self.look_up(wanted, lookup_only)?,
        };
        let (own, key) = (wanted.key.whole(), found.as_ref().map(|(key, _)| key.clone()));
        self.take(Taken::Cache { found });
        Ok(key.map(|key| if key == self.job.log.masker.disguise(&own) { own } else { key }))
    }

    /// Returns the entry's key, and the tree that was written.
    fn look_up(&mut self, wanted: &Wanted, lookup_only: bool) -> StepResult<Option<(String, Digest)>> {
        let Some(restored) = self.with_cache(wanted, "restored", |cache| cache.restore(lookup_only))? else {
            return Ok(None);
        };
        self.print(&restored.describe())?;
        self.note_restored(restored.entry.as_ref().filter(|_| !lookup_only));
        let nothing = lookup_only.then(|| self.lease().add_tree(&Tree::default())).transpose()?;
        Ok(restored.entry.map(|entry| (entry.key, nothing.unwrap_or(entry.tree))))
    }

    pub(super) fn note_restored(&mut self, entry: Option<&CacheEntry>) {
        self.job.inputs.entries.extend(entry.map(CacheEntry::identity));
        // What is built on a private entry may hold what that does.
        self.job.is_private |= entry.is_some_and(|entry| entry.is_private);
        if entry.is_some_and(|entry| entry.is_private && !entry.is_tokens_own) {
            self.job.note_deviation(repro_model::Deviation::Cache);
        }
    }

    pub(super) fn note_saved(&mut self, request: &CacheRequest) -> StepResult {
        let entry = self.lease().store().entry_of(request)?;
        self.job.inputs.entries.extend(entry.as_ref().map(CacheEntry::identity));
        Ok(())
    }

    /// Whether this is a build, and repeats no earlier run.
    pub(super) fn saves(&self) -> bool {
        self.job.purpose == Purpose::Run && self.request().repeat.is_none()
    }

    /// `alone` is the `cache-mode` that allows this use and no other. It says so if the job's forbids it.
    pub(super) fn may_use_cache(&mut self, alone: &str) -> StepResult<bool> {
        if self.job.purpose == Purpose::Pin {
            return Ok(false);
        }
        let forbidding = self.request().cache_mode().filter(|mode| mode != alone && mode != "write");
        forbidding.map_or(Ok(true), |mode| {
            self.print(&format!("Cache not used: `cache-mode` is {mode}")).map(|()| false)
        })
    }

    pub(super) fn may_save_cache(&mut self) -> StepResult<bool> {
        if !self.saves() {
            return self.print("Cache not saved: only `repro build` saves").map(|()| false);
        }
        self.may_use_cache("write-only")
    }

    pub fn save_cache(&mut self, wanted: &Wanted) -> StepResult {
        if !self.may_save_cache()? {
            return Ok(());
        }
        let save = |cache: Cache| cache.save().map(|saved| (saved.describe(cache.request), saved));
        let (saved, request) = (self.with_cache(wanted, "saved", save)?, self.cache_request(wanted));
        self.note_saved(&request)?;
        match saved {
            Some((line, Saved::NothingMatched | Saved::HoldsSecret(_))) => self.warn(&line),
            Some((line, Saved::New(_) | Saved::Present)) => self.print(&line),
            None => Ok(()),
        }
    }

    fn with_cache<T>(
        &mut self,
        wanted: &Wanted,
        done: &str,
        work: impl FnOnce(Cache) -> Result<T>,
    ) -> StepResult<Option<T>> {
        check_keys(&wanted.key.whole(), &wanted.restore_keys)?;
        let glob = &Glob::new(&wanted.paths, self.workspace(), HOME.as_ref()).map_err(StepError::Failed)?;
        let (request, lease) = (&self.cache_request(wanted), self.lease());
        let stamps = match self.job.caches.stamps.get(&request.paths) {
            Some(known) => known.clone(),
            None => lease.directory("stamps")?.join("stamps"),
        };
        self.job.caches.stamps.insert(request.paths.clone(), stamps.clone());
        match work(Cache {
            lease,
            files: self.files(),
            near: Some((self.home(), HOME.as_ref())),
            request,
            glob,
            stamps,
            spared: None,
            screen: self.screen(),
            meter: &self.limits,
        }) {
            Err(Error::Store(fault)) => {
                self.warn(&format!("the cache was not {done}: {fault}")).map(|()| None)
            }
            result => Ok(Some(result?)),
        }
    }

    pub(super) fn cache_request(&mut self, wanted: &Wanted) -> CacheRequest {
        let job = &mut *self.job;
        let hide = |text: &str| job.log.masker.disguise(text);
        let part = |(expression, value): &(Option<String>, String)| KeyPart {
            expression: expression.as_deref().map(hide),
            value: hide(value),
            files: job.hashes.behind(value).into_iter().map(|(path, digest)| (hide(&path), digest)).collect(),
        };
        let (key, parts) = (hide(&wanted.key.whole()), wanted.key.0.iter().map(part).collect());
        CacheRequest {
            project: job.record.project.clone(),
            scopes: job.request.scopes_of_entries(),
            is_private: job.is_private,
            restore_keys: wanted.restore_keys.iter().map(|key| hide(key)).collect(),
            paths: path_list(&hide(&wanted.paths)),
            origin: job.caches.origins.entry(key.clone()).or_insert(KeyOrigin { parts }).clone(),
            key,
        }
    }
}
