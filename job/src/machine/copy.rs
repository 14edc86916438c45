//! Copies a layer into a sandbox that is running, where no mount can be added.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use fs_err as fs;
use rayon::prelude::*;
use repro_cache::{Entry, LAYER_MTIME, Node, Ownership, Store, Tree, remove_all};
use repro_core::Result;
use repro_envs::is_stub;
use repro_sandbox::Files;
use rustix::fs::OFlags;

pub struct Copier<'a> {
    pub store: &'a Store,
    pub files: &'a Files,
    pub ownership: Ownership<'a>,
}

impl Copier<'_> {
    /// Leaves the files as if the layer were mounted on top.
    pub fn on_top(&self, layer: &Tree) -> Result<()> {
        for entry in layer.entries() {
            if !matches!(entry.node, Node::Directory { opaque: false, .. }) {
                self.at(&entry.path, |place| Ok(remove_all(place)?))?;
            }
            if self.files.kind(&entry.path).is_err() {
                self.create(entry, &entry.path)?;
            }
        }
        Ok(())
    }

    /// Leaves the files as if the layer lay below all that steps have changed. Stubs are for [`Self::over_stubs`].
    pub fn below_changes(&self, layer: &Tree) -> Result<()> {
        let (folders, others): (Vec<&Entry>, Vec<&Entry>) =
            layer.entries().iter().partition(|entry| entry.node.is_directory());
        for folder in folders.into_iter().filter(|folder| self.files.kind(&folder.path).is_err()) {
            self.create(folder, &folder.path)?;
        }
        others.into_par_iter().try_for_each(|entry| {
            let Ok(found) = self.files.resolve(&entry.path, OFlags::PATH | OFlags::NOFOLLOW) else {
                return self.create(entry, &entry.path);
            };
            let found = std::fs::File::from(found).metadata()?;
            let is_of_layer = !found.is_dir() && found.mtime() == LAYER_MTIME.seconds;
            if is_of_layer && !is_stub(self.files, &entry.path) { self.replace(entry) } else { Ok(()) }
        })
    }

    /// Puts the layer's programs in the place of their stubs. That comes last, since anyone may run them from then on.
    pub fn over_stubs(&self, layer: &Tree, paths: &[String]) -> Result<()> {
        let entries = paths.iter().filter_map(|path| layer.get(path[1..].as_ref()));
        entries.filter(|entry| is_stub(self.files, &entry.path)).try_for_each(|entry| self.replace(entry))
    }

    /// Whoever opens the path meanwhile gets the old file or the new one.
    fn replace(&self, entry: &Entry) -> Result<()> {
        let spare = entry.path.with_added_extension("repro-new");
        self.create(entry, &spare)?;
        self.at(&entry.path, |place| Ok(fs::rename(place.with_added_extension("repro-new"), place)?))
    }

    fn create(&self, entry: &Entry, path: &Path) -> Result<()> {
        self.at(path, |place| {
            match &entry.node {
                Node::File { mode, digest, .. } => {
                    let copy = self.store.open_object(*digest)?.copy_to(place)?;
                    copy.set_permissions(PermissionsExt::from_mode(u32::from(*mode) & 0o7777))?;
                }
                Node::Directory { .. } => drop(self.files.create_directory(path)?),
                Node::Link(to) => fs::os::unix::fs::symlink(to, place)?,
                Node::Deleted => return Ok(()),
            }
            LAYER_MTIME.apply(place)?;
            if self.ownership.changes(entry) {
                self.ownership.give(entry, &self.files.resolve(path, OFlags::PATH | OFlags::NOFOLLOW)?)?;
            }
            Ok(())
        })
    }

    /// Calls `work` with the host's name for a path, whose folder is made if need be.
    fn at(&self, path: &Path, work: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        work(&self.files.new_host_path(path)?)
    }
}
