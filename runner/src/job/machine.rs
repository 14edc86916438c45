//! The sandbox of one cell, laid out like a GitHub runner.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use repro_cache::Lease;
use repro_envs::{Environment, Observer, Progress, Session};
use repro_sandbox::{Bind, Files, Network, Root, Sandbox, Spec};

use super::Request;
use super::process::Pipe;
use crate::git::{OBJECTS_MOUNT, ORIGIN_MOUNT};
use crate::github::{EVENT_PATH, HOME};
use crate::network::Http;
use crate::{Event, Result, Runner};

pub struct Machine {
    pub sandbox: Sandbox,
    /// The home folder as the host has it, where files can be moved in from the store's filesystem.
    pub home: Files,
    /// What the sandbox sees, read-only, as the workspace's `origin`.
    pub origin: PathBuf,
    /// The output of the running step, and of the background processes of earlier ones.
    pub pipes: Vec<Pipe>,
}

impl Observer for Runner<'_> {
    fn progress(&self, progress: Progress) {
        self.report(Event::Progress(progress));
    }

    fn is_interrupted(&self) -> bool {
        self.interrupt.is_cancelled()
    }
}

pub fn environment(request: &Request, lease: &Lease) -> Result<Environment> {
    let session = Session { lease, network: &Http::default(), observer: request.runner };
    Ok(repro_envs::prepare(&session, request.base(), &request.runner.options.mirror)?)
}

impl Machine {
    pub fn start(request: &Request, lease: &Lease, layers: Vec<PathBuf>, workspace: &Path) -> Result<Self> {
        // These are plain directories, because an overlay cannot rename a directory of a lower layer.
        let (home, tmp, origin) =
            (lease.directory("home")?, lease.directory("tmp")?, lease.directory("origin")?);
        fs::set_permissions(&tmp, Permissions::from_mode(0o1777))?;
        let bind = |source: &Path, target: &str, writable| Bind {
            source: source.into(),
            target: target.into(),
            writable,
        };
        let sandbox = Sandbox::start(&Spec {
            root: Root::Overlay { layers, upper: lease.directory("upper")?, work: lease.directory("work")? },
            binds: vec![
                bind(&home, HOME, true),
                bind(&tmp, "/tmp", true),
                bind(&origin, ORIGIN_MOUNT, false),
                bind(&request.source.mirror_objects(), OBJECTS_MOUNT, false),
            ],
            network: Network::Host,
        })?;
        sandbox.files().create_directory(workspace)?;
        sandbox.files().write(
            EVENT_PATH.as_ref(),
            format!("{:#}\n", request.cell.workflow.trigger.payload).as_bytes(),
        )?;
        Ok(Self { sandbox, home: Files::under(&home)?, origin, pipes: Vec::new() })
    }
}
