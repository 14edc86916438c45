//! Cache entries: trees under keys, found by GitHub's rules.

use jiff::Timestamp;
use repro_model::Digest;
use rusqlite::{Connection, Row};
use serde::{Deserialize, Serialize};

use crate::index::{amount, json, now, time};
use crate::remote::Remote;
use crate::{Content, Error, KeyOrigin, Lease, Meter, Result, Store, Totals};

const COLUMNS: &str = "id, project, key, scope, paths, tree, files, bytes, created, used, is_private";
/// A third value of the column `is_private`, which also reads as true.
const TOKENS_OWN: u8 = 2;
/// GitHub's limits.
const MAX_KEY_LENGTH: usize = 512;
const MAX_KEYS: usize = 10;

/// It never changes. Its project, key, scope and paths name it.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct CacheEntry {
    #[serde(skip)]
    pub(crate) id: i64,
    pub project: String,
    pub key: String,
    /// The ref that saved it.
    #[serde(rename = "ref")]
    pub scope: String,
    /// As they were written. GitHub calls their digest the entry's version.
    pub paths: Vec<String>,
    #[serde(rename = "digest")]
    pub tree: Digest,
    #[serde(flatten)]
    pub totals: Totals,
    pub created: Timestamp,
    pub used: Timestamp,
    /// It is never sent to a server.
    #[serde(rename = "private")]
    pub is_private: bool,
    /// It is private only because the server keeps it for one token, and came of no edits.
    #[serde(skip)]
    pub is_tokens_own: bool,
}

impl CacheEntry {
    /// How a run's record names it.
    pub fn identity(&self) -> Digest {
        Digest::of(serde_json::json!([self.key, self.scope, self.paths, self.tree]).to_string())
    }
}

/// What a restore looks for, and what a save then writes.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct CacheRequest {
    pub project: String,
    /// The refs that may be read, in order. Only the first is written.
    pub scopes: Vec<String>,
    pub key: String,
    pub restore_keys: Vec<String>,
    pub paths: Vec<String>,
    pub origin: KeyOrigin,
    /// What it saves is never sent to a server.
    pub is_private: bool,
}

/// Why an entry is gone.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Loss {
    Evicted,
    Removed,
    Damaged,
}

pub fn check_keys(key: &str, restore_keys: &[String]) -> Result<(), String> {
    if key.is_empty() || restore_keys.iter().any(String::is_empty) {
        return Err("a cache key cannot be empty".into());
    }
    if restore_keys.len() >= MAX_KEYS {
        return Err(format!("a lookup takes at most {MAX_KEYS} keys"));
    }
    for key in restore_keys.iter().map(String::as_str).chain([key]) {
        if key.chars().count() > MAX_KEY_LENGTH {
            return Err(format!("a cache key has at most {MAX_KEY_LENGTH} characters"));
        }
        if key.contains(',') {
            return Err(format!("the cache key `{key}` holds a comma, which GitHub refuses"));
        }
    }
    Ok(())
}

impl CacheRequest {
    /// The lower, the sooner the request chooses the entry. `None` if it never does.
    pub(crate) fn rank(&self, entry: &CacheEntry) -> Option<(usize, usize)> {
        let by_scope =
            self.scopes.iter().position(|scope| *scope == entry.scope && entry.paths == self.paths);
        by_scope.zip(self.rank_of_key(&entry.key))
    }

    fn rank_of_key(&self, key: &str) -> Option<usize> {
        let starts = [&self.key].into_iter().chain(&self.restore_keys).map(|start| key.starts_with(start));
        [key == self.key].into_iter().chain(starts).position(|fits| fits)
    }

    /// The one of `entries`, which are the newest first, that the keys choose.
    pub(crate) fn choose<'a>(&self, entries: impl Iterator<Item = &'a CacheEntry>) -> Option<&'a CacheEntry> {
        let ranked = entries.filter_map(|entry| Some((self.rank_of_key(&entry.key)?, entry)));
        ranked.min_by_key(|(rank, _)| *rank).map(|(_, entry)| entry)
    }
}

impl Lease<'_> {
    /// Finds the entry to restore, in the store or on its server, and holds it. That counts as a use. With
    /// `lookup_only`, nothing is fetched.
    pub fn find_entry(
        &self,
        request: &CacheRequest,
        lookup_only: bool,
        meter: &dyn Meter,
    ) -> Result<Option<CacheEntry>> {
        self.store.drop_partial_entries()?;
        let own = self.find_own_entry(request)?;
        let better = |remote: &Remote| remote.better_entry(self, (request, own.as_ref()), lookup_only, meter);
        Ok(self
            .store
            .remote()
            .map(|remote| remote.if_possible(better))
            .transpose()?
            .flatten()
            .flatten()
            .or(own))
    }

    fn find_own_entry(&self, request: &CacheRequest) -> Result<Option<CacheEntry>> {
        let _deferred = self.store.defer_collection()?;
        loop {
            let entries = self.store.entries(Some(&request.project))?;
            let ranked = entries.iter().filter_map(|entry| Some((request.rank(entry)?, entry)));
            let Some((_, entry)) = ranked.min_by_key(|(rank, _)| *rank) else { return Ok(None) };
            if self.hold(Content::Tree(entry.tree))? {
                self.store.index.execute("UPDATE entries SET used = ? WHERE id = ?", (now(), entry.id))?;
                return Ok(Some(entry.clone()));
            }
            self.store.drop_entry(entry, Loss::Damaged)?;
        }
    }

    /// Makes an entry of a tree that the lease holds. False if there is one of that name already.
    pub fn add_entry(&self, request: &CacheRequest, tree: Digest, totals: Totals) -> Result<bool> {
        let CacheRequest { project, key, paths, is_private, .. } = request.clone();
        let (scope, created) = (request.scopes[0].clone(), Timestamp::now());
        let entry = CacheEntry {
            id: 0,
            project,
            key,
            scope,
            paths,
            tree,
            totals,
            created,
            used: created,
            is_private,
            is_tokens_own: false,
        };
        Ok(self.insert("IGNORE", &entry, &request.origin)?.is_some())
    }

    /// Makes a server's entry the store's, in the place of any with that name.
    pub(crate) fn adopt_entry(&self, entry: CacheEntry, request: &CacheRequest) -> Result<CacheEntry> {
        let origin = if entry.key == request.key { &request.origin } else { &KeyOrigin::default() };
        Ok(CacheEntry { id: self.insert("REPLACE", &entry, origin)?.unwrap_or_default(), ..entry })
    }

    fn insert(&self, on_conflict: &str, entry: &CacheEntry, origin: &KeyOrigin) -> Result<Option<i64>> {
        let _deferred = self.store.defer_collection()?;
        let insert = format!(
            "INSERT OR {on_conflict} INTO entries VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) RETURNING id"
        );
        let row = (
            &entry.project,
            &entry.key,
            &entry.scope,
            serde_json::to_string(&entry.paths)?,
            entry.tree.0,
            entry.totals.files.cast_signed(),
            entry.totals.bytes.cast_signed(),
            entry.created.as_millisecond(),
            now(),
            serde_json::to_string(origin)?,
            if entry.is_tokens_own { TOKENS_OWN } else { entry.is_private.into() },
        );
        let id = self.store.index.rows(&insert, row, |row| row.get(0))?.pop();
        self.store
            .index
            .execute("DELETE FROM losses WHERE project = ? AND key = ?", (&entry.project, &entry.key))?;
        Ok(id)
    }
}

impl Store {
    /// A project's entries, or all. The newest come first.
    pub fn entries(&self, project: Option<&str>) -> Result<Vec<CacheEntry>> {
        let filter = if project.is_some() { "project = ?1" } else { "?1 IS NULL" };
        self.index.rows(
            &format!("SELECT {COLUMNS} FROM entries WHERE {filter} ORDER BY created DESC, id DESC"),
            [project],
            entry,
        )
    }

    /// The entry that a save of this request makes, if it is there.
    pub fn entry_of(&self, request: &CacheRequest) -> Result<Option<CacheEntry>> {
        let query = format!(
            "SELECT {COLUMNS} FROM entries WHERE project = ? AND key = ? AND scope = ? AND paths = ?"
        );
        let name =
            (&request.project, &request.key, request.scopes.first(), serde_json::to_string(&request.paths)?);
        Ok(self.index.rows(&query, name, entry)?.pop())
    }

    /// What the entry's key was made of.
    pub fn origin_of(&self, entry: &CacheEntry) -> Result<KeyOrigin> {
        let found =
            self.index.rows("SELECT origin FROM entries WHERE id = ?", [entry.id], |row| json(row, 0));
        Ok(found?.pop().unwrap_or_default())
    }

    /// Its content goes with the next collection.
    pub fn drop_entry(&self, entry: &CacheEntry, loss: Loss) -> Result<()> {
        self.index.durably(|index| drop_entry(index, entry.id, loss))
    }

    /// If `fault` says that the entry's content is damaged, drops it and the damaged object, so that the
    /// next save stores both anew. Any other fault is returned.
    pub fn drop_if_damaged(&self, entry: &CacheEntry, fault: Error) -> Result<()> {
        match fault {
            Error::Damaged(object) => drop(self.discard_if_damaged(object)),
            Error::Missing(_) | Error::InvalidTree(_) => {}
            other => return Err(other),
        }
        self.drop_entry(entry, Loss::Damaged)
    }
}

pub(crate) fn drop_entry(index: &Connection, id: i64, loss: Loss) -> rusqlite::Result<()> {
    let note = "INSERT OR REPLACE INTO losses SELECT project, key, ?, ? FROM entries WHERE id = ?";
    index.execute(note, (serde_json::json!(loss).to_string(), now(), id))?;
    index.execute("DELETE FROM entries WHERE id = ?", [id]).map(drop)
}

fn entry(row: &Row) -> rusqlite::Result<CacheEntry> {
    Ok(CacheEntry {
        id: row.get(0)?,
        project: row.get(1)?,
        key: row.get(2)?,
        scope: row.get(3)?,
        paths: json(row, 4)?,
        tree: Digest(row.get(5)?),
        totals: Totals { files: amount(row, 6)?, bytes: amount(row, 7)? },
        created: time(row, 8)?,
        used: time(row, 9)?,
        is_private: row.get(10)?,
        is_tokens_own: row.get::<_, u8>(10)? == TOKENS_OWN,
    })
}
