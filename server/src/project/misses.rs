//! Remembers which keys were missed and why, and which entries are gone.

use std::collections::HashMap;

use jiff::Timestamp;
use repro_cache::remote::wire::{LostEntry, Search};
use repro_model::Digest;

use super::Project;
use crate::facts::{Fact, Id, Lost, Miss, Root};
use crate::{Result, Token, locked};

/// A replica remembers this many missed keys and this many lost entries, and forgets the oldest beyond them.
const REMEMBERED: usize = 2000;
/// A replica writes at most this many missed keys to the log in a minute. The hit rate counts the others too.
const MAX_UNWRITTEN: usize = 200;

#[derive(Default)]
pub struct Misses {
    written: HashMap<String, MissedKey>,
    unwritten: HashMap<String, Miss>,
    lost: Vec<(Timestamp, Lost)>,
}

/// All the misses of one key, with one list of paths, on one ref.
#[derive(Clone)]
pub struct MissedKey {
    pub id: String,
    pub miss: Miss,
    /// When the causes in `miss` were reported.
    reported: Timestamp,
}

fn id_of(miss: &Miss) -> String {
    Digest::of(serde_json::json!([miss.scope, miss.key, miss.paths]).to_string()).hex()[..16].into()
}

fn merge(all: &mut HashMap<String, MissedKey>, miss: Miss) {
    let id = id_of(&miss);
    let new =
        || MissedKey { id: id.clone(), miss: Miss { lookups: 0, ..miss.clone() }, reported: Timestamp::MIN };
    let known = all.entry(id.clone()).or_insert_with(new);
    known.miss.lookups = known.miss.lookups.saturating_add(miss.lookups);
    // Facts come in any order, so their times decide which is the latest.
    if miss.at >= known.miss.at {
        known.miss.at = miss.at;
        known.miss.matched = miss.matched;
    }
    if miss.causes.is_some() && miss.at >= known.reported {
        known.reported = miss.at;
        known.miss.causes = miss.causes;
    }
}

impl Misses {
    pub fn apply(&mut self, misses: Vec<Miss>) {
        for miss in misses {
            merge(&mut self.written, miss);
        }
        if self.written.len() > 2 * REMEMBERED {
            let mut all: Vec<_> = self.written.drain().collect();
            all.sort_by_key(|(_, missed)| std::cmp::Reverse(missed.miss.at));
            self.written.extend(all.into_iter().take(REMEMBERED));
        }
    }

    pub fn apply_losses(&mut self, time: Timestamp, lost: Vec<Lost>) {
        self.lost.extend(lost.into_iter().map(|lost| (time, lost)));
        self.lost.sort_by_key(|(time, _)| std::cmp::Reverse(*time));
        self.lost.truncate(REMEMBERED);
    }

    pub fn take_unwritten(&mut self) -> Vec<Miss> {
        self.unwritten.drain().map(|(_, miss)| miss).collect()
    }
}

impl Project {
    /// Counts a lookup that did not find its exact key. It is written to the log with the project's activity.
    pub fn count_miss(&self, miss: Miss) {
        let unwritten = &mut locked(&self.misses).unwritten;
        let has_room = unwritten.len() < MAX_UNWRITTEN;
        let id = id_of(&miss);
        match unwritten.get_mut(&id) {
            Some(known) => *known = Miss { lookups: known.lookups + miss.lookups, ..miss },
            None if has_room => _ = unwritten.insert(id, miss),
            None => {}
        }
    }

    /// Writes a miss with its causes to the log.
    pub fn report_miss(&self, miss: Miss) -> Result<()> {
        self.append(Id::new(), Fact::CacheUse { reused: 0, misses: vec![miss] })
    }

    /// Returns the missed keys that the token may see, the latest first.
    pub fn missed_keys(&self, token: &Token) -> Vec<MissedKey> {
        let misses = locked(&self.misses);
        let mut all = misses.written.clone();
        for miss in misses.unwritten.values() {
            merge(&mut all, miss.clone());
        }
        let mut all: Vec<_> = all.into_values().filter(|missed| token.reads(&missed.miss.scope)).collect();
        all.sort_by(|one, other| (other.miss.at, &one.id).cmp(&(one.miss.at, &other.id)));
        all
    }

    /// Drops these roots, and notes the keys of the entries among them, so that a later miss can be explained.
    pub fn drop_roots(&self, ids: Vec<Id>, is_evicted: bool) -> Result<()> {
        let mut lost = Vec::new();
        for id in &ids {
            let Some(root) = self.root(*id)?.filter(|_| lost.len() < REMEMBERED) else { continue };
            // An entry that lost the race for its name was never found, and so is not missed.
            if let Some(entry) = root.kind.entry()
                && self.is_winner(*id, &root)?
            {
                let paths = entry.paths.to_vec();
                let Root { scope, name: key, .. } = root;
                lost.push(Lost { scope, key, paths, is_evicted });
            }
        }
        self.append_about(Fact::Dropped, ids)?;
        if lost.is_empty() { Ok(()) } else { self.append(Id::new(), Fact::Lost(lost)) }
    }

    /// Returns the dropped entries that this search would have found, the latest first.
    pub fn lost_entries(&self, token: &Token, search: &Search, limit: usize) -> Vec<LostEntry> {
        let matches = |lost: &Lost| {
            token.scopes_of(&lost.scope.git_ref).any(|scope| scope == lost.scope)
                && search.refs.contains(&lost.scope.git_ref)
                && search.paths == lost.paths
                && search.restore_keys.iter().chain([&search.key]).any(|start| lost.key.starts_with(start))
        };
        let misses = locked(&self.misses);
        let mut found: Vec<_> = misses.lost.iter().filter(|(_, lost)| matches(lost)).collect();
        found.sort_by_key(|(_, lost)| lost.key != search.key);
        let entry = |(at, lost): &(Timestamp, Lost)| LostEntry {
            key: lost.key.clone(),
            evicted: lost.is_evicted,
            at: *at,
        };
        found.into_iter().take(limit).map(entry).collect()
    }
}
