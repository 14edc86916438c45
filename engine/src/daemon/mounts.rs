//! Volumes, and what a container mounts.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bollard_stubs::models::{self, ContainerCreateBody, HostConfig, MountType};
use jiff::Timestamp;
use repro_sandbox::Bind;

use super::Daemon;
use crate::container::{Container, Mount, Source, Volume};
use crate::fault::{Fault, Outcome, check_name};
use crate::locked;

const MAX_VOLUMES: usize = 4096;
const MAX_MOUNTS: usize = 256;

/// Pairs the folder of each volume that is to get the image's files with its target.
type Unfilled = Vec<(PathBuf, PathBuf)>;

impl Daemon {
    pub fn volumes(&self) -> Vec<Arc<Volume>> {
        // A path names a folder that only stands for one of GitHub's host.
        locked(&self.volumes).values().filter(|volume| !volume.name.starts_with('/')).cloned().collect()
    }

    pub fn find_volume(&self, name: &str) -> Outcome<Arc<Volume>> {
        locked(&self.volumes)
            .get(name)
            .cloned()
            .ok_or_else(|| Fault::absent(format!("get {name}: no such volume")))
    }

    /// Returns the volume with this name, which is created if need be. An empty name gives a new, anonymous one.
    pub fn create_volume(&self, name: &str, labels: HashMap<String, String>) -> Outcome<Arc<Volume>> {
        if let Ok(known) = self.find_volume(name) {
            return Ok(known);
        } else if locked(&self.volumes).len() >= MAX_VOLUMES {
            return Err(Fault::failed(format!("there are {MAX_VOLUMES} volumes, which is the limit")));
        }
        let is_anonymous = name.is_empty();
        let name = if is_anonymous { self.new_id() } else { name.into() };
        check_name("volume", &name)?;
        let folder = self.job.call(|containers, _, _| Ok(containers.create_volume()?))?;
        self.events.add("volume", "create", &name, HashMap::new());
        let volume = Volume {
            name: name.clone(),
            folder,
            created: Timestamp::now(),
            labels,
            is_anonymous,
            mounted: Arc::default(),
        };
        Ok(locked(&self.volumes).entry(name).or_insert(volume.into()).clone())
    }

    pub fn is_in_use(&self, volume: &Volume) -> bool {
        let has_it = |container: &Arc<Container>| container.volumes().any(|(_, own)| own.name == volume.name);
        self.settings.volumes.contains_key(&volume.name) || self.containers().iter().any(has_it)
    }

    pub fn remove_volume(&self, volume: &Volume) -> Outcome {
        let creating = locked(&self.creating);
        if self.is_in_use(volume) {
            return Err(Fault::conflict(format!("remove {}: volume is in use", volume.name)));
        }
        locked(&self.volumes).shift_remove(&volume.name);
        drop(creating);
        self.events.add("volume", "destroy", &volume.name, HashMap::new());
        Ok(repro_cache::remove_all(&volume.folder)?)
    }

    /// Works out a new container's mounts.
    pub(super) fn mounts_of(
        &self,
        config: &ContainerCreateBody,
        host: &HostConfig,
    ) -> Outcome<(Vec<Mount>, Unfilled)> {
        // In the order of their paths, an outer mount comes first.
        let mut mounts = BTreeMap::new();
        let mut uncopied = Vec::new();
        let mut add = |mount: Mount, is_copied: bool| {
            uncopied.extend((!is_copied).then(|| mount.target.clone()));
            match mounts.insert(mount.target.clone(), mount) {
                Some(earlier) => {
                    Err(Fault::invalid(format!("Duplicate mount point: {}", earlier.target.display())))
                }
                None if mounts.len() > MAX_MOUNTS => {
                    Err(Fault::invalid(format!("a container may have {MAX_MOUNTS} mounts")))
                }
                None => Ok(()),
            }
        };
        for text in host.binds.iter().flatten() {
            let repro_containers::Volume { source, target, is_writable } =
                repro_containers::Volume::parse(text).map_err(Fault::invalid)?;
            let source = match source.unwrap_or_default() {
                path if path.starts_with('/') => self.source_at(&path, true),
                name => Source::Volume(self.create_volume(&name, HashMap::new())?),
            };
            add(Mount { source, target, is_writable }, !text.contains("nocopy"))?;
        }
        for mount in host.mounts.iter().flatten() {
            let is_copied = mount.volume_options.as_ref().and_then(|options| options.no_copy) != Some(true);
            let target = target_of(mount.target.as_deref().unwrap_or_default())?;
            add(
                Mount { source: self.source_of(mount)?, target, is_writable: mount.read_only != Some(true) },
                is_copied,
            )?;
        }
        for (target, options) in host.tmpfs.iter().flatten() {
            add(
                Mount {
                    source: Source::Tmpfs(options.clone()),
                    target: target_of(target)?,
                    is_writable: true,
                },
                false,
            )?;
        }
        for text in host.volumes_from.iter().flatten() {
            let (name, mode) = text.split_once(':').unwrap_or((text, ""));
            for mount in
                self.find(name)?.mounts.iter().filter(|mount| !matches!(mount.source, Source::Tmpfs(_)))
            {
                mounts
                    .entry(mount.target.clone())
                    .or_insert(Mount { is_writable: mount.is_writable && mode != "ro", ..mount.clone() });
            }
        }
        for target in config.volumes.iter().flatten().take(MAX_MOUNTS) {
            let target = target_of(&Path::new("/").join(target).to_string_lossy())?;
            if !mounts.contains_key(&target) {
                let source = Source::Volume(self.create_volume("", HashMap::new())?);
                mounts.insert(target.clone(), Mount { source, target, is_writable: true });
            }
        }
        let mut unfilled = Unfilled::new();
        for Mount { source, target, .. } in mounts.values().filter(|mount| !uncopied.contains(&mount.target))
        {
            if let Source::Volume(volume) = source
                && fs_err::read_dir(&volume.folder)?.next().is_none()
                && unfilled.iter().all(|(folder, _)| *folder != volume.folder)
                && !self.is_mounted(volume)
            {
                unfilled.push((volume.folder.clone(), target.clone()));
            }
        }
        Ok((mounts.into_values().collect(), unfilled))
    }

    /// The host writes into a volume by plain paths, which is safe only while no process can plant a link there.
    fn is_mounted(&self, volume: &Volume) -> bool {
        self.settings.volumes.contains_key(&volume.name) || Arc::strong_count(&volume.mounted) > 1
    }

    /// Counts the container's volumes as mounted until the result is dropped. It waits for any that is being filled.
    pub(super) fn hold_volumes(&self, container: &Container) -> Vec<Arc<()>> {
        let _creating = locked(&self.creating);
        container.volumes().map(|(_, volume)| volume.mounted.clone()).collect()
    }

    /// The job's own container may have a folder that stands for this path of GitHub's host.
    fn source_at(&self, path: &str, creates_folder: bool) -> Source {
        self.find_volume(path).map_or(Source::Job { path: path.into(), creates_folder }, Source::Volume)
    }

    fn source_of(&self, mount: &models::Mount) -> Outcome<Source> {
        let name = mount.source.as_deref().unwrap_or_default();
        let options = mount.volume_options.clone().unwrap_or_default();
        match mount.typ {
            Some(MountType::BIND) => {
                let creates_folder =
                    mount.bind_options.as_ref().and_then(|options| options.create_mountpoint) == Some(true);
                let source = self.source_at(name, creates_folder);
                let is_missing = || {
                    matches!(source, Source::Job { .. })
                        && self.settings.machine.clone_mount(name.as_ref(), false, creates_folder).is_err()
                };
                if !name.starts_with('/') || is_missing() {
                    return Err(Fault::invalid(format!(
                        "invalid mount config for type \"bind\": bind source path does not exist: {name}"
                    )));
                }
                Ok(source)
            }
            Some(MountType::VOLUME) if options.subpath.is_none_or(|path| path.is_empty()) => {
                Ok(Source::Volume(self.create_volume(name, options.labels.unwrap_or_default())?))
            }
            Some(MountType::TMPFS) => {
                let models::MountTmpfsOptions { size_bytes, mode, options } =
                    mount.tmpfs_options.clone().unwrap_or_default();
                let size = size_bytes.filter(|bytes| *bytes > 0).map(|bytes| format!("size={bytes}"));
                let mode = mode.filter(|mode| *mode > 0).map(|mode| format!("mode={mode:o}"));
                let more = options.into_iter().flatten().map(|words| words.join("="));
                Ok(Source::Tmpfs(size.into_iter().chain(mode).chain(more).collect::<Vec<_>>().join(",")))
            }
            _ => Err(Fault::unsupported("a mount other than a path, a whole volume or a tmpfs")),
        }
    }

    pub(super) fn for_sandbox(&self, Mount { source, target, is_writable }: &Mount) -> repro_sandbox::Mount {
        match source {
            Source::Job { .. } => repro_sandbox::Mount::Passed(target.clone()),
            Source::Volume(volume) => {
                repro_sandbox::Mount::Bind(Bind::new(&volume.folder, target, *is_writable))
            }
            Source::Tmpfs(options) => {
                let pairs = options.split(',').filter_map(|option| option.split_once('='));
                let is_usable =
                    |(name, _): &(&str, &str)| self.settings.has_range || !["uid", "gid"].contains(name);
                repro_sandbox::Mount::Tmpfs {
                    target: target.clone(),
                    options: pairs
                        .filter(is_usable)
                        .map(|(name, value)| (name.into(), value.into()))
                        .collect(),
                    may_execute: options.split(',').any(|option| option == "exec"),
                }
            }
        }
    }

    /// Returns what a sandbox for this container must be passed of the job's own files.
    pub(super) fn clone_mounts(&self, container: &Container) -> Outcome<Vec<OwnedFd>> {
        let clone = |mount: &Mount| {
            let Source::Job { path, creates_folder } = &mount.source else { return None };
            let cloned = self.settings.machine.clone_mount(path, mount.is_writable, *creates_folder);
            Some(cloned.map_err(|cause| Fault::failed(format!("error mounting {}: {cause}", path.display()))))
        };
        container.mounts.iter().filter_map(clone).collect()
    }
}

fn target_of(text: &str) -> Outcome<PathBuf> {
    let path =
        repro_core::plain_path(text.as_ref()).filter(|path| path.is_absolute() && path.parent().is_some());
    path.ok_or_else(|| Fault::invalid(format!("invalid mount path: '{text}' must be absolute, and not '/'")))
}
