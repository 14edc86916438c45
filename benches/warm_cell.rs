//! Cells whose environment is ready.

use std::process::Command;

use repro_cache::{Content, RunQuery, Store};

use crate::cold::{in_scratch, store_with_base, workflow};
use crate::measure::{compare, once, shell};
use crate::peers::from_conda;
use crate::{kept, project, repro, scale};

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
    let project = project(WORKFLOW);
    let home = tempfile::tempdir().unwrap();
    let mut act = Command::new(from_conda("act"));
    act.args(["-P", "ubuntu-latest=-self-hosted", "--action-offline-mode", "--no-cache-server"])
        .current_dir(&project);
    act.args(["--artifact-server-addr", "127.0.0.1", "--cache-server-addr", "127.0.0.1"]);
    // Keeps act from looking for a Docker daemon, and from asking its makers for news.
    act.env("HOME", home.path())
        .env("DOCKER_HOST", "unix:///nonexistent")
        .env("ACT_DISABLE_VERSION_CHECK", "1");
    let mut ours = repro(project.path(), "build --cell test");
    let mut act = || once(&mut act, 0, "answer 42");
    let mut ours = || once(&mut ours, 0, "answer 42");
    // The first runs build the base and fill caches.
    act();
    ours();
    compare(
        "A warm cell: a checkout and one step",
        41,
        &mut [("act in host mode", &mut act), ("`repro build`", &mut ours)],
    );
}

const NUMPY: &str = "[[env]]\npython = '3.11'\nconda = ['numpy']\n";

pub fn enter() {
    let ours = project(WORKFLOW);
    let theirs = tempfile::tempdir().unwrap();
    let pixi = from_conda("pixi");
    std::fs::write(ours.path().join("repro.toml"), NUMPY).unwrap();
    let pixi = |arguments: &str, expected| {
        let mut command = Command::new(&pixi);
        once(
            command
                .args(arguments.split(' '))
                .current_dir(&theirs)
                .env("PIXI_CACHE_DIR", kept().join("pixi-cache")),
            0,
            expected,
        )
    };
    let shell = |command: &str, expected| {
        once(&mut repro(ours.path(), &format!("shell --cell test -- {command}")), 0, expected)
    };
    pixi("init", "");
    pixi("add python=3.11 numpy", "");
    pixi("run python -V", "Python 3.11");
    shell("python -V", "Python 3.11");
    compare(
        "Enter a ready environment",
        41,
        &mut [("`pixi run`", &mut || pixi("run true", "")), ("`repro shell`", &mut || shell("true", ""))],
    );
}

/// Times the same cell in a store that has nothing else, and in one with a million objects and 10,000 runs.
pub fn crowded() {
    let project = project(WORKFLOW);
    let bare = store_with_base();
    let crowded = store_with_base();
    let build = |store: &tempfile::TempDir| {
        once(repro(project.path(), "build --cell test").env("REPRO_HOME", store.path()), 0, "answer 42")
    };
    build(&crowded);
    let store = Store::open(crowded.path()).unwrap();
    let mut record = store.runs(RunQuery { project: None, id_prefix: "", limit: 1 }).unwrap().remove(0);
    let lease = store.lease().unwrap();
    for part in 0..10 {
        let batch = lease.batch().unwrap();
        let mut add = batch.adder();
        let last = (0..100_000)
            .map(|number| add(&mut format!("{part} {number}").as_bytes()).unwrap().digest)
            .fold(None, |_, last| Some(last));
        drop(add);
        batch.commit(Content::Object(last.unwrap())).unwrap();
    }
    for _ in 0..10_000 {
        record.id = lease.begin_run().unwrap();
        lease.save_run(&record).unwrap();
    }
    drop(lease);
    build(&bare);
    rustix::fs::sync();
    let title = "A warm cell, among a million objects and 10,000 runs";
    compare(
        title,
        41,
        &mut [("In a new store", &mut || build(&bare)), ("In that store", &mut || build(&crowded))],
    );
}

/// Times the start of the base with Python and NumPy. At ten times the size, a stored step adds 9 GB to it.
pub fn ready() {
    let fill = format!("for n in $(seq {}); do cp -a /usr /opt/copy-$n; done", (scale() - 1) * 4 / 3);
    let steps = if scale() == 1 {
        "echo answer 42".into()
    } else {
        format!("{fill}\n        id: fill\n      - run: echo answer 42")
    };
    let project = project(&workflow("", &steps));
    let store = store_with_base();
    let archive = tempfile::tempdir().unwrap();
    let declared = if scale() == 1 { "" } else { "[[step]]\nname = 'fill'\ninputs = []" };
    std::fs::write(project.path().join("repro.toml"), format!("{NUMPY}{declared}")).unwrap();
    let mut ours =
        || once(repro(project.path(), "build --cell test").env("REPRO_HOME", store.path()), 0, "answer 42");
    ours();
    ours();
    let archive = archive.path().join("all.tzst");
    let pack = r#"tar --hard-dereference -cf "$0" --use-compress-program zstdmt */; du -sl -B1000000 --apparent-size . > "$0.size""#;
    once(shell(store.path().join("layers"), pack).arg(&archive), 0, "");
    let size = std::fs::read_to_string(archive.with_added_extension("size")).unwrap();
    let mut peer = || {
        in_scratch(|root| {
            once(
                shell(root, r#"tar -xf "$0" --use-compress-program unzstd; ls */usr/bin/make"#).arg(&archive),
                0,
                "make",
            )
        })
    };
    let title =
        format!("A ready environment of {} MB, to the end of one step", size.split('\t').next().unwrap());
    compare(&title, 5, &mut [("tar and zstd", &mut peer), ("`repro build`", &mut ours)]);
}
