//! Starts processes in Linux namespaces on a stack of directories, without privileges.
//!
//! Three processes take part, each this same program:
//!
//! 1. The **host** ([`Sandbox`]) starts the launcher and talks to the init over a socket.
//! 2. The **launcher** creates the namespaces, forks, and waits. When it has exited, every process
//!    of the sandbox is gone.
//! 3. The **init** is PID 1. It mounts the filesystems, starts commands and reaps children. It exits
//!    when the socket closes, so the sandbox ends however the host does.
//!
//! The host also runs a [supervisor](supervisor) for some system calls. [`Users`] says how ids are mapped.
//!
//! A program that uses this crate must call [`run_helper`] first in `main`.
//! Only the host logs, since the other processes share their output with steps or have none.
//!
//! All `unsafe` code of the workspace is in this crate.

#![allow(unsafe_code)]

mod accounts;
mod allotment;
mod determinism;
mod devices;
mod error;
mod files;
mod gateway;
mod handle;
mod host;
mod ids;
mod load;
mod probe;
mod processes;
mod protocol;
mod runtime;
mod seccomp;
mod spec;
mod stage;
mod sudo;
mod supervisor;
mod sys;
mod tool_socket;

use std::ffi::OsString;

pub use accounts::{Account, find_group};
pub use allotment::{Allotment, available_cores};
pub use determinism::Determinism;
pub use devices::Cable;
pub use error::{Error, Stage};
pub use files::{Files, HostPath, Kind};
pub use gateway::{Destinations, GATEWAY, Gateway, Neighbours, SANDBOX_ADDRESS};
pub use handle::SandboxHandle;
pub use host::{Passed, PendingSandbox, Process, Sandbox, Signal, Stdio};
pub use ids::{NoRange, find_ids, take_ids};
pub use load::Load;
pub use probe::probe;
pub use processes::{ProcessTable, RunningProcess};
pub use protocol::SocketKind;
pub use runtime::{
    AS_BUILDX, AS_NAMED, AS_SYSTEM_COMMAND, AS_USER, DIRECTORY as RUNTIME_DIRECTORY, DOCKER_SOCKET, IGNORED,
    SSH_SERVER, SUDO, SWITCH_USER, SYSTEM_COMMAND, TOOL, as_user, helper,
};
pub use spec::{
    Access, Bind, Command, Exit, HOSTNAME, Hardware, Mount, Network, Options, ROOT, Role, Root, Share, Spec,
    Users,
};
pub use sys::{drop_inheritance, unread_bytes};
pub use tool_socket::{ToolClient, ToolRequest, ToolSocket};

/// Runs the launcher, or a helper such as the sandbox's `sudo`, if that is what the arguments ask for.
///
/// `None` means that this is an ordinary start. Otherwise it is an exit code, or a message for standard error.
pub fn run_helper() -> Option<Result<u8, String>> {
    let mut arguments = std::env::args_os().skip(1);
    let role = arguments.next()?;
    let arguments: Vec<OsString> = arguments.collect();
    Some(match role.to_str()? {
        runtime::LAUNCHER => stage::launch().map(|()| 0).map_err(|error| error.to_string()),
        runtime::AS_SUDO => sudo::run(arguments).map(|()| 0).map_err(|error| format!("sudo: {error}")),
        runtime::AS_ELEVATED_SUDO => {
            sudo::run_elevated(&arguments).map(|()| 0).map_err(|error| format!("sudo: {error}"))
        }
        runtime::AS_USER => sudo::run_as(&arguments).map(|()| 0).map_err(|error| error.to_string()),
        runtime::AS_LOAD => load::run(&arguments).map(|()| 0).map_err(|error| error.to_string()),
        runtime::AS_NAMED => sudo::run_named(&arguments).map(|()| 0).map_err(|error| error.to_string()),
        runtime::AS_SWITCH_USER => {
            sudo::switch_user(&arguments).map(|()| 0).map_err(|error| error.to_string())
        }
        runtime::AS_TOOL => {
            tool_socket::run_client(&arguments).map(|()| 0).map_err(|error| format!("repro: {error}"))
        }
        _ => return None,
    })
}
