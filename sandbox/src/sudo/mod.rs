//! The sandbox's `sudo`.
//!
//! With a range of ids, it becomes the sandbox's root through a set-user-id program, and then any user.
//!
//! With one id, it enters a nested user namespace in which that id has another number. This satisfies programs that
//! check who they are, and a filter makes the calls succeed that would need a second user. On a guarded filesystem it
//! also enters the mount namespace in which that is writable.
//!
//! Neither way gives any power over the host.

mod filter;
mod options;
mod switch;

use std::ffi::{OsStr, OsString};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, io};

use fs_err as fs;
use nix::sched::{CloneFlags, setns};
use nix::unistd::{getegid, geteuid};
use repro_model::RUNNER_ID;
use rustix::fs::StatVfsMountFlags;
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};

use self::options::Options;
use self::switch::Switch;
use crate::accounts::{Account, Credentials, find_group, read_text};
use crate::protocol::{Channel, Query};
use crate::stage::enter_user_namespace;
use crate::{determinism, runtime};

const SECURE_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Takes a uid, a gid, the capabilities to drop and a command, and runs the command with its variables unchanged.
/// Without a command, it only checks that it can take the ids.
pub fn run_as(arguments: &[OsString]) -> io::Result<()> {
    let (ids, rest) = split_ids(arguments)?;
    let (dropped, command) = rest.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let dropped: u64 = dropped.to_string_lossy().parse().map_err(io::Error::other)?;
    // This process keeps them until it has changed its ids. With one id, or for an unknown number, the call fails.
    for bit in (0..u64::BITS).map(|position| 1 << position).filter(|bit| dropped & bit != 0) {
        remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(bit)).ok();
    }
    become_user(ids)?;
    let [program, arguments @ ..] = command else { return Ok(()) };
    let mut command = Command::new(program);
    for (name, value) in env::vars_os() {
        if let Some(own) = name.to_str().and_then(|name| name.strip_prefix(runtime::HIDDEN_PREFIX)) {
            command.env_remove(&name).env(own, value);
        }
    }
    Err(exec(command.args(arguments)))
}

/// Takes a name from [`crate::Determinism::first_name`] and a command, which then gets the random bytes of that name.
pub fn run_named(arguments: &[OsString]) -> io::Result<()> {
    let [name, program, arguments @ ..] = arguments else { return Err(io::ErrorKind::InvalidInput.into()) };
    determinism::take_name(name.to_string_lossy().parse().map_err(io::Error::other)?)?;
    Err(exec(Command::new(program).args(arguments)))
}

/// Takes the name and the arguments of a program such as `gosu`, which with one id could not change the user.
pub fn switch_user(arguments: &[OsString]) -> io::Result<()> {
    let Switch { user, group, command, sets_home } = Switch::parse(arguments).map_err(io::Error::other)?;
    let by_number = |name: &str| if name.parse::<u32>().is_ok() { format!("#{name}") } else { name.into() };
    let account = Account::find(&by_number(&user));
    let (uid, own_group, home) = match (account, user.parse()) {
        (Ok(account), _) => (account.uid, account.gid, account.home),
        (Err(_), Ok(uid)) => (uid, 0, "/".into()),
        (Err(unknown), Err(_)) => return Err(unknown),
    };
    become_user((uid, group.map_or(Ok(own_group), |group| find_group(&by_number(&group)))?))?;
    Err(exec(Command::new(&command[0]).args(&command[1..]).envs(sets_home.then_some(("HOME", home)))))
}

pub fn run(arguments: Vec<OsString>) -> io::Result<()> {
    let caller = (geteuid().as_raw(), getegid().as_raw());
    if !has_range() || caller.0 == 0 {
        return run_for(caller, arguments);
    }
    let again = runtime::helper(runtime::AS_ELEVATED_SUDO)?;
    let mut command = Command::new(runtime::ELEVATE);
    command.arg(again.get_program()).args(again.get_args());
    Err(exec(command.args([caller.0, caller.1].map(|id| id.to_string())).args(arguments)))
}

/// Takes the caller's uid and gid, and then the arguments of `sudo`.
pub fn run_elevated(arguments: &[OsString]) -> io::Result<()> {
    if !geteuid().is_root() {
        return Err(io::Error::other("the \"no new privileges\" flag is set, so it cannot become root"));
    }
    let (caller, arguments) = split_ids(arguments)?;
    if !is_sudoer(caller.0) {
        return Err(io::Error::other("a password is required"));
    }
    // The kernel turns the randomization of addresses on again for a set-user-id program.
    if Path::new(runtime::SEEDED).exists() {
        determinism::disable_randomization()?;
    }
    run_for(caller, arguments.into())
}

fn split_ids(arguments: &[OsString]) -> io::Result<((u32, u32), &[OsString])> {
    let id =
        |word: &OsString| word.to_str().and_then(|id| id.parse().ok()).ok_or(io::ErrorKind::InvalidInput);
    let [uid, gid, rest @ ..] = arguments else { return Err(io::ErrorKind::InvalidInput.into()) };
    Ok(((id(uid)?, id(gid)?), rest))
}

fn has_range() -> bool {
    Path::new(runtime::ELEVATE).exists()
}

/// Whether the user is `runner`, or has a `NOPASSWD` rule. The commands that a rule lists are not compared.
fn is_sudoer(uid: u32) -> bool {
    let Ok(account) = Account::find(&format!("#{uid}")) else { return false };
    let mut names: Vec<String> = account.groups().into_iter().map(|(group, _)| format!("%{group}")).collect();
    names.extend([account.name, "ALL".into()]);
    let more = fs::read_dir("/etc/sudoers.d").into_iter().flatten().flatten().map(|entry| entry.path());
    let grants = |rule: &str| {
        rule.contains("NOPASSWD")
            && rule.split_whitespace().next().is_some_and(|who| names.iter().any(|name| name == who))
    };
    uid == RUNNER_ID || more.chain(["/etc/sudoers".into()]).any(|file| read_text(&file).lines().any(grants))
}

/// Has the init get the machine ready, and enters root's namespaces if this process sees a guarded filesystem.
fn prepare_machine() -> io::Result<()> {
    // The socket is out of reach in a `chroot`, and so are the kernel's settings.
    let Ok(init) = UnixStream::connect(runtime::INIT_SOCKET) else { return Ok(()) };
    let (_, namespaces) = Channel(init).ask(&Query::PrepareForRoot)?;
    if let [user, mounts] = &namespaces[..]
        && rustix::fs::statvfs("/")?.f_flag.contains(StatVfsMountFlags::RDONLY)
    {
        let directory = env::current_dir();
        setns(user, CloneFlags::CLONE_NEWUSER)?;
        setns(mounts, CloneFlags::CLONE_NEWNS)?;
        // The working directory may have been deleted.
        directory.and_then(env::set_current_dir).ok();
        filter::install()?;
    }
    Ok(())
}

fn run_for(caller: (u32, u32), arguments: Vec<OsString>) -> io::Result<()> {
    let options = Options::parse(arguments).map_err(io::Error::other)?;
    // A group alone leaves the user as it is.
    let default = if options.group.is_some() { format!("#{}", caller.0) } else { "root".into() };
    let user = Account::find(options.user.as_ref().unwrap_or(&default))?;
    let gid = options.group.as_deref().map_or(Ok(user.gid), find_group)?;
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
    command.args(arguments).env_clear().envs(variables(&options, &user, caller));
    if let Some(directory) = options.directory.as_deref().or(options.login.then_some(user.home.as_ref())) {
        command.current_dir(directory);
    }
    prepare_machine()?;
    become_user((user.uid, gid))?;
    if options.background { command.spawn().map(drop) } else { Err(exec(&mut command)) }
}

fn exec(command: &mut Command) -> io::Error {
    let error = command.exec();
    let cause =
        if error.kind() == io::ErrorKind::NotFound { "command not found".into() } else { error.to_string() };
    io::Error::other(format!("{}: {cause}", command.get_program().display()))
}

fn become_user((uid, gid): (u32, u32)) -> io::Result<()> {
    if has_range() {
        return Credentials::of((uid, gid)).assume();
    } else if (geteuid().as_raw(), getegid().as_raw()) == (uid, gid) {
        return Ok(());
    }
    enter_user_namespace(uid, gid)
        .map_err(|error| io::Error::other(format!("nested user namespace: {error}")))?;
    filter::install()
}

/// Returns the command's variables, of which later ones win. As with the real `sudo`, only a few of the caller's
/// pass unless the options ask for more.
fn variables(options: &Options, user: &Account, caller: (u32, u32)) -> Vec<(OsString, OsString)> {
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
        pair("SUDO_UID", &caller.0.to_string()),
        pair("SUDO_GID", &caller.1.to_string()),
    ]);
    variables.extend(options.assignments.iter().cloned());
    variables
}
