//! How the users of a sandbox map to ids of the host.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The uid and the gid of `runner`. In every sandbox they stand for the user who runs `repro`.
pub const RUNNER_ID: u32 = 1001;
/// The id that stands in for one that a range does not cover.
const NOBODY: u32 = 65534;

/// Says which kind of users a run's sandboxes had.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mapping {
    /// Each user has a subordinate id of the host.
    Range,
    /// All users share the id of the host's user.
    One,
}

impl Mapping {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Range => "a range of ids",
            Self::One => "one id",
        }
    }
}

/// Maps the uids, or the gids, of a sandbox to those of the host.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdRange {
    /// The id of the host's user, which `runner` keeps.
    pub own: u32,
    /// The first subordinate id, which root gets.
    pub first: u32,
}

impl IdRange {
    /// How many subordinate ids it takes to cover the ids up to 65535, without `runner`'s.
    pub const COUNT: u32 = 65535;

    pub fn to_host(self, id: u32) -> u32 {
        match id {
            RUNNER_ID => self.own,
            ..RUNNER_ID => self.first + id,
            _ if id <= Self::COUNT => self.first + id - 1,
            _ => self.to_host(NOBODY),
        }
    }

    pub fn to_sandbox(self, id: u32) -> u32 {
        match id.checked_sub(self.first) {
            _ if id == self.own => RUNNER_ID,
            Some(offset @ ..RUNNER_ID) => offset,
            Some(offset @ ..Self::COUNT) => offset + 1,
            _ => NOBODY,
        }
    }

    /// Formats the range for `uid_map` or `gid_map`.
    pub fn to_kernel_map(self) -> String {
        let Self { own, first } = self;
        let above = RUNNER_ID + 1;
        let rest = Self::COUNT - RUNNER_ID;
        format!("0 {first} {RUNNER_ID}\n{RUNNER_ID} {own} 1\n{above} {} {rest}\n", first + RUNNER_ID)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdMap {
    pub uids: IdRange,
    pub gids: IdRange,
}

impl IdMap {
    pub fn to_host(self, (uid, gid): (u32, u32)) -> (u32, u32) {
        (self.uids.to_host(uid), self.gids.to_host(gid))
    }

    pub fn to_sandbox(self, (uid, gid): (u32, u32)) -> (u32, u32) {
        (self.uids.to_sandbox(uid), self.gids.to_sandbox(gid))
    }

    /// Whether the host's user is root, who can delete any folder.
    pub fn is_of_root(self) -> bool {
        self.uids.own == 0
    }
}

/// A folder of the host that is one layer of an overlay.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Lower {
    pub path: PathBuf,
    /// A file that lists the folders which are to show other owners than they have on the host, as
    /// [`OwnedFolder`]s.
    pub folders: Option<PathBuf>,
}

impl From<PathBuf> for Lower {
    fn from(path: PathBuf) -> Self {
        Self { path, folders: None }
    }
}

/// A folder of a layer, as a sandbox is to show it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OwnedFolder<'a> {
    pub path: &'a [u8],
    pub mode: u16,
    pub ids: (u32, u32),
    pub mtime_seconds: i64,
}

/// With one id, this extended attribute holds the `UID:GID` that `chown` gave a file. A part that it never set is empty.
pub const OWNER_ATTRIBUTE: &str = "user.repro.owner";
/// A symbolic link can have no such attribute. Its folder has this one instead, for all its changed links.
pub const LINK_OWNER_ATTRIBUTE: &str = "user.repro.link-owner";

/// Reads the value of [`OWNER_ATTRIBUTE`].
pub fn parse_remembered_owner(value: &[u8]) -> (Option<u32>, Option<u32>) {
    let (uid, gid) = str::from_utf8(value).ok().and_then(|text| text.split_once(':')).unwrap_or_default();
    (uid.parse().ok(), gid.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    const RANGE: IdRange = IdRange { own: 1000, first: 100_000 };

    #[test]
    fn every_id_comes_back_and_agrees_with_the_kernels_map() {
        let lines = RANGE.to_kernel_map();
        let rows: Vec<Vec<u32>> =
            lines.lines().map(|line| line.split(' ').map(|word| word.parse().unwrap()).collect()).collect();
        for id in 0..=65535 {
            let row = rows.iter().find(|row| (row[0]..row[0] + row[2]).contains(&id)).unwrap();
            assert_eq!(RANGE.to_host(id), row[1] + id - row[0]);
            assert_eq!(RANGE.to_sandbox(RANGE.to_host(id)), id);
        }
    }

    #[test]
    fn ids_beyond_the_range_are_nobodys() {
        assert_eq!(RANGE.to_host(197_609), RANGE.to_host(NOBODY));
        assert_eq!([0, 99_999, 165_535].map(|id| RANGE.to_sandbox(id)), [NOBODY; 3]);
    }
}
