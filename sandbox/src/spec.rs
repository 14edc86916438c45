//! What a sandbox and its commands are made of.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The uid and gid of commands. Every file of the host's user appears to have this owner.
pub const USER_ID: u32 = 1001;
pub const HOSTNAME: &str = "runner";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Spec {
    pub root: Root,
    pub binds: Vec<Bind>,
    pub network: Network,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Root {
    /// `layers` go from the bottom up, and never change. Writes land in `upper`. `work` is the
    /// kernel's, and must be empty and on the same filesystem.
    Overlay { layers: Vec<PathBuf>, upper: PathBuf, work: PathBuf },
    /// A directory that is changed in place.
    Directory(PathBuf),
}

/// A directory of the host that the sandbox sees at `target`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Bind {
    pub source: PathBuf,
    pub target: PathBuf,
    pub writable: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Network {
    Host,
    /// Only a loopback of its own.
    None,
    /// The same, with a [`crate::Gateway`] on it for the host to serve.
    Gateway,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Command {
    /// The program is looked up in the `PATH` of `env`.
    pub arguments: Vec<String>,
    /// All of the command's variables.
    pub env: Vec<(String, String)>,
    pub directory: String,
    /// Run as `sudo` would, but with `env` as it is.
    pub as_root: bool,
    /// Make standard input, which must be a terminal, the controlling one.
    pub terminal: bool,
}
