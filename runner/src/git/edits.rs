//! How a working tree differs from its commit.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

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

/// They are worked out while the first sandbox starts.
pub type Awaited = LazyLock<Edits, Box<dyn FnOnce() -> Edits + Send>>;

impl Edits {
    pub fn known(self) -> Awaited {
        LazyLock::new(Box::new(|| self))
    }

    pub fn awaited(project: &Path, lease: &Lease) -> Result<Awaited> {
        let Some(repository) = project.ancestors().find_map(Repository::at) else {
            return Self::of(project, lease).map(Self::known);
        };
        let project = project.to_owned();
        let asking = std::thread::Builder::new().spawn(move || Self::by_git(&repository, &project))?;
        // Then nothing of the run counts as clean, and the checkout meets the same fault.
        let unknown =
            |fault| Self { is_any: true, untracked: vec![format!("(not known: {fault})")], tracked: None };
        Ok(LazyLock::new(Box::new(move || {
            asking.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).unwrap_or_else(unknown)
        })))
    }

    pub fn of(project: &Path, lease: &Lease) -> Result<Self> {
        let Some(repository) = project.ancestors().find_map(Repository::at) else {
            let files = project_files(project, &lease.directory("listing")?)?;
            return Ok(Self {
                is_any: true,
                untracked: files.iter().map(|path| path.display().to_string()).collect(),
                tracked: None,
            });
        };
        Self::by_git(&repository, project)
    }

    fn by_git(repository: &Repository, project: &Path) -> Result<Self> {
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
        // The run may be writing it just now.
        let draft = lock.with_file_name(format!(".{LOCK_FILE}.")).display().to_string();
        let counted =
            || all.iter().filter(|(_, path)| *path != lock && !path.to_string_lossy().starts_with(&*draft));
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
