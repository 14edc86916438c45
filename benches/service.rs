//! A warm cell with a service that starts at once, beside the same cell with a container of rootless Podman.

use crate::measure::{compare, once, shell};
use crate::peers::from_debian;
use crate::{project, repro};

const IMAGE: &str = "mkdir -p root/bin; cp /bin/busybox root/bin; ln -s busybox root/bin/sh; echo served > root/index.html
umoci init --layout image; umoci new --image image:latest; umoci insert --rootless --image image:latest root /
umoci config --image image:latest --config.cmd={busybox,httpd,-f,-p,18080} --config.env PATH=/bin; chmod -R a+rwX .";
const SERVICE: &str = "services: {web: {image: web, ports: ['18080:18080'], options: --health-cmd true}},";
/// Root becomes `nobody`, with subordinate ids that only this command sees.
const AS_NOBODY: &str = r#"echo nobody:300000:65536 > ids
exec unshare --mount sh -c 'mount --bind ids /etc/subuid && mount --bind ids /etc/subgid &&
exec setpriv --reuid 65534 --regid 65534 --clear-groups bash -ec "$0"' "$0""#;
/// On the host's network Podman has less to do than `repro`, and needs no `/dev/net/tun`.
const RUN: &str =
    "podman --runtime runc run -d --name web --network host --health-cmd true --health-interval disable oci:image:latest
podman healthcheck run web; curl -fsS localhost:18080; podman rm -ft0 web";

pub fn run() {
    from_debian("podman runc");
    let folder = tempfile::tempdir().unwrap();
    once(&mut shell(&folder, IMAGE), 0, "");
    let podman = |script: &str, expected| {
        let script = format!("export HOME=$PWD XDG_RUNTIME_DIR=$PWD/run; mkdir -p run\n{script}");
        let mut command =
            shell(&folder, if rustix::process::getuid().is_root() { AS_NOBODY } else { "eval \"$0\"" });
        once(command.arg(script), 0, expected)
    };
    let cell = |services: &str, script: &str| {
        let cell = project(&format!(
            "on: push\njobs: {{test: {{runs-on: ubuntu-latest, {services} steps: [run: {script}]}}}}"
        ));
        let stand_in = format!("[images]\nweb = 'oci:{}/image:latest'\n", folder.path().display());
        std::fs::write(cell.path().join("repro.toml"), stand_in).unwrap();
        move |expected| once(&mut repro(cell.path(), "build --cell test"), 0, expected)
    };
    let with_service = cell(SERVICE, "curl -fsS localhost:18080");
    let alone = cell("", "curl --version");
    let mut peer = || [alone("libcurl"), podman(RUN, "served")].into_iter().sum();
    // The first runs fill both stores.
    let _: crate::measure::Sample = peer();
    with_service("served");
    compare(
        "A warm cell with a service",
        41,
        &mut [
            ("The cell, and rootless Podman", &mut peer),
            ("`repro build`", &mut || with_service("served")),
            ("The cell alone", &mut || alone("libcurl")),
        ],
    );
    // This also ends the process that Podman leaves behind to keep its user namespace.
    podman("podman system reset --force", "");
}
