//! Entries, runs and layers: adding them, and finding them.

use jiff::Timestamp;
use repro_cache::remote::wire::Digests;
use repro_model::Digest;
use rusqlite::Params;

use super::Project;
use super::content::Survey;
use crate::facts::{Fact, Id, Kind, Root, Scope, Tally};
use crate::{Error, Result, locked};

pub const SCHEMA: &str = "
    CREATE TABLE roots (id BLOB PRIMARY KEY, kind INTEGER, shelf BLOB, name TEXT, body BLOB);
    CREATE INDEX roots_by_name ON roots (shelf, name, id);
    CREATE INDEX roots_by_age ON roots (shelf, id, name);
    CREATE INDEX roots_of_kind_by_name ON roots (kind, name);
    CREATE INDEX roots_of_kind_by_age ON roots (kind, id);";

const ENTRY: u8 = 1;
const RUN: u8 = 2;
/// It sorts after any text that starts alike.
const LAST: char = char::MAX;

type Found = Vec<(Id, Root)>;

/// Roots that are looked up together, and among which a name has one winner.
#[derive(Clone, Copy)]
pub struct Shelf([u8; 16]);

impl Shelf {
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

    fn of(root: &Root) -> Self {
        match &root.kind {
            Kind::Tree => Self([0; 16]),
            Kind::Entry { paths, .. } => Self::of_entries(&root.scope, paths),
            Kind::UnjudgedRun(run) | Kind::Run { run, .. } => Self::of_runs(&root.scope, &run.cell),
        }
    }
}

impl Project {
    pub(super) fn add_root(&self, id: Id, root: &Root) -> Result<()> {
        let kind = match root.kind {
            Kind::Tree => 0,
            Kind::Entry { .. } => ENTRY,
            Kind::UnjudgedRun(_) | Kind::Run { .. } => RUN,
        };
        let row = (id.0, kind, Shelf::of(root).0, &root.name, postcard::to_stdvec(root)?);
        Ok(locked(&self.roots)
            .prepare_cached("INSERT OR IGNORE INTO roots VALUES (?, ?, ?, ?, ?)")?
            .execute(row)
            .map(drop)?)
    }

    pub(super) fn remove_root(&self, id: Id) -> Result<()> {
        Ok(locked(&self.roots).prepare_cached("DELETE FROM roots WHERE id = ?")?.execute([id.0]).map(drop)?)
    }

    fn rows(&self, condition: &str, parameters: impl Params) -> Result<Found> {
        let (query, roots) = (format!("SELECT id, body FROM roots WHERE {condition}"), locked(&self.roots));
        let read =
            |row: &rusqlite::Row| Ok((Id(row.get(0)?), postcard::from_bytes(row.get_ref(1)?.as_blob()?)));
        let mut statement = roots.prepare_cached(&query)?;
        statement
            .query_map(parameters, read)?
            .map(|row| Ok(row.map(|(id, root)| root.map(|root| (id, root)))??))
            .collect()
    }

    /// Without those that were never acknowledged, and came too late for a pack of theirs.
    fn select(&self, condition: &str, parameters: impl Params) -> Result<Found> {
        let (mut found, state) = (self.rows(condition, parameters)?, locked(&self.state));
        found.retain(|(_, root)| !root.packs.iter().any(|pack| state.dropped.contains_key(pack)));
        Ok(found)
    }

    pub fn root(&self, id: Id) -> Result<Option<Root>> {
        Ok(self.rows("id = ?", [id.0])?.pop().map(|(_, root)| root))
    }

    pub fn winner(&self, shelf: Shelf, name: &str) -> Result<Option<(Id, Root)>> {
        Ok(self.select("shelf = ? AND name = ? ORDER BY id DESC", (shelf.0, name))?.pop())
    }

    pub fn is_winner(&self, id: Id, root: &Root) -> Result<bool> {
        Ok(self.winner(Shelf::of(root), &root.name)?.is_some_and(|(winner, _)| winner == id))
    }

    /// The winner of the newest name that starts so.
    pub fn newest(&self, shelf: Shelf, start: &str) -> Result<Option<(Id, Root)>> {
        // A few are sorted. Of many, one is soon met by age.
        const FEW: u32 = 500;
        let (range, roots) = ("shelf = ? AND name >= ? AND name < ?", locked(&self.roots));
        let bounds = (shelf.0, start, format!("{start}{LAST}"));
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
        name.map_or(Ok(None), |name| self.winner(shelf, &name))
    }

    /// The newest first.
    pub fn on_shelf(&self, shelf: Shelf, limit: u32) -> Result<Found> {
        self.select("shelf = ? ORDER BY id DESC LIMIT ?", (shelf.0, limit))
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

    /// By name, and among rivals the winner first.
    pub fn runs_from(&self, start: &str) -> Result<Found> {
        self.select(
            "kind = ? AND name >= ? AND name < ? ORDER BY name, id LIMIT 20",
            (RUN, start, format!("{start}{LAST}")),
        )
    }

    pub fn name(&self) -> Result<Option<String>> {
        Ok(self.rows("1 LIMIT 1", [])?.pop().map(|(_, root)| root.project))
    }

    /// Every root, with the time of its last use.
    pub fn uses(&self) -> Result<Vec<(Timestamp, Id)>> {
        let mut ids: Vec<Id> = Vec::new();
        // In parts, so that lookups get their turn.
        loop {
            let (after, count, roots) =
                (ids.last().map_or([0; 16], |id| id.0), ids.len(), locked(&self.roots));
            let mut part =
                roots.prepare_cached("SELECT id FROM roots WHERE id > ? ORDER BY id LIMIT 2000")?;
            part.query_map([after], |row| row.get(0))?.try_for_each(|id| id.map(|id| ids.push(Id(id))))?;
            if ids.len() == count {
                break;
            }
        }
        let state = locked(&self.state);
        Ok(ids.into_iter().map(|id| (state.used.get(&id).copied().unwrap_or(id.time()), id)).collect())
    }

    pub(super) fn packs_of_tree(&self, tree: Digest) -> Result<Option<Vec<Id>>> {
        let packs = self.winner(Shelf([0; 16]), &tree.hex())?.map(|(_, root)| root.packs);
        Ok(packs.filter(|packs| self.are_usable(packs)))
    }

    fn are_usable(&self, packs: &[Id]) -> bool {
        let state = locked(&self.state);
        packs.iter().all(|pack| state.is_usable(pack))
    }

    /// Adds a root over `trees`, if all their content is there. Says whether it is the winner of its name.
    pub fn commit(&self, mut root: Root, trees: Vec<Digest>) -> Result<bool> {
        self.sync()?;
        if let Some((rival, _)) = self.winner(Shelf::of(&root), &root.name)? {
            self.count(Tally::default(), Some(rival));
            return Ok(false);
        }
        let Survey { missing, packs, mut totals } = self.survey(&Digests { trees, ..Digests::default() })?;
        if !missing.is_empty() {
            return Err(Error::Incomplete);
        }
        if let Kind::Entry { totals: own, .. } = &mut root.kind {
            // The survey did not go through a tree that is a layer too.
            totals = if totals.files == 0 { self.tree(root.tree)?.totals() } else { totals };
            *own = totals;
        }
        let id = Id::new();
        root.packs = Vec::from_iter(packs);
        self.append(id, Fact::Root(root.clone().into()))?;
        self.sync()?;
        if !self.are_usable(&root.packs) {
            return self.state_of(Fact::Dropped, vec![id]).and(Err(Error::Incomplete));
        }
        self.count(Tally { offered: totals.bytes, ..Tally::default() }, None);
        self.is_winner(id, &root)
    }
}
