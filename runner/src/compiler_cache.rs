//! Keeps the objects of the compiler cache as cache entries, so that GitHub's rules for refs hold for them.
//!
//! Each cell saves the objects that it has used, under `compiler-cache-SYSTEM-CELL@TIME`. A run that is not clean saves
//! under a ref of its own, which no clean run reads and which never leaves this machine.

use std::collections::HashSet;

use jiff::Timestamp;
use repro_cache::{CacheEntry, CacheRequest, Content, Lease, Loss, Screen};
use repro_core::{Host, Result};
use repro_job::CompiledObjects;
use repro_model::{Digest, LayerId, Outcome, RootfsId, RunRecord};
use repro_plan::JobSpec;

/// Stands for an entry's list of paths. It is no pattern that a workflow would cache.
const PATHS: &str = "(the compiler cache)";
/// How many entries of other cells a job starts with. Each costs a copy.
const MAX_OTHER_CELLS: usize = 3;

/// Names the entries of one cell on one system.
struct Names<'a> {
    spec: &'a JobSpec,
    /// The start of the keys of all cells on that system. Other systems have other compilers.
    shared: String,
    own: String,
    /// The ref of the entries that stay on this machine.
    private_scope: String,
}

impl<'a> Names<'a> {
    fn new(spec: &'a JobSpec, system: &[LayerId]) -> Self {
        let shared = format!("compiler-cache-{}-", &RootfsId::of(system).0.hex()[..12]);
        let own = format!("{shared}{}@", spec.id());
        Self { spec, shared, own, private_scope: format!("{} when not clean", spec.git_ref) }
    }

    fn request(&self, key: &str) -> CacheRequest {
        CacheRequest {
            project: self.spec.project.clone(),
            scopes: self.spec.cache.scopes.clone(),
            key: key.into(),
            paths: vec![PATHS.into()],
            ..CacheRequest::default()
        }
    }

    /// Lists what the store has of all cells on the system, the newest first.
    fn stored(&self, lease: &Lease) -> Result<Vec<CacheEntry>> {
        let mut all = lease.store().entries(Some(&self.spec.project))?;
        all.retain(|entry| entry.paths == [PATHS] && entry.key.starts_with(&self.shared));
        Ok(all)
    }

    fn is_own(&self, entry: &CacheEntry) -> bool {
        entry.key.starts_with(&self.own)
    }
}

/// `alone` is the `cache-mode` that allows this use and no other.
fn mode_allows(spec: &JobSpec, alone: &str) -> bool {
    spec.cache.mode.as_deref().is_none_or(|mode| mode == alone || mode == "write")
}

fn is_private(spec: &JobSpec, record: &RunRecord) -> bool {
    spec.cache.is_private || record.deviations.as_ref().is_some_and(|all| !all.is_empty())
}

/// Finds the entries that a job starts with, and holds them.
pub fn find(
    lease: &Lease,
    spec: &JobSpec,
    system: &[LayerId],
    record: &RunRecord,
) -> Result<Vec<CacheEntry>> {
    if !mode_allows(spec, "read") {
        return Ok(Vec::new());
    }
    let names = Names::new(spec, system);
    // The server is asked for another cell's entry only if there is none of this cell, since it may be large and of no use.
    let first = match lease.find_entry(&names.request(&names.own), false, &())? {
        None => lease.find_entry(&names.request(&names.shared), false, &())?,
        own => own,
    };
    let mut readable = names.stored(lease)?;
    readable.retain(|entry| {
        spec.cache.scopes.contains(&entry.scope)
            || is_private(spec, record) && entry.scope == names.private_scope
    });
    let own_private = readable.iter().find(|entry| entry.scope == names.private_scope && names.is_own(entry));
    // What is older than the cell's own entry was on offer when that was made.
    let since =
        first.iter().chain(own_private).filter(|entry| names.is_own(entry)).map(|entry| entry.created).max();
    let mut cells = HashSet::new();
    let others = readable.iter().filter(|entry| {
        !names.is_own(entry)
            && since.is_none_or(|since| entry.created > since)
            && cells.insert(entry.key.rsplit_once('@').map(|(cell, _)| cell))
    });
    let mut found = Vec::from_iter(first);
    for entry in own_private.into_iter().chain(others.take(MAX_OTHER_CELLS)) {
        if found.iter().all(|known| known.tree != entry.tree) && lease.hold(Content::Tree(entry.tree))? {
            found.push(entry.clone());
        }
    }
    Ok(found)
}

/// Returns the identity of the entry that has the job's objects, for a push to send. A failure is only a warning.
pub fn save(
    host: &Host,
    lease: &Lease,
    spec: &JobSpec,
    record: &RunRecord,
    objects: &CompiledObjects,
    screen: &Screen,
) -> Option<Digest> {
    if objects.used.hits + objects.used.misses == 0
        || !mode_allows(spec, "write-only")
        || host.interrupt.is_aborted()
    {
        return None;
    }
    let _span = tracing::info_span!("save compiler cache").entered();
    let saved = add_entry(host, lease, &Names::new(spec, &objects.system), record, objects, screen);
    let saved = saved
        .inspect_err(|fault| host.warn(&screen.mask(&format!("the compiler cache was not saved: {fault}"))));
    saved.ok().flatten().as_ref().map(CacheEntry::identity)
}

fn add_entry(
    host: &Host,
    lease: &Lease,
    names: &Names,
    record: &RunRecord,
    objects: &CompiledObjects,
    screen: &Screen,
) -> Result<Option<CacheEntry>> {
    let store = lease.store();
    let used = objects.store_used(lease, screen)?;
    if !used.left_out.is_empty() {
        host.note(&format!(
            "the compiler cache leaves out {} of its objects, for a secret in them",
            used.left_out.len()
        ));
    }
    let mut earlier = objects.restored.iter().filter(|entry| names.is_own(entry));
    let mut tree = store.read_tree(used.tree)?;
    // A job that broke off has not come to all that it needs.
    if record.steps.iter().any(|step| !matches!(step.conclusion, Outcome::Success | Outcome::Skipped)) {
        for entry in earlier.clone() {
            tree = store.read_tree(entry.tree)?.overlaid(tree)?;
        }
    }
    let digest = lease.add_tree(&tree)?;
    if let Some(same) = earlier.find(|entry| entry.tree == digest) {
        return Ok(Some(same.clone()));
    }

    let mut request = names.request(&format!("{}{:.3}", names.own, Timestamp::now()));
    if objects.is_private || is_private(names.spec, record) {
        request.is_private = true;
        request.scopes = vec![names.private_scope.clone()];
    }
    let outdated = names.stored(lease)?;
    if lease.add_entry(&request, digest, tree.totals())? {
        for entry in outdated.iter().filter(|entry| names.is_own(entry) && entry.scope == request.scopes[0]) {
            store.drop_entry(entry, Loss::Removed)?;
        }
    }
    Ok(store.entry_of(&request)?)
}
