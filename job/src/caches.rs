//! The cache as a job's steps see it. A restore or a save that fails is only a warning, as on GitHub.

use std::collections::HashMap;
use std::path::PathBuf;

use repro_builtins::{CacheQuery, path_list};
use repro_cache::{CacheEntry, CacheRequest, KeyOrigin, KeyPart, Tree};
use repro_core::{Error, Glob, HOME, Result, StepError, StepResult};
use repro_model::{Deviation, Taken};

use crate::cache_entry::{Cache, Saved, check_keys};
use crate::context::JobContext;
use crate::handler::StepContext;
use crate::inputs::CacheAnswer;
use crate::machine::Machine;

pub struct Caches<'a> {
    job: JobContext<'a>,
    /// The file of stamps for each list of paths.
    stamps: HashMap<Vec<String>, PathBuf>,
    /// What each key was first made of. A later step may get it whole, from an output.
    origins: HashMap<String, KeyOrigin>,
    /// What the job saves never leaves this machine.
    pub is_private: bool,
}

/// The `cache-mode` that allows only to restore, and the one that allows only to save.
pub const READ: &str = "read";
pub const WRITE_ONLY: &str = "write-only";

impl<'a> Caches<'a> {
    pub fn new(job: JobContext<'a>) -> Self {
        Self { job, stamps: HashMap::new(), origins: HashMap::new(), is_private: job.spec.cache.is_private }
    }

    /// Returns the key of the entry that was found.
    pub fn restore(
        &mut self,
        query: &CacheQuery,
        lookup_only: bool,
        machine: &Machine,
        step: &mut StepContext,
    ) -> StepResult<Option<String>> {
        if !self.mode_allows(READ, step)? {
            return Ok(None);
        }
        let job = self.job;
        let key = step.next_input();
        let answer = self.with_cache(query, "restored", machine, step, |cache| {
            job.inputs.restore_cache(key, cache, lookup_only)
        })?;
        let found = match answer.unwrap_or(CacheAnswer::Nothing) {
            CacheAnswer::Nothing => None,
            CacheAnswer::Given { key, tree, note } => {
                step.print(&note)?;
                Some((key, tree))
            }
            CacheAnswer::Searched(restored) => {
                step.print(&restored.describe())?;
                self.note_restored(restored.entry.as_ref().filter(|_| !lookup_only), step);
                // The record has the tree that was written, which for a mere lookup is the empty one.
                let nothing = lookup_only.then(|| job.lease.add_tree(&Tree::default())).transpose()?;
                restored.entry.map(|entry| (entry.key, nothing.unwrap_or(entry.tree)))
            }
        };
        let key = found.as_ref().map(|(key, _)| key.clone());
        step.take_in(Taken::Cache { found });
        // A stored key has its secrets disguised, and the step must still find it equal to its own.
        let own = query.key.whole();
        Ok(key.map(|key| if key == step.log.masker.disguise(&own) { own } else { key }))
    }

    pub fn save(&mut self, query: &CacheQuery, machine: &Machine, step: &mut StepContext) -> StepResult {
        if !self.may_save(step)? {
            return Ok(());
        }
        let saved = self.with_cache(query, "saved", machine, step, |cache| cache.save())?;
        let request = self.request(query, step);
        self.note_saved(&request, step)?;
        match saved {
            Some(refused @ (Saved::NothingMatched | Saved::HoldsSecret(_))) => {
                step.warn(&refused.describe(&request))
            }
            Some(saved) => step.print(&saved.describe(&request)),
            None => Ok(()),
        }
    }

    pub fn note_restored(&mut self, entry: Option<&CacheEntry>, step: &mut StepContext) {
        let Some(entry) = entry else { return };
        step.consumed.entries.insert(entry.identity());
        // What is built on a private entry may hold what that does.
        self.is_private |= entry.is_private;
        if entry.is_private && !entry.is_tokens_own {
            step.record.deviations.get_or_insert_default().insert(Deviation::Cache);
        }
    }

    pub fn note_saved(&self, request: &CacheRequest, step: &mut StepContext) -> StepResult {
        let entry = self.job.lease.store().entry_of(request)?;
        step.consumed.entries.extend(entry.as_ref().map(CacheEntry::identity));
        Ok(())
    }

    /// `alone` is the `cache-mode` that allows this use and no other. If the job's mode forbids it, the log says so.
    pub fn mode_allows(&self, alone: &str, step: &mut StepContext) -> StepResult<bool> {
        let Some(mode) = self.job.spec.cache.mode.as_ref().filter(|mode| *mode != alone && *mode != "write")
        else {
            return Ok(true);
        };
        step.print(&format!("Cache not used: `cache-mode` is {mode}"))?;
        Ok(false)
    }

    pub fn may_save(&self, step: &mut StepContext) -> StepResult<bool> {
        if !self.job.outputs.caches {
            step.print("Cache not saved: only `repro build` saves")?;
            return Ok(false);
        }
        self.mode_allows(WRITE_ONLY, step)
    }

    /// Returns `None`, after a warning, if the files or the store keep `work` from being `done`.
    fn with_cache<T>(
        &mut self,
        query: &CacheQuery,
        done: &str,
        machine: &Machine,
        step: &mut StepContext,
        work: impl FnOnce(&Cache) -> Result<T>,
    ) -> StepResult<Option<T>> {
        let _span = tracing::info_span!("cache", to_be = done).entered();
        check_keys(&query.key.whole(), &query.restore_keys)?;
        let glob =
            &Glob::new(&query.paths, step.state.workspace(), HOME.as_ref()).map_err(StepError::Failed)?;
        let request = &self.request(query, step);
        let lease = self.job.lease;
        let stamps = match self.stamps.get(&request.paths) {
            Some(known) => known.clone(),
            None => lease.directory("stamps")?.join("stamps"),
        };
        self.stamps.insert(request.paths.clone(), stamps.clone());
        let cache = Cache {
            lease,
            files: machine.files(),
            near: Some((&machine.home, HOME.as_ref())),
            request,
            glob,
            stamps,
            spared: None,
            rights: Some(machine.rights()),
            screen: step.log.masker.screen(),
            meter: &step.limits,
        };
        match work(&cache) {
            Err(fault @ (Error::Store(_) | Error::Io(_))) => {
                step.warn(&format!("the cache was not {done}: {fault}"))?;
                Ok(None)
            }
            result => Ok(Some(result?)),
        }
    }

    /// The query as the store takes it, with no secret in it.
    pub fn request(&mut self, query: &CacheQuery, step: &StepContext) -> CacheRequest {
        let hide = |text: &str| step.log.masker.disguise(text);
        let part = |(expression, value): &(Option<String>, String)| KeyPart {
            expression: expression.as_deref().map(hide),
            value: hide(value),
            files: step
                .state
                .hashes
                .behind(value)
                .into_iter()
                .map(|(path, digest)| (hide(&path), digest))
                .collect(),
        };
        let key = hide(&query.key.whole());
        let parts = query.key.0.iter().map(part).collect();
        CacheRequest {
            project: self.job.spec.project.clone(),
            scopes: self.job.spec.cache.entry_scopes.clone(),
            is_private: self.is_private,
            restore_keys: query.restore_keys.iter().map(|key| hide(key)).collect(),
            paths: path_list(&hide(&query.paths)),
            origin: self.origins.entry(key.clone()).or_insert(KeyOrigin { parts }).clone(),
            key,
        }
    }
}
