//! Installs the programs that `repro` is compared with.

use std::path::PathBuf;
use std::process::Command;

use crate::kept;
use crate::measure::{once, shell};

/// Installs each missing program from Debian's package of the same name.
pub fn from_debian(programs: &str) {
    let install =
        r#"command -v $0 || $([ $UID = 0 ] || echo sudo) apt-get install -y --no-install-recommends $0"#;
    for program in programs.split(' ') {
        once(shell("/", install).arg(program), 0, "");
    }
}

/// Installs a program from conda-forge with `micromamba`, and returns its path.
pub fn from_conda(name: &str) -> PathBuf {
    let prefix = kept().join(name);
    if !prefix.join("bin").join(name).exists() {
        once(
            Command::new("micromamba").args(["create", "-y", "-c", "conda-forge", name, "-p"]).arg(&prefix),
            0,
            "",
        );
    }
    prefix.join("bin").join(name)
}
