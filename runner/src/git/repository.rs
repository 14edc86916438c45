//! Questions to a repository on this machine.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::Address;
use super::command::Git;
use crate::Result;

#[derive(Debug, Clone)]
pub struct Repository {
    pub git_dir: PathBuf,
    pub work_tree: Option<PathBuf>,
}

/// What a ref points at. For an annotated tag, the object is the tag and not the commit.
#[derive(Debug, Clone, PartialEq)]
pub struct Target {
    pub object: String,
    pub commit: String,
}

impl Target {
    pub fn commit(sha: &str) -> Self {
        Self { object: sha.into(), commit: sha.into() }
    }
}

pub type Refs = BTreeMap<String, Target>;

/// A path that git tracks, or that it would offer to add.
pub struct Listed {
    pub path: PathBuf,
    pub state: State,
}

#[derive(PartialEq)]
pub enum State {
    Tracked,
    Untracked,
    /// A sparse checkout leaves it out of the working tree.
    Sparse,
    /// With the commit that it is recorded at.
    Submodule(String),
}

impl Repository {
    /// The repository whose working tree is `folder`.
    pub fn at(folder: &Path) -> Option<Self> {
        let git_dir = folder.join(".git");
        git_dir.exists().then(|| Self { git_dir, work_tree: Some(folder.into()) })
    }

    pub(super) fn git(&self, name: &'static str) -> Git<'static> {
        Git::new(&self.git_dir, self.work_tree.as_deref(), name)
    }

    pub fn origin(&self) -> Result<Option<Address>> {
        Ok(self
            .git("config")
            .args(["--get", "remote.origin.url"])
            .answer()?
            .and_then(|url| Address::parse(&url)))
    }

    /// The commit that `rev` names, if there is one.
    pub fn commit(&self, rev: &str) -> Result<Option<String>> {
        self.git("rev-parse")
            .args(["--quiet", "--verify", "--end-of-options", &format!("{rev}^{{commit}}")])
            .answer()
    }

    /// Where `objects`, `shallow` or the like lies, also for a linked worktree.
    pub(super) fn path_of(&self, name: &str) -> Result<PathBuf> {
        if self.git_dir.join("objects").is_dir() {
            return Ok(self.git_dir.join(name));
        }
        let path = self.git("rev-parse").args(["--git-path", name]).bytes()?;
        Ok(self.work_tree.as_ref().unwrap_or(&self.git_dir).join(OsStr::from_bytes(path.trim_ascii_end())))
    }

    pub(super) fn tags(&self) -> Result<Refs> {
        let listing =
            self.git("for-each-ref").args(["--format=%(refname) %(objectname)", "refs/tags"]).text()?;
        let tags = listing.lines().filter_map(|line| line.split_once(' '));
        Ok(tags.map(|(name, object)| (name.into(), Target::commit(object))).collect())
    }

    /// The paths that differ from where the histories of `other` and `revision` part.
    pub fn changed_since(&self, other: &str, revision: &super::Revision) -> Result<Vec<String>> {
        let fork = self.git("merge-base").args(["--end-of-options", other, &revision.sha]).text()?;
        let commits = [fork.as_str()].into_iter().chain(revision.is_fixed.then_some(revision.sha.as_str()));
        let mut names = self.git("diff").args(["--name-only", "--no-renames", "-z"]).args(commits).text()?;
        if !revision.is_fixed {
            names += &self.git("ls-files").args(["--others", "--exclude-standard", "-z"]).text()?;
        }
        Ok(names
            .split_terminator('\0')
            .filter(|name| *name != repro_envs::LOCK_FILE)
            .map(String::from)
            .collect())
    }

    pub fn names_in(&self, commit: &str, folder: &str) -> Result<Vec<String>> {
        let paths = self.git("ls-tree").args(["-z", "--name-only", commit, &format!("{folder}/")]).text()?;
        Ok(paths.split('\0').filter_map(|path| Some(path.rsplit_once('/')?.1.into())).collect())
    }

    pub fn file_at(&self, commit: &str, path: &str) -> Result<Vec<u8>> {
        self.git("cat-file").args(["blob", &format!("{commit}:{path}")]).bytes()
    }

    /// The tracked and unignored paths below `folder`, relative to it.
    pub fn list(&self, folder: &Path) -> Result<Vec<Listed>> {
        let options = ["-z", "-t", "--stage", "--cached", "--others", "--exclude-standard"];
        let output = self.git("ls-files").args(options).current_dir(folder).bytes()?;
        let mut listed: Vec<Listed> = output.split(|byte| *byte == 0).filter_map(listed).collect();
        // A path in conflict is listed once for each side.
        listed.dedup_by(|left, right| left.path == right.path);
        Ok(listed)
    }
}

/// Reads `? PATH`, or `TAG MODE OBJECT STAGE\tPATH`.
fn listed(line: &[u8]) -> Option<Listed> {
    let path = |bytes| PathBuf::from(OsStr::from_bytes(bytes));
    if let Some(untracked) = line.strip_prefix(b"? ") {
        // A final slash marks another repository, and the lock is kept out until it is tracked.
        let is_wanted = !untracked.ends_with(b"/") && untracked != b"repro.lock";
        return is_wanted.then(|| Listed { path: path(untracked), state: State::Untracked });
    }
    let tab = memchr::memchr(b'\t', line)?;
    let state = match str::from_utf8(&line[..tab]).ok()?.split(' ').collect::<Vec<_>>()[..] {
        [_, "160000", commit, _] => State::Submodule(commit.into()),
        ["S", ..] => State::Sparse,
        _ => State::Tracked,
    };
    Some(Listed { path: path(&line[tab + 1..]), state })
}
