//! Goes on from the filesystem that a failure left, with the working tree's edits.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use repro_cache::{Choice, Entry, Lease, Node, Screen, Stamps, Tree};
use repro_model::{Digest, Resumed};
use repro_sandbox::Files;
use rustix::fs::{AtFlags, OFlags};

use super::{Job, Purpose};
use crate::caching::{existing_place, write_tree};
use crate::git::project_files;
use crate::{Event, Result};

/// Stores the project's files as they are now. Submodules that `checkout` left empty stay so.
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
        let is_source =
            |entry: &&Entry| !entry.node.is_directory() && !entry.path.iter().any(|name| name == ".git");
        let mut edits = Vec::new();
        for Entry { path, .. } in
            before.entries().iter().filter(is_source).filter(|old| after.get(&old.path).is_none())
        {
            let whole = place.join(path);
            if let Some((folder, name)) = whole
                .parent()
                .and_then(|folder| home.resolve(folder, OFlags::PATH).ok())
                .zip(path.file_name())
            {
                rustix::fs::unlinkat(folder, name, AtFlags::empty()).ok();
            }
            edits.push(path.clone());
        }
        let is_changed = |new: &&Entry| before.get(&new.path).is_none_or(|old| old.node != new.node);
        let mtime = Some(Timestamp::now().into());
        let changed: Vec<Entry> = after
            .entries()
            .iter()
            .filter(is_source)
            .filter(is_changed)
            .map(|new| Entry { mtime, ..new.clone() })
            .collect();
        edits.extend(changed.iter().map(|entry| entry.path.clone()));
        write_tree(self.lease, &Tree::with_parents(changed)?, (home, place), &())?;
        Ok(edits)
    }
}
