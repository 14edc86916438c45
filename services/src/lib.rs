//! The commands of a booted machine, which `repro` itself plays inside a sandbox.
//!
//! systemd cannot run there, since it wants to be PID 1 and to own cgroups. So [`systemctl`] reads packages' unit
//! files, and gives each running unit a [`monitor`] process. There is no daemon: the commands and the monitors
//! share [`state`] files. The sandbox's end ends them all.

mod arguments;
mod command_line;
mod install;
mod journalctl;
mod monitor;
mod settings;
mod state;
mod systemctl;
mod tmpfiles;
mod transaction;
mod unit;

use std::io::{self, Write};

pub use command_line::CommandLine;
pub use state::{failed, running};
pub use unit::Unit;

/// The paths that are to link to [`repro_sandbox::SYSTEM_COMMAND`].
pub const COMMANDS: [&str; 6] = [
    "/usr/bin/journalctl",
    "/usr/bin/systemctl",
    "/usr/bin/systemd-tmpfiles",
    "/usr/bin/timedatectl",
    "/usr/sbin/swapoff",
    "/usr/sbin/swapon",
];
/// Scripts in `/etc/init.d` source this. As under systemd, it hands their work to `systemctl`.
pub const INIT_HOOK: (&str, &str) = (
    "/usr/lib/lsb/init-functions.d/40-repro",
    r#"case "${SYSTEMCTL_SKIP_REDIRECT:-}$0 ${1:-}" in
/etc/init.d/*" "start | /etc/init.d/*" "stop | /etc/init.d/*" "restart | /etc/init.d/*" "reload | /etc/init.d/*" "force-reload | /etc/init.d/*" "status)
    exec systemctl "$1" "${0##*/}" ;;
esac
"#,
);
const MONITOR: &str = "service-monitor";

/// Runs one of the [`COMMANDS`], if that is what the program's arguments ask for.
///
/// `None` means that they do not. Otherwise it is an exit code, or a message for standard error.
pub fn run_helper() -> Option<Result<u8, String>> {
    let words: Vec<String> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into()).collect();
    let [role, name, arguments @ ..] = &words[..] else { return None };
    if role != repro_sandbox::AS_SYSTEM_COMMAND {
        return None;
    }
    let ended = match name.as_str() {
        "journalctl" => journalctl::run(arguments),
        "systemctl" => systemctl::run(arguments),
        "systemd-tmpfiles" => tmpfiles::run(arguments),
        "timedatectl" => settings::timedatectl(arguments),
        "swapoff" | "swapon" => settings::swap(name, arguments),
        MONITOR => monitor::run(arguments),
        _ => Err(fault("no such command")),
    };
    Some(match ended {
        // The reader, such as `head`, has had enough.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(0),
        ended => ended.map_err(|error| format!("{name}: {error}")),
    })
}

fn fault(message: impl Into<String>) -> io::Error {
    io::Error::other(message.into())
}

fn print(line: impl std::fmt::Display) -> io::Result<()> {
    writeln!(io::stdout(), "{line}")
}

fn complain(line: impl std::fmt::Display) -> io::Result<()> {
    writeln!(io::stderr(), "{line}")
}

fn require_root() -> io::Result<()> {
    if rustix::process::geteuid().is_root() {
        Ok(())
    } else {
        Err(fault("Interactive authentication required."))
    }
}
