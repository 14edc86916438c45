//! Gets this process the user's subordinate ids, as rootless Podman does.
//!
//! Root may use them as it is. Anyone else enters a user namespace in which every id keeps its number. There the
//! process may read, change and delete the files of those ids, and map them into its sandboxes.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use fs_err as fs;
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, User, fork, getegid, geteuid};
use repro_model::{IdMap, IdRange};
use rustix::thread::{CapabilitySet, capabilities};

/// Root's range, if it has none in `/etc/subuid`. It lies above what `useradd` and systemd hand out.
const ROOTS_FIRST_ID: u32 = 0x7000_0000;
const NEEDED_BY_ROOT: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETFCAP);

/// Says why sandboxes can have only one id.
#[derive(Debug, thiserror::Error)]
pub enum NoRange {
    #[error("{file} gives {user} no range of {} ids", IdRange::COUNT)]
    NotListed { file: &'static str, user: String },
    #[error("`{0}` is not installed")]
    NotInstalled(&'static str),
    #[error("root has no subordinate ids here, or lacks the capabilities to use them")]
    ConfinedRoot,
    #[error("the subordinate ids cannot be mapped: {0}")]
    Refused(#[from] io::Error),
}

/// Returns the ids that the user may map, without taking them.
pub fn find_ids() -> Result<IdMap, NoRange> {
    let uid = geteuid();
    let range = |own: u32, file: &'static str, kernel_map: &str| {
        let listed = fs::read_to_string(file).unwrap_or_default();
        // Looking a name up may ask a directory service, so it is skipped where there is nothing to match.
        let name = if listed.is_empty() { None } else { own_name() };
        let user = name.unwrap_or_else(|| uid.to_string());
        let first = first_listed(&listed, [&user, &uid.to_string()], own);
        if !uid.is_root() {
            return first.map(|first| IdRange { own, first }).ok_or(NoRange::NotListed { file, user });
        }
        let first = first.unwrap_or(ROOTS_FIRST_ID);
        let is_able = capabilities(None).is_ok_and(|sets| sets.effective.contains(NEEDED_BY_ROOT));
        let is_usable = is_able && covers(&fs::read_to_string(kernel_map)?, first);
        is_usable.then_some(IdRange { own, first }).ok_or(NoRange::ConfinedRoot)
    };
    Ok(IdMap {
        uids: range(uid.as_raw(), "/etc/subuid", "/proc/self/uid_map")?,
        gids: range(getegid().as_raw(), "/etc/subgid", "/proc/self/gid_map")?,
    })
}

/// Returns this user's name. A static program knows only `/etc/passwd`, so `id` is asked for a user from LDAP or the like.
fn own_name() -> Option<String> {
    let listed = User::from_uid(geteuid()).ok().flatten();
    listed.map(|account| account.name).or_else(|| {
        let output = Command::new("id").arg("-un").output().ok().filter(|output| output.status.success())?;
        Some(String::from_utf8(output.stdout).ok()?.trim_end().into())
    })
}

/// Finds the first range in `/etc/subuid` or `/etc/subgid` that is the user's and is large enough.
fn first_listed(text: &str, names: [&str; 2], own: u32) -> Option<u32> {
    text.lines().find_map(|line| {
        let [name, first, count] = line.trim().split(':').collect::<Vec<_>>()[..] else { return None };
        let first: u32 = first.parse().ok()?;
        let taken = first..first.checked_add(IdRange::COUNT)?;
        let fits = count.parse::<u32>().ok()? >= IdRange::COUNT && !taken.contains(&own);
        (names.contains(&name) && fits).then_some(first)
    })
}

/// Whether one line of this process's `uid_map` or `gid_map` covers the range that starts at `first`.
fn covers(kernel_map: &str, first: u32) -> bool {
    kernel_map.lines().any(|line| {
        let numbers: Vec<u64> = line.split_whitespace().filter_map(|word| word.parse().ok()).collect();
        let end = u64::from(first) + u64::from(IdRange::COUNT);
        matches!(numbers[..], [start, _, count] if start <= first.into() && end <= start + count)
    })
}

/// Takes the ids that [`find_ids`] gave. The process must have one thread. If this fails, nothing has changed.
pub fn take_ids(ids: IdMap) -> Result<(), NoRange> {
    if ids.is_of_root() {
        return Ok(());
    }
    // A child makes the namespace, so that this process enters it only once its maps are in place.
    let (mut ours, mut theirs) = UnixStream::pair()?;
    // SAFETY: the child makes only plain system calls before it exits.
    let child = match unsafe { fork() }.map_err(io::Error::from)? {
        ForkResult::Parent { child } => child,
        ForkResult::Child => {
            drop(ours);
            let error = unshare(CloneFlags::CLONE_NEWUSER).err().map_or(0, |error| error as u8);
            theirs.write_all(&[error]).and_then(|()| theirs.read(&mut [0])).ok();
            // SAFETY: this ends the process, and runs none of the parent's exit handlers.
            unsafe { nix::libc::_exit(0) }
        }
    };
    drop(theirs);
    let entered = enter_namespace_of(child, &mut ours, ids);
    drop(ours);
    waitpid(child, None).ok();
    entered
}

fn enter_namespace_of(child: Pid, socket: &mut UnixStream, ids: IdMap) -> Result<(), NoRange> {
    let mut error = [0];
    socket.read_exact(&mut error)?;
    if error != [0] {
        return Err(io::Error::from_raw_os_error(error[0].into()).into());
    }
    let start = |program: &'static str, IdRange { own, first }| {
        let numbers = [own, own, 1, first, first, IdRange::COUNT].map(|number| number.to_string());
        let mut command = Command::new(program);
        command.arg(child.to_string()).args(numbers).stdin(Stdio::null()).stdout(Stdio::null());
        command.stderr(Stdio::piped()).spawn().map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => NoRange::NotInstalled(program),
            _ => error.into(),
        })
    };
    for started in [start("newuidmap", ids.uids), start("newgidmap", ids.gids)] {
        let output = started?.wait_with_output()?;
        if !output.status.success() {
            return Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim()).into());
        }
    }
    let namespace = fs::File::open(format!("/proc/{child}/ns/user"))?;
    Ok(setns(namespace, CloneFlags::CLONE_NEWUSER).map_err(io::Error::from)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_range_that_is_the_users_and_large_enough_is_taken() {
        let text = "other:100000:65536\r\nme:200000:1000\r\nme:0:65536\r\nbroken\r\n1000:300000:65536\r\n";
        assert_eq!(first_listed(text, ["me", "1000"], 1000), Some(300_000));
        assert_eq!(first_listed("me:4294967290:65536", ["me", "1000"], 1000), None);
    }

    #[test]
    fn root_in_a_small_namespace_has_no_range() {
        assert!(covers("         0          0 4294967295\n", ROOTS_FIRST_ID));
        assert!(!covers("0 1000 1\n1 100000 65536\n", ROOTS_FIRST_ID));
    }
}
