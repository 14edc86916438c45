//! The sandbox's errors. An error during setup names the kernel feature that failed.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

/// The steps of starting a sandbox, in their order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stage {
    UserNamespace,
    MountNamespace,
    PidNamespace,
    IpcNamespace,
    UtsNamespace,
    NetworkNamespace,
    Overlay,
    Binds,
    Proc,
    Devices,
    PivotRoot,
    Sudo,
}

impl Stage {
    pub const ALL: [Self; 12] = [
        Self::UserNamespace,
        Self::MountNamespace,
        Self::PidNamespace,
        Self::IpcNamespace,
        Self::UtsNamespace,
        Self::NetworkNamespace,
        Self::Overlay,
        Self::Binds,
        Self::Proc,
        Self::Devices,
        Self::PivotRoot,
        Self::Sudo,
    ];
}

impl fmt::Display for Stage {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(match self {
            Self::UserNamespace => "user namespace",
            Self::MountNamespace => "mount namespace",
            Self::PidNamespace => "PID namespace",
            Self::IpcNamespace => "IPC namespace",
            Self::UtsNamespace => "UTS namespace",
            Self::NetworkNamespace => "network namespace",
            Self::Overlay => "overlay filesystem",
            Self::Binds => "bind mounts",
            Self::Proc => "private /proc",
            Self::Devices => "private /dev",
            Self::PivotRoot => "pivot_root",
            Self::Sudo => "sudo",
        })
    }
}

/// A step of the start that failed, as the launcher or the init reports it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub stage: Stage,
    pub cause: String,
}

/// Attributes an error to the stage in which it happened.
pub(crate) trait During<T> {
    fn during(self, stage: Stage) -> Result<T, Failure>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, stage: Stage) -> Result<T, Failure> {
        self.map_err(|error| Failure { stage, cause: error.into().to_string() })
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot set up the sandbox's {stage}: {cause}")]
    Setup { stage: Stage, cause: String },
    #[error("cannot run `{program}`: {cause}")]
    Spawn { program: String, cause: String },
    #[error("lost contact with the sandbox: {0}")]
    Contact(#[from] io::Error),
    #[error("cannot limit the memory, since no cgroup is delegated to this user: {0}")]
    NoCgroup(io::Error),
    #[error("cannot enforce a seed or a clock on this machine: {0}")]
    NotDeterministic(String),
    /// The host could not prepare a folder for a sandbox.
    #[error(transparent)]
    Folder(io::Error),
}
