//! Cache entries: trees under keys, found by GitHub's rules.

use jiff::Timestamp;
use repro_model::Digest;
use rusqlite::{Connection, Row};
use serde::{Deserialize, Serialize};

use crate::index::{amount, json, now, time};
use crate::{Content, Error, KeyOrigin, Lease, Result, Store, Totals};

const COLUMNS: &str = "id, project, key, scope, paths, tree, files, bytes, created, used, is_private";
/// The value of the column `is_private` for [`CacheEntry::is_tokens_own`]. It also reads as true.
const TOKENS_OWN: u8 = 2;
/// GitHub sets this limit and the next.
const MAX_KEY_LENGTH: usize = 512;
const MAX_KEYS: usize = 10;

/// A saved cache, which never changes. Its project, key, scope and paths identify it.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct CacheEntry {
    #[serde(skip)]
    pub(crate) id: i64,
    pub project: String,
    pub key: String,
    /// The ref that saved the entry.
    #[serde(rename = "ref")]
    pub scope: String,
    /// The paths as the workflow wrote them. GitHub calls their digest the entry's version.
    pub paths: Vec<String>,
    #[serde(rename = "digest")]
    pub tree: Digest,
    #[serde(flatten)]
    pub totals: Totals,
    pub created: Timestamp,
    pub used: Timestamp,
    /// A private entry is never sent to a server.
    #[serde(rename = "private")]
    pub is_private: bool,
    /// Whether the entry is private only because the server keeps it for one token, and not because of local edits.
    #[serde(skip)]
    pub is_tokens_own: bool,
}

impl CacheEntry {
    /// Returns the digest by which a run's inputs refer to this entry.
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
    /// Whether the entry that a save makes is private, and so never sent to a server.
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
    /// Ranks an entry by its scope and then by its key. The lowest rank wins, and `None` means that the entry does
    /// not match.
    pub(crate) fn rank(&self, entry: &CacheEntry) -> Option<(usize, usize)> {
        let by_scope =
            self.scopes.iter().position(|scope| *scope == entry.scope && entry.paths == self.paths);
        by_scope.zip(self.rank_of_key(&entry.key))
    }

    /// Ranks an exact match first, then a key that starts with the request's key, then each restore key in order.
    fn rank_of_key(&self, key: &str) -> Option<usize> {
        let starts = [&self.key].into_iter().chain(&self.restore_keys).map(|start| key.starts_with(start));
        [key == self.key].into_iter().chain(starts).position(|fits| fits)
    }

    /// Returns the entry that the keys choose, whatever its scope and paths. `entries` must be sorted newest first.
    pub(crate) fn choose<'a>(&self, entries: impl Iterator<Item = &'a CacheEntry>) -> Option<&'a CacheEntry> {
        let ranked = entries.filter_map(|entry| Some((self.rank_of_key(&entry.key)?, entry)));
        ranked.min_by_key(|(rank, _)| *rank).map(|(_, entry)| entry)
    }
}

impl Lease<'_> {
    /// Finds the best entry in this store and holds it. Entries whose tree is gone are dropped on the way.
    pub(crate) fn find_own_entry(&self, request: &CacheRequest) -> Result<Option<CacheEntry>> {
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

    /// Makes an entry of a tree that the lease holds. Returns false if that entry already exists.
    pub fn add_entry(&self, request: &CacheRequest, tree: Digest, totals: Totals) -> Result<bool> {
        let CacheRequest { project, key, paths, is_private, .. } = request.clone();
        let scope = request.scopes[0].clone();
        let created = Timestamp::now();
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

    /// Adds an entry from the server to the store, replacing any with the same project, key, scope and paths.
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
    /// Returns the entries of one project, or of all, with the newest first.
    pub fn entries(&self, project: Option<&str>) -> Result<Vec<CacheEntry>> {
        let filter = if project.is_some() { "project = ?1" } else { "?1 IS NULL" };
        self.index.rows(
            &format!("SELECT {COLUMNS} FROM entries WHERE {filter} ORDER BY created DESC, id DESC"),
            [project],
            entry,
        )
    }

    /// Returns the entry that saving this request would make, if it already exists.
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

    /// Removes an entry from the index. The next collection deletes its content.
    pub fn drop_entry(&self, entry: &CacheEntry, loss: Loss) -> Result<()> {
        self.index.durably(|index| drop_entry(index, entry.id, loss))
    }

    /// If `fault` says that the entry's content is damaged, drops it and the damaged object, so that the
    /// next save stores both anew. Any other fault is returned.
    pub fn drop_if_damaged(&self, entry: &CacheEntry, fault: Error) -> Result<()> {
        match fault {
            Error::Damaged(object) => {
                self.discard_if_damaged(object);
            }
            Error::Missing(_) | Error::InvalidTree(_) => {}
            other => return Err(other),
        }
        self.drop_entry(entry, Loss::Damaged)
    }
}

/// Deletes an entry's row, and records why it is gone so that a later miss can be explained.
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
