//! Queries a repository on this machine.

mod ancestry;
pub(crate) mod quarantine;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fs_err as fs;
use repro_core::Result;
use repro_envs::LOCK_FILE;

pub use self::ancestry::LoggedCommit;
pub use self::quarantine::Quarantine;
use crate::Address;
use crate::command::Git;

#[derive(Debug, Clone)]
pub struct Repository {
    pub git_dir: PathBuf,
    pub work_tree: Option<PathBuf>,
    /// The folder that receives any objects which git writes. git reads from it too.
    pub quarantine: Option<Arc<Quarantine>>,
}

pub struct Commit {
    pub id: String,
    pub tree: String,
    pub time: i64,
}

pub struct CommitDetails {
    pub commit: Commit,
    pub parent: Option<String>,
    pub message: String,
}

/// A file, folder or submodule that differs between two trees. Its object and mode are those of the second tree.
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
pub struct ListedPath {
    pub path: PathBuf,
    pub state: PathState,
}

#[derive(PartialEq)]
pub enum PathState {
    Tracked,
    Untracked,
    /// The path is a submodule, which is recorded at this commit.
    Submodule(String),
}

impl Repository {
    /// Returns the repository whose working tree is `folder`, if there is one.
    pub fn at(folder: &Path) -> Option<Self> {
        let git_dir = folder.join(".git");
        git_dir.exists().then(|| Self { git_dir, work_tree: Some(folder.into()), quarantine: None })
    }

    /// Returns a view of this repository that writes its objects to `quarantine`.
    pub(crate) fn quarantined(&self, quarantine: &Arc<Quarantine>) -> Result<Self> {
        quarantine.borrow(self.path_of("objects")?)?;
        Ok(Self { quarantine: Some(quarantine.clone()), ..self.clone() })
    }

    /// Returns the folder through which git can read all of the repository's objects.
    pub(crate) fn objects(&self) -> Result<PathBuf> {
        let quarantined = self.quarantine.as_ref().and_then(|quarantine| quarantine.objects_if_made());
        quarantined.map_or_else(|| self.path_of("objects"), Ok)
    }

    pub(crate) fn git(&self, name: &'static str) -> Git<'static> {
        // The server does not have the user's `git replace` refs, so they must not apply.
        let git = Git::new(&self.git_dir, self.work_tree.as_deref(), name).env("GIT_NO_REPLACE_OBJECTS", "1");
        match self.quarantine.as_ref().and_then(|quarantine| quarantine.objects_if_made()) {
            Some(objects) => git.env("GIT_OBJECT_DIRECTORY", objects),
            None => git,
        }
    }

    pub fn origin(&self) -> Result<Option<Address>> {
        let url = self.git("config").args(["--get", "remote.origin.url"]).answer()?;
        Ok(url.and_then(|url| Address::parse(&url)))
    }

    /// Returns the id of the commit that `rev` names, if there is one.
    pub fn commit(&self, rev: &str) -> Result<Option<String>> {
        self.git("rev-parse")
            .args(["--quiet", "--verify", "--end-of-options", &format!("{rev}^{{commit}}")])
            .answer()
    }

    pub(crate) fn read_commit(&self, rev: &str) -> Result<Option<CommitDetails>> {
        let options =
            ["-1", "--ignore-missing", "--encoding=UTF-8", "--format=%ct %T %P%n%B", "--end-of-options"];
        let text = self.git("rev-list").args(options).args([&format!("{rev}^{{commit}}"), "--"]).text()?;
        let described = || {
            let mut lines = text.splitn(3, '\n');
            let id = lines.next()?.strip_prefix("commit ")?.into();
            let mut facts = lines.next()?.split_whitespace();
            let time = facts.next()?.parse().ok()?;
            Some(CommitDetails {
                commit: Commit { id, time, tree: facts.next()?.into() },
                parent: facts.next().map(String::from),
                message: lines.next().unwrap_or_default().into(),
            })
        };
        Ok(described())
    }

    /// Returns the id of the object that a commit or a tree has at `folder`.
    pub(crate) fn tree_at(&self, rev: &str, folder: &Path) -> Result<Option<String>> {
        let mut name = OsStr::new(&format!("{rev}:")).to_owned();
        name.push(folder);
        self.git("rev-parse").args(["--quiet", "--verify"]).args([name]).answer()
    }

    /// Returns the best common ancestor, or `None` if the two have no history in common.
    pub fn merge_base(&self, one: &str, other: &str) -> Result<Option<String>> {
        self.git("merge-base").args(["--end-of-options", one, other]).answer()
    }

    /// Lists what differs between two commits or trees.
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

    /// Lists the files that are marked skip-worktree or assume-unchanged, whose edits git does not commit.
    pub(crate) fn unwatched(&self) -> Result<BTreeSet<PathBuf>> {
        let output = self.git("ls-files").args(["-v", "-z"]).bytes()?;
        let marked = |line: &[u8]| match line {
            [b'S' | b'a'..=b'z', _, path @ ..] => Some(OsStr::from_bytes(path).into()),
            _ => None,
        };
        Ok(output.split(|byte| *byte == 0).filter_map(marked).collect())
    }

    /// Returns the text of the `shallow` file, which lists the commits at which the history is cut off.
    pub(crate) fn shallow(&self) -> Result<String> {
        Ok(fs::read_to_string(self.path_of("shallow")?).unwrap_or_default())
    }

    /// Returns the path of a file such as `objects` or `shallow`. For a linked worktree, it asks git.
    pub(crate) fn path_of(&self, name: &str) -> Result<PathBuf> {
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

    /// Whether the commit lists this path. Its content need not be there.
    pub fn has_path(&self, commit: &str, path: &str) -> Result<bool> {
        Ok(!self.git("ls-tree").args(["--full-tree", commit, "--", path]).bytes()?.is_empty())
    }

    /// Lists the paths below `folder` that are tracked or not ignored, relative to it.
    pub fn list(&self, folder: &Path) -> Result<Vec<ListedPath>> {
        let options = ["-z", "-t", "--stage", "--cached", "--others", "--exclude-standard"];
        let output = self.git("ls-files").args(options).current_dir(folder).bytes()?;
        let mut listed: Vec<ListedPath> = output.split(|byte| *byte == 0).filter_map(listed).collect();
        // A path in conflict is listed once for each side.
        listed.dedup_by(|left, right| left.path == right.path);
        Ok(listed)
    }
}

/// Writes the fewest files that git accepts as a bare repository. This needs no process, and adds no hooks.
pub fn init_bare(folder: &Path) -> Result<()> {
    for name in ["objects/info", "objects/pack", "refs/heads", "refs/tags"] {
        fs::create_dir_all(folder.join(name))?;
    }
    fs::write(folder.join("HEAD"), "ref: refs/heads/main\n")?;
    Ok(fs::write(folder.join("config"), "[uploadpack]\n\tallowAnySHA1InWant = true\n")?)
}

/// Reads `? PATH`, or `TAG MODE OBJECT STAGE\tPATH`.
fn listed(line: &[u8]) -> Option<ListedPath> {
    let path = |bytes| PathBuf::from(OsStr::from_bytes(bytes));
    if let Some(untracked) = line.strip_prefix(b"? ") {
        // A final slash marks another repository, and the lock is kept out until it is tracked.
        let is_wanted = !untracked.ends_with(b"/") && untracked != LOCK_FILE.as_bytes();
        return is_wanted.then(|| ListedPath { path: path(untracked), state: PathState::Untracked });
    }
    let tab = memchr::memchr(b'\t', line)?;
    let state = match str::from_utf8(&line[..tab]).ok()?.split(' ').collect::<Vec<_>>()[..] {
        [_, "160000", commit, _] => PathState::Submodule(commit.into()),
        _ => PathState::Tracked,
    };
    Some(ListedPath { path: path(&line[tab + 1..]), state })
}
