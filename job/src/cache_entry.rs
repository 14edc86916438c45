//! Saving and restoring cache entries, for steps and for `repro cache`.
//!
//! An entry's tree has one top-level name for each pattern that gave something: the pattern's position in the
//! list. So a relative path is restored from wherever the reader stands, and a tree names no place by itself.

use std::path::{Path, PathBuf};

use repro_cache::{
    CacheEntry, CacheRequest, Captured, Choice, Entry, Lease, Lookup, Meter, Node, Place, Screen, Stamps,
    Target, joined,
};
use repro_core::{Error, Glob, Result, Root, existing_place, new_place};
use repro_model::Digest;
use repro_sandbox::{Access, Files};
use rustix::fs::AtFlags;

use crate::rights::Rights;

/// A request, and the files that it is about.
pub struct Cache<'a> {
    pub lease: &'a Lease<'a>,
    pub files: &'a Files,
    /// A folder of `files` as the host has it, and its path there. Only within it can files be moved in.
    pub near: Option<(&'a Files, &'a Path)>,
    pub request: &'a CacheRequest,
    pub glob: &'a Glob,
    /// The file that remembers what was last saved from these paths, or restored to them.
    pub stamps: PathBuf,
    /// A folder that is never saved.
    pub spared: Option<&'a Path>,
    /// Whose files these are, if they are a sandbox's.
    pub rights: Option<Rights<'a>>,
    pub screen: Screen,
    pub meter: &'a dyn Meter,
}

pub struct Restored {
    pub entry: Option<CacheEntry>,
    pub lookup: Lookup,
}

pub enum Saved {
    New(Captured),
    /// Entries never change, so the one with this name stays.
    Present,
    NothingMatched,
    /// These files may hold a secret. An entry without them would be a hit, and so there is none.
    HoldsSecret(Vec<String>),
}

pub fn check_keys(key: &str, restore_keys: &[String]) -> Result<()> {
    repro_cache::check_keys(key, restore_keys).map_err(Error::input)
}

impl Cache<'_> {
    /// A damaged entry is dropped, and the next best is taken.
    pub fn restore(&self, lookup_only: bool) -> Result<Restored> {
        let store = self.lease.store();
        let mut failures = Vec::new();
        loop {
            // The server may mend a tree once. After that, its own is damaged too.
            let is_hopeless =
                |entry: &CacheEntry| failures.iter().filter(|tree| **tree == entry.tree).count() > 1;
            let entry = self
                .lease
                .find_entry(self.request, lookup_only, self.meter)?
                .filter(|entry| !is_hopeless(entry));
            if let Some(entry) = entry.as_ref().filter(|_| !lookup_only)
                && let Err(fault) = self.write(entry.tree)
            {
                store.drop_if_damaged(entry, fault)?;
                failures.push(entry.tree);
                continue;
            }
            return Ok(Restored { lookup: store.note_lookup(self.request, entry.as_ref())?, entry });
        }
    }

    fn usage(&self) -> String {
        format!("cache {} {:?}", self.request.project, self.request.paths)
    }

    /// The same place, reached on the host's own mount if it can be.
    fn near(&self, place: Place) -> Place {
        let identity = |place: &Place| {
            rustix::fs::fstat(&place.directory).ok().map(|found| (found.st_dev, found.st_ino))
        };
        let near = self.near.and_then(|(files, top)| {
            existing_place(files, place.shown.strip_prefix(top).ok()?, place.name == ".").ok()?
        });
        match near.filter(|near| near.name == place.name && identity(near) == identity(&place)) {
            Some(near) => Place { shown: place.shown, ..near },
            None => place,
        }
    }

    pub fn write(&self, digest: Digest) -> repro_cache::Result<()> {
        let tree = self.lease.store().read_tree(digest)?;
        let Some(rights) = self.rights else { return self.write_files(digest, &tree) };
        let roots =
            self.glob.all_roots().into_iter().map(|root| (PathBuf::from(root.index.to_string()), root.path));
        let (tops, paths): (Vec<_>, Vec<_>) = roots.filter(|(top, _)| tree.get(top).is_some()).unzip();
        rights.check(Access::Create, &paths).map_err(repro_cache::Error::File)?;
        self.write_files(digest, &tree)?;
        for (top, path) in tops.iter().zip(&paths) {
            let within = tree.entries().iter().filter_map(|entry| entry.path.strip_prefix(top).ok());
            rights.hand_over(path, within).map_err(repro_cache::Error::File)?;
        }
        Ok(())
    }

    fn write_files(&self, digest: Digest, tree: &repro_cache::Tree) -> repro_cache::Result<()> {
        // All are opened before anything is written, so that no link of the tree can move one.
        let mut targets = Vec::new();
        for Root { index, path, is_passed_through } in self.glob.all_roots() {
            let top = PathBuf::from(index.to_string());
            if let Some(found) = tree.get(&top) {
                let place = new_place(self.files, &path, is_passed_through && found.node.is_directory())?;
                targets.push(Target { top, place: self.near(place) });
            }
        }
        // A folder that cannot be written cannot be moved.
        let is_locked = |entry: &Entry| {
            matches!(entry.node, Node::Directory { mode, .. } if mode & 0o700 != 0o700)
                && entry.path.iter().count() <= 2
        };
        let is_file_on_folder = |Target { top, place }: &Target| {
            tree.get(top).is_some_and(|entry| !entry.node.is_directory())
                && rustix::fs::statat(&place.directory, &place.name, AtFlags::SYMLINK_NOFOLLOW).is_ok()
        };
        if self.lease.could_move_to(&targets)
            && !targets.iter().any(is_file_on_folder)
            && !tree.entries().iter().any(is_locked)
        {
            self.lease.request_spare(&self.usage(), digest, tree.totals())?;
            if let Some(spare) = self.lease.take_spare(&self.usage(), Some(digest))? {
                return spare.move_to(tree, &targets, &self.stamps);
            }
        }
        self.lease.restore(tree, &targets, &Stamps::load(&self.stamps), self.meter)?.keep(&self.stamps);
        Ok(())
    }

    pub fn save(&self) -> Result<Saved> {
        if self.lease.store().entry_of(self.request)?.is_some() {
            return Ok(Saved::Present);
        }
        let mut capture = self.lease.capture(Stamps::load(&self.stamps), self.meter)?;
        capture.screen = self.screen.clone();
        capture.with_hard_links = true;
        for Root { index, path, is_passed_through } in self.glob.roots() {
            let enter = is_passed_through && self.files.metadata(&path).is_ok_and(|found| found.is_dir());
            let Some(place) = existing_place(self.files, &path, enter)? else { continue };
            capture.add(&place, index.to_string().as_ref(), &|within, is_directory| {
                let path = joined(&path, within);
                let (keep, descend) = self.glob.test(&path, is_directory);
                let is_spared = is_directory && self.spared == Some(&path);
                Choice { keep: keep && !is_spared, descend: descend && !is_spared }
            })?;
        }
        if capture.has_left_out() {
            return Ok(Saved::HoldsSecret(capture.left_out()));
        }
        if capture.entries().is_empty() {
            return Ok(Saved::NothingMatched);
        }
        let captured = capture.finish()?;
        captured.stamps.keep(&self.stamps);
        // A job's next run starts with nothing, and restores what this one saves.
        let is_near =
            |(_, top): (&Files, &Path)| self.glob.roots().iter().all(|root| root.path.starts_with(top));
        if self.near.is_some_and(is_near) {
            self.lease.request_spare(&self.usage(), captured.tree, captured.totals)?;
        }
        Ok(if self.lease.add_entry(self.request, captured.tree, captured.totals)? {
            Saved::New(captured)
        } else {
            Saved::Present
        })
    }
}

impl Restored {
    pub fn is_exact(&self) -> bool {
        self.entry.as_ref().is_some_and(|entry| entry.key == self.lookup.key)
    }

    /// One line on what was found, and why that is not the exact entry.
    pub fn describe(&self) -> String {
        // A key that ends with the time of its save is always found as a prefix, which needs no excuse.
        let is_prefix = self.entry.as_ref().is_some_and(|entry| entry.key.starts_with(&self.lookup.key));
        let cause = self.lookup.causes.first().map(|cause| format!(": {}", cause.describe()));
        match &self.entry {
            Some(entry) if self.is_exact() => format!("Cache hit for `{}` ({})", entry.key, entry.totals),
            Some(entry) if is_prefix && self.lookup.key.ends_with('-') => {
                format!("Cache hit for `{}`, the newest entry that starts so ({})", entry.key, entry.totals)
            }
            Some(entry) => {
                format!("Cache falls back to `{}` ({}){}", entry.key, entry.totals, cause.unwrap_or_default())
            }
            None => format!("Cache miss for `{}`{}", self.lookup.key, cause.unwrap_or_default()),
        }
    }
}

impl Saved {
    pub fn describe(&self, request: &CacheRequest) -> String {
        let key = &request.key;
        match self {
            Self::New(Captured { totals, hashed, new_bytes, special, .. }) => {
                let new = repro_cache::size(*new_bytes);
                let left_out =
                    (*special > 0).then(|| format!(", {special} sockets, pipes or devices left out"));
                let left_out = left_out.unwrap_or_default();
                format!("Cache saved as `{key}` ({totals}): {} hashed, {new} new{left_out}", hashed.files)
            }
            Self::Present => format!("Cache not saved: the entry `{key}` exists, and entries never change"),
            Self::HoldsSecret(files) => format!(
                "the cache `{key}` is not saved, because it holds a secret, or an archive that cannot be searched for one: {}",
                repro_model::first_of(5, files.iter()).join(", ")
            ),
            Self::NothingMatched => {
                format!("nothing matches the paths to cache: {}", request.paths.join(", "))
            }
        }
    }
}
