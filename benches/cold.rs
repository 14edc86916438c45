//! Environments from an empty store, beside mmdebstrap, micromamba and pixi.

use std::path::Path;
use std::process::Command;

use repro_envs::Mirror;
use repro_model::Lock;

use crate::measure::{Sample, compare, once};
use crate::peers::from_conda;
use crate::{project, repro};

const ROUNDS: usize = 3;

pub fn workflow(keys: &str, script: &str) -> String {
    format!(
        "on: push\njobs:\n  test:\n    runs-on: ubuntu-latest\n    {keys}\n    steps:\n      - run: {script}\n"
    )
}

/// Builds a cell with no lock, so that resolving is timed too.
pub fn build(project: &Path, store: &Path, arguments: &str, expected: &str) -> Sample {
    std::fs::remove_file(project.join("repro.lock")).ok();
    once(repro(project, arguments).env("REPRO_HOME", store), 0, expected)
}

/// Runs `work` in a new folder, and deletes that even if a peer has left it without permissions.
pub fn in_scratch(work: impl FnOnce(&Path) -> Sample) -> Sample {
    let folder = tempfile::tempdir().unwrap();
    let sample = work(folder.path());
    repro_cache::remove_all(folder.path()).unwrap();
    rustix::fs::sync();
    sample
}

pub fn in_copy_of(original: &Path, work: impl FnOnce(&Path) -> Sample) -> Sample {
    in_scratch(|copy| {
        once(Command::new("cp").arg("-a").arg(original.join(".")).arg(copy), 0, "");
        rustix::fs::sync();
        work(copy)
    })
}

/// Times the Debian base beside mmdebstrap, which gets the same packages and needs root.
pub fn base() {
    let Some(Mirror::At { main, .. }) = Mirror::from_apt("/etc/apt".as_ref()) else {
        panic!("apt names no Debian mirror")
    };
    let project = project(&workflow("", "make --version"));
    once(&mut repro(project.path(), "lock"), 0, "");
    let lock = Lock::parse(&std::fs::read_to_string(project.path().join("repro.lock")).unwrap()).unwrap();
    let names: Vec<&str> =
        lock.layers.values().flat_map(|layer| &layer.packages).map(|package| package.name.as_str()).collect();
    let mut peer = || {
        in_scratch(|root| {
            let mut command = Command::new("mmdebstrap");
            command
                .args(["--variant=apt", "--include", &names.join(","), "trixie"])
                .arg(root)
                .arg(main.as_str());
            let sample = once(&mut command, 0, "success");
            assert!(root.join("usr/bin/cmake").exists());
            sample
        })
    };
    let mut ours = || in_scratch(|store| build(project.path(), store, "build --cell test", "Free Software"));
    compare("The Debian base, cold", ROUNDS, &mut [("mmdebstrap", &mut peer), ("`repro build`", &mut ours)]);
}

pub const IMPORT: &str = "import numpy; print('answer', numpy.arange(7).sum() * 2)";

/// Creates a store that has the base and nothing else.
pub fn store_with_base() -> tempfile::TempDir {
    let store = tempfile::tempdir().unwrap();
    build(project(&workflow("", "exit 0")).path(), store.path(), "build --cell test", "");
    store
}

pub fn conda() {
    let project = project(&workflow("", &format!("python -c \"{IMPORT}\"")));
    let base = store_with_base();
    std::fs::write(project.path().join("repro.toml"), "[[env]]\npython = '3.11'\nconda = ['numpy']\n")
        .unwrap();
    let mut peer = || {
        in_scratch(|root| {
            let script = r#"micromamba create -qy -r "$0" -p "$0/env" -c conda-forge python=3.11 numpy pip && "$0/env/bin/python" -c "$1""#;
            once(
                Command::new("sh").args(["-c", script]).arg(root).arg(IMPORT).env("HOME", root),
                0,
                "answer 42",
            )
        })
    };
    let pixi = from_conda("pixi");
    let mut pixi = || {
        in_scratch(|root| {
            let script = r#""$0" init && "$0" add python=3.11 numpy pip && "$0" run python -c "$1""#;
            let mut command = Command::new("sh");
            command.args(["-c", script]).arg(&pixi).arg(IMPORT).current_dir(root);
            once(
                command.env("HOME", root.join("home")).env("PIXI_CACHE_DIR", root.join("cache")),
                0,
                "answer 42",
            )
        })
    };
    let mut ours =
        || in_copy_of(base.path(), |store| build(project.path(), store, "build --cell test", "answer 42"));
    compare(
        "A conda environment, cold",
        ROUNDS,
        &mut [("micromamba", &mut peer), ("`repro build`", &mut ours), ("pixi", &mut pixi)],
    );
}
