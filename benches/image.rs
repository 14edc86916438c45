//! Pulls and unpacks an exported base from a registry on loopback, beside skopeo with umoci.

use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};

use crate::cold::{build, in_scratch, workflow};
use crate::measure::{compare, once, shell};
use crate::{project, repro};

pub fn run() {
    let source = project(&workflow("", "exit 0"));
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    once(&mut repro(source.path(), "export --cell test -o image"), 0, "");
    let settings = format!(
        "version: 0.1\nhttp: {{addr: '{address}'}}\nstorage: {{filesystem: {{rootdirectory: stored}}}}"
    );
    std::fs::write(source.path().join("registry.yml"), settings).unwrap();
    let mut serve = Command::new("docker-registry");
    serve.args(["serve", "registry.yml"]).current_dir(&source).stdout(Stdio::null()).stderr(Stdio::null());
    let mut registry = serve.spawn().unwrap();
    while TcpStream::connect(address).is_err() {
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    let copy = "skopeo --insecure-policy copy --src-tls-verify=false --dest-tls-verify=false";
    once(&mut shell(&source, &format!("{copy} oci:image:latest docker://{address}/base")), 0, "");

    let pull = format!(
        "{copy} docker://{address}/base oci:image:latest; umoci unpack --rootless --image image bundle; ls bundle/rootfs/usr/bin"
    );
    let job = project(&workflow(&format!("container: {address}/base"), "ls /usr/bin"));
    let mut peer = || in_scratch(|folder| once(&mut shell(folder, &pull), 0, "cmake"));
    let mut ours = || in_scratch(|store| build(job.path(), store, "build --cell test", "cmake"));
    compare(
        "Pull and unpack the base as an image",
        3,
        &mut [("skopeo and umoci", &mut peer), ("`repro build`", &mut ours)],
    );
    registry.kill().and_then(|()| registry.wait()).unwrap();
}
