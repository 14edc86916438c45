//! Evicts what was used least recently, and deletes what nothing leads to.

use std::collections::{HashMap, HashSet};

use fs_err as fs;
use jiff::{SignedDuration, Timestamp};
use rayon::prelude::*;
use repro_model::Digest;
use serde::Serialize;

use crate::inventory::Inventory;
use crate::packs::Listing;
use crate::store::{COLLECTION_LOCK, RESERVE, reserve};
use crate::threads::for_files;
use crate::{Content, Item, Loss, Result, Store, Tree};

/// How long the index remembers lookups, and entries that are gone.
const HISTORY: SignedDuration = SignedDuration::from_hours(90 * 24);
/// A collection that nobody asked for leaves a pack alone if less than this percentage of it is dead.
const TOLERATED_WASTE: u64 = 5;

#[derive(Debug, Default, Serialize)]
pub struct Collected {
    pub evicted: Vec<Item>,
    pub freed_bytes: u64,
    /// The store's size afterwards.
    pub bytes: u64,
}

impl Store {
    /// Brings the store down to `max_bytes`, as far as running cells let it. It waits for any process that
    /// is in the middle of adding content.
    pub fn collect(&self, max_bytes: u64) -> Result<Collected> {
        self.await_tidying()?;
        let _lock = self.block_writers()?;
        self.collect_now(max_bytes, None)
    }

    /// Brings the store down to nine tenths of `limit`, if it has outgrown the limit and nobody is adding content.
    /// Anything that was used at or after `since` stays.
    pub fn keep_within(&self, limit: u64, since: Timestamp) -> Result<Option<Collected>> {
        if self.index.estimated_size()? <= limit {
            return Ok(None);
        }
        let Some(_lock) = self.try_lock(COLLECTION_LOCK)? else { return Ok(None) };
        self.collect_now(limit / 10 * 9, Some(since)).map(Some)
    }

    fn collect_now(&self, max_bytes: u64, since: Option<Timestamp>) -> Result<Collected> {
        let _span = tracing::info_span!("collect", max_bytes).entered();
        // Deleting the reserve gives the index space to write in, even on a full disk.
        fs::remove_file(self.root().join(RESERVE)).ok();
        let Inventory { leased, items, objects, packed, checkouts } = self.inventory()?;
        let before = objects.values().chain(checkouts.values()).sum::<u64>()
            + packed.waste()
            + items.iter().map(Item::folder_bytes).sum::<u64>();
        let mut sweep =
            Sweep { store: self, packed: &packed, objects, checkouts, kept: HashSet::new(), bytes: 0 };
        sweep.keep(&leased.content.into_iter().collect::<Vec<_>>(), 0, u64::MAX)?;
        let is_new =
            |item: &Item| since.is_some_and(|since| item.touched.as_millisecond() >= since.as_millisecond());
        let (needed, others): (Vec<_>, Vec<_>) =
            items.into_iter().partition(|item| item.is_busy || is_new(item));
        for item in &needed {
            sweep.keep(&item.content, item.folder_bytes(), u64::MAX)?;
        }

        // The most recently used items come first. Once the store is full, only those that cost nothing stay.
        let mut evicted = Vec::new();
        let mut is_full = false;
        for item in others {
            let own = item.folder_bytes();
            let is_free = own == 0
                && !item.content.is_empty()
                && item.content.iter().all(|one| sweep.kept.contains(one));
            let stays = match (item.is_expired, is_free, is_full) {
                (true, ..) => false,
                (_, true, _) => true,
                (.., true) => false,
                _ => match sweep.keep(&item.content, own, max_bytes)? {
                    Fit::Kept => true,
                    // One item that could never fit must not take all older ones with it.
                    Fit::Needs(needs) => {
                        is_full = needs <= max_bytes;
                        false
                    }
                },
            };
            if !stays {
                evicted.push(item);
            }
        }

        let lease = self.lease()?;
        lease.drop_items(&evicted, Loss::Evicted)?;
        sweep.checkouts.keys().try_for_each(|tree| lease.discard_checkout(*tree))?;
        let Sweep { objects: dead, bytes, .. } = sweep;
        lease.discard_owned_checkouts(dead.keys().copied())?;
        self.delete_loose(dead.keys().copied().collect())?;
        let tolerance = since.map_or(0, |_| TOLERATED_WASTE);
        let excess =
            self.packs().prune(packed, |digest| dead.contains_key(&digest), tolerance, lease.root())?;
        let bytes = bytes.saturating_add_signed(excess);
        drop(lease);
        let forgotten = (Timestamp::now() - HISTORY).as_millisecond();
        self.index.execute("DELETE FROM lookups WHERE at < ?", [forgotten])?;
        self.index.execute("DELETE FROM losses WHERE at < ?", [forgotten])?;
        self.index.execute("INSERT OR REPLACE INTO counters VALUES ('size', ?)", [bytes.cast_signed()])?;
        reserve(self.root());
        Ok(Collected { evicted, freed_bytes: before.saturating_sub(bytes), bytes })
    }

    /// Deletes the loose ones of these objects. Trees go first, so that even after a crash a tree in the store has all its files.
    fn delete_loose(&self, objects: Vec<Digest>) -> Result<()> {
        let is_tree = |digest: &Digest| fs::File::open(self.object_path(*digest)).is_ok_and(Tree::has_header);
        let delete = |digest: &Digest| crate::remove_all(&self.object_path(*digest));
        for_files(objects.len(), || {
            let (trees, others): (Vec<Digest>, Vec<Digest>) = objects.into_par_iter().partition(is_tree);
            trees.par_iter().try_for_each(delete)?;
            let folders: HashSet<_> = trees.iter().map(|tree| self.object_folder(tree.0[0])).collect();
            folders.par_iter().try_for_each(|folder| fs::File::open(folder)?.sync_all())?;
            Ok(others.par_iter().try_for_each(delete)?)
        })
    }
}

/// The result of trying to keep something within a limit.
enum Fit {
    Kept,
    /// It was not kept, and would have added this many bytes.
    Needs(u64),
}

/// Starts with everything marked for deletion, and unmarks what is kept.
struct Sweep<'a> {
    store: &'a Store,
    packed: &'a Listing,
    /// What is to be deleted, unless something is kept that needs it.
    objects: HashMap<Digest, u64>,
    checkouts: HashMap<Digest, u64>,
    kept: HashSet<Content>,
    bytes: u64,
}

impl Sweep<'_> {
    /// Keeps `content` and `own` more bytes, if everything that is kept then still fits in `limit`.
    fn keep(&mut self, content: &[Content], own: u64, limit: u64) -> Result<Fit> {
        let mut objects = Vec::new();
        let mut checkouts = Vec::new();
        for one in content.iter().filter(|one| !self.kept.contains(one)) {
            let needed = self
                .store
                .objects_of(*one)?
                .into_iter()
                .flat_map(|(digest, _)| self.packed.with_parts(digest));
            objects.extend(needed.filter_map(|digest| self.objects.remove_entry(&digest)));
            checkouts.extend(self.checkouts.remove_entry(&one.digest()));
        }
        let needs = own + objects.iter().chain(&checkouts).map(|(_, bytes)| bytes).sum::<u64>();
        if needs > 0 && self.bytes.saturating_add(needs) > limit {
            self.objects.extend(objects);
            self.checkouts.extend(checkouts);
            return Ok(Fit::Needs(needs));
        }
        self.bytes += needs;
        self.kept.extend(content);
        Ok(Fit::Kept)
    }
}
