//! Finds the entries that a search nearly matched, by which a client explains its miss.

use repro_cache::KeyOrigin;
use repro_cache::remote::wire::{MAX_ORIGIN_BYTES, NearEntry, NearMisses, NearSearch, ORIGIN};
use repro_model::Digest;

use super::{Namespace, Project};
use crate::{Error, Result, Token};

/// How many of each ref's newest entries are compared with the key.
const COMPARED: u32 = 200;
/// How many of those are returned. Each costs a read of the storage, for what its key was made of.
const NEAREST: usize = 3;
/// How many entries of other refs or paths are returned for each key.
const OUT_OF_REACH: u32 = 10;

impl Project {
    pub fn near_misses(&self, token: &Token, question: &NearSearch) -> Result<NearMisses> {
        let NearSearch { search, pieces, matched } = question;
        let mut readable = Vec::new();
        for scope in search.refs.iter().flat_map(|git_ref| token.scopes_of(git_ref)) {
            let namespace = Namespace::of_entries(&scope, &search.paths);
            match matched {
                Some(key) => readable.extend(self.winner(namespace, key)?),
                None => readable.extend(self.in_namespace(namespace, COMPARED)?),
            }
        }
        // This puts one cell's own past before the entries of its neighbours in a matrix.
        let lacking = |key: &str| pieces.iter().filter(|piece| !key.contains(piece.as_str())).count();
        readable.sort_by_cached_key(|(id, root)| (lacking(&root.name), std::cmp::Reverse(*id)));
        let mut entries = Vec::new();
        for (id, root) in readable.into_iter().take(NEAREST) {
            let origin = root.kind.entry().and_then(|entry| entry.origin).map(|tree| self.origin(tree));
            let origin = origin.transpose()?.flatten();
            entries.extend(root.into_shared_entry(id).map(|entry| NearEntry { entry, origin }));
        }

        let mut elsewhere = self.entries_named(&search.key)?;
        elsewhere.retain(|(_, root)| token.reads(&root.scope));
        elsewhere.truncate(OUT_OF_REACH as usize);
        for start in search.restore_keys.iter().chain([&search.key]).filter(|_| matched.is_none()) {
            elsewhere.extend(self.entries_with_prefix(start, OUT_OF_REACH)?);
        }
        let elsewhere = elsewhere.into_iter().filter(|(_, root)| token.reads(&root.scope));
        let elsewhere = elsewhere.filter_map(|(id, root)| root.into_shared_entry(id));
        let elsewhere =
            elsewhere.filter(|entry| entry.paths != search.paths || !search.refs.contains(&entry.git_ref));
        entries.extend(elsewhere.map(|entry| NearEntry { entry, origin: None }));
        Ok(NearMisses { entries, lost: self.lost_entries(token, search, OUT_OF_REACH as usize) })
    }

    /// Reads what an entry's key was made of. One that is not valid explains nothing, and fails no lookup.
    fn origin(&self, tree: Digest) -> Result<Option<KeyOrigin>> {
        let read = || {
            let (digest, _) =
                self.tree(tree)?.object_at(ORIGIN).ok_or_else(|| Error::invalid("it has no origin"))?;
            self.with_document(digest, MAX_ORIGIN_BYTES, |bytes| {
                serde_json::from_slice(bytes).map_err(Error::invalid)
            })
        };
        match read() {
            Err(Error::NotFound(_) | Error::Invalid(_) | Error::TooLarge(_)) => Ok(None),
            origin => origin.map(Some),
        }
    }
}
