//! Turns a container's volumes into bind mounts.

use std::collections::HashMap;
use std::path::PathBuf;

use repro_cache::Lease;
use repro_core::{Error, Host, Masker, Result, plain_path};
use repro_sandbox::{Bind, Files};

use crate::Volume;

/// The folders of named volumes, by name. They start empty, and last until the job ends.
#[derive(Default)]
pub struct NamedVolumes(HashMap<String, PathBuf>);

impl NamedVolumes {
    fn mount(&mut self, lease: &Lease, Volume { source, target, is_writable }: &Volume) -> Result<Bind> {
        let fresh = lease.directory("volume")?;
        // Containers that share the volume may run as different users.
        fs_err::set_permissions(&fresh, std::os::unix::fs::PermissionsExt::from_mode(0o777))?;
        let folder =
            source.as_ref().map_or(&fresh, |name| self.0.entry(name.clone()).or_insert(fresh.clone()));
        Ok(Bind::new(folder, target, *is_writable))
    }

    /// Mounts a volume of a container that a step starts. A path means one within the job's `folders`.
    pub fn mount_from_job(&mut self, lease: &Lease, volume: &Volume, folders: &[Bind]) -> Result<Bind> {
        let Some(source) = volume.source.as_ref().filter(|source| source.starts_with('/')) else {
            return self.mount(lease, volume);
        };
        let path = plain_path(source.as_ref()).unwrap_or_default();
        let within =
            |folder: &Bind| Some((folder.source.clone(), path.strip_prefix(&folder.target).ok()?.to_owned()));
        let (folder, within) = folders.iter().find_map(within).ok_or_else(|| {
            Error::input(format!(
                "{source} cannot be mounted: only what lies in the home folder or in /tmp can"
            ))
        })?;
        let files = Files::under(&folder)?;
        // Docker makes a folder where the source does not exist.
        if files.metadata(&within).is_err() {
            files.create_directory(&within)?;
        }
        Ok(Bind { within: Some(within), ..Bind::new(folder, &volume.target, volume.is_writable) })
    }
}

/// Mounts the volumes of a job's own `container`. A host path is mounted only if `--allow-volume` covers it once its
/// links are resolved.
pub fn mounts_of(volumes: &[Volume], host: &Host, lease: &Lease, masker: &Masker) -> Result<Vec<Bind>> {
    let real = |path: &PathBuf| {
        fs_err::canonicalize(path).map_err(|cause| Error::input(format!("--allow-volume: {cause}")))
    };
    let granted = host.volumes.iter().map(real).collect::<Result<Vec<_>>>()?;
    let mut named = NamedVolumes::default();
    let mount = |volume: &Volume| {
        if let Some(path) = volume.source.as_ref().filter(|source| source.starts_with('/')) {
            let found = fs_err::canonicalize(path).ok();
            if let Some(real) = found.filter(|real| granted.iter().any(|grant| real.starts_with(grant))) {
                return Ok(Bind::new(real, &volume.target, volume.is_writable));
            }
            let quoted = shlex::try_quote(path).unwrap_or_default();
            let warning = format!(
                "the volume {path} is an empty folder: pass --allow-volume {quoted} to mount this machine's"
            );
            host.warn(&masker.mask(&warning));
        }
        named.mount(lease, volume)
    };
    volumes.iter().map(mount).collect()
}
