//! Other people's programs. Those that are downloaded are kept under `target/`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use super::{Project, Run, shared};

/// Returns the path of a tool that is kept between runs. The first time, `make` writes it to a temporary path, which
/// is then renamed into place.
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

/// Installs a conda-forge package in a cell, and copies out one program. That program must need no other file of its
/// package.
pub fn from_conda(package: &str, program: &str) -> PathBuf {
    kept(&package.replace('=', "-"), |path| {
        // A shell writes the file. If this process did, another test's child could inherit the open descriptor, and
        // running the file would fail with ETXTBSY.
        Project::with_steps("- run: 'true'").declare(&format!("conda = ['{package}']")).sh(&format!(
            "\"$REPRO\" shell --cell test -- sh -c 'cat $(which {program})' > {path:?}; chmod +x {path:?}"
        ));
    })
}

/// Returns a `node_modules` folder with these packages.
pub fn from_npm(packages: &[&str]) -> PathBuf {
    let install = |path: &Path| {
        let mut npm = Command::new("npm");
        npm.args(["install", "--no-audit", "--no-fund", "--ignore-scripts", "--prefix"]).arg(path);
        npm.args(packages).finish().code(0);
    };
    kept(&packages.join("+").replace('/', "-"), install).join("node_modules")
}

/// Finds a program on this machine. Without it the test is skipped, unless `REPRO_REQUIRE_SHARED` is set.
pub fn installed(program: &str) -> Option<PathBuf> {
    let folders = format!("{}:/usr/sbin", std::env::var("PATH").unwrap());
    let found = std::env::split_paths(&folders).map(|folder| folder.join(program)).find(|path| path.exists());
    shared::or_skip(found, program)
}
