//! Describes a sandbox, its commands, and how they end.

use std::path::PathBuf;
use std::sync::Arc;

use repro_model::{IdMap, Lower};
use serde::{Deserialize, Serialize};

use crate::Determinism;

/// The uid and gid of root.
pub const ROOT: (u32, u32) = (0, 0);
pub const HOSTNAME: &str = "runner";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Spec {
    pub root: Root,
    pub binds: Vec<Bind>,
    pub network: Network,
    pub hardware: Hardware,
    pub users: Users,
    pub role: Role,
    pub options: Options,
}

/// What Docker lets a container ask for, beyond what every sandbox has.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Options {
    pub hostname: Option<String>,
    /// They are attached in this order, so an outer one must come first.
    pub mounts: Vec<Mount>,
    pub is_read_only: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Mount {
    Bind(Bind),
    /// The next of the detached mounts that the sandbox is started with, at this path.
    Passed(PathBuf),
    Tmpfs {
        target: PathBuf,
        options: Vec<(String, String)>,
        may_execute: bool,
    },
}

impl Mount {
    pub fn target(&self) -> &PathBuf {
        let (Self::Bind(Bind { target, .. }) | Self::Passed(target) | Self::Tmpfs { target, .. }) = self;
        target
    }
}

/// Says what the users of a sandbox are. In each case `runner` is the host's user.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Users {
    /// There is one id, under which every user may write everything.
    Shared,
    /// There is one id. Without `sudo` the root filesystem is read-only, but for these folders.
    Guarded { writable: Vec<PathBuf> },
    /// Each user has an id of its own.
    Range(IdMap),
}

impl Users {
    pub fn ids(&self) -> Option<IdMap> {
        if let Self::Range(ids) = self { Some(*ids) } else { None }
    }
}

/// Says what a sandbox stands for.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Role {
    /// It builds a layer. The host takes no part in its system calls.
    Build,
    /// Root has only the capabilities that Docker gives it. With one id, files remember what `chown` asked for.
    Container,
    /// `sudo` may mount filesystems and tune the kernel, as far as that stays inside.
    Machine,
}

/// Describes the hardware that a sandbox gets.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Hardware {
    /// Pairs each device node of the host with its path in the sandbox. A sandbox with devices can read all of `/sys`.
    pub devices: Vec<(PathBuf, PathBuf)>,
    /// The size of `/dev/shm`, in bytes.
    pub shared_memory: Option<u64>,
    pub share: Share,
}

/// The part of the host's processors and memory that a sandbox may use. The default is all of them.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Share {
    /// The numbers of the cores.
    pub(crate) cores: Option<Vec<usize>>,
    /// The limit in bytes, and the folder of the cgroup that enforces it.
    pub(crate) memory: Option<(u64, PathBuf)>,
    /// These two tell the init which calls to intercept. The seed and the clock themselves stay with the host.
    pub(crate) has_seed: bool,
    pub(crate) has_clock: bool,
    #[serde(skip)]
    pub(crate) determinism: Option<Arc<Determinism>>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Root {
    /// `layers` go from the bottom up, and never change. Writes land in `upper`. `work` is the
    /// kernel's, and must be empty and on the same filesystem.
    Overlay { layers: Vec<Lower>, upper: PathBuf, work: PathBuf },
    /// A directory that is changed in place.
    Directory(PathBuf),
}

/// A directory or a file of the host that the sandbox sees at `target`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Bind {
    pub source: PathBuf,
    pub target: PathBuf,
    pub writable: bool,
}

impl Bind {
    pub fn new(source: impl Into<PathBuf>, target: impl Into<PathBuf>, writable: bool) -> Self {
        Self { source: source.into(), target: target.into(), writable }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Network {
    Host,
    /// The sandbox has only a loopback of its own.
    None,
    /// The sandbox has its own loopback and network card, and a [`crate::Gateway`] for the host to serve.
    Gateway,
    /// It has a gateway too, but no card until the host plugs one in.
    Unplugged,
    /// It shares the network and the users of the sandbox that it is started with.
    Joined,
}

impl Network {
    /// Whether connections to other machines go to a gateway.
    pub(crate) fn has_gateway(self) -> bool {
        !matches!(self, Self::Host | Self::None)
    }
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
    /// The capabilities that a command with a `user` goes without, as a set of bits.
    pub dropped_capabilities: u64,
    /// Under a seed, a command's random bytes follow from this, or else from its arguments.
    pub purpose: Option<String>,
}

impl Command {
    /// Returns the text that its random bytes follow from.
    pub fn purpose(&self) -> String {
        self.purpose.clone().unwrap_or_else(|| self.arguments.join("\0"))
    }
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

/// Something that a step may or may not do at a path.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Access {
    Read,
    /// Create the path, or files in it if it is a folder.
    Create,
    /// Delete all that a folder holds.
    Empty,
}
