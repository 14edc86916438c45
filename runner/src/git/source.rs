//! The project's repository, as runs take it in.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use repro_cache::{LAYER_MTIME, Lease};
use repro_model::Digest;

use super::command::Git;
use super::edits::{Awaited, Edits};
use super::repository::{State, Target};
use super::upstream::{Edited, init_bare};
use super::{Repository, Revision, Upstream};
use crate::trigger::Trigger;
use crate::{Plan, Result};

/// Where the sandbox sees the workspace's `origin`, and the objects behind it.
pub const ORIGIN_MOUNT: &str = "/run/repro/origin.git";
pub const OBJECTS_MOUNT: &str = "/run/repro/origin-objects";
/// git makes this file when a step fetches from `origin`. Only then does the record need that history.
pub const ORIGIN_USED: &str = "/run/repro/origin-used";

pub struct Source<'a> {
    pub revision: Revision,
    pub edits: Awaited,
    repository: Repository,
    /// The project's copy in the store, which holds what its branches and tags reach.
    mirror: PathBuf,
    pub lease: &'a Lease<'a>,
}

impl<'a> Source<'a> {
    /// A project that has no commits of its own gets one here.
    pub fn new(plan: &Plan, lease: &'a Lease) -> Result<Self> {
        let mut revision = plan.revision.clone();
        let repository = match plan.project.repository.clone().filter(|_| !revision.sha.is_empty()) {
            Some(repository) => repository,
            None => {
                let git_dir = lease.directory("snapshot")?;
                revision.sha = commit_folder(&plan.project.root, &git_dir, &revision.message)?;
                Repository { git_dir, work_tree: None }
            }
        };
        let mirror = lease.kept_directory("git", &plan.project.id)?;
        fs::create_dir_all(mirror.join("objects"))?;
        let edits = if revision.is_fixed {
            Edits::default().known()
        } else {
            Edits::awaited(&plan.project.root, lease)?
        };
        Ok(Self { revision, edits, repository, mirror, lease })
    }

    /// That of a run that is repeated. It has no repository, and only the objects that its record has.
    pub fn recorded(plan: &Plan, lease: &'a Lease, objects: Option<Digest>) -> Result<Self> {
        let mirror = lease.directory("mirror")?;
        fs::create_dir(mirror.join("objects"))?;
        objects.map(|tree| lease.copy_tree(tree, &mirror.join("objects"), LAYER_MTIME)).transpose()?;
        let repository = Repository { git_dir: lease.directory("none")?, work_tree: None };
        Ok(Self {
            revision: plan.revision.clone(),
            edits: Edits::default().known(),
            repository,
            mirror,
            lease,
        })
    }

    pub fn mirror_objects(&self) -> PathBuf {
        self.mirror.join("objects")
    }

    /// The repository as GitHub would have it at this event: the event's refs point at our commit.
    pub fn upstream(&self, trigger: &Trigger) -> Upstream {
        let Revision { sha, refs, default_branch, is_fixed, .. } = &self.revision;
        let mut refs = refs.clone();
        let head = Some(trigger.own_head("ref")).filter(|head| !head.is_empty());
        let head = head.and_then(|head| self.revision.qualify(head).ok());
        let pull_head = trigger.git_ref.strip_suffix("/merge").map(|pull| format!("{pull}/head"));
        let pull_head = pull_head.filter(|_| !trigger.is_real);
        let own = Some(trigger.git_ref.clone())
            .filter(|_| trigger.is_real || trigger.name != "pull_request_target");
        let names: Vec<String> = [own, head, pull_head].into_iter().flatten().collect();
        for name in names.clone() {
            if refs.get(&name).is_none_or(|target| target.commit != *sha) {
                // git cannot have both `a` and `a/b`.
                refs.retain(|other, _| {
                    !Path::new(other).starts_with(&name) && !Path::new(&name).starts_with(other)
                });
                refs.insert(name, Target::commit(sha));
            }
        }
        let edited_commit = self
            .repository
            .work_tree
            .as_ref()
            .filter(|_| !is_fixed)
            .map(|_| Edited { commit: sha.clone(), names });
        Upstream::local(self.repository.clone(), refs, format!("refs/heads/{default_branch}"), edited_commit)
    }

    /// Brings the mirror up to date, and writes into `folder` the repository that steps see as `origin`.
    pub fn write_origin(
        &self,
        upstream: &Upstream,
        folder: &Path,
        should_stop: &dyn Fn() -> bool,
    ) -> Result<()> {
        let _lock = self.lease.store().lock(&self.mirror.to_string_lossy())?;
        let (stamp, state) = (self.mirror.join("repro-state"), upstream.state()?.hex());
        if fs::read_to_string(&stamp).ok().as_ref() != Some(&state) {
            init_bare(&self.mirror)?;
            fs::write(&stamp, "")?;
            upstream.fetch(
                &self.mirror,
                &["--prune".into()],
                &["+refs/*:refs/*".into()],
                self.lease,
                should_stop,
            )?;
            fs::write(&stamp, state)?;
        }
        upstream.write_view(folder, OBJECTS_MOUNT.as_ref())
    }
}

/// Commits the tracked and unignored files of `folder` to a new repository. The same files give the same commit.
fn commit_folder(folder: &Path, git_dir: &Path, message: &str) -> Result<String> {
    let paths = project_files(folder, git_dir)?;
    let git = |name| Git::own(git_dir, Some(folder), name).setting("core.fsync", "none");
    let list =
        paths.iter().flat_map(|path| [path.as_os_str().as_bytes(), b"\0"]).flatten().copied().collect();
    git("update-index").args(["--add", "--remove", "-z", "--stdin"]).input(list).bytes()?;
    let tree = git("write-tree").text()?;
    let signature = format!("repro <repro@localhost> {} +0000", LAYER_MTIME.seconds);
    let commit = format!("tree {tree}\nauthor {signature}\ncommitter {signature}\n\n{message}\n");
    git("hash-object").args(["-t", "commit", "-w", "--stdin"]).input(commit.into()).text()
}

/// The tracked and unignored files of `folder`. An empty repository is made at `git_dir`.
pub fn project_files(folder: &Path, git_dir: &Path) -> Result<Vec<PathBuf>> {
    init_bare(git_dir)?;
    match folder
        .ancestors()
        .find_map(Repository::at)
        .map(|repository| files_in(&repository, folder))
        .transpose()?
    {
        Some(paths) if !paths.is_empty() => Ok(paths),
        // No repository encloses the folder, or that one ignores all of it.
        _ => files_in(&Repository { git_dir: git_dir.into(), work_tree: Some(folder.into()) }, folder),
    }
}

/// The files below `folder`, those of submodules included.
fn files_in(repository: &Repository, folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for listed in repository.list(folder)? {
        let inner = folder.join(&listed.path);
        if !matches!(listed.state, State::Submodule(_)) {
            paths.push(listed.path);
        } else if let Some(submodule) = Repository::at(&inner) {
            paths.extend(files_in(&submodule, &inner)?.into_iter().map(|path| listed.path.join(path)));
        }
    }
    Ok(paths)
}
