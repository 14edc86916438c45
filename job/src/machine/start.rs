//! Lays out a job's filesystem, and starts its sandbox.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use fs_err as fs;
use repro_cache::{LAYER_MTIME, Ownership, Tree};
use repro_containers::mounts_of;
use repro_core::{CONTAINER_HOME, EVENT_PATH, GpuDriver, HOME, Result};
use repro_envs::image::{Lookup, View};
use repro_envs::{Environment, RuntimeOverlay};
use repro_git::{OBJECTS_MOUNT, ORIGIN_MOUNT};
use repro_model::Slice;
use repro_plan::JobSpec;
use repro_sandbox::{Bind, DOCKER_SOCKET, Files, Hardware, Passed, PendingSandbox, ROOT, Role, Root, Spec};

use super::{Machine, system};
use crate::compiler_cache::CompilerCache;
use crate::context::JobContext;
use crate::keep::KeptFiles;
use crate::part::Part;
use crate::pinning::StepObserver;

impl<'a> Machine<'a> {
    pub fn start(
        job: JobContext<'a>,
        environment: Environment<'a>,
        mut overlay: RuntimeOverlay,
        pending: PendingSandbox,
        observer: &Arc<StepObserver>,
        workspace: &Path,
    ) -> Result<Self> {
        let _span = tracing::info_span!("start sandbox").entered();
        let JobContext { spec, lease, host, .. } = job;
        let ids = spec.resources.ids;
        let ownership = system::ownership_of(spec);
        let snapshot = spec.start.as_ref().map(|start| &start.snapshot);
        // These are plain directories, because an overlay cannot rename a directory of a lower layer.
        let home = job.directory("home")?;
        let tmp = job.directory("tmp")?;
        for (index, (folder, path)) in [(&home, HOME), (&tmp, "/tmp")].into_iter().enumerate() {
            let content = match snapshot {
                Some(snapshot) => snapshot.folders.get(index).copied(),
                None if job.is_continued() => None,
                // The mount would hide what an image has there.
                None => match overlay.view.within(&overlay.view.resolve(path.as_ref())?) {
                    own if own.is_empty() => None,
                    own => Some(lease.add_tree(&Tree::new(own)?)?),
                },
            };
            if let Some(tree) = content {
                lease.copy_with_owners(tree, folder, Ownership::of_home(ids))?;
            }
        }
        fs::set_permissions(&tmp, Permissions::from_mode(0o1777))?;
        if let Some((uid, gid)) = ids.map(|ids| ids.to_host(ROOT)) {
            fs::os::unix::fs::chown(&tmp, Some(uid), Some(gid))?;
        }
        let origin = lease.directory("origin")?;
        let of_origin = job.inputs.origin()?;
        if let Some(view) = of_origin.view {
            lease.copy_tree(view, &origin, LAYER_MTIME)?;
        }

        let user = adapt(spec, &environment, &mut overlay)?;
        let prefers_bash = spec.container.is_none()
            && (environment.image.is_none() || overlay.view.find("/bin/bash").is_some());
        let mut binds = vec![
            Bind::new(&home, HOME, true),
            Bind::new(&tmp, "/tmp", true),
            Bind::new(&origin, ORIGIN_MOUNT, false),
            Bind::new(of_origin.objects, OBJECTS_MOUNT, false),
        ];
        let volumes = spec.container.as_ref().map_or(&[][..], |container| &container.volumes);
        let (of_volumes, volumes) = mounts_of(volumes, host, lease, &spec.masker()?)?;
        binds.extend(of_volumes);
        if let Some(driver) = &spec.gpus {
            binds.extend(driver.mount_into(&mut overlay)?);
        }
        let compiler_cache = CompilerCache::prepare(job, &environment, &mut overlay)?;
        binds.extend(compiler_cache.iter().flat_map(CompilerCache::binds));
        binds.extend(job.kept.map(|kept| kept.install_commands(&mut overlay)).transpose()?);

        let fresh = || {
            environment
                .layers
                .iter()
                .map(|layer| layer.id)
                .chain(environment.lists.clone())
                .map(Slice::Layer)
                .collect()
        };
        let slices: Vec<Slice> = snapshot.map_or_else(fresh, |snapshot| snapshot.stack.clone());
        let mut stack = job.kept.map(KeptFiles::stack).unwrap_or_default();
        let upper = match stack.pop() {
            Some(Part::Upper(upper)) => upper,
            _ => {
                stack = slices.into_iter().map(Part::Stored).collect();
                job.directory("upper")?
            }
        };
        overlay.give_owners(ownership)?;
        let mut overlay = Some(overlay.directory.into());
        let mut layers = Vec::new();
        for part in &stack {
            let changes = match part {
                Part::Stored(Slice::Layer(id)) => {
                    layers.extend(lease.checkout_with_owners(*id, ownership)?);
                    continue;
                }
                Part::Stored(Slice::Changes(tree)) => {
                    let folder = lease.directory("changes")?;
                    lease.copy_with_owners(*tree, &folder, ownership)?;
                    folder
                }
                Part::Upper(folder) => folder.clone(),
            };
            // What steps have changed lay above the overlay then, and must again.
            layers.extend(overlay.take());
            layers.push(changes.into());
        }
        layers.extend(overlay);
        let sandbox_spec = Spec {
            root: Root::Overlay { layers, upper, work: lease.directory("work")? },
            binds,
            network: host.sandbox_network(),
            hardware: Hardware {
                devices: spec.gpus.as_ref().map(GpuDriver::device_nodes).unwrap_or_default(),
                shared_memory: spec.container.as_ref().and_then(|container| container.shared_memory),
                share: job.allotment.share(),
            },
            users: system::users_of(spec),
            role: if spec.container.is_some() { Role::Container } else { Role::Machine },
            options: Default::default(),
        };
        let sandbox = pending.start(&sandbox_spec, Passed::default())?;
        sandbox.files().create_directory(workspace)?;
        sandbox.files().write(EVENT_PATH.as_ref(), format!("{:#}\n", spec.payload).as_bytes())?;
        let mut machine = Self {
            job,
            environment,
            sandbox,
            spec: sandbox_spec,
            attached: None,
            observer: observer.clone(),
            shared: None,
            in_use: Arc::default(),
            volumes,
            user,
            prefers_bash,
            home: Files::under(&home)?,
            origin,
            has_used_origin: false,
            ignored_settings: Vec::new(),
            copied: Default::default(),
            compiler_cache,
            memory_kills: job.allotment.memory_kills(),
            stack,
        };
        machine.connect()?;
        machine.update_loader_cache()?;
        Ok(machine)
    }
}

/// Makes the root filesystem a runner's or a container's. Returns who steps run as, if not the runner.
fn adapt(
    spec: &JobSpec,
    environment: &Environment,
    overlay: &mut RuntimeOverlay,
) -> Result<Option<(u32, u32)>> {
    let store = environment.session.lease.store();
    let image = environment.image.as_ref().map(|(image, _)| image);
    // As on GitHub, a container's steps have Docker's socket too, but not its command. A base links `/var/run` to `/run`.
    overlay.link(if image.is_some() { "/var/run/docker.sock" } else { "/run/docker.sock" }, DOCKER_SOCKET)?;
    let Some(container) = &spec.container else {
        if image.is_some() {
            overlay.add_runner(store, HOME)?;
        }
        environment.offer_docker(overlay)?;
        if !spec.is_format_1() {
            system::boot(spec, environment, overlay)?;
        }
        return Ok(None);
    };
    overlay.link(CONTAINER_HOME, HOME)?;
    overlay.link("/__w", format!("{HOME}/work"))?;
    if spec.resources.ids.is_some() {
        // `origin` stands for a server, so git must not mind that another user owns it.
        overlay.append(store, "/etc/gitconfig", &format!("\n[safe]\n\tdirectory = {ORIGIN_MOUNT}\n"))?;
    }
    let Some(user) = container.user.as_ref().or(image.and_then(|image| image.config.user.as_ref())) else {
        return Ok(Some(ROOT));
    };
    let layers: Vec<_> = environment.layers.iter().map(|layer| layer.id).collect();
    Ok(Some(View::of(store, &layers)?.user(store, user)?.ids))
}
