//! The sandbox's users and groups. This reads `/etc/passwd` and `/etc/group` itself, because the host's C library
//! may not fit the sandbox's NSS modules.

use std::io;

use crate::Files;

const MAX_BYTES: u64 = 16 << 20;

pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub home: String,
    pub shell: String,
}

/// Reads a file of the sandbox, from inside it. One that is missing or is no regular file is empty.
pub(crate) fn read_text(path: &std::path::Path) -> String {
    let bytes = Files::under("/".as_ref()).and_then(|files| files.read(path, MAX_BYTES));
    String::from_utf8_lossy(&bytes.unwrap_or_default()).into()
}

fn rows(text: &str) -> impl Iterator<Item = Vec<&str>> {
    text.lines().map(|line| line.split(':').collect())
}

impl Account {
    /// Finds a user by its name, or by `#UID`.
    pub fn find(wanted: &str) -> io::Result<Self> {
        let matching = |row: Vec<&str>| {
            let [name, _, uid, gid, _, home, shell] = row[..] else { return None };
            let account = Self {
                name: name.into(),
                uid: uid.parse().ok()?,
                gid: gid.parse().ok()?,
                home: home.into(),
                shell: shell.into(),
            };
            (name == wanted || wanted.strip_prefix('#') == Some(uid)).then_some(account)
        };
        let account = rows(&read_text("/etc/passwd".as_ref())).find_map(matching);
        account.ok_or_else(|| io::Error::other(format!("unknown user {wanted}")))
    }

    /// Lists the names and the gids of the groups that the user is in, with its primary group.
    pub(crate) fn groups(&self) -> Vec<(String, u32)> {
        let own = |row: Vec<&str>| {
            let [name, _, gid, members] = row[..] else { return None };
            let gid = gid.parse().ok()?;
            (gid == self.gid || members.split(',').any(|member| member == self.name))
                .then(|| (name.into(), gid))
        };
        rows(&read_text("/etc/group".as_ref())).filter_map(own).collect()
    }
}

/// Finds a gid by its group's name, or by `#GID`.
pub fn find_group(wanted: &str) -> io::Result<u32> {
    let listed = |row: Vec<&str>| row.get(2).filter(|_| row[0] == wanted)?.parse().ok();
    let gid = match wanted.strip_prefix('#') {
        Some(number) => number.parse().ok(),
        None => rows(&read_text("/etc/group".as_ref())).find_map(listed),
    };
    gid.ok_or_else(|| io::Error::other(format!("unknown group {wanted}")))
}

/// The ids that a process takes in a sandbox with a range.
#[derive(Clone)]
pub(crate) struct Credentials {
    uid: u32,
    gid: u32,
    groups: Vec<nix::unistd::Gid>,
}

impl Credentials {
    pub fn of((uid, gid): (u32, u32)) -> Self {
        let groups = Account::find(&format!("#{uid}")).map(|account| account.groups()).unwrap_or_default();
        Self { uid, gid, groups: groups.into_iter().map(|(_, gid)| gid.into()).collect() }
    }

    pub fn assume(&self) -> io::Result<()> {
        let Self { uid, gid, ref groups } = *self;
        nix::unistd::setgroups(groups)?;
        nix::unistd::setresgid(gid.into(), gid.into(), gid.into())?;
        Ok(nix::unistd::setresuid(uid.into(), uid.into(), uid.into())?)
    }
}
