//! Cache entries: trees under keys, found by GitHub's rules.

use jiff::Timestamp;
use repro_model::Digest;
use rusqlite::{Connection, Row};
use serde::{Deserialize, Serialize};

use crate::index::{amount, json, now, time};
use crate::{Captured, Content, Error, KeyOrigin, Lease, Result, Store, Totals};

const COLUMNS: &str = "id, project, key, scope, paths, tree, files, bytes, created, used";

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
}

/// Why an entry is gone.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Loss {
    Evicted,
    Removed,
    Damaged,
}

impl CacheRequest {
    /// The one of `entries`, which are the newest first, that the keys choose.
    pub(crate) fn choose<'a>(
        &self,
        entries: impl Iterator<Item = &'a CacheEntry> + Clone,
    ) -> Option<&'a CacheEntry> {
        let by_prefix = |prefix: &String| entries.clone().find(|entry| entry.key.starts_with(prefix));
        let exact = entries.clone().find(|entry| entry.key == self.key);
        exact.or_else(|| [&self.key].into_iter().chain(&self.restore_keys).find_map(by_prefix))
    }
}

impl Lease<'_> {
    /// Finds the entry to restore, and holds it. That counts as a use.
    pub fn find_entry(&self, request: &CacheRequest) -> Result<Option<CacheEntry>> {
        let _deferred = self.store.defer_collection()?;
        loop {
            let entries = self.store.entries(Some(&request.project))?;
            let in_scope = |scope: &String| {
                request.choose(
                    entries.iter().filter(|entry| entry.scope == *scope && entry.paths == request.paths),
                )
            };
            let Some(entry) = request.scopes.iter().find_map(in_scope) else { return Ok(None) };
            if self.hold(Content::Tree(entry.tree))? {
                self.store.index.execute("UPDATE entries SET used = ? WHERE id = ?", (now(), entry.id))?;
                return Ok(Some(entry.clone()));
            }
            self.store.drop_entry(entry, Loss::Damaged)?;
        }
    }

    /// Makes an entry of a tree that the lease holds. False if there is one of that name already.
    pub fn add_entry(&self, request: &CacheRequest, captured: &Captured) -> Result<bool> {
        let _deferred = self.store.defer_collection()?;
        let insert = "INSERT OR IGNORE INTO entries VALUES (NULL, ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?8, ?9)";
        let Totals { files, bytes } = captured.totals;
        let row = (
            &request.project,
            &request.key,
            request.scopes.first(),
            serde_json::to_string(&request.paths)?,
            captured.tree.0,
            files.cast_signed(),
            bytes.cast_signed(),
            now(),
            serde_json::to_string(&request.origin)?,
        );
        let is_new = self.store.index.execute(insert, row)? > 0;
        self.store
            .index
            .execute("DELETE FROM losses WHERE project = ? AND key = ?", (&request.project, &request.key))?;
        Ok(is_new)
    }
}

impl Store {
    /// A project's entries, or all. The newest come first.
    pub fn entries(&self, project: Option<&str>) -> Result<Vec<CacheEntry>> {
        let filter = if project.is_some() { "project = ?1" } else { "?1 IS NULL" };
        self.index.rows(
            &format!("SELECT {COLUMNS} FROM entries WHERE {filter} ORDER BY id DESC"),
            [project],
            entry,
        )
    }

    /// Whether a save of this request would find its entry there already.
    pub fn has_entry(&self, request: &CacheRequest) -> Result<bool> {
        let query = "SELECT 1 FROM entries WHERE project = ? AND key = ? AND scope = ? AND paths = ?";
        let name =
            (&request.project, &request.key, request.scopes.first(), serde_json::to_string(&request.paths)?);
        Ok(!self.index.rows(query, name, |_| Ok(()))?.is_empty())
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
    })
}
