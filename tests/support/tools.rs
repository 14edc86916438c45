//! Other people's programs. Those that are downloaded are kept under `target/`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use super::{Project, Run, shared};

/// `make` writes a file or a folder, which then takes its place whole.
fn kept(name: &str, make: impl FnOnce(&Path)) -> PathBuf {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _held = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("tools");
    let path = folder.join(name);
    if !path.exists() {
        fs::create_dir_all(&folder).unwrap();
        let aside = tempfile::tempdir_in(&folder).unwrap();
        make(&aside.path().join("new"));
        fs::rename(aside.path().join("new"), &path).unwrap();
    }
    path
}

/// A program that needs no other file of its package. It comes from conda-forge, by way of a cell.
pub fn from_conda(package: &str, program: &str) -> PathBuf {
    kept(&package.replace('=', "-"), |path| {
        // Written by another process, so that no other test's child inherits a descriptor that writes to it.
        Project::with_steps("- run: 'true'").declare(&format!("conda = ['{package}']")).sh(&format!(
            "\"$REPRO\" shell --cell test -- sh -c 'cat $(which {program})' > {path:?}; chmod +x {path:?}"
        ));
    })
}

/// A `node_modules` with these packages.
pub fn from_npm(packages: &[&str]) -> PathBuf {
    let install = |path: &Path| {
        let mut npm = Command::new("npm");
        npm.args(["install", "--no-audit", "--no-fund", "--ignore-scripts", "--prefix"]).arg(path);
        npm.args(packages).finish().code(0);
    };
    kept(&packages.join("+").replace('/', "-"), install).join("node_modules")
}

/// One of the machine's own. Without it the test is skipped, unless `REPRO_REQUIRE_SHARED` is set.
pub fn installed(program: &str) -> Option<PathBuf> {
    let folders = format!("{}:/usr/sbin", std::env::var("PATH").unwrap());
    let found = std::env::split_paths(&folders).map(|folder| folder.join(program)).find(|path| path.exists());
    shared::or_skip(found, program)
}
