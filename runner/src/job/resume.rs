//! Goes on from the filesystem that a failure left, with the working tree's edits.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use repro_cache::{Choice, Entry, Lease, Mtime, Node, Screen, Stamps, Tree};
use repro_model::{Digest, Resumed};
use repro_sandbox::Files;
use rustix::fs::{AtFlags, OFlags};

use super::{Job, Purpose};
use crate::caching::{existing_place, write_tree};
use crate::git::{index, project_files};
use crate::{Event, Result};

const MAX_INDEX_BYTES: u64 = 1 << 30;

/// Stores the project's files as the disk has them, which is how a run of format 1 took them. Submodules that `checkout` left empty stay so.
pub fn capture_sources(lease: &Lease, root: &Path, checkout: Digest, screen: Screen) -> Result<Digest> {
    let checkout = lease.store().read_tree(checkout)?;
    let parents: HashSet<&Path> = checkout.entries().iter().filter_map(|entry| entry.path.parent()).collect();
    let is_empty = |folder: &Path| {
        checkout.get(folder).is_some_and(|entry| entry.node.is_directory()) && !parents.contains(folder)
    };
    let mut paths = project_files(root, &lease.directory("listing")?)?;
    let empty: HashSet<PathBuf> = paths
        .iter()
        .flat_map(|path| path.ancestors().skip(1))
        .filter(|above| is_empty(above))
        .map(Into::into)
        .collect();
    paths.retain(|path| !path.ancestors().any(|above| empty.contains(above)));
    let wanted: HashSet<&Path> = paths.iter().chain(&empty).flat_map(|path| path.ancestors()).collect();
    let mut capture = lease.capture(Stamps::default(), &())?;
    (capture.with_mtimes, capture.screen) = (false, screen);
    if let Some(place) = existing_place(&Files::under(root)?, "".as_ref(), true)? {
        capture.add(&place, "".as_ref(), &|path, _| Choice {
            keep: wanted.contains(path),
            descend: wanted.contains(path),
        })?;
    }
    // As in a checkout, there are only git's two modes.
    for entry in capture.entries() {
        if let Node::File { mode, .. } = &mut entry.node {
            *mode = if *mode & 0o100 == 0 { 0o644 } else { 0o755 };
        }
    }
    Ok(capture.finish()?.tree)
}

impl Job<'_> {
    pub(super) fn resume(&mut self, Resumed { snapshot, earlier, unedited }: &Resumed) -> Result<()> {
        self.state.restore(snapshot);
        self.record.steps.clone_from(earlier);
        let Some(repeat) = self.request.repeat else { return Ok(()) };
        self.trust_recorder()?;
        self.inputs.sources.clone_from(&repeat.sources);
        self.inputs.checkout.clone_from(&repeat.of.inputs.checkout);
        let Some((before, (after, place))) = unedited.zip(repeat.sources.as_ref()) else { return Ok(()) };
        let edits = self.lay_edits(before, *after, place.as_ref())?;
        if self.purpose == Purpose::Run && !repeat.is_replay() {
            let named = repro_model::first_of(5, edits.iter().map(|path| path.display()));
            let warning = format!(
                "the steps before step {} have not seen your edits to {}: if one of them builds those, pass --from STEP",
                earlier.len() + 1,
                named.join(", ")
            );
            self.request.runner.report(if edits.is_empty() {
                Event::Note("the working tree has no edits")
            } else {
                Event::Warning(&warning)
            });
        }
        Ok(())
    }

    /// Changes what differs between two trees at `place` in the home folder, and returns those paths. The files
    /// get the current time, so that build tools see them as new.
    pub(super) fn lay_edits(&self, before: Digest, after: Digest, place: &Path) -> Result<Vec<PathBuf>> {
        let (store, home) = (self.lease.store(), &self.machine.home);
        let (before, after) = (store.read_tree(before)?, store.read_tree(after)?);
        let is_source = |entry: &&Entry| !entry.node.is_directory() && !is_in_git(&entry.path);
        let mut edits = Vec::new();
        for Entry { path, .. } in
            before.entries().iter().filter(is_source).filter(|old| after.get(&old.path).is_none())
        {
            remove_file(home, &place.join(path));
            edits.push(path.clone());
        }
        let is_changed =
            |new: &&Entry| before.get(&new.path).is_none_or(|old| !is_same(&old.node, &new.node));
        let now = Timestamp::now().into();
        let changed: Vec<Entry> = after
            .entries()
            .iter()
            .filter(is_source)
            .filter(is_changed)
            .map(|new| Entry { mtime: Some(now), ..new.clone() })
            .collect();
        edits.extend(changed.iter().map(|entry| entry.path.clone()));
        write_tree(self.lease, &Tree::with_parents(changed)?, (home, place), &())?;
        if self.inputs.checkout.is_some() && home.metadata(&place.join(".git/HEAD")).is_ok() {
            self.lay_commit(&before, &after, place, now)?;
        }
        Ok(edits)
    }

    /// Makes the new commit the checkout's `HEAD`. What steps have fetched or configured stays.
    fn lay_commit(&self, before: &Tree, after: &Tree, place: &Path, now: Mtime) -> Result<()> {
        let home = &self.machine.home;
        let shallow = |entry: &&Entry| is_in_git(&entry.path) && entry.path.ends_with("shallow");
        for entry in before.entries().iter().filter(shallow).filter(|old| after.get(&old.path).is_none()) {
            remove_file(home, &place.join(&entry.path));
        }
        let is_configured = |path: &Path| path.ends_with(".git/config") && before.get(path).is_some();
        let changed = after.beyond(before).filter(|new| is_in_git(&new.path) && !is_configured(&new.path));
        let changed = Tree::with_parents(changed.cloned().collect())?;
        let index_path = place.join(index::PATH);
        let old_index = home.read(&index_path, MAX_INDEX_BYTES).unwrap_or_default();
        write_tree(self.lease, &changed, (home, place), &())?;

        // The new index has no times, so git would take every file for changed.
        let Some((digest, _)) = changed.object_at(index::PATH) else { return Ok(()) };
        let new_index = self.lease.store().read_object(digest)?;
        let Some(entries) = index::entries(&new_index) else { return Ok(()) };
        let old = index::entries(&old_index).unwrap_or_default();
        let known: HashMap<_, _> = old.iter().map(|entry| (entry.identity(), entry.stat)).collect();
        let stat = |entry: &index::Entry| {
            let node = &after.get(entry.path.as_ref())?.node;
            let is_laid = before.get(entry.path.as_ref()).is_none_or(|old| !is_same(&old.node, node));
            if is_laid { index::Stat::of(node, now) } else { known.get(&entry.identity()).copied() }
        };
        Ok(home.write(
            &index_path,
            &index::dated(&new_index, entries.iter().map(|entry| (entry, stat(entry)))),
        )?)
    }
}

fn is_in_git(path: &Path) -> bool {
    path.iter().any(|name| name == ".git")
}

/// One of two trees may lack the files' checksums.
fn is_same(one: &Node, other: &Node) -> bool {
    match (one, other) {
        (Node::File { mode, digest, .. }, Node::File { mode: other_mode, digest: other_digest, .. }) => {
            mode == other_mode && digest == other_digest
        }
        _ => one == other,
    }
}

/// A step may have removed it already.
fn remove_file(home: &Files, path: &Path) {
    let folder = path.parent().and_then(|folder| home.resolve(folder, OFlags::PATH).ok());
    if let Some((folder, name)) = folder.zip(path.file_name()) {
        rustix::fs::unlinkat(folder, name, AtFlags::empty()).ok();
    }
}
