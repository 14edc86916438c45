//! Commits the working tree's edits as `git add -A` would, in a copy of the index.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fs_err as fs;
use repro_cache::LAYER_MTIME;
use repro_core::{Result, absent_as_none};
use repro_envs::LOCK_FILE;
use serde::{Deserialize, Serialize};

use crate::command::{Git, nul_separated};
use crate::repository::quarantine::{EditedCommit, NewCommit};
use crate::repository::{Commit, PathState, init_bare};
use crate::{Project, Quarantine, Repository, Revision, loose};

const MESSAGE: &str = "Uncommitted edits";
/// The message of the single commit that is made for a project without commits of its own.
const FOLDER_MESSAGE: &str = "Working tree";
const EMPTY_TREE: &str = "4b825dc642cb6eb9a060e54bf8d69288fbee4904";

/// How the working tree differs from its commit. The lock does not count, since any build may add to it.
#[derive(Debug, Clone, Default)]
pub struct Edits {
    pub is_any: bool,
    /// The untracked files, including those in submodules, relative to the project.
    pub untracked: Vec<String>,
    /// The absolute paths of the edited and the untracked files.
    pub changed: Vec<PathBuf>,
}

impl Edits {
    /// Adds the untracked files to those of an earlier run, since a resumed run's filesystem still has both.
    pub fn add_untracked_to(&self, earlier: &mut Vec<String>) {
        earlier.extend_from_slice(&self.untracked);
        earlier.sort();
        earlier.dedup();
    }
}

/// The commit of the edits, as it is handed to another process on a shared filesystem. That process cannot make the
/// commit itself, since the user's files may have changed by the time it starts.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SharedEdits {
    sha: String,
    head: String,
    objects: Vec<PathBuf>,
    commits: Vec<EditedCommit>,
    is_any: bool,
    untracked: Vec<String>,
    changed: Vec<String>,
}

impl Revision {
    /// Sets `head` and `edits`. A project that has no commits of its own gets one here.
    pub fn commit_edits(&mut self, project: &Project, quarantine: Quarantine) -> Result<()> {
        let quarantine = Arc::new(quarantine);
        let own = self.attach(project, &quarantine)?;
        if self.is_fixed {
            return Ok(());
        }
        let mut stager = Stager { quarantine: &quarantine, project: &project.root, edits: Edits::default() };
        if let Some(repository) = own {
            let committed = Commit { id: self.sha.clone(), tree: self.tree.clone(), time: self.commit_time };
            std::thread::scope(|scope| {
                let unwatched = scope.spawn(|| repository.unwatched());
                self.head = stager.commit(&repository, &project.root, &committed)?;
                self.unwatched = unwatched.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                Result::<()>::Ok(())
            })?;
            stager.edits.is_any = self.head != self.sha;
            self.head_message = stager.edits.is_any.then(|| MESSAGE.into());
        } else {
            self.sha = stager.commit_folder()?;
            self.head.clone_from(&self.sha);
            self.message = FOLDER_MESSAGE.into();
        }
        self.edits = stager.edits;
        Ok(())
    }

    /// Adopts the result of [`Revision::commit_edits`] from another process.
    pub fn take_edits(
        &mut self,
        project: &Project,
        quarantine: Quarantine,
        shared: &SharedEdits,
    ) -> Result<()> {
        let quarantine = Arc::new(quarantine);
        if self.attach(project, &quarantine)?.is_none() {
            self.sha.clone_from(&shared.sha);
            self.message = FOLDER_MESSAGE.into();
        }
        quarantine.objects()?;
        for objects in &shared.objects {
            quarantine.borrow(objects.clone())?;
        }
        for commit in &shared.commits {
            quarantine.add_edited(commit.clone());
        }
        self.head.clone_from(&shared.head);
        self.head_message = (shared.head != shared.sha).then(|| MESSAGE.into());
        self.unwatched = self.repository.as_ref().map(Repository::unwatched).transpose()?.unwrap_or_default();
        self.edits = Edits {
            is_any: shared.is_any,
            untracked: shared.untracked.clone(),
            changed: shared.changed.iter().map(PathBuf::from).collect(),
        };
        Ok(())
    }

    /// Copies the quarantine's objects to `folder`, and returns what [`Revision::take_edits`] needs.
    pub fn share_edits(&self, folder: &Path) -> Result<Option<SharedEdits>> {
        let Some(quarantine) = self.repository.as_ref().and_then(|own| own.quarantine.as_ref()) else {
            return Ok(None);
        };
        let mut objects = quarantine.borrowed();
        if let Some(own) = quarantine.objects_if_made() {
            loose::copy_all(&own, folder)?;
            objects.push(folder.into());
        }
        Ok(Some(SharedEdits {
            sha: self.sha.clone(),
            head: self.head.clone(),
            objects,
            commits: quarantine.edited(),
            is_any: self.edits.is_any,
            untracked: self.edits.untracked.clone(),
            changed: self.edits.changed.iter().map(|path| path.to_string_lossy().into()).collect(),
        }))
    }

    /// Sets `repository`, and returns it if it is the project's own.
    fn attach(&mut self, project: &Project, quarantine: &Arc<Quarantine>) -> Result<Option<Repository>> {
        let own = project.repository.as_ref().filter(|_| !self.sha.is_empty());
        let own = own.map(|own| own.quarantined(quarantine)).transpose()?;
        self.repository = Some(match &own {
            Some(own) => own.clone(),
            None => empty_repository(quarantine, None)?,
        });
        Ok(own)
    }
}

fn empty_repository(quarantine: &Arc<Quarantine>, work_tree: Option<&Path>) -> Result<Repository> {
    let git_dir = quarantine.directory("repository")?;
    init_bare(&git_dir)?;
    Ok(Repository { git_dir, work_tree: work_tree.map(Into::into), quarantine: Some(quarantine.clone()) })
}

/// Commits the edits of a project and of its submodules, and notes which files they touch.
struct Stager<'a> {
    quarantine: &'a Arc<Quarantine>,
    project: &'a Path,
    edits: Edits,
}

impl Stager<'_> {
    /// Returns the id of the commit of the edits, or that of `committed` if there are none.
    fn commit(&mut self, repository: &Repository, root: &Path, committed: &Commit) -> Result<String> {
        let Some(index) = self.stage(repository, root, root)? else { return Ok(committed.id.clone()) };
        let tree = index.git("write-tree").text()?;
        // If a merge is under way, the commit gets its other parents, as it would from `git commit`.
        let merging =
            absent_as_none(fs::read_to_string(repository.path_of("MERGE_HEAD")?))?.unwrap_or_default();
        if tree == committed.tree && merging.is_empty() {
            return Ok(committed.id.clone());
        }
        let parents: Vec<String> =
            [&*committed.id].into_iter().chain(merging.lines()).map(Into::into).collect();
        let new = NewCommit { tree: &tree, parents: &parents, time: committed.time, message: MESSAGE };
        self.quarantine.commit_edits(&new, &committed.tree)
    }

    /// Makes one commit of the project's folder, with the ignore rules of any repository around it.
    fn commit_folder(&mut self) -> Result<String> {
        let enclosing = self.project.ancestors().find_map(|root| Some((Repository::at(root)?, root)));
        let mut trees = None;
        if let Some((repository, root)) = enclosing {
            trees = self.trees_of_folder(&repository.quarantined(self.quarantine)?, root)?;
        }
        if trees.is_none() {
            // No repository encloses the folder, or that one ignores all of it.
            let repository = empty_repository(self.quarantine, Some(self.project))?;
            trees = self.trees_of_folder(&repository, self.project)?;
            self.edits.is_any = true;
        }
        let [tree, committed] = trees.unwrap_or([EMPTY_TREE; 2].map(Into::into));
        loose::write(&self.quarantine.objects()?, "tree", 0, std::io::empty())?;
        let new = NewCommit { tree: &tree, parents: &[], time: LAYER_MTIME.seconds, message: FOLDER_MESSAGE };
        self.quarantine.commit_edits(&new, &committed)
    }

    /// Returns the tree of the project's folder with its edits, and the committed one. `None` if it has no files.
    fn trees_of_folder(&mut self, repository: &Repository, root: &Path) -> Result<Option<[String; 2]>> {
        let folder = self.project.strip_prefix(root).unwrap_or(self.project);
        let committed = repository.tree_at("HEAD", folder)?;
        let tree = match self.stage(repository, root, self.project)? {
            Some(index) => {
                self.edits.is_any = true;
                repository.tree_at(&index.git("write-tree").text()?, folder)?
            }
            None => committed.clone(),
        };
        let Some(tree) = tree else { return Ok(None) };
        Ok(Some([self.flatten(repository, &tree, self.project)?, committed.unwrap_or(EMPTY_TREE.into())]))
    }

    /// Replaces each submodule below `folder` by its files, since `.gitmodules` lies outside the folder.
    fn flatten(&self, repository: &Repository, tree: &str, folder: &Path) -> Result<String> {
        let mut flat = tree.to_owned();
        for gitlink in repository.changes(EMPTY_TREE, tree)?.iter().filter(|change| change.is_submodule()) {
            let root = folder.join(&gitlink.path);
            let Some(submodule) = Repository::at(&root) else { continue };
            let inner = self.flatten(&submodule.quarantined(self.quarantine)?, &gitlink.object, &root)?;
            let index = Index::empty(self.quarantine, repository)?;
            index.git("read-tree").args([&flat]).run()?;
            index.update(&["--force-remove"], nul_separated([&gitlink.path]))?;
            let mut prefix = OsStr::new("--prefix=").to_owned();
            prefix.push(&gitlink.path);
            index.git("read-tree").args([prefix, inner.into()]).run()?;
            flat = index.git("write-tree").text()?;
        }
        Ok(flat)
    }

    /// Adds the edits below `folder` to a copy of the index. Returns `None` if there are no edits, staged or not.
    fn stage<'r>(
        &mut self,
        repository: &'r Repository,
        root: &Path,
        folder: &Path,
    ) -> Result<Option<Index<'r>>> {
        let options =
            ["--porcelain", "-z", "--no-renames", "--untracked-files=all", "--ignore-submodules=none"];
        let status = repository.git("status").args(options).args(["--", "."]).current_dir(folder).bytes()?;
        let mut is_any = false;
        let mut removed = Vec::new();
        let mut added = Vec::new();
        let mut gitlinks = Vec::new();
        let mut lock = None;
        for line in status.split(|byte| *byte == 0) {
            let [in_index, in_work_tree, _, name @ ..] = line else { continue };
            let path = Path::new(OsStr::from_bytes(name));
            let whole = root.join(path);
            // A final slash marks another repository that is no submodule.
            if name.ends_with(b"/") {
                continue;
            }
            if self.is_lock(&whole) {
                lock = lock.or((*in_index != b'?').then_some(path));
                continue;
            }
            is_any = true;
            match (in_work_tree, Repository::at(&whole).filter(|_| !whole.is_symlink())) {
                (b' ', _) => {}
                // In a conflict, `D` describes one side of the merge, and the file may still be on the disk.
                (b'D', _) if !b"UD".contains(in_index) => {
                    removed.push(path);
                    continue;
                }
                (_, Some(submodule)) => {
                    let submodule = submodule.quarantined(self.quarantine)?;
                    let Some(committed) = submodule.read_commit("HEAD")? else { continue };
                    let commit = self.commit(&submodule, &whole, &committed.commit)?;
                    gitlinks.extend([format!("160000 {commit}\t").as_bytes(), name, b"\0"].concat());
                    continue;
                }
                _ => added.push(path),
            }
            if *in_work_tree == b'?' {
                let shown = whole.strip_prefix(self.project).unwrap_or(path);
                self.edits.untracked.push(shown.display().to_string());
            }
            if whole.is_file() {
                self.edits.changed.push(whole);
            }
        }
        if !is_any {
            return Ok(None);
        }
        let index = Index::copy(self.quarantine, repository)?;
        if let Some(lock) = lock {
            // The lock is reset to its committed version. If it were in conflict, git could not write a tree.
            index.git("reset").args(["-q", "--"]).args([lock]).current_dir(root).run()?;
        }
        index.update(&["--force-remove"], nul_separated(removed))?;
        index.update(&["--add", "--remove", "--replace"], nul_separated(added))?;
        if !gitlinks.is_empty() {
            index.git("update-index").args(["-z", "--index-info"]).input(gitlinks).run()?;
        }
        Ok(Some(index))
    }

    /// Whether this is the lock, or the temporary file through which another build is writing it.
    fn is_lock(&self, path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        path.parent() == Some(self.project)
            && (name == LOCK_FILE || name.starts_with(&format!(".{LOCK_FILE}.")))
    }
}

/// An index of our own for one of the user's repositories.
struct Index<'r> {
    repository: &'r Repository,
    file: PathBuf,
    objects: PathBuf,
}

impl<'r> Index<'r> {
    fn empty(quarantine: &Quarantine, repository: &'r Repository) -> Result<Self> {
        let file = quarantine.directory("index")?.join("index");
        Ok(Self { repository, file, objects: quarantine.objects()? })
    }

    /// Copies the user's index, which has the staged changes and the marks of files that git must leave alone.
    fn copy(quarantine: &Quarantine, repository: &'r Repository) -> Result<Self> {
        let index = Self::empty(quarantine, repository)?;
        if let Some(mut original) = absent_as_none(fs::File::open(repository.path_of("index")?))? {
            let mut copy = fs::File::create(&index.file)?;
            std::io::copy(&mut original, &mut copy)?;
            // git trusts an entry only if it is older than the index.
            copy.file().set_modified(original.metadata()?.modified()?)?;
        }
        Ok(index)
    }

    /// Starts a command on this index. The user's configuration decides on modes, line ends and filters, but not on
    /// where anything is written.
    fn git(&self, name: &'static str) -> Git<'static> {
        let git = self.repository.git(name).env("GIT_INDEX_FILE", &self.file);
        git.setting("core.hooksPath", "/dev/null")
            .setting("core.splitIndex", "false")
            .setting("core.safecrlf", "false")
            .setting("core.looseCompression", "0")
            .setting("lfs.storage", &self.objects.join("lfs").to_string_lossy())
    }

    fn update(&self, options: &[&str], paths: Vec<u8>) -> Result<()> {
        if !paths.is_empty() {
            self.git("update-index").args(options).args(["-z", "--stdin"]).input(paths).run()?;
        }
        Ok(())
    }
}

/// Lists the files of `folder` that are tracked or not ignored. It creates a scratch repository at `git_dir`.
pub fn project_files(folder: &Path, git_dir: &Path) -> Result<Vec<PathBuf>> {
    init_bare(git_dir)?;
    let enclosing = folder.ancestors().find_map(Repository::at);
    match enclosing.map(|repository| files_in(&repository, folder)).transpose()? {
        Some(paths) if !paths.is_empty() => Ok(paths),
        // No repository encloses the folder, or that one ignores all of it.
        _ => {
            let empty =
                Repository { git_dir: git_dir.into(), work_tree: Some(folder.into()), quarantine: None };
            files_in(&empty, folder)
        }
    }
}

/// Lists the files below `folder`, including those of submodules.
fn files_in(repository: &Repository, folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for listed in repository.list(folder)? {
        let inner = folder.join(&listed.path);
        if !matches!(listed.state, PathState::Submodule(_)) {
            paths.push(listed.path);
        } else if let Some(submodule) = Repository::at(&inner) {
            paths.extend(files_in(&submodule, &inner)?.into_iter().map(|path| listed.path.join(path)));
        }
    }
    Ok(paths)
}
