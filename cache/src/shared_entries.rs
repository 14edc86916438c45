//! The server's entries as the store sees them, and what the server knows about a miss.

use std::collections::HashMap;

use repro_model::Digest;

use crate::api::client::Remote;
use crate::api::wire::{
    Access, LostEntry, MAX_MISS_BYTES, MissReport, NearEntry, NearMisses, NearSearch, Search, SharedEntry,
};
use crate::{CacheEntry, CacheRequest, KeyOrigin, Result, Store};

/// The entries on the server that may explain a miss.
#[derive(Default)]
pub struct ServerEntries {
    pub entries: Vec<CacheEntry>,
    /// What the keys of the nearest entries were made of, by the entries' identities.
    pub origins: HashMap<Digest, KeyOrigin>,
    pub lost: Vec<LostEntry>,
}

pub fn entry_of(project: &str, shared: SharedEntry) -> CacheEntry {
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

impl Store {
    /// Asks the server, if there is one, for the entries that nearly match. The question holds only the keys, so the
    /// comparison of files stays on this machine.
    pub(crate) fn server_entries(
        &self,
        request: &CacheRequest,
        found: Option<&CacheEntry>,
    ) -> Result<ServerEntries> {
        let mut known = ServerEntries::default();
        let Some(remote) = self.remote() else { return Ok(known) };
        let CacheRequest { scopes: refs, key, restore_keys, paths, origin, .. } = request.clone();
        let question = NearSearch {
            search: Search { refs, key, restore_keys, paths },
            pieces: origin
                .parts
                .into_iter()
                .filter(|part| part.files.is_empty())
                .map(|part| part.value)
                .collect(),
            matched: found.map(|entry| entry.key.clone()),
        };
        let answer: NearMisses =
            remote.if_possible(|remote| remote.post_if_known("near", &question))?.unwrap_or_default();
        for NearEntry { entry, origin } in answer.entries {
            let entry = entry_of(&request.project, entry);
            known.origins.extend(origin.map(|origin| (entry.identity(), origin)));
            known.entries.push(entry);
        }
        Ok(ServerEntries { lost: answer.lost, ..known })
    }

    /// Tells the server why a lookup missed, if the token may write. The causes of a private request may name
    /// uncommitted files, and so stay here.
    pub(crate) fn report_miss(
        &self,
        request: &CacheRequest,
        found: Option<&CacheEntry>,
        causes: serde_json::Value,
    ) -> Result<()> {
        let Some(remote) = self.remote().filter(|_| !request.is_private) else { return Ok(()) };
        let report = MissReport {
            git_ref: request.scopes.first().cloned().unwrap_or_default(),
            key: request.key.clone(),
            paths: request.paths.clone(),
            matched: found.map(|entry| entry.key.clone()),
            causes,
        };
        let send = |remote: &Remote| {
            if remote.session()?.scope < Access::Write || serde_json::to_vec(&report)?.len() > MAX_MISS_BYTES
            {
                return Ok(serde_json::Value::Null);
            }
            remote.post_if_known("misses", &report)
        };
        remote.if_possible(send).map(drop)
    }
}
