//! The sandbox's `sudo`.
//!
//! It enters a nested user namespace in which the one mapped user has another id. That grants no
//! power over the sandbox's mounts or over the host. It only satisfies programs that check who
//! they are, and a filter makes the calls succeed that would need a second user.

mod filter;
mod options;

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, io};

use fs_err as fs;
use nix::unistd::{getegid, geteuid};

use self::options::Options;
use crate::stage::enter_user_namespace;

const SECURE_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Takes a uid, a gid and a command, and runs the command with its variables unchanged.
/// Without a command, it only checks that it can take the ids.
pub fn run_as(arguments: &[OsString]) -> io::Result<()> {
    let id = |index: usize| {
        arguments.get(index).and_then(|id| id.to_str()?.parse().ok()).ok_or(io::ErrorKind::InvalidInput)
    };
    become_user(id(0)?, id(1)?)?;
    let [_, _, program, arguments @ ..] = arguments else { return Ok(()) };
    let mut command = Command::new(program);
    for (name, value) in env::vars_os() {
        if let Some(own) = name.to_str().and_then(|name| name.strip_prefix(crate::runtime::HIDDEN_PREFIX)) {
            command.env_remove(&name).env(own, value);
        }
    }
    Err(exec(command.args(arguments)))
}

pub fn run(arguments: Vec<OsString>) -> io::Result<()> {
    let options = Options::parse(arguments).map_err(io::Error::other)?;
    let user = User::find(&options.user)?;
    let mut words = options.command.clone();
    if options.shell {
        words = vec!["/bin/bash".into()];
        if options.login {
            words.push("-l".into());
        }
        if !options.command.is_empty() {
            words.extend(["-c".into(), options::shell_line(&options.command)]);
        }
    }
    let Some((program, arguments)) = words.split_first() else {
        return if options.only_validate { Ok(()) } else { Err(io::Error::other("no command was given")) };
    };
    let mut command = Command::new(program);
    command.args(arguments).env_clear().envs(variables(&options, &user));
    if let Some(directory) = options.directory.as_deref().or(options.login.then_some(user.home.as_ref())) {
        command.current_dir(directory);
    }
    become_user(user.uid, user.gid)?;
    if options.background { command.spawn().map(drop) } else { Err(exec(&mut command)) }
}

fn exec(command: &mut Command) -> io::Error {
    let error = command.exec();
    let cause =
        if error.kind() == io::ErrorKind::NotFound { "command not found".into() } else { error.to_string() };
    io::Error::other(format!("{}: {cause}", command.get_program().display()))
}

fn become_user(uid: u32, gid: u32) -> io::Result<()> {
    if (geteuid().as_raw(), getegid().as_raw()) == (uid, gid) {
        return Ok(());
    }
    enter_user_namespace(uid, gid)
        .map_err(|error| io::Error::other(format!("nested user namespace: {error}")))?;
    filter::install().map_err(|error| io::Error::other(format!("seccomp filter: {error}")))
}

/// Returns the command's variables, of which later ones win. As with the real `sudo`, only a few of the caller's
/// pass unless the options ask for more.
fn variables(options: &Options, user: &User) -> Vec<(OsString, OsString)> {
    let pair = |name: &str, value: &str| (OsString::from(name), OsString::from(value));
    let system = fs::read_to_string("/etc/environment").unwrap_or_default();
    let system = system.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once('='));
    let mut variables: Vec<_> = system.map(|(name, value)| pair(name, value.trim_matches('"'))).collect();
    variables.extend([pair("HOME", &user.home), pair("SHELL", "/bin/bash"), pair("PATH", SECURE_PATH)]);
    let passes = |name: &OsStr| {
        let name = name.to_string_lossy();
        options.kept.iter().any(|kept| *kept == name)
            || ["TERM", "LANG", "LANGUAGE", "TZ", "DISPLAY"].contains(&&*name)
            || name.starts_with("LC_")
            || options.keep_all && name != "PATH" && !(options.set_home && name == "HOME")
    };
    variables.extend(env::vars_os().filter(|(name, _)| passes(name)));
    variables.extend([
        pair("USER", &user.name),
        pair("LOGNAME", &user.name),
        pair("SUDO_USER", &env::var("USER").unwrap_or_default()),
        pair("SUDO_UID", &geteuid().to_string()),
        pair("SUDO_GID", &getegid().to_string()),
    ]);
    variables.extend(options.assignments.iter().cloned());
    variables
}

struct User {
    name: String,
    uid: u32,
    gid: u32,
    home: String,
}

impl User {
    /// Reads `/etc/passwd` itself, because the host's C library may not fit the sandbox's NSS modules.
    fn find(wanted: &str) -> io::Result<Self> {
        let matching = |line: &str| {
            let [name, _, uid, gid, _, home, ..] = line.split(':').collect::<Vec<_>>()[..] else {
                return None;
            };
            let user =
                Self { name: name.into(), uid: uid.parse().ok()?, gid: gid.parse().ok()?, home: home.into() };
            (name == wanted || wanted.strip_prefix('#') == Some(uid)).then_some(user)
        };
        let user = fs::read_to_string("/etc/passwd")?.lines().find_map(matching);
        user.ok_or_else(|| io::Error::other(format!("unknown user {wanted}")))
    }
}
