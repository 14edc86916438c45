//! Makes this program runnable inside the sandbox, where it serves as `sudo` and the system's commands.
//!
//! The sandbox's C library may be older than the host's, or missing. So the program, its loader and
//! its libraries are bound read-only under [`DIRECTORY`], and the loader is called by name.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use crate::files::about;
use crate::sys;

pub const DIRECTORY: &str = "/run/repro";
/// A script that a root filesystem links `sudo` to.
pub const SUDO: &str = "/run/repro/sudo";
/// The host serves the Docker Engine API on this socket.
pub const DOCKER_SOCKET: &str = "/run/repro/docker.sock";
/// A script that plays Docker's `buildx` plugin.
pub const BUILDX: &str = "/run/repro/buildx";
/// With one id, this script runs a command as another user, for the program by whose name it is called.
pub const SWITCH_USER: &str = "/run/repro/switch-user";
/// A script that runs the system's command by whose name it is called, such as `systemctl`.
pub const SYSTEM_COMMAND: &str = "/run/repro/system-command";
/// The interpreter of the stubs for the runner's tools.
pub const TOOL: &str = "/run/repro/tool";
/// If the root filesystem has this program, root runs it for each connection to port 22.
pub const SSH_SERVER: &str = "/usr/lib/repro/sshd";
/// Each line of this file names a setting that was accepted, and has no effect.
pub const IGNORED: &str = "/run/repro/ignored";
/// With a range of ids, this set-user-id program runs its arguments as root.
pub const ELEVATE: &str = "/run/repro/elevate";
/// This file is there if the host's supervisor handles `chown`.
pub const SUPERVISED: &str = "/run/repro/supervised";
/// This file is there if the sandbox has a seed.
pub const SEEDED: &str = "/run/repro/seeded";
pub const INIT_SOCKET: &str = "/run/repro/init";
/// Holds [`Runtime::invocation`], a word on each line.
pub const INVOCATION: &str = "/run/repro/invocation";
pub(crate) const PROGRAM: &str = "/run/repro/helper";
const LIBRARIES: &str = "/run/repro/lib";

/// As the program's first argument, each of these selects a helper.
pub const LAUNCHER: &str = "__sandbox";
pub const AS_SUDO: &str = "__sudo";
pub const AS_ELEVATED_SUDO: &str = "__elevated_sudo";
pub const AS_SYSTEM_COMMAND: &str = "__system";
pub const AS_USER: &str = "__user";
pub const AS_LOAD: &str = "__load";
pub const AS_NAMED: &str = "__named";
pub const AS_TOOL: &str = "__tool";
pub const AS_BUILDX: &str = "__buildx";
pub const AS_SWITCH_USER: &str = "__switch_user";
/// Prefixes the `LD_*` variables of a command, so that they do not affect the [`AS_USER`] helper that starts it.
pub const HIDDEN_PREFIX: &str = "REPRO_SHIELDED_";

pub struct Runtime {
    /// Pairs each file of the host with its path in the sandbox.
    pub files: Vec<(PathBuf, PathBuf)>,
    /// This program, if an upgrade has taken its name. Such a file cannot be bound, so the sandbox gets a copy.
    pub nameless: Option<fs_err::File>,
    /// The command line that starts this program in the sandbox.
    pub invocation: Vec<String>,
}

impl Runtime {
    pub fn of_this_process() -> io::Result<Self> {
        let named = Some(std::env::current_exe()?).filter(|path| path.exists());
        let nameless = named.is_none().then(|| fs_err::File::open("/proc/self/exe")).transpose()?;
        let mut files = Vec::from_iter(named.map(|path| (path, PROGRAM.into())));
        let mut invocation = vec![PROGRAM.to_owned()];
        for library in sys::loaded_libraries() {
            let inside = Path::new(LIBRARIES).join(library.path.file_name().unwrap_or_default());
            if library.is_loader {
                let loader = inside.to_string_lossy().into_owned();
                invocation.splice(..0, [loader, "--library-path".into(), LIBRARIES.into()]);
            }
            files.push((library.path, inside));
        }
        Ok(Self { files, nameless, invocation })
    }

    /// Returns a script that starts a helper. Like a set-user-id program, it drops the loader's variables.
    pub fn script(&self, role: &str) -> String {
        let invocation = self.invocation.join(" ");
        format!("#!/bin/sh\nunset LD_PRELOAD LD_LIBRARY_PATH LD_AUDIT\nexec {invocation} {role} \"$@\"\n")
    }
}

/// Returns a command that starts this program again in that role. Call it inside the sandbox.
pub fn helper(role: &str) -> io::Result<std::process::Command> {
    let invocation = fs_err::read_to_string(INVOCATION)?;
    let mut words = invocation.lines();
    let mut command = std::process::Command::new(words.next().unwrap_or(PROGRAM));
    command.args(words).arg(role);
    Ok(command)
}

/// Returns the words that make this program run the command after them with these ids, and without the capabilities
/// in that set of bits.
pub fn as_user((uid, gid): (u32, u32), dropped_capabilities: u64) -> [String; 4] {
    [AS_USER.into(), uid.to_string(), gid.to_string(), dropped_capabilities.to_string()]
}

/// Creates a socket that every user of the sandbox may connect to.
pub fn listen(path: &str) -> io::Result<UnixListener> {
    let listener = UnixListener::bind(path).map_err(about(path.as_ref()))?;
    fs_err::set_permissions(path, PermissionsExt::from_mode(0o666))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}
