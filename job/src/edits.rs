//! Lays a newer state of the project's files over a checkout that steps have worked in.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use repro_cache::{Entry, Lease, Mtime, Node, Tree};
use repro_core::{Result, write_tree};
use repro_git::index;
use repro_model::Digest;
use repro_sandbox::Files;
use rustix::fs::{AtFlags, OFlags};

const MAX_INDEX_BYTES: u64 = 1 << 30;

/// The files that only `before` has, and then those that are new or changed.
pub fn edited_paths(before: &Tree, after: &Tree) -> Vec<PathBuf> {
    removed(before, after).chain(changed(before, after)).map(|entry| entry.path.clone()).collect()
}

fn removed<'t>(before: &'t Tree, after: &'t Tree) -> impl Iterator<Item = &'t Entry> {
    before.entries().iter().filter(|old| is_source(old) && after.get(&old.path).is_none())
}

fn changed<'t>(before: &'t Tree, after: &'t Tree) -> impl Iterator<Item = &'t Entry> {
    let is_changed = |new: &Entry| before.get(&new.path).is_none_or(|old| !is_same(&old.node, &new.node));
    after.entries().iter().filter(move |new| is_source(new) && is_changed(new))
}

/// Changes what differs between two trees at `place` in the home folder. The files get the current time, so that build
/// tools see them as new. With `has_commit`, the trees also hold a repository, whose `HEAD` moves.
pub fn lay_edits(
    lease: &Lease,
    home: &Files,
    before: Digest,
    after: Digest,
    place: &Path,
    has_commit: bool,
) -> Result<()> {
    let before = lease.store().read_tree(before)?;
    let after = lease.store().read_tree(after)?;
    for entry in removed(&before, &after) {
        remove_file(home, &place.join(&entry.path));
    }
    let now = Timestamp::now().into();
    let written = changed(&before, &after).map(|new| Entry { mtime: Some(now), ..new.clone() });
    write_tree(lease, &Tree::with_parents(written.collect())?, home, place, &())?;
    if has_commit && home.metadata(&place.join(".git/HEAD")).is_ok() {
        lay_commit(lease, home, &before, &after, place, now)?;
    }
    Ok(())
}

/// Makes the new commit the checkout's `HEAD`. What steps have fetched or configured stays.
pub(crate) fn lay_commit(
    lease: &Lease,
    home: &Files,
    before: &Tree,
    after: &Tree,
    place: &Path,
    now: Mtime,
) -> Result<()> {
    let shallow = |entry: &&Entry| is_in_git(&entry.path) && entry.path.ends_with("shallow");
    for entry in before.entries().iter().filter(shallow).filter(|old| after.get(&old.path).is_none()) {
        remove_file(home, &place.join(&entry.path));
    }
    let is_configured = |path: &Path| path.ends_with(".git/config") && before.get(path).is_some();
    let changed = after.beyond(before).filter(|new| is_in_git(&new.path) && !is_configured(&new.path));
    let changed = Tree::with_parents(changed.cloned().collect())?;
    let index_path = place.join(index::PATH);
    let old_index = home.read(&index_path, MAX_INDEX_BYTES).unwrap_or_default();
    write_tree(lease, &changed, home, place, &())?;

    // The new index has no times, so git would take every file for changed.
    let Some((digest, _)) = changed.object_at(index::PATH) else { return Ok(()) };
    let new_index = lease.store().read_object(digest)?;
    let Some(entries) = index::entries(&new_index) else { return Ok(()) };
    let old = index::entries(&old_index).unwrap_or_default();
    let known: HashMap<_, _> = old.iter().map(|entry| (entry.identity(), entry.stat)).collect();
    let stat = |entry: &index::Entry| {
        let node = &after.get(entry.path.as_ref())?.node;
        let is_laid = before.get(entry.path.as_ref()).is_none_or(|old| !is_same(&old.node, node));
        if is_laid { index::Stat::of(node, now) } else { known.get(&entry.identity()).copied() }
    };
    Ok(home.write(&index_path, &index::dated(&new_index, entries.iter().map(|entry| (entry, stat(entry)))))?)
}

fn is_source(entry: &Entry) -> bool {
    !entry.node.is_directory() && !is_in_git(&entry.path)
}

pub(crate) fn is_in_git(path: &Path) -> bool {
    path.iter().any(|name| name == ".git")
}

/// One of two trees may lack the files' checksums.
pub(crate) fn is_same(one: &Node, other: &Node) -> bool {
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
