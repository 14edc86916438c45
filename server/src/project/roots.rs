//! Indexes a project's roots, which are its entries, runs and layers.

use jiff::Timestamp;
use repro_model::Digest;
use rusqlite::Params;

use super::Project;
use crate::facts::{Id, Kind, Root, Scope};
use crate::{Result, locked};

pub const SCHEMA: &str = "
    CREATE TABLE roots (id BLOB PRIMARY KEY, kind INTEGER, namespace BLOB, name TEXT, body BLOB);
    CREATE INDEX roots_by_name ON roots (namespace, name, id);
    CREATE INDEX roots_by_age ON roots (namespace, id, name);
    CREATE INDEX roots_of_kind_by_name ON roots (kind, name);
    CREATE INDEX roots_of_kind_by_age ON roots (kind, id);";

const ENTRY: u8 = 1;
const RUN: u8 = 2;
/// A prefix followed by this character sorts after every name with that prefix.
const LAST: char = char::MAX;

type Found = Vec<(Id, Root)>;

/// Identifies a group of roots that are searched together, and in which each name has one winner.
#[derive(Clone, Copy)]
pub struct Namespace([u8; 16]);

impl Namespace {
    /// All layers of a project share one namespace.
    const TREES: Self = Self([0; 16]);

    fn new(identity: serde_json::Value) -> Self {
        let digest = Digest::of(identity.to_string());
        Self(std::array::from_fn(|index| digest.0[index]))
    }

    pub fn of_entries(scope: &Scope, paths: &[String]) -> Self {
        Self::new(serde_json::json!([scope, paths]))
    }

    pub fn of_runs(scope: &Scope, cell: &str) -> Self {
        Self::new(serde_json::json!([scope, cell]))
    }

    pub(super) fn of(root: &Root) -> Self {
        match &root.kind {
            Kind::Tree => Self::TREES,
            Kind::Entry { paths, .. } | Kind::DescribedEntry { paths, .. } => {
                Self::of_entries(&root.scope, paths)
            }
            Kind::UnjudgedRun(run) | Kind::Run { run, .. } | Kind::DescribedRun { run, .. } => {
                Self::of_runs(&root.scope, &run.cell)
            }
        }
    }
}

impl Project {
    pub(super) fn add_root(&self, id: Id, root: &Root) -> Result<()> {
        let kind = match root.kind {
            Kind::Tree => 0,
            Kind::Entry { .. } | Kind::DescribedEntry { .. } => ENTRY,
            Kind::UnjudgedRun(_) | Kind::Run { .. } | Kind::DescribedRun { .. } => RUN,
        };
        let row = (id.0, kind, Namespace::of(root).0, &root.name, postcard::to_stdvec(root)?);
        locked(&self.roots)
            .prepare_cached("INSERT OR IGNORE INTO roots VALUES (?, ?, ?, ?, ?)")?
            .execute(row)?;
        Ok(())
    }

    pub(super) fn remove_root(&self, id: Id) -> Result<()> {
        locked(&self.roots).prepare_cached("DELETE FROM roots WHERE id = ?")?.execute([id.0])?;
        Ok(())
    }

    fn rows(&self, condition: &str, parameters: impl Params) -> Result<Found> {
        let query = format!("SELECT id, body FROM roots WHERE {condition}");
        let roots = locked(&self.roots);
        let read =
            |row: &rusqlite::Row| Ok((Id(row.get(0)?), postcard::from_bytes(row.get_ref(1)?.as_blob()?)));
        let mut statement = roots.prepare_cached(&query)?;
        let mut found = Vec::new();
        for row in statement.query_map(parameters, read)? {
            let (id, root) = row?;
            found.push((id, root?));
        }
        Ok(found)
    }

    /// Like [`Self::rows`], but leaves out a root that names a dropped pack. Such a root was never acknowledged.
    fn select(&self, condition: &str, parameters: impl Params) -> Result<Found> {
        let mut found = self.rows(condition, parameters)?;
        let state = locked(&self.state);
        found.retain(|(_, root)| !root.packs.iter().any(|pack| state.dropped.contains_key(pack)));
        Ok(found)
    }

    pub fn root(&self, id: Id) -> Result<Option<Root>> {
        Ok(self.rows("id = ?", [id.0])?.pop().map(|(_, root)| root))
    }

    /// Returns the root of this name with the lowest id.
    pub fn winner(&self, namespace: Namespace, name: &str) -> Result<Option<(Id, Root)>> {
        Ok(self.select("namespace = ? AND name = ? ORDER BY id DESC", (namespace.0, name))?.pop())
    }

    pub fn is_winner(&self, id: Id, root: &Root) -> Result<bool> {
        Ok(self.winner(Namespace::of(root), &root.name)?.is_some_and(|(winner, _)| winner == id))
    }

    /// Returns the winner of the newest name that has the prefix `start`.
    pub fn newest(&self, namespace: Namespace, start: &str) -> Result<Option<(Id, Root)>> {
        // Few matches are cheapest to find by name. Among many, a scan from the newest root soon meets one.
        const FEW: u32 = 500;
        let range = "namespace = ? AND name >= ? AND name < ?";
        let roots = locked(&self.roots);
        let bounds = (namespace.0, start, format!("{start}{LAST}"));
        let sorted = format!(
            "SELECT name, max(id), count(*) FROM (SELECT name, id FROM roots INDEXED BY roots_by_name WHERE {range} LIMIT {FEW})"
        );
        let read = |row: &rusqlite::Row| Ok((row.get::<_, Option<String>>(0)?, row.get(2)?));
        let name = match roots.prepare_cached(&sorted)?.query_row(bounds.clone(), read)? {
            (name, ..FEW) => name,
            _ => {
                let by_age = format!(
                    "SELECT name FROM roots INDEXED BY roots_by_age WHERE {range} ORDER BY id DESC LIMIT 1"
                );
                roots.prepare_cached(&by_age)?.query_row(bounds, |row| row.get(0))?
            }
        };
        drop(roots);
        name.map_or(Ok(None), |name| self.winner(namespace, &name))
    }

    /// Returns the roots of a namespace, the newest first.
    pub fn in_namespace(&self, namespace: Namespace, limit: u32) -> Result<Found> {
        self.select("namespace = ? ORDER BY id DESC LIMIT ?", (namespace.0, limit))
    }

    pub fn latest_entries(&self, limit: u32) -> Result<Found> {
        self.select("kind = ? ORDER BY id DESC LIMIT ?", (ENTRY, limit))
    }

    pub fn latest_runs(&self, limit: u32) -> Result<Found> {
        self.select("kind = ? ORDER BY id DESC LIMIT ?", (RUN, limit))
    }

    pub fn entries_named(&self, key: &str) -> Result<Found> {
        self.select("kind = ? AND name = ?", (ENTRY, key))
    }

    /// Returns some entries whose keys have the prefix `start`, whatever their refs and paths.
    pub fn entries_with_prefix(&self, start: &str, limit: u32) -> Result<Found> {
        let range = "kind = ? AND name >= ? AND name < ? ORDER BY name DESC LIMIT ?";
        self.select(range, (ENTRY, start, format!("{start}{LAST}"), limit))
    }

    /// Returns the runs whose ids have the prefix `start`, sorted by id. Among equal ids, the winner is first.
    pub fn runs_with_prefix(&self, start: &str) -> Result<Found> {
        self.select(
            "kind = ? AND name >= ? AND name < ? ORDER BY name, id LIMIT 20",
            (RUN, start, format!("{start}{LAST}")),
        )
    }

    /// Returns the project's name, which each of its roots records.
    pub fn name(&self) -> Result<Option<String>> {
        Ok(self.rows("1 LIMIT 1", [])?.pop().map(|(_, root)| root.project))
    }

    /// Returns every root's id, with the time of its last use.
    pub fn uses(&self) -> Result<Vec<(Timestamp, Id)>> {
        let mut ids: Vec<Id> = Vec::new();
        // Read a page at a time, so that lookups get the lock in between.
        loop {
            let after = ids.last().map_or([0; 16], |id| id.0);
            let count = ids.len();
            let roots = locked(&self.roots);
            let mut part =
                roots.prepare_cached("SELECT id FROM roots WHERE id > ? ORDER BY id LIMIT 2000")?;
            for id in part.query_map([after], |row| row.get(0))? {
                ids.push(Id(id?));
            }
            if ids.len() == count {
                break;
            }
        }
        let state = locked(&self.state);
        Ok(ids.into_iter().map(|id| (state.used.get(&id).copied().unwrap_or(id.time()), id)).collect())
    }

    /// Returns the packs of a tree that is a root itself, if all of them are usable.
    pub(super) fn packs_of_tree(&self, tree: Digest) -> Result<Option<Vec<Id>>> {
        let packs = self.winner(Namespace::TREES, &tree.hex())?.map(|(_, root)| root.packs);
        Ok(packs.filter(|packs| self.are_usable(packs)))
    }

    pub(super) fn are_usable(&self, packs: &[Id]) -> bool {
        let state = locked(&self.state);
        packs.iter().all(|pack| state.is_usable(pack))
    }
}
