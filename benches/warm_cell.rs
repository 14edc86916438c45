//! A warm cell with a checkout and one trivial step, beside act in host mode.

use std::process::Command;

use crate::measure::{compare, once};
use crate::{kept, project, repro};

const WORKFLOW: &str = "\
on: push
jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: test -f .github/workflows/ci.yml && echo answer $((6 * 7))
";

pub fn run() {
    let prefix = kept().join("act");
    let program = prefix.join("bin/act");
    if !program.exists() {
        once(
            Command::new("micromamba").args(["create", "-y", "-c", "conda-forge", "act", "-p"]).arg(&prefix),
            0,
            "",
        );
    }
    let (project, home) = (project(WORKFLOW), tempfile::tempdir().unwrap());
    let mut act = Command::new(program);
    act.args(["-P", "ubuntu-latest=-self-hosted", "--action-offline-mode", "--no-cache-server"])
        .current_dir(&project);
    act.args(["--artifact-server-addr", "127.0.0.1", "--cache-server-addr", "127.0.0.1"]);
    // Keeps act from looking for a Docker daemon, and from asking its makers for news.
    act.env("HOME", home.path())
        .env("DOCKER_HOST", "unix:///nonexistent")
        .env("ACT_DISABLE_VERSION_CHECK", "1");
    let mut ours = repro(project.path(), "build --cell test");
    let (mut act, mut ours) = (|| once(&mut act, 0, "answer 42"), || once(&mut ours, 0, "answer 42"));
    // The first runs build the base and fill caches.
    act();
    ours();
    compare(41, &mut [("act in host mode", &mut act), ("`repro build`", &mut ours)]);
}
