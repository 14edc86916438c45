//! Checks all that the store keeps, and drops what is damaged.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use fs_err as fs;
use rayon::prelude::*;
use repro_model::Digest;
use serde::Serialize;

use crate::inventory::Inventory;
use crate::owned_checkout::files_in;
use crate::place::advance;
use crate::store::has_digest;
use crate::{Content, Entry, Item, LINKED, Loss, Meter, Node, Result, Store, Totals, remove_all};

#[derive(Debug, Default, Serialize)]
pub struct Verdict {
    pub checked: Totals,
    /// Objects whose content does not give their digest.
    pub damaged_objects: Vec<Digest>,
    /// Layers whose checkout differs from their tree.
    pub damaged_checkouts: Vec<Digest>,
    /// The items that need a damaged or missing object.
    pub broken: Vec<Item>,
    /// What SQLite finds wrong with the index.
    pub index_faults: Vec<String>,
    /// How many of these faults have not been repaired.
    pub left: usize,
}

impl Store {
    /// Checks the whole store. With `repair`, it drops what is damaged and all that depends on it, except what
    /// running cells use.
    pub fn verify(&self, repair: bool, meter: &dyn Meter) -> Result<Verdict> {
        let _span = tracing::info_span!("verify", repair).entered();
        let _lock = if repair { self.block_writers()? } else { self.defer_collection()? };
        let Inventory { leased, items, objects, packed, checkouts } = self.inventory()?;
        let mut verdict = Verdict {
            checked: Totals { files: objects.len() as u64, bytes: objects.values().sum() },
            index_faults: self.index.rows("PRAGMA integrity_check", [], |row| row.get(0))?,
            ..Verdict::default()
        };
        verdict.index_faults.retain(|fault| fault != "ok");
        meter.begin(verdict.checked);
        let check_loose = |digest: &Digest| {
            let Some(size) = self.loose_size_of(*digest) else { return Ok(None) };
            let is_damaged = !has_digest(&self.object_path(*digest), *digest);
            advance(meter, size as usize)?;
            Ok(is_damaged.then_some(*digest))
        };
        let loose = objects.par_iter().map(|(digest, _)| check_loose(digest));
        let mut damaged: HashSet<Digest> = loose.filter_map(Result::transpose).collect::<Result<_>>()?;
        damaged.extend(self.packs().damaged(&packed, meter)?);

        let mut soundness = HashMap::new();
        for content in items.iter().flat_map(|item| &item.content) {
            if !soundness.contains_key(content) {
                let is_sound =
                    |(digest, _): &(Digest, _)| objects.contains_key(digest) && !damaged.contains(digest);
                soundness.insert(*content, self.objects_of(*content)?.iter().all(is_sound));
            }
        }
        verdict.broken =
            items.into_iter().filter(|item| !item.content.iter().all(|one| soundness[one])).collect();
        let plain =
            checkouts.into_keys().map(|tree| (tree, self.root().join("layers").join(tree.hex()), 0o400));
        // Without the subordinate ids, this user can read only what everyone can of another owner's files.
        let owned = self.owned_checkouts(soundness.keys().map(|content| content.digest()))?.into_iter();
        let owned = owned.filter_map(|(tree, kept)| Some((tree, files_in(&kept)?, 0o004)));
        let unsound = plain
            .chain(owned)
            .filter(|(tree, root, readable)| !self.is_checkout_sound(*tree, root, *readable, &damaged));
        verdict.damaged_checkouts = Vec::from_iter(BTreeSet::from_iter(unsound.map(|(tree, ..)| tree)));
        verdict.damaged_objects = damaged.into_iter().collect();
        verdict.damaged_objects.sort();

        let Verdict { damaged_objects, damaged_checkouts, broken, index_faults, .. } = &verdict;
        let mut left = damaged_objects.len() + damaged_checkouts.len() + broken.len() + index_faults.len();
        if repair {
            let lease = self.lease()?;
            let idle: Vec<Item> = broken.iter().filter(|item| !item.is_busy).cloned().collect();
            lease.drop_items(&idle, Loss::Damaged)?;
            for tree in
                damaged_checkouts.iter().filter(|tree| !leased.content.contains(&Content::Tree(**tree)))
            {
                lease.discard_checkout(*tree)?;
                lease.discard_owned_checkouts([*tree])?;
                left -= 1;
            }
            // A lock names a layer by its tree, so a tree that lacks files must go too, or it would pass for whole.
            for (content, _) in soundness
                .iter()
                .filter(|(content, is_sound)| !**is_sound && !leased.content.contains(content))
            {
                lease.discard_owned_checkouts([content.digest()])?;
                remove_all(&self.object_path(content.digest()))?;
            }
            damaged_objects.iter().try_for_each(|digest| remove_all(&self.object_path(*digest)))?;
            self.packs().forget(damaged_objects.clone())?;
            left -= idle.len() + damaged_objects.len();
        }
        Ok(Verdict { left, ..verdict })
    }

    /// Of a file whose mode lacks the bit `readable`, only the size is checked.
    fn is_checkout_sound(&self, tree: Digest, root: &Path, readable: u16, damaged: &HashSet<Digest>) -> bool {
        let is_sound = |Entry { path, node, .. }: &Entry| {
            let path = root.join(path);
            let found = match fs::symlink_metadata(&path) {
                Ok(found) => found,
                // A mode that the tree asks for may shut an ordinary user out.
                Err(error) => return error.kind() == std::io::ErrorKind::PermissionDenied,
            };
            match node {
                Node::File { mode, .. } if found.mode() & 0o7777 != u32::from(*mode & !LINKED) => false,
                Node::File { mode, size, .. } if mode & readable == 0 => found.len() == *size,
                Node::File { digest, .. } => match fs::metadata(self.object_path(*digest)) {
                    // A file that shares its object's inode has been hashed already.
                    Ok(object) if object.ino() == found.ino() => !damaged.contains(digest),
                    _ => has_digest(&path, *digest),
                },
                Node::Directory { .. } => found.is_dir(),
                Node::Link(target) => fs::read_link(&path).is_ok_and(|found| found == *target),
                Node::Deleted => true,
            }
        };
        self.read_tree(tree).is_ok_and(|tree| tree.entries().par_iter().all(is_sound))
    }
}
