//! All that the store keeps, in one form for collecting, verifying and counting.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use jiff::{SignedDuration, Timestamp};
use rayon::prelude::*;
use repro_model::{Digest, Outcome, RunRecord};
use serde::Serialize;

use crate::disk_usage::{folder_size, unshared_size};
use crate::entries::drop_entry;
use crate::index::{amount, content, time};
use crate::lease::Leased;
use crate::owned_checkout::kind_in;
use crate::packs::Listing;
use crate::{Content, Error, Lease, Loss, Result, RunQuery, Store};

/// A failed run, and what it uploaded, counts as used this much later than it was.
const FAILURE_BONUS: SignedDuration = SignedDuration::from_hours(14 * 24);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Layer,
    Package,
    Entry,
    Artifact,
    Run,
    /// Package indexes, git mirrors, and the like.
    Other,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Layer => "layer",
            Self::Package => "package",
            Self::Entry => "entry",
            Self::Artifact => "artifact",
            Self::Run => "run",
            Self::Other => "other",
        }
    }
}

/// One thing that the store keeps.
#[derive(Debug, Clone, Serialize)]
pub struct Item {
    pub kind: Kind,
    /// The project that the item belongs to. Layers and packages have none.
    pub project: Option<String>,
    pub name: String,
    #[serde(skip)]
    pub(crate) row: RowOf,
    #[serde(skip)]
    pub(crate) content: Vec<Content>,
    #[serde(skip)]
    pub(crate) folder: Option<PathBuf>,
    #[serde(skip)]
    pub(crate) touched: Timestamp,
    /// Eviction treats the item as if it had been used this much later.
    #[serde(skip)]
    bonus: SignedDuration,
    /// Whether a live process is using the item.
    #[serde(skip)]
    pub(crate) is_busy: bool,
    #[serde(skip)]
    pub(crate) is_expired: bool,
}

/// Identifies an item's row in the index.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum RowOf {
    Name,
    Entry(i64),
    Artifact(i64),
    Run,
    None,
}

pub(crate) struct Inventory {
    pub leased: Leased,
    /// The items, with the most recently used first.
    pub items: Vec<Item>,
    /// The disk space that each object takes. That of a large object in packs counts for its chunks.
    pub objects: HashMap<Digest, u64>,
    pub packed: Listing,
    /// The disk space that each checkout takes beyond its objects.
    pub checkouts: HashMap<Digest, u64>,
}

impl Item {
    fn new(kind: Kind, name: String, row: RowOf, content: Vec<Content>, touched: Timestamp) -> Self {
        Self {
            kind,
            project: None,
            name,
            row,
            content,
            folder: None,
            touched,
            bonus: SignedDuration::ZERO,
            is_busy: false,
            is_expired: false,
        }
    }

    pub(crate) fn folder_bytes(&self) -> u64 {
        self.folder
            .as_deref()
            .map_or(0, if kind_in(&self.name).is_some() { unshared_size } else { folder_size })
    }
}

impl Store {
    pub(crate) fn inventory(&self) -> Result<Inventory> {
        // Leases are read first: whatever a lease stops holding meanwhile is in the index by the time that is read.
        let leased = self.leased()?;
        let mut items = self.indexed_items()?;
        for folder in fs::read_dir(self.root().join("cache"))? {
            let folder = folder?;
            let name = folder.file_name().to_string_lossy().into_owned();
            // A spare counts as never used, so that it is evicted before anything else.
            let used = Some(folder.metadata()?.modified()?).filter(|_| !name.starts_with("spare-"));
            let used = used.and_then(|time| time.try_into().ok()).unwrap_or_default();
            let is_busy = leased.folders.contains(&name);
            items.push(Item {
                folder: Some(folder.path()),
                is_busy,
                ..Item::new(Kind::Other, name, RowOf::None, vec![], used)
            });
        }
        items.sort_by_key(|item| {
            std::cmp::Reverse(item.touched.checked_add(item.bonus).unwrap_or(Timestamp::MAX))
        });

        let noted =
            self.index.rows("SELECT * FROM checkouts", [], |row| Ok((Digest(row.get(0)?), amount(row, 1)?)));
        let noted: HashMap<Digest, u64> = noted?.into_iter().collect();
        let checkouts = named_by_digest(&self.root().join("layers"), "")?.into_iter();
        let checkouts = checkouts.map(|(tree, _)| (tree, noted.get(&tree).copied().unwrap_or(0))).collect();
        let prefixes = (0..=u8::MAX).into_par_iter().map(|prefix| format!("{prefix:02x}"));
        let objects =
            prefixes.map(|prefix| named_by_digest(&self.root().join("objects").join(&prefix), &prefix));
        let objects = objects.collect::<Result<Vec<_>>>()?;
        let mut all = HashMap::with_capacity(objects.iter().map(Vec::len).sum());
        all.extend(objects.into_iter().flatten());
        let packed = self.packs().list()?;
        for (digest, room) in packed.sizes() {
            *all.entry(digest).or_default() += room;
        }
        Ok(Inventory { leased, items, objects: all, packed, checkouts })
    }

    fn indexed_items(&self) -> Result<Vec<Item>> {
        let mut items = self.index.rows("SELECT digest, is_tree, name, used FROM names", [], |row| {
            let name: String = row.get(2)?;
            let kind = match name.split('/').next() {
                Some("layer") => Kind::Layer,
                Some("package") => Kind::Package,
                _ => Kind::Other,
            };
            Ok(Item::new(kind, name, RowOf::Name, vec![content(row)?], time(row, 3)?))
        })?;
        items.extend(self.entries(None)?.into_iter().map(|entry| Item {
            project: Some(entry.project),
            ..Item::new(
                Kind::Entry,
                entry.key,
                RowOf::Entry(entry.id),
                vec![Content::Tree(entry.tree)],
                entry.used,
            )
        }));
        let runs = self.runs(RunQuery { project: None, id_prefix: "", limit: u32::MAX })?;
        let has_failed = |run: &&RunRecord| run.result == Some(Outcome::Failure);
        let failed: HashSet<&str> = runs.iter().filter(has_failed).map(|run| run.id.as_str()).collect();
        let bonus = |run: &str| if failed.contains(run) { FAILURE_BONUS } else { SignedDuration::ZERO };
        let query = "SELECT id, project, name, run, tree, created, expires FROM artifacts";
        items.extend(self.index.rows(query, [], |row| {
            let used = time(row, 5)?;
            let bonus = bonus(row.get_ref(3)?.as_str()?);
            let content = vec![Content::Tree(Digest(row.get(4)?))];
            let item = Item::new(Kind::Artifact, row.get(2)?, RowOf::Artifact(row.get(0)?), content, used);
            Ok(Item { project: row.get(1)?, bonus, is_expired: time(row, 6)? <= Timestamp::now(), ..item })
        })?);
        items.extend(runs.iter().map(|run| {
            let ended = run
                .started
                .checked_add(SignedDuration::from_millis(run.duration_ms.cast_signed()))
                .unwrap_or(run.started);
            // A run lists its trees when it ends. One that came in a thin bundle lacks the layers that it does not list.
            let content = run
                .layers
                .iter()
                .filter(|_| run.trees.is_empty())
                .map(|layer| &layer.0)
                .chain(&run.trees)
                .map(|tree| Content::Tree(*tree))
                .collect();
            Item {
                project: Some(run.project.clone()),
                folder: Some(self.run_directory(&run.id)),
                is_busy: run.result.is_none(),
                bonus: bonus(run.id.as_str()),
                ..Item::new(Kind::Run, run.id.to_string(), RowOf::Run, content, ended)
            }
        }));
        Ok(items)
    }

    /// Returns the objects that `content` consists of: itself, and a tree's files with their sizes. A tree that is
    /// missing or damaged has no files.
    pub(crate) fn objects_of(&self, content: Content) -> Result<Vec<(Digest, Option<u64>)>> {
        let mut objects = vec![(content.digest(), None)];
        if let Content::Tree(digest) = content {
            match self.read_tree(digest) {
                Err(Error::Missing(_) | Error::Damaged(_)) => {}
                tree => objects.extend(tree?.objects().map(|(digest, size)| (digest, Some(size)))),
            }
        }
        Ok(objects)
    }
}

impl Lease<'_> {
    /// Takes items out of the index, and once that is on the disk, discards their folders.
    pub(crate) fn drop_items(&self, items: &[Item], loss: Loss) -> Result<()> {
        self.store.index.durably(|index| {
            items.iter().try_for_each(|item| match item.row {
                RowOf::Name => index.execute("DELETE FROM names WHERE name = ?", [&item.name]).map(drop),
                RowOf::Entry(id) => drop_entry(index, id, loss),
                RowOf::Artifact(id) => index.execute("DELETE FROM artifacts WHERE id = ?", [id]).map(drop),
                RowOf::Run => index.execute("DELETE FROM runs WHERE id = ?", [&item.name]).map(drop),
                RowOf::None => Ok(()),
            })
        })?;
        items.iter().filter_map(|item| item.folder.as_deref()).try_for_each(|folder| self.discard(folder))
    }

    pub(crate) fn discard_checkout(&self, tree: Digest) -> Result<()> {
        self.discard(&self.store.root().join("layers").join(tree.hex()))?;
        self.store.index.execute("DELETE FROM checkouts WHERE tree = ?", [tree.0]).map(drop)
    }

    /// Discards those checkouts of these trees that have owners, since they share the trees' objects.
    pub(crate) fn discard_owned_checkouts(&self, trees: impl IntoIterator<Item = Digest>) -> Result<()> {
        self.store.owned_checkouts(trees)?.iter().try_for_each(|(_, folder)| self.discard(folder))
    }

    /// Moves a folder away, to be deleted with the lease, so that half of it is never found.
    pub fn discard(&self, folder: &Path) -> Result<()> {
        match fs::rename(folder, self.root().join(format!("discarded-{:016x}", fastrand::u64(..)))) {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }
}

/// Lists the files in `folder` whose names, after `prefix`, are digests. Each comes with the disk space that it
/// takes.
fn named_by_digest(folder: &Path, prefix: &str) -> Result<Vec<(Digest, u64)>> {
    let read = |entry: fs::DirEntry| {
        let digest = Digest::from_hex(&format!("{prefix}{}", entry.file_name().display())).ok()?;
        Some((digest, entry.metadata().ok()?.blocks() * 512))
    };
    Ok(fs::read_dir(folder)?.filter_map(|entry| entry.map(read).transpose()).collect::<Result<_, _>>()?)
}
