//! The folders of volumes.

use std::collections::HashMap;
use std::fs::Permissions;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use fs_err as fs;
use repro_cache::{Entry, Lease, Meter, Node, Owner, Screen, Tree};
use repro_core::{Error, FolderKind, Host, Masker, Result, store_folder};
use repro_envs::image::Lookup;
use repro_model::VolumeFiles;
use repro_sandbox::{Bind, ROOT};

use super::{Containers, PreparedContainer};
use crate::Volume;

/// The folders of the volumes of a job's own `container`, by their names or their paths on GitHub's host.
pub type NamedVolumes = HashMap<String, PathBuf>;

/// Mounts the volumes of a job's own `container`. A host path is mounted only if `--allow-volume` covers it once its
/// links are resolved. Also returns the others, which further containers may share.
pub fn mounts_of(
    volumes: &[Volume],
    host: &Host,
    lease: &Lease,
    masker: &Masker,
) -> Result<(Vec<Bind>, NamedVolumes)> {
    let real = |path: &PathBuf| {
        fs::canonicalize(path).map_err(|cause| Error::input(format!("--allow-volume: {cause}")))
    };
    let granted = host.volumes.iter().map(real).collect::<Result<Vec<_>>>()?;
    let mut named = NamedVolumes::new();
    let mount = |Volume { source, target, is_writable }: &Volume| {
        if let Some(path) = source.as_ref().filter(|source| source.starts_with('/')) {
            let found = fs::canonicalize(path).ok();
            if let Some(real) = found.filter(|real| granted.iter().any(|grant| real.starts_with(grant))) {
                return Ok(Bind::new(real, target, *is_writable));
            }
            let quoted = shlex::try_quote(path).unwrap_or_default();
            let warning = format!(
                "the volume {path} is an empty folder: pass --allow-volume {quoted} to mount this machine's"
            );
            host.warn(&masker.mask(&warning));
        }
        let fresh = lease.directory("volume")?;
        // Containers that share the volume may run as different users.
        fs::set_permissions(&fresh, Permissions::from_mode(0o777))?;
        let folder =
            source.as_ref().map_or(&fresh, |name| named.entry(name.clone()).or_insert(fresh.clone()));
        Ok(Bind::new(folder, target, *is_writable))
    };
    Ok((volumes.iter().map(mount).collect::<Result<_>>()?, named))
}

impl Containers<'_> {
    /// Returns a new, empty folder of root's.
    pub fn create_volume(&self) -> Result<PathBuf> {
        let folder = self.settings.lease.directory("volume")?;
        self.give_folder(&folder, ROOT, 0o755)?;
        Ok(folder)
    }

    fn give_folder(&self, folder: &Path, owner: (u32, u32), mode: u16) -> Result<()> {
        if let Some((uid, gid)) = self.settings.ids.map(|ids| ids.to_host(owner)) {
            fs::os::unix::fs::chown(folder, Some(uid), Some(gid))?;
        }
        Ok(fs::set_permissions(folder, Permissions::from_mode(u32::from(mode) | 0o700))?)
    }

    /// Gives a volume what the container's image has at `target`. The volume must be empty, and in nobody's use.
    pub fn fill_volume(&self, folder: &Path, container: &PreparedContainer, target: &Path) -> Result<()> {
        let view = &container.overlay.view;
        let place = view.resolve(target)?;
        let Some(Entry { node: Node::Directory { mode, .. }, owner, .. }) = view.get(&place) else {
            return Ok(());
        };
        let tree = self.settings.lease.add_tree(&Tree::new(view.within(&place))?)?;
        let Owner { ids, .. } = owner.as_deref().copied().unwrap_or_default();
        self.restore_volume(folder, &VolumeFiles { tree, owner: ids, mode: *mode })
    }

    /// The volume must be empty, and in nobody's use.
    pub fn restore_volume(&self, folder: &Path, files: &VolumeFiles) -> Result<()> {
        self.settings.lease.copy_with_owners(files.tree, folder, self.settings.ownership())?;
        self.give_folder(folder, files.owner, files.mode)
    }

    /// Also returns the files that are left out.
    pub fn store_volume(
        &self,
        folder: &Path,
        shown: &Path,
        screen: Screen,
        meter: &dyn Meter,
    ) -> Result<(VolumeFiles, Vec<String>)> {
        let ids = self.settings.ids;
        // Unlike a home folder, an upper directory keeps `runner`'s files apart from root's.
        let stored = store_folder(self.settings.lease, folder, shown, FolderKind::Upper(ids), screen, meter)?;
        let found = fs::metadata(folder)?;
        let owner = ids.map_or(ROOT, |ids| ids.to_sandbox((found.uid(), found.gid())));
        Ok((VolumeFiles { tree: stored.tree, owner, mode: found.mode() as u16 & 0o7777 }, stored.left_out))
    }
}
