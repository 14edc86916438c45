//! The sandbox of one cell, laid out like a GitHub runner.

use std::fs::Permissions;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use fs_err::os::unix::fs::OpenOptionsExt;
use repro_cache::{Entry, LAYER_MTIME, Lease, Node, Tree, remove_all};
use repro_envs::image::{Lookup, View};
use repro_envs::{Environment, Fittings, Layer, Observer, Progress, Session};
use repro_model::{LayerId, Slice};
use repro_recorder::Attached;
use repro_sandbox::{Bind, DOCKER, Files, Hardware, Root, Sandbox, Spec, Standby};

use super::Request;
use super::process::Pipe;
use crate::containers::Shelf;
use crate::error::blame;
use crate::git::{OBJECTS_MOUNT, ORIGIN_MOUNT};
use crate::github::{CONTAINER_HOME, EVENT_PATH, HOME};
use crate::gpus::Driver;
use crate::network::HTTP;
use crate::recorded::Repeat;
use crate::{Event, Result, Runner};

pub struct Machine {
    pub sandbox: Sandbox,
    spec: Spec,
    /// Keeps the recorder listening in it.
    pub attached: Option<Attached>,
    /// Who steps run as, if not the runner.
    pub user: Option<(u32, u32)>,
    /// Whether scripts get bash unless they name a shell.
    pub prefers_bash: bool,
    /// The home folder as the host has it, where files can be moved in from the store's filesystem.
    pub home: Files,
    /// What the sandbox sees, read-only, as the workspace's `origin`.
    pub origin: PathBuf,
    /// The output of the running step, and of the background processes of earlier ones.
    pub pipes: Vec<Pipe>,
    /// What lies below the current upper directory.
    stack: Vec<Part>,
}

#[derive(Clone)]
pub enum Part {
    Stored(Slice),
    /// What steps changed.
    Upper(PathBuf),
}

impl Observer for Runner<'_> {
    fn progress(&self, progress: Progress) {
        self.report(Event::Progress(progress));
    }

    fn is_interrupted(&self) -> bool {
        self.interrupt.is_cancelled()
    }
}

pub fn environment<'a>(
    request: &'a Request,
    lease: &'a Lease,
    spec: &repro_envs::Spec,
    images: &mut Shelf,
) -> Result<Environment<'a>> {
    let (runner, declared) = (request.runner, &request.declared);
    let session = Session {
        lease,
        network: &HTTP,
        observer: runner,
        sources: &runner.options.sources,
        pins: &runner.options.pins,
    };
    let cell = request.cell.cell.id.as_str();
    match request.repeat {
        Some(repeat) => {
            let recorded = &repeat.of.inputs.environment;
            let count = repeat.snapshot().map_or(recorded.prepared, |snapshot| snapshot.layers);
            Ok(Environment::recorded(session, cell, request.base(), recorded, count)?)
        }
        None => {
            if let Some((container, login)) =
                request.container.as_ref().and_then(|own| Some((own, own.login.clone()?)))
            {
                images.log_in(container.image.registry().unwrap_or_default(), login);
            }
            let image = declared.image.as_ref().map(|source| images.obtain(&session, source)).transpose()?;
            Environment::prepare(session, cell, spec, image.flatten())
                .map_err(|error| blame(error, &declared.origins))
        }
    }
}

impl Machine {
    pub fn start(
        request: &Request,
        lease: &Lease,
        environment: &Environment,
        mut fittings: Fittings,
        standby: Standby,
        gpus: Option<&Driver>,
        workspace: &Path,
    ) -> Result<Self> {
        // These are plain directories, because an overlay cannot rename a directory of a lower layer.
        let (home, tmp, origin) =
            (lease.directory("home")?, lease.directory("tmp")?, lease.directory("origin")?);
        let snapshot = request.repeat.and_then(Repeat::snapshot);
        let kept = snapshot.iter().flat_map(|snapshot| &snapshot.folders).zip([&home, &tmp]);
        let of_origin =
            request.repeat.and_then(|repeat| Some((&repeat.of.inputs.origin.as_ref()?[0], &origin)));
        kept.chain(of_origin).try_for_each(|(tree, folder)| lease.copy_tree(*tree, folder, LAYER_MTIME))?;
        // The mounts would hide what an image has there.
        for (folder, path) in [(&home, HOME), (&tmp, "/tmp")].into_iter().filter(|_| snapshot.is_none()) {
            let own = fittings.view.within(&fittings.view.resolve(path.as_ref())?);
            if !own.is_empty() {
                lease.copy_tree(lease.add_tree(&Tree::new(own)?)?, folder, LAYER_MTIME)?;
            }
        }
        fs::set_permissions(&tmp, Permissions::from_mode(0o1777))?;
        let user = fit(request, environment, &mut fittings)?;
        let prefers_bash = request.container.is_none()
            && (environment.image.is_none() || fittings.view.find("/bin/bash").is_some());
        let mut binds = vec![
            Bind::new(&home, HOME, true),
            Bind::new(&tmp, "/tmp", true),
            Bind::new(&origin, ORIGIN_MOUNT, false),
            Bind::new(request.source.mirror_objects(), OBJECTS_MOUNT, false),
        ];
        binds.extend(super::volumes::of_container(request, lease)?);
        binds.extend(gpus.map(|driver| driver.fit(&mut fittings)).transpose()?.into_iter().flatten());
        let fresh = || {
            environment
                .layers
                .iter()
                .map(|layer| layer.id)
                .chain(environment.lists.clone())
                .map(Slice::Layer)
                .collect()
        };
        let stack: Vec<Slice> = snapshot.map_or_else(fresh, |snapshot| snapshot.stack.clone());
        let folder = |slice: &Slice| match *slice {
            Slice::Layer(id) => lease.checkout(id),
            Slice::Changes(tree) => {
                let folder = lease.directory("changes")?;
                lease.copy_tree(tree, &folder, LAYER_MTIME).map(|()| folder)
            }
        };
        let mut layers = stack.iter().map(folder).collect::<Result<Vec<_>, _>>()?;
        layers.insert(
            stack.iter().take_while(|slice| matches!(slice, Slice::Layer(_))).count(),
            fittings.directory,
        );
        let spec = Spec {
            root: Root::Overlay { layers, upper: lease.directory("upper")?, work: lease.directory("work")? },
            binds,
            network: request.network(),
            hardware: Hardware {
                devices: gpus.map(Driver::device_nodes).unwrap_or_default(),
                shared_memory: request.container.as_ref().and_then(|container| container.shared_memory),
            },
        };
        let sandbox = standby.start(&spec)?;
        sandbox.files().create_directory(workspace)?;
        sandbox.files().write(
            EVENT_PATH.as_ref(),
            format!("{:#}\n", request.cell.workflow.trigger.payload).as_bytes(),
        )?;
        let stack = stack.into_iter().map(Part::Stored).collect();
        Ok(Self {
            sandbox,
            spec,
            attached: None,
            user,
            prefers_bash,
            home: Files::under(&home)?,
            origin,
            pipes: Vec::new(),
            stack,
        })
    }

    /// Where changes to the root filesystem land.
    pub fn upper(&self) -> &Path {
        let (Root::Overlay { upper, .. } | Root::Directory(upper)) = &self.spec.root;
        upper
    }

    /// The root filesystem, from the bottom up.
    pub fn stack(&self) -> Vec<Part> {
        self.stack.iter().cloned().chain([Part::Upper(self.upper().into())]).collect()
    }

    /// The home folder and `/tmp`.
    pub fn folders(&self) -> impl Iterator<Item = &Bind> {
        self.spec.binds.iter().take(2)
    }

    /// Starts again with what steps have changed as a layer, and the new ones above it.
    pub fn restart(
        &mut self,
        lease: &Lease,
        new: impl IntoIterator<Item = (LayerId, PathBuf)>,
    ) -> Result<()> {
        let Root::Overlay { layers, upper, work } = &mut self.spec.root else { return Ok(()) };
        self.stack.push(Part::Upper(upper.clone()));
        layers.push(std::mem::replace(upper, lease.directory("upper")?));
        for (id, path) in new {
            self.stack.push(Part::Stored(Slice::Layer(id)));
            layers.push(path);
        }
        *work = lease.directory("work")?;
        self.sandbox.stop();
        self.sandbox = Sandbox::start(&self.spec)?;
        Ok(())
    }

    /// A restart would end background processes, so while there are any the layers are copied in instead.
    pub fn add_layers(&mut self, lease: &Lease, new: &[Layer], may_restart: bool) -> Result<()> {
        if may_restart && !new.is_empty() && !self.sandbox.is_busy()? {
            return self.restart(lease, new.iter().map(|layer| (layer.id, layer.path.clone())));
        }
        new.iter().try_for_each(|layer| copy_in(lease, layer, self.sandbox.files()))
    }
}

/// Makes the root filesystem a runner's or a container's, and returns who steps run as in a container.
fn fit(request: &Request, environment: &Environment, fittings: &mut Fittings) -> Result<Option<(u32, u32)>> {
    let (store, image) = (environment.session.lease.store(), environment.image.as_ref());
    let Some(container) = &request.container else {
        image.map(|_| fittings.add_runner(store, HOME)).transpose()?;
        return Ok(fittings.link("/usr/local/bin/docker", DOCKER).map(|()| None)?);
    };
    fittings.link(CONTAINER_HOME, HOME)?;
    fittings.link("/__w", format!("{HOME}/work"))?;
    let Some(user) = container.user.as_ref().or(image.and_then(|(image, _)| image.config.user.as_ref()))
    else {
        return Ok(Some(repro_sandbox::ROOT));
    };
    let layers: Vec<_> = environment.layers.iter().map(|layer| layer.id).collect();
    Ok(Some(View::of(store, &layers)?.user(store, user)?.ids))
}

fn copy_in(lease: &Lease, layer: &Layer, files: &Files) -> Result<()> {
    for Entry { path, node, .. } in lease.store().read_tree(layer.id.0)?.entries() {
        // Only the last part of this path is a step's to choose, and nothing below follows a link there.
        let (parent, name) = files.parent_of(path)?;
        let target = Path::new(&format!("/proc/self/fd/{}", parent.as_raw_fd())).join(name);
        if !matches!(node, Node::Directory { opaque: false, .. }) {
            remove_all(&target)?;
        }
        match node {
            Node::File { mode, digest, .. } => {
                let mut copy =
                    fs::OpenOptions::new().write(true).create_new(true).mode((*mode).into()).open(&target)?;
                std::io::copy(lease.store().open_object(*digest)?.file_mut(), copy.file_mut())?;
                LAYER_MTIME.apply(&target)?;
            }
            Node::Directory { .. } => drop(files.create_directory(path)?),
            Node::Link(to) => fs::os::unix::fs::symlink(to, &target)?,
            Node::Deleted => {}
        }
    }
    Ok(())
}
