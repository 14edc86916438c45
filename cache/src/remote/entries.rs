//! Cache entries on the server.

use std::time::Duration;

use repro_model::Digest;
use reqwest::Method;

use super::Remote;
use super::wire::{Access, MAX_ORIGIN_BYTES, NewEntry, ORIGIN, Search, SharedEntry};
use crate::shared_entries::entry_of;
use crate::{CacheEntry, CacheRequest, Content, Entry, Lease, Meter, Node, Result, Tree};

impl Lease<'_> {
    /// Finds the entry to restore, in the store or on its server, and holds it. That counts as a use of the entry.
    /// With `lookup_only`, no content is fetched.
    pub fn find_entry(
        &self,
        request: &CacheRequest,
        lookup_only: bool,
        meter: &dyn Meter,
    ) -> Result<Option<CacheEntry>> {
        self.store.drop_partial_entries()?;
        let own = self.find_own_entry(request)?;
        let Some(remote) = self.store.remote() else { return Ok(own) };
        let better = remote
            .if_possible(|remote| remote.better_entry(self, request, own.as_ref(), lookup_only, meter))?;
        Ok(better.flatten().or(own))
    }
}

impl Remote {
    /// Returns the server's entry for the request, if it is better than `own`, the store's. Where both have the same
    /// key the server's wins, so that all readers agree.
    ///
    /// Unless `lookup_only` is set, the entry is fetched into the store, and the lease holds it.
    fn better_entry(
        &self,
        lease: &Lease,
        request: &CacheRequest,
        own: Option<&CacheEntry>,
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
            Some(entry) if self.take(lease.packing_batch()?, &[Content::Tree(entry.tree)], meter)? => {
                lease.adopt_entry(entry, request).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// Sends an entry. Returns false if the server already had one of that name.
    pub fn push_entry(&self, lease: &Lease, entry: &CacheEntry, meter: &dyn Meter) -> Result<bool> {
        let CacheEntry { scope: git_ref, key, paths, tree, .. } = entry.clone();
        let project = self.writable()?;
        lease.require(Content::Tree(tree))?;
        let origin = origin_tree(lease, entry)?;
        let trees = Vec::from_iter(origin.into_iter().chain([tree]));
        let body = NewEntry { project, git_ref, key, paths, tree, origin };
        Ok(self.commit(lease.store, &trees, "entries", &body, meter)?.created)
    }

    /// Returns the project's name, or an error if the token may not write.
    pub(super) fn writable(&self) -> Result<String> {
        let session = self.session()?;
        if session.scope < Access::Write {
            Err(self.fault("the token may only read"))
        } else {
            Ok(session.project)
        }
    }

    /// Returns the project's newest thousand entries.
    pub fn entries(&self) -> Result<Vec<CacheEntry>> {
        self.on_entries(Method::GET, self.route("entries")?)
    }

    /// Removes the entries that have this key, and returns them.
    pub fn remove_entries(&self, key: &str) -> Result<Vec<CacheEntry>> {
        let mut url = self.route("entries")?;
        url.query_pairs_mut().append_pair("key", key);
        self.on_entries(Method::DELETE, url)
    }

    fn on_entries(&self, method: Method, url: url::Url) -> Result<Vec<CacheEntry>> {
        let project = self.session()?.project;
        let found: Vec<SharedEntry> = self.ask(method, url)?;
        Ok(found.into_iter().map(|found| entry_of(&project, found)).collect())
    }
}

/// Stores what the entry's key was made of as a tree of one file, if that is known and not too large.
fn origin_tree(lease: &Lease, entry: &CacheEntry) -> Result<Option<Digest>> {
    let origin = lease.store.origin_of(entry)?;
    let document = serde_json::to_vec(&origin)?;
    if origin.parts.is_empty() || document.len() as u64 > MAX_ORIGIN_BYTES {
        return Ok(None);
    }
    let batch = lease.batch()?;
    let (digest, size) = batch.add(document.as_slice())?;
    let node = Node::File { mode: 0o644, size, digest, crc: None };
    let tree =
        batch.add_tree(&Tree::new(vec![Entry { path: ORIGIN.into(), mtime: None, node, owner: None }])?)?;
    batch.commit(Content::Tree(tree))?;
    Ok(Some(tree))
}
