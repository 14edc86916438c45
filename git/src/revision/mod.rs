//! The commit that a run builds, and the branches and tags around it.

mod edits;
mod files;
mod tested;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use repro_cache::LAYER_MTIME;
use repro_core::{Error, Result};

pub use self::edits::{Edits, SharedEdits, project_files};
pub use self::tested::{Base, Refusal, Tested};
use crate::repository::{CommitDetails, Refs, Target};
use crate::{Project, Repository};

#[derive(Debug, Clone, Default)]
pub struct Revision {
    /// The user's commit, which runs are filed under. Empty until a project that has no commits is given one.
    pub sha: String,
    pub tree: String,
    pub parent: Option<String>,
    pub message: String,
    pub commit_time: i64,
    /// `--rev` chose the commit, so the working tree plays no part.
    pub is_fixed: bool,
    /// The branch that is checked out, or the branch or tag that `--rev` names.
    pub named_ref: Option<String>,
    pub default_branch: String,
    /// The refs as the user sees them: the tags, the local branches, and the remote's branches that have no local one.
    pub refs: Refs,
    /// The remote, or `None` if no branch of any remote is known.
    pub remote: Option<Remote>,
    /// The commit that the user would push: the commit of the edits if there are any, else `sha`.
    pub head: String,
    /// The message of `head`, if that is the commit of the edits.
    pub head_message: Option<String>,
    pub edits: Edits,
    /// The files that are marked skip-worktree or assume-unchanged, whose edits git would not commit.
    pub unwatched: BTreeSet<PathBuf>,
    /// The repository that has `head`.
    pub repository: Option<Repository>,
    /// The commit that the project's files are read from, unless a workflow's own event tests another.
    pub tested: Arc<Tested>,
}

/// `origin`, or the only remote, as it was last fetched.
#[derive(Debug, Clone)]
pub struct Remote {
    pub name: String,
    /// The branches, by the names that they have on the server, such as `refs/heads/main`.
    pub branches: Refs,
}

impl Revision {
    pub fn of(project: &Project, rev: Option<&str>) -> Result<Self> {
        let mut revision = Self {
            commit_time: LAYER_MTIME.seconds,
            is_fixed: rev.is_some(),
            default_branch: "main".into(),
            ..Self::default()
        };
        if let Some(repository) = &project.repository {
            let refs = std::thread::scope(|scope| {
                // The final dot keeps the last line's empty fields from being trimmed away.
                let format = "--format=%(refname)\t%(objectname)\t%(*objectname)\t%(symref)\t%(HEAD)\t.";
                let refs = scope.spawn(move || {
                    repository
                        .git("for-each-ref")
                        .args([format, "refs/heads", "refs/tags", "refs/remotes"])
                        .text()
                });
                if let Some(CommitDetails { commit, parent, message }) =
                    repository.read_commit(rev.unwrap_or("HEAD"))?
                {
                    revision.head.clone_from(&commit.id);
                    revision.sha = commit.id;
                    revision.tree = commit.tree;
                    revision.commit_time = commit.time;
                    revision.parent = parent;
                    revision.message = message;
                }
                refs.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            });
            revision.read_refs(&refs?, rev);
        }
        match rev {
            Some(rev) if project.repository.is_none() => Err(Error::input(format!(
                "cannot build `{rev}`: {} is not a repository's root",
                project.root.display()
            ))),
            Some(rev) if revision.sha.is_empty() => {
                Err(Error::input(format!("`{rev}` is no commit of this repository")))
            }
            _ => Ok(revision),
        }
    }

    fn read_refs(&mut self, text: &str, rev: Option<&str>) {
        let mut current = None;
        let mut remotes: BTreeMap<&str, Refs> = BTreeMap::new();
        let mut defaults = BTreeMap::new();
        for line in text.lines() {
            let [name, object, peeled, symbolic, head, _] = line.split('\t').collect::<Vec<_>>()[..] else {
                continue;
            };
            let commit = if peeled.is_empty() { object } else { peeled };
            let target = Target { object: object.into(), commit: commit.into() };
            let tracking =
                name.strip_prefix("refs/remotes/").map(|rest| rest.split_once('/').unwrap_or_default());
            match tracking {
                Some((remote, "HEAD")) => {
                    if let Some(branch) = symbolic.splitn(4, '/').nth(3) {
                        defaults.insert(remote, branch);
                    }
                }
                // A runner's checkout of a pull request leaves `refs/remotes/pull/N/merge`.
                Some(("pull" | "", _)) => {}
                _ if !symbolic.is_empty() => {}
                Some((remote, branch)) => {
                    remotes.entry(remote).or_default().insert(format!("refs/heads/{branch}"), target);
                }
                None => {
                    current = current.or((head == "*").then_some(name));
                    self.refs.insert(name.into(), target);
                }
            }
        }
        let is_only = remotes.len() == 1;
        let remote = remotes.into_iter().find(|(name, _)| is_only || *name == "origin");
        let stated = remote.as_ref().and_then(|(name, _)| defaults.get(name).copied());
        self.remote = remote.map(|(name, branches)| Remote { name: name.into(), branches });
        for (name, target) in self.remote.iter().flat_map(|remote| &remote.branches) {
            self.refs.entry(name.clone()).or_insert(target.clone());
        }

        let names_it = |name: &String| {
            [self.refs.get(name), self.pushed(name)].into_iter().flatten().any(|tip| tip.commit == self.sha)
        };
        let named = rev.and_then(|rev| self.qualify(rev.trim_start_matches("origin/")).ok()).filter(names_it);
        self.named_ref = named.or(current.map(String::from).filter(names_it));
        let usual = |refs: &Refs| {
            ["main", "master"].into_iter().find(|name| refs.contains_key(&format!("refs/heads/{name}")))
        };
        let usual = self.remote.as_ref().and_then(|remote| usual(&remote.branches)).or(usual(&self.refs));
        self.default_branch = stated.or(usual).or(current.map(short_ref)).unwrap_or("main").into();
    }

    /// Returns the tip of a branch on the server. Without a remote, the user's own branch stands in for it.
    pub fn pushed(&self, branch: &str) -> Option<&Target> {
        self.remote.as_ref().map_or(&self.refs, |remote| &remote.branches).get(branch)
    }

    pub fn default_ref(&self) -> String {
        format!("refs/heads/{}", self.default_branch)
    }

    /// Returns the commit to read a file of the project from, or `None` if the disk has the file as `tested` does.
    pub fn commit_with<'a>(&'a self, path: &Path, tested: &'a Tested) -> Option<(&'a Repository, &'a str)> {
        let commit = if tested.changed_from_head.contains_key(path) {
            &tested.sha
        } else if self.is_fixed || self.unwatched.contains(path) {
            &self.head
        } else {
            return None;
        };
        Some((self.repository.as_ref()?, commit))
    }

    /// Returns the ref of the default event. A detached commit gets the default branch only if it is that branch's tip.
    pub fn head_ref(&self) -> String {
        let default = self.default_ref();
        let is_elsewhere = self.refs.get(&default).is_some_and(|tip| tip.commit != self.sha);
        self.named_ref.clone().unwrap_or(if is_elsewhere { "refs/heads/detached".into() } else { default })
    }

    /// Turns a name into a full ref. The ref is a branch, unless only a tag has that name.
    pub fn qualify(&self, name: &str) -> Result<String> {
        let is_bad = |part: &str| {
            part.is_empty() || part.starts_with('.') || part.ends_with(".lock") || part.contains("..")
        };
        if name.split('/').any(is_bad)
            || name.contains(|letter: char| letter.is_control() || " ~^:?*[\\".contains(letter))
        {
            return Err(Error::input(format!(
                "`{}` is not a valid name for a branch or tag",
                name.escape_debug()
            )));
        }
        let branch = format!("refs/heads/{name}");
        let tag = format!("refs/tags/{name}");
        let is_tag = self.refs.contains_key(&tag) && !self.refs.contains_key(&branch);
        Ok(if name.starts_with("refs/") {
            name.into()
        } else if is_tag {
            tag
        } else {
            branch
        })
    }
}

/// Returns the branch, the tag or the `N/merge` of a full ref.
pub fn short_ref(git_ref: &str) -> &str {
    git_ref.splitn(3, '/').nth(2).unwrap_or(git_ref)
}
