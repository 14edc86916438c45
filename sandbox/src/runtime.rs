//! Makes this program runnable inside the sandbox, where it serves as `sudo` and as `docker`.
//!
//! The sandbox's C library may be older than the host's, or missing. So the program, its loader and
//! its libraries are bound read-only under [`DIRECTORY`], and the loader is called by name.

use std::io;
use std::path::{Path, PathBuf};

use crate::sys;

pub const DIRECTORY: &str = "/run/repro";
/// A script that a root filesystem links `sudo` to.
pub const SUDO: &str = "/run/repro/sudo";
pub const DOCKER: &str = "/run/repro/docker";
const PROGRAM: &str = "/run/repro/helper";
const LIBRARIES: &str = "/run/repro/lib";

/// As the program's first argument, each of these selects a helper.
pub const LAUNCHER: &str = "__sandbox";
pub const AS_SUDO: &str = "__sudo";
pub const AS_USER: &str = "__user";
pub const AS_DOCKER: &str = "__docker";
/// Prefixes the `LD_*` variables of a command, so that they do not affect the [`AS_USER`] helper that starts it.
pub const HIDDEN_PREFIX: &str = "REPRO_SHIELDED_";

pub struct Runtime {
    /// Pairs each file of the host with its path in the sandbox.
    pub files: Vec<(PathBuf, PathBuf)>,
    /// The command line that starts this program in the sandbox.
    pub invocation: Vec<String>,
}

impl Runtime {
    pub fn of_this_process() -> io::Result<Self> {
        let mut files = vec![(std::env::current_exe()?, PROGRAM.into())];
        let mut invocation = vec![PROGRAM.to_owned()];
        for library in sys::loaded_libraries() {
            let inside = Path::new(LIBRARIES).join(library.path.file_name().unwrap_or_default());
            if library.is_loader {
                let loader = inside.to_string_lossy().into_owned();
                invocation.splice(..0, [loader, "--library-path".into(), LIBRARIES.into()]);
            }
            files.push((library.path, inside));
        }
        Ok(Self { files, invocation })
    }

    /// Returns a script that starts a helper. Like a set-user-id program, it drops the loader's variables.
    pub fn script(&self, role: &str) -> String {
        let invocation = self.invocation.join(" ");
        format!("#!/bin/sh\nunset LD_PRELOAD LD_LIBRARY_PATH LD_AUDIT\nexec {invocation} {role} \"$@\"\n")
    }
}
