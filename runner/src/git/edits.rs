//! How a working tree differs from its commit.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use repro_cache::Lease;
use repro_envs::LOCK_FILE;

use super::{Repository, project_files};
use crate::Result;

/// The lock does not count, since any build may add to it.
#[derive(Default)]
pub struct Edits {
    pub is_any: bool,
    pub untracked: Vec<String>,
    /// Unless files are staged to be added or removed.
    pub tracked: Option<Tracked>,
}

pub struct Tracked {
    /// Those that may differ from the commit.
    pub edited: HashSet<OsString>,
    /// So may any whose mtime, in seconds, is this or later.
    pub since: i64,
    /// The other files that a checkout gets.
    pub untracked: Vec<PathBuf>,
}

impl Edits {
    pub fn of(project: &Path, lease: &Lease) -> Result<Self> {
        let Some(repository) = project.ancestors().find_map(Repository::at) else {
            let files = project_files(project, &lease.directory("listing")?)?;
            return Ok(Self {
                is_any: true,
                untracked: files.iter().map(|path| path.display().to_string()).collect(),
                tracked: None,
            });
        };
        let since = jiff::Timestamp::now().as_second() - 2;
        let options = ["--porcelain", "-z", "--no-renames", "--untracked-files=all", "--", "."];
        let status = repository.git("status").args(options).current_dir(project).bytes()?;
        let all: Vec<(&[u8], PathBuf)> = status
            .split(|byte| *byte == 0)
            .filter_map(|line| Some((line.get(..2)?, OsStr::from_bytes(line.get(3..)?).into())))
            .collect();
        let lock = repository
            .work_tree
            .as_ref()
            .and_then(|root| project.strip_prefix(root).ok())
            .unwrap_or("".as_ref())
            .join(LOCK_FILE);
        let counted = || all.iter().filter(|(_, path)| *path != lock);
        let is_plain = all
            .iter()
            .all(|(state, _)| matches!(state, [b' ' | b'M' | b'T', b' ' | b'M' | b'T' | b'D'] | [b'?', _]));
        let untracked = || counted().filter(|(state, _)| state.starts_with(b"?")).map(|(_, path)| path);
        let tracked = || Tracked {
            edited: all.iter().map(|(_, path)| path.into()).collect(),
            since,
            // A final slash marks another repository.
            untracked: untracked()
                .filter(|path| !path.as_os_str().as_bytes().ends_with(b"/"))
                .cloned()
                .collect(),
        };
        Ok(Self {
            is_any: counted().next().is_some(),
            untracked: untracked().map(|path| path.display().to_string()).collect(),
            tracked: is_plain.then(tracked),
        })
    }
}
