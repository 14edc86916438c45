//! Starts a unit's commands with its user, variables and folders.

use std::collections::BTreeMap;
use std::io;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use fs_err as fs;
use repro_sandbox::{Account, ROOT, as_user, find_group};
use rustix::fs::Mode;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, setrlimit};

use crate::command_line::CommandLine;
use crate::state::{self, FOLDER};
use crate::unit::Unit;

/// The settings that name folders to create, and where those lie.
const FOLDERS: [(&str, &str); 5] = [
    ("RuntimeDirectory", "/run"),
    ("StateDirectory", "/var/lib"),
    ("CacheDirectory", "/var/cache"),
    ("LogsDirectory", "/var/log"),
    ("ConfigurationDirectory", "/etc"),
];
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Moves a socket from standard input to descriptor 3, where `sd_listen_fds` looks for it.
const PASS_SOCKET: &str = r#"export LISTEN_FDS=1 LISTEN_PID=$$; exec "$@" 3<&0 </dev/null"#;

/// The file in which `systemctl set-environment` keeps its variables.
pub fn manager_variables() -> PathBuf {
    Path::new(FOLDER).join("environment")
}

pub struct Launcher<'a> {
    unit: &'a Unit,
    ids: (u32, u32),
    home: String,
    pub variables: BTreeMap<String, String>,
    /// The socket that the unit expects to be handed.
    socket: Option<OwnedFd>,
    /// The folders and sockets to delete when the unit has stopped.
    temporary: Vec<PathBuf>,
}

fn octal(unit: &Unit, key: &str, default: u32) -> u32 {
    unit.get(key).and_then(|mode| u32::from_str_radix(mode, 8).ok()).unwrap_or(default)
}

impl<'a> Launcher<'a> {
    /// Creates what the unit needs, and gives this process the limits that its commands inherit.
    pub fn new(unit: &'a Unit) -> io::Result<Self> {
        let numbered =
            |name: &str| if name.parse::<u32>().is_ok() { format!("#{name}") } else { name.into() };
        let is_dynamic = unit.flag("DynamicUser") == Some(true);
        let account =
            Account::find(&numbered(unit.get("User").unwrap_or(if is_dynamic { "nobody" } else { "root" })));
        let account =
            account.or_else(|error| if is_dynamic { Account::find("nobody") } else { Err(error) })?;
        let group = unit.get("Group").filter(|_| !is_dynamic).map(|name| find_group(&numbered(name)));
        let ids = (account.uid, group.unwrap_or(Ok(account.gid))?);
        let usual = [
            ("PATH", PATH),
            ("LANG", "C.UTF-8"),
            // A unit may call its own script in `/etc/init.d`, which must then do the work.
            ("SYSTEMCTL_SKIP_REDIRECT", "true"),
            ("USER", &account.name),
            ("LOGNAME", &account.name),
            ("HOME", &account.home),
            ("SHELL", &account.shell),
        ];
        let variables = usual.map(|(name, value)| (name.into(), value.into())).into();
        let mut launcher =
            Self { unit, ids, home: account.home, variables, socket: None, temporary: Vec::new() };
        launcher.create_folders()?;
        launcher.open_socket()?;
        let most = getrlimit(Resource::Nofile).maximum;
        if let Some(wanted) = unit.get("LimitNOFILE") {
            let current = wanted.parse::<u64>().ok().into_iter().chain(most).min();
            setrlimit(Resource::Nofile, Rlimit { current, maximum: most })?;
        }
        Ok(launcher)
    }

    fn create_folders(&mut self) -> io::Result<()> {
        for (key, parent) in FOLDERS {
            for name in self.unit.words(key) {
                let folder = Path::new(parent).join(name.trim_start_matches('/'));
                fs::create_dir_all(&folder)?;
                if parent != "/etc" {
                    fs::os::unix::fs::chown(&folder, Some(self.ids.0), Some(self.ids.1))?;
                    fs::set_permissions(
                        &folder,
                        PermissionsExt::from_mode(octal(self.unit, &format!("{key}Mode"), 0o755)),
                    )?;
                }
                let variable = key.replace("Directory", "_Directory").to_uppercase();
                self.variables.entry(variable).or_insert(folder.to_string_lossy().into());
                if parent == "/run" && self.unit.flag("RuntimeDirectoryPreserve") != Some(true) {
                    self.temporary.push(folder);
                }
            }
        }
        Ok(())
    }

    /// Opens the first stream of a socket unit that the service requires, as it would get that from systemd.
    fn open_socket(&mut self) -> io::Result<()> {
        let required = self.unit.dependencies("Requires").into_iter().chain(self.unit.words("Sockets"));
        let mut sockets =
            required.filter(|name| name.ends_with(".socket")).filter_map(|name| Unit::load(&name));
        let Some(socket) = sockets.next() else { return Ok(()) };
        let Some(address) = socket.all("ListenStream").first() else { return Ok(()) };
        self.socket = Some(if address.starts_with('/') {
            fs::create_dir_all(Path::new(address).with_file_name(""))?;
            fs::remove_file(address).ok();
            let listener = UnixListener::bind(address)?;
            fs::set_permissions(address, PermissionsExt::from_mode(octal(&socket, "SocketMode", 0o666)))?;
            self.temporary.push(address.into());
            listener.into()
        } else {
            TcpListener::bind(if address.contains(':') {
                address.clone()
            } else {
                format!("[::]:{address}")
            })?
            .into()
        });
        Ok(())
    }

    /// Reads the variables anew, since an earlier command may have set some for a later one.
    fn all_variables(&self) -> io::Result<BTreeMap<String, String>> {
        let mut variables = self.variables.clone();
        let mut assignments: Vec<String> = Vec::new();
        let of_file = |text: String| {
            let lines = text.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';']));
            lines.filter_map(|line| Some(shlex::split(line)?.join(" "))).collect::<Vec<_>>()
        };
        assignments.extend(of_file(fs::read_to_string(manager_variables()).unwrap_or_default()));
        assignments.extend(self.unit.words("Environment"));
        for file in self.unit.all("EnvironmentFile") {
            match file.strip_prefix('-') {
                Some(optional) => {
                    assignments.extend(of_file(fs::read_to_string(optional).unwrap_or_default()))
                }
                None => assignments.extend(of_file(fs::read_to_string(file)?)),
            }
        }
        let pairs = assignments.iter().filter_map(|assignment| assignment.split_once('='));
        variables.extend(pairs.map(|(name, value)| (name.into(), value.into())));
        Ok(variables)
    }

    fn output(&self, key: &str) -> io::Result<Stdio> {
        let setting = self.unit.get(key).or(self.unit.get("StandardOutput"));
        let file = match setting.map(|setting| setting.split_once(':').unwrap_or((setting, ""))) {
            Some(("null", _)) => return Ok(Stdio::null()),
            Some(("file" | "append" | "truncate", path)) => {
                fs::OpenOptions::new().create(true).append(true).open(path)?
            }
            _ => state::open_log(&self.unit.name)?,
        };
        Ok(file.into_parts().0.into())
    }

    /// Starts one command of the setting `key`. Also returns whether it may fail.
    pub fn spawn(&self, key: &str, text: &str) -> io::Result<(Pid, bool)> {
        let variables = self.all_variables()?;
        let CommandLine { words, may_fail, is_privileged } = CommandLine::parse(text, &variables)?;
        let is_main = key == "ExecStart";
        if let Some(program) = words.first().filter(|program| is_main && program.starts_with('/'))
            && self.unit.get("Type") == Some("exec")
        {
            rustix::fs::access(program, rustix::fs::Access::EXEC_OK)
                .map_err(|cause| crate::fault(format!("Failed to execute {program}: {cause}")))?;
        }
        let is_root = is_privileged || !is_main && self.unit.flag("PermissionsStartOnly") == Some(true);
        let [role, arguments @ ..] = as_user(if is_root { ROOT } else { self.ids }, 0);
        let mut command = repro_sandbox::helper(&role)?;
        command.args(arguments).stdin(Stdio::null());
        if let Some(socket) = self.socket.as_ref().filter(|_| is_main) {
            command.args(["/bin/sh", "-c", PASS_SOCKET, "sh"]).stdin(socket.try_clone()?);
        }
        let directory = match self.unit.get("WorkingDirectory") {
            Some("~") => &self.home,
            Some(path) => path
                .strip_prefix('-')
                .map_or(path, |optional| if Path::new(optional).is_dir() { optional } else { "/" }),
            None => "/",
        };
        command.args(words).env_clear().envs(variables).current_dir(directory).process_group(0);
        command.stdout(self.output("StandardOutput")?).stderr(self.output("StandardError")?);
        // The mask is the command's alone. The monitor's own files must stay readable.
        let own_mask = rustix::process::umask(Mode::from_raw_mode(octal(self.unit, "UMask", 0o022)));
        let child = command.spawn();
        rustix::process::umask(own_mask);
        Ok((Pid::from_child(&child?), may_fail))
    }
}

impl Drop for Launcher<'_> {
    fn drop(&mut self) {
        for path in &self.temporary {
            fs::remove_dir_all(path).or_else(|_| fs::remove_file(path)).ok();
        }
    }
}
