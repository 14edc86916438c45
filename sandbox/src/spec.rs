//! Describes a sandbox, its commands, and how they end.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The uid and gid of commands. Every file of the host's user appears to have this owner.
pub const USER_ID: u32 = 1001;
/// The uid and gid of root.
pub const ROOT: (u32, u32) = (0, 0);
pub const HOSTNAME: &str = "runner";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Spec {
    pub root: Root,
    pub binds: Vec<Bind>,
    pub network: Network,
    pub hardware: Hardware,
}

/// Describes the hardware that a sandbox gets, beyond the processors.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Hardware {
    /// Pairs each device node of the host with its path in the sandbox. A sandbox with devices can read all of `/sys`.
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
    /// Binds only this path below `source`. It is resolved so that no link leads out of `source`.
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
    /// The sandbox has only a loopback of its own.
    None,
    /// The sandbox has its own loopback, with a [`crate::Gateway`] on it for the host to serve.
    Gateway,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Command {
    /// The program is looked up in the `PATH` of `env`.
    pub arguments: Vec<String>,
    /// All of the command's variables.
    pub env: Vec<(String, String)>,
    pub directory: String,
    /// Runs the command with this uid and gid, as `sudo` would, but leaves `env` as it is.
    pub user: Option<(u32, u32)>,
    /// Makes standard input, which must be a terminal, the controlling terminal.
    pub terminal: bool,
}

/// Says how a command ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

impl Exit {
    /// Returns the status as a shell reports it.
    pub fn code(self) -> i32 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 + signal,
        }
    }
}
