//! What a container's volumes are mounted from.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use repro_cache::Lease;
use repro_sandbox::Bind;

use super::{Job, Request};
use crate::actions::plain_path;
use crate::containers::Volume;
use crate::{Error, Event, Result};

/// Volumes that are no path of the host, by name. They start empty, and end with the job.
#[derive(Default)]
pub struct Named(HashMap<String, PathBuf>);

impl Named {
    fn bind(&mut self, lease: &Lease, Volume { source, target, is_writable }: &Volume) -> Result<Bind> {
        let fresh = lease.directory("volume")?;
        let folder =
            source.as_ref().map_or(&fresh, |name| self.0.entry(name.clone()).or_insert(fresh.clone()));
        Ok(Bind::new(folder, target, *is_writable))
    }
}

/// Those of the job's own container. A path of the host needs the user's grant, for where it really leads.
pub fn of_container(request: &Request, lease: &Lease) -> Result<Vec<Bind>> {
    let real = |path: &PathBuf| {
        fs_err::canonicalize(path).map_err(|cause| Error::input(format!("--allow-volume: {cause}")))
    };
    let granted = request.runner.options.volumes.iter().map(real).collect::<Result<Vec<_>>>()?;
    let mut named = Named::default();
    let mut bind = |volume: &Volume| {
        if let Some(path) = volume.source.as_ref().filter(|source| source.starts_with('/')) {
            let found = Path::new(path).canonicalize().ok();
            if let Some(real) = found.filter(|real| granted.iter().any(|grant| real.starts_with(grant))) {
                return Ok(Bind::new(real, &volume.target, volume.is_writable));
            }
            let quoted = shlex::try_quote(path).unwrap_or_default();
            let warning = format!(
                "the volume {path} is an empty folder: pass --allow-volume {quoted} to mount this machine's"
            );
            request.runner.report(Event::Warning(&request.masker()?.mask(&warning)));
        }
        named.bind(lease, volume)
    };
    request.container.iter().flat_map(|container| &container.volumes).map(&mut bind).collect()
}

impl Job<'_> {
    /// A volume of a container that a step starts. To that, the job's sandbox is the host.
    pub(super) fn lend(&mut self, volume: &Volume) -> Result<Bind> {
        let Some(source) = volume.source.as_ref().filter(|source| source.starts_with('/')) else {
            return self.guests.volumes.bind(self.lease, volume);
        };
        let path = plain_path(source.as_ref()).unwrap_or_default();
        let within =
            |folder: &Bind| Some((folder.source.clone(), path.strip_prefix(&folder.target).ok()?.to_owned()));
        let outside = || {
            Error::input(format!(
                "{source} cannot be mounted: only what lies in the home folder or in /tmp can"
            ))
        };
        let (folder, within) = self.machine.folders().find_map(within).ok_or_else(outside)?;
        let files = repro_sandbox::Files::under(&folder)?;
        files.metadata(&within).map(drop).or_else(|_| files.create_directory(&within).map(drop))?;
        Ok(Bind { within: Some(within), ..Bind::new(folder, &volume.target, volume.is_writable) })
    }
}
