//! Questions to a repository on this machine.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::command::Git;
use super::{Address, Quarantine};
use crate::Result;

#[derive(Debug, Clone)]
pub struct Repository {
    pub git_dir: PathBuf,
    pub work_tree: Option<PathBuf>,
    /// Takes the objects that git writes, and adds them to those that it reads.
    pub quarantine: Option<Arc<Quarantine>>,
}

pub struct Commit {
    pub id: String,
    pub tree: String,
    pub time: i64,
}

pub struct Described {
    pub commit: Commit,
    pub parent: Option<String>,
    pub message: String,
}

/// A file, folder or submodule that differs between two trees, as the second has it.
pub struct Change {
    pub path: PathBuf,
    pub object: String,
    mode: String,
    was_folder: bool,
}

impl Change {
    pub fn is_deletion(&self) -> bool {
        self.mode == "000000"
    }

    pub fn is_submodule(&self) -> bool {
        self.mode == "160000"
    }

    pub fn is_folder(&self) -> bool {
        self.mode == FOLDER_MODE || self.was_folder
    }

    pub fn has_object(&self) -> bool {
        !self.is_deletion() && !self.is_submodule()
    }
}

const FOLDER_MODE: &str = "040000";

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
    /// With the commit that it is recorded at.
    Submodule(String),
}

impl Repository {
    /// The repository whose working tree is `folder`.
    pub fn at(folder: &Path) -> Option<Self> {
        let git_dir = folder.join(".git");
        git_dir.exists().then(|| Self { git_dir, work_tree: Some(folder.into()), quarantine: None })
    }

    pub(super) fn quarantined(&self, quarantine: &Arc<Quarantine>) -> Result<Self> {
        quarantine.borrow(self.path_of("objects")?)?;
        Ok(Self { quarantine: Some(quarantine.clone()), ..self.clone() })
    }

    /// The folder through which all its objects are read.
    pub(super) fn objects(&self) -> Result<PathBuf> {
        let quarantined = self.quarantine.as_ref().and_then(|quarantine| quarantine.objects_if_made());
        quarantined.map_or_else(|| self.path_of("objects"), Ok)
    }

    pub(super) fn git(&self, name: &'static str) -> Git<'static> {
        // Replacements of objects are not pushed.
        let git = Git::new(&self.git_dir, self.work_tree.as_deref(), name).env("GIT_NO_REPLACE_OBJECTS", "1");
        match self.quarantine.as_ref().and_then(|quarantine| quarantine.objects_if_made()) {
            Some(objects) => git.env("GIT_OBJECT_DIRECTORY", objects),
            None => git,
        }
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

    pub(super) fn read_commit(&self, rev: &str) -> Result<Option<Described>> {
        let options =
            ["-1", "--ignore-missing", "--encoding=UTF-8", "--format=%ct %T %P%n%B", "--end-of-options"];
        let text = self.git("rev-list").args(options).args([&format!("{rev}^{{commit}}"), "--"]).text()?;
        let described = || {
            let mut lines = text.splitn(3, '\n');
            let id = lines.next()?.strip_prefix("commit ")?.into();
            let mut facts = lines.next()?.split_whitespace();
            let time = facts.next()?.parse().ok()?;
            Some(Described {
                commit: Commit { id, time, tree: facts.next()?.into() },
                parent: facts.next().map(String::from),
                message: lines.next().unwrap_or_default().into(),
            })
        };
        Ok(described())
    }

    /// The id of what a commit or a tree has at `folder`.
    pub(super) fn tree_at(&self, rev: &str, folder: &Path) -> Result<Option<String>> {
        let mut name = OsStr::new(&format!("{rev}:")).to_owned();
        name.push(folder);
        self.git("rev-parse").args(["--quiet", "--verify"]).args([name]).answer()
    }

    /// `None` if the two have no history in common.
    pub fn merge_base(&self, one: &str, other: &str) -> Result<Option<String>> {
        self.git("merge-base").args(["--end-of-options", one, other]).answer()
    }

    /// What differs between two commits or trees.
    pub fn changes(&self, from: &str, to: &str) -> Result<Vec<Change>> {
        let options = ["-r", "-t", "-z", "--no-renames", "--ignore-submodules=none", "--end-of-options"];
        let output = self.git("diff-tree").args(options).args([from, to, "--"]).bytes()?;
        let fields: Vec<&[u8]> = output.split(|byte| *byte == 0).collect();
        let change = |pair: &[&[u8]]| {
            let facts = str::from_utf8(pair.first()?).ok()?.trim_start_matches(':');
            let [old_mode, mode, _, object, _] = facts.split(' ').collect::<Vec<_>>()[..] else {
                return None;
            };
            let path = OsStr::from_bytes(pair.get(1)?).into();
            Some(Change {
                path,
                object: object.into(),
                mode: mode.into(),
                was_folder: old_mode == FOLDER_MODE,
            })
        };
        Ok(fields.chunks(2).filter_map(change).collect())
    }

    /// The files that are marked skip-worktree or assume-unchanged. git does not commit what the disk has of them.
    pub(super) fn unwatched(&self) -> Result<BTreeSet<PathBuf>> {
        let output = self.git("ls-files").args(["-v", "-z"]).bytes()?;
        let marked = |line: &[u8]| match line {
            [b'S' | b'a'..=b'z', _, path @ ..] => Some(OsStr::from_bytes(path).into()),
            _ => None,
        };
        Ok(output.split(|byte| *byte == 0).filter_map(marked).collect())
    }

    /// The commits at which its history is cut off.
    pub(super) fn shallow(&self) -> Result<String> {
        Ok(fs_err::read_to_string(self.path_of("shallow")?).unwrap_or_default())
    }

    /// Where `objects`, `shallow` or the like lies, also for a linked worktree.
    pub(super) fn path_of(&self, name: &str) -> Result<PathBuf> {
        if self.git_dir.join("objects").is_dir() {
            return Ok(self.git_dir.join(name));
        }
        let git = Git::new(&self.git_dir, self.work_tree.as_deref(), "rev-parse");
        let path = git.args(["--git-path", name]).bytes()?;
        Ok(self.work_tree.as_ref().unwrap_or(&self.git_dir).join(OsStr::from_bytes(path.trim_ascii_end())))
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
        _ => State::Tracked,
    };
    Some(Listed { path: path(&line[tab + 1..]), state })
}
