//! Pulls and unpacks an exported base from a registry on loopback, beside skopeo with umoci.

use std::path::Path;
use std::process::{Command, Stdio};

use crate::cold::{build, in_scratch, workflow};
use crate::measure::{Sample, compare, once, shell};
use crate::server::Daemon;
use crate::{project, repro};

const COPY: &str = "skopeo --insecure-policy copy --src-tls-verify=false --dest-tls-verify=false";

/// A registry whose image `base` is a cell's environment.
pub struct Registry {
    server: Daemon,
    _storage: tempfile::TempDir,
}

impl Registry {
    /// Exports the project's cell `test`, and serves it.
    pub fn of(project: &Path) -> Self {
        let storage = tempfile::tempdir().unwrap();
        once(repro(project, "export --cell test -o").arg(storage.path().join("image")), 0, "");
        let server = Daemon::start("", |address| {
            let settings = format!(
                "version: 0.1\nhttp: {{addr: '{address}'}}\nstorage: {{filesystem: {{rootdirectory: stored}}}}"
            );
            std::fs::write(storage.path().join("registry.yml"), settings).unwrap();
            let mut serve = Command::new("docker-registry");
            serve.args(["serve", "registry.yml"]).current_dir(&storage).stdout(Stdio::null());
            serve
        });
        once(
            &mut shell(&storage, &format!("{COPY} oci:image:latest docker://{}/base", server.address)),
            0,
            "",
        );
        Self { server, _storage: storage }
    }

    /// Times skopeo and umoci, in an empty folder.
    pub fn pull_and_unpack(&self) -> Sample {
        let pull = format!(
            "{COPY} docker://{}/base oci:image:latest; umoci unpack --rootless --image image bundle; ls bundle/rootfs/usr/bin",
            self.server.address
        );
        in_scratch(|folder| once(&mut shell(folder, &pull), 0, "cmake"))
    }
}

pub fn run() {
    let registry = Registry::of(project(&workflow("", "exit 0")).path());
    let job = project(&workflow(&format!("container: {}/base", registry.server.address), "ls /usr/bin"));
    let mut ours = || in_scratch(|store| build(job.path(), store, "build --cell test", "cmake"));
    compare(
        "Pull and unpack the base as an image",
        3,
        &mut [("skopeo and umoci", &mut || registry.pull_and_unpack()), ("`repro build`", &mut ours)],
    );
}
