//! Cache entries on the server.

use std::time::Duration;

use reqwest::Method;

use super::Remote;
use super::wire::{Access, NewEntry, Search, SharedEntry};
use crate::{CacheEntry, CacheRequest, Content, Lease, Meter, Result};

impl Remote {
    /// The server's choice for the request, if the store's own is no better. For one name the server's wins, so
    /// that all readers agree. Unless `lookup_only` is set, it becomes an entry of the store, which the lease holds.
    pub(crate) fn better_entry(
        &self,
        lease: &Lease,
        (request, own): (&CacheRequest, Option<&CacheEntry>),
        lookup_only: bool,
        meter: &dyn Meter,
    ) -> Result<Option<CacheEntry>> {
        let CacheRequest { scopes: refs, key, restore_keys, paths, .. } = request.clone();
        let found: Option<SharedEntry> =
            self.post("lookup", &Search { refs, key, restore_keys, paths }, Duration::ZERO)?;
        let is_better = |entry: &CacheEntry| match (request.rank(entry), own) {
            (None, _) => false,
            _ if lease.store.is_partial(entry) => false,
            (_, None) => true,
            (rank, Some(own)) if rank != request.rank(own) => rank < request.rank(own),
            (_, Some(own)) if own.key == entry.key => own.tree != entry.tree,
            (_, Some(own)) => own.created < entry.created,
        };
        match found.map(|found| entry_of(&request.project, found)).filter(is_better) {
            Some(entry) if lookup_only => Ok(Some(entry)),
            Some(entry) if self.take(lease, &[Content::Tree(entry.tree)], meter)? => {
                lease.adopt_entry(entry, request).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// Says whether the server had none of that name.
    pub fn push_entry(&self, lease: &Lease, entry: &CacheEntry, meter: &dyn Meter) -> Result<bool> {
        let CacheEntry { scope: git_ref, key, paths, tree, .. } = entry.clone();
        let body = NewEntry { project: self.writable()?, git_ref, key, paths, tree };
        lease.require(Content::Tree(tree))?;
        Ok(self.commit(lease.store, &[tree], ("entries", &body), meter)?.created)
    }

    /// The project's name, if the token may write.
    pub(super) fn writable(&self) -> Result<String> {
        let session = self.session()?;
        if session.scope < Access::Write {
            Err(self.fault("the token may only read"))
        } else {
            Ok(session.project)
        }
    }

    /// The newest thousand.
    pub fn entries(&self) -> Result<Vec<CacheEntry>> {
        self.on_entries(Method::GET, self.route("entries")?)
    }

    /// Returns the entries that had this key.
    pub fn remove_entries(&self, key: &str) -> Result<Vec<CacheEntry>> {
        let mut url = self.route("entries")?;
        url.query_pairs_mut().append_pair("key", key);
        self.on_entries(Method::DELETE, url)
    }

    fn on_entries(&self, method: Method, url: url::Url) -> Result<Vec<CacheEntry>> {
        let (project, found) = (self.session()?.project, self.ask::<Vec<SharedEntry>>(method, url)?);
        Ok(found.into_iter().map(|found| entry_of(&project, found)).collect())
    }
}

fn entry_of(project: &str, shared: SharedEntry) -> CacheEntry {
    let SharedEntry { git_ref: scope, own, key, paths, tree, totals, created } = shared;
    CacheEntry {
        id: 0,
        project: project.into(),
        key,
        scope,
        paths,
        tree,
        totals,
        created,
        used: created,
        is_private: own,
        is_tokens_own: own,
    }
}
