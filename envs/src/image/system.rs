//! What an image says of itself: its system, and its users.

use repro_cache::Store;

use super::{Lookup, View};
use crate::{Base, Error, Result};

/// Who a command runs as.
pub struct User {
    pub ids: (u32, u32),
    pub home: String,
}

impl View {
    /// Returns the image's distribution and version, such as `debian:12` or `alpine:3.20.1`.
    pub fn system(&self, store: &Store) -> Result<String> {
        let text = self.text(store, "/etc/os-release")?;
        let field = |name| {
            text.lines()
                .find_map(|line| line.strip_prefix(name))
                .map(|value| value.trim().trim_matches(['"', '\'']))
        };
        Ok(field("ID=").unwrap_or("linux").to_owned()
            + &field("VERSION_ID=").map(|version| format!(":{version}")).unwrap_or_default())
    }

    /// Returns the base that matches the image's release, if there is one.
    pub fn base(&self, store: &Store) -> Result<Option<Base>> {
        Ok(Base::named(&self.system(store)?))
    }

    pub fn has_glibc(&self) -> bool {
        ["/lib64/ld-linux-x86-64.so.2", "/lib/ld-linux-aarch64.so.1"]
            .iter()
            .any(|loader| self.find(loader).is_some())
    }

    /// Looks up the value of `--chown`. Without a group, Docker takes the user's number for it.
    pub fn owner(&self, store: &Store, given: &str) -> Result<(u32, u32)> {
        let (uid, gid) = self.user(store, given)?.ids;
        Ok((uid, if given.contains(':') { gid } else { uid }))
    }

    pub fn user(&self, store: &Store, given: &str) -> Result<User> {
        User::find(given, |file| self.text(store, file))
    }
}

impl User {
    /// Looks up `USER[:GROUP]`, where each part is a name or a number. An empty user is root.
    pub fn find(given: &str, read: impl Fn(&str) -> Result<String>) -> Result<Self> {
        let (user, group) = given.split_once(':').unwrap_or((given, ""));
        let find = |file: &str, wanted: &str| -> Result<(u32, Vec<String>)> {
            let text = read(file)?;
            let mut rows = text.lines().map(|line| line.split(':').map(String::from).collect::<Vec<_>>());
            let row =
                rows.find(|row| row.len() > 2 && (row[0] == wanted || row[2] == wanted)).unwrap_or_default();
            let id =
                row.get(2).map_or(wanted, String::as_str).parse().ok().or((wanted == "root").then_some(0));
            Ok((id.ok_or_else(|| Error::Invalid(format!("the image's {file} has no `{wanted}`")))?, row))
        };
        let (uid, row) = find("/etc/passwd", if user.is_empty() { "0" } else { user })?;
        let own_group = row.get(3).and_then(|gid| gid.parse().ok()).unwrap_or(0);
        let gid = if group.is_empty() { own_group } else { find("/etc/group", group)?.0 };
        Ok(Self {
            ids: (uid, gid),
            home: row.get(5).cloned().unwrap_or(if uid == 0 { "/root" } else { "/" }.into()),
        })
    }
}
