//! How large the store is, by kind and by project.

use std::collections::{BTreeMap, HashMap, HashSet};

use repro_model::Digest;
use serde::Serialize;

use crate::inventory::Inventory;
use crate::{Content, Item, Kind, Result, Store};

#[derive(Debug, Default, Serialize)]
pub struct Stats {
    #[serde(flatten)]
    pub total: Usage,
    pub objects: u64,
    /// What the next collection frees without evicting anything.
    pub unused_bytes: u64,
    pub kinds: BTreeMap<Kind, Usage>,
    /// The usage of each project, with the layers that its runs used. Shared content counts in each project.
    pub projects: BTreeMap<String, Usage>,
}

#[derive(Debug, Default, Clone, Copy, Serialize)]
pub struct Usage {
    pub count: u64,
    /// The bytes that the items would take if nothing were shared.
    pub logical_bytes: u64,
    /// The bytes that the items take on the disk.
    pub real_bytes: u64,
}

impl Store {
    pub fn stats(&self) -> Result<Stats> {
        let _deferred = self.defer_collection()?;
        let inventory = self.inventory()?;
        let mut kinds = BTreeMap::<_, Vec<_>>::new();
        let mut projects = BTreeMap::<_, Vec<_>>::new();
        for item in &inventory.items {
            kinds.entry(item.kind).or_default().push(item);
            if let Some(project) = &item.project {
                projects.entry(project.clone()).or_default().push(item);
            }
        }
        let layers =
            kinds.get(&Kind::Layer).into_iter().flatten().flat_map(|item| item.content.clone()).collect();
        let counter = Counter { store: self, inventory: &inventory, layers };
        let mut stats = Stats { objects: inventory.objects.len() as u64, ..Stats::default() };
        for (kind, items) in kinds {
            stats.kinds.insert(kind, counter.usage(&items, kind == Kind::Layer)?);
        }
        for (project, items) in projects {
            stats.projects.insert(project, counter.usage(&items, true)?);
        }
        stats.total = counter.usage(&inventory.items.iter().collect::<Vec<_>>(), true)?;
        let folders: u64 = inventory.items.iter().map(Item::folder_bytes).sum();
        let on_disk = folders
            + inventory.packed.waste()
            + inventory.objects.values().chain(inventory.checkouts.values()).sum::<u64>();
        stats.unused_bytes = on_disk.saturating_sub(stats.total.real_bytes);
        stats.total.real_bytes = on_disk;
        Ok(stats)
    }
}

struct Counter<'a> {
    store: &'a Store,
    inventory: &'a Inventory,
    layers: HashSet<Content>,
}

impl Counter<'_> {
    /// Adds up what the items take. Layers count only if `with_layers` is set, and then once, however many runs
    /// used them.
    fn usage(&self, items: &[&Item], with_layers: bool) -> Result<Usage> {
        let Inventory { objects, packed, checkouts, .. } = self.inventory;
        let own = items.iter().map(|item| item.folder_bytes()).sum();
        let mut usage = Usage { count: items.len() as u64, logical_bytes: own, real_bytes: own };
        let mut uses: HashMap<Content, u64> = HashMap::new();
        for content in items.iter().flat_map(|item| &item.content) {
            if !self.layers.contains(content) {
                *uses.entry(*content).or_default() += 1;
            } else if with_layers {
                uses.insert(*content, 1);
            }
        }
        let mut seen: HashSet<Digest> = HashSet::new();
        for (content, times) in uses {
            usage.real_bytes += checkouts.get(&content.digest()).unwrap_or(&0);
            for (digest, size) in self.store.objects_of(content)? {
                let room = |digest: Digest| objects.get(&digest).copied().unwrap_or(0);
                let whole = || {
                    if matches!(content, Content::Object(_)) {
                        packed.with_parts(digest).map(room).sum()
                    } else {
                        0
                    }
                };
                usage.logical_bytes += times * size.unwrap_or_else(whole);
                usage.real_bytes +=
                    packed.with_parts(digest).filter(|part| seen.insert(*part)).map(room).sum::<u64>();
            }
        }
        Ok(usage)
    }
}
