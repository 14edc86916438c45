//! What a sandbox and its commands are made of.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The uid and gid of commands. Every file of the host's user appears to have this owner.
pub const USER_ID: u32 = 1001;
pub const ROOT: (u32, u32) = (0, 0);
pub const HOSTNAME: &str = "runner";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Spec {
    pub root: Root,
    pub binds: Vec<Bind>,
    pub network: Network,
    pub hardware: Hardware,
}

/// What a sandbox has of the machine, beyond the processors.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Hardware {
    /// Device nodes of the host, and where the sandbox sees each. With any, it can read all of `/sys`.
    pub devices: Vec<(PathBuf, PathBuf)>,
    /// The size of `/dev/shm`, in bytes.
    pub shared_memory: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Root {
    /// `layers` go from the bottom up, and never change. Writes land in `upper`. `work` is the
    /// kernel's, and must be empty and on the same filesystem.
    Overlay { layers: Vec<PathBuf>, upper: PathBuf, work: PathBuf },
    /// A directory that is changed in place.
    Directory(PathBuf),
}

/// A directory or a file of the host that the sandbox sees at `target`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Bind {
    pub source: PathBuf,
    pub target: PathBuf,
    pub writable: bool,
    /// Only this path of `source`, which no link leads out of.
    pub within: Option<PathBuf>,
}

impl Bind {
    pub fn new(source: impl Into<PathBuf>, target: impl Into<PathBuf>, writable: bool) -> Self {
        Self { source: source.into(), target: target.into(), writable, within: None }
    }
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
    /// Run with this uid and gid as `sudo` would, but with `env` as it is.
    pub user: Option<(u32, u32)>,
    /// Make standard input, which must be a terminal, the controlling one.
    pub terminal: bool,
}
