//! Debian's mirrors and its snapshot service.

use super::SHORT_PATIENCE;
use crate::support::flaky::{Fault, Flaky};
use crate::support::packages::Site;
use crate::support::server::Server;
use crate::support::{Project, Run};

const LAST_SNAPSHOT: &str = "20260831T000000Z";

#[test]
fn debian_11_is_asked_of_its_last_snapshot_and_a_long_wait_is_named() {
    let site = Site::start();
    let snapshots = Flaky::before(&site.url);
    snapshots.spoil("InRelease", &[Fault::Limit(3600); 4]);
    let project = Project::with_steps("- run: 'true'").with_own_store();
    let mut build = project.declare("base = 'debian:11'").command("build --cell test");
    let failed = build.env("REPRO_DEBIAN_SNAPSHOTS", &snapshots.url).finish().code(3);
    failed
        .says(&format!("/{LAST_SNAPSHOT}/dists/bullseye"))
        .says("status 429, and asks to be left alone for 3600 s");
}

#[test]
#[ignore = "builds a base, at the pace of the snapshot service"]
fn debian_11_is_built_from_a_snapshot_service_that_limits_stalls_cuts_and_redirects() {
    let real = Server::snapshots();
    let snapshots = Flaky::before(&real.url);
    snapshots
        .spoil("InRelease", &[Fault::Limit(2), Fault::Unavailable, Fault::Cut])
        .spoil("/by-hash/", &[Fault::Lose]);
    snapshots
        .spoil("/make_", &[Fault::Stall])
        .spoil("/cmake_", &[Fault::Limit(1), Fault::Cut, Fault::Redirect]);
    snapshots.spoil("/hello_", &[Fault::Limit(1), Fault::Redirect]);
    // The mirror has dropped the whole release.
    let mirror = Site::start();
    let project = Project::with_script(
        r#"sudo apt-get update; sudo apt-get install hello; echo "> $(lsb_release -rs) $(hello)""#,
    )
    .with_own_store();
    let mut build = project.declare("base = 'debian:11'").command("build --cell test");
    build.env("REPRO_DEBIAN_MIRROR", &mirror.url).env_remove("REPRO_DEBIAN_SECURITY_MIRROR");
    let built = build.env("REPRO_DEBIAN_SNAPSHOTS", &snapshots.url).envs([SHORT_PATIENCE]).finish().code(0);
    built.marks(&["11 Hello, world!"]).never_says("expired");
    snapshots.assert_spent();
    assert!(
        snapshots.requests().iter().all(|path| !path.contains("/dists/") || path.contains(LAST_SNAPSHOT))
    );
}
