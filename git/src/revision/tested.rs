//! The commit that GitHub would test at an event.

use std::collections::BTreeMap;
use std::path::PathBuf;

use repro_core::{Error, Result};

use crate::merge::{Merged, merge};
use crate::repository::quarantine::NewCommit;
use crate::{Repository, Revision};

/// How many files in conflict a message names.
const MAX_LISTED: usize = 20;

#[derive(Debug, Clone, Default)]
pub struct Tested {
    /// The commit under test, which is `github.sha`.
    pub sha: String,
    /// The user's commit, with any edits.
    pub head: String,
    /// The commit of a pull request's base.
    pub base: Option<String>,
    /// The commit that merges `head` into `base`.
    pub merge: Option<String>,
    /// The files that differ between `head` and `sha`, each with whether `sha` has it at all.
    pub changed_from_head: BTreeMap<PathBuf, bool>,
    /// Why GitHub would test nothing. It matters only if a workflow is to run at this event.
    pub refusal: Option<Refusal>,
}

/// The reason why GitHub would not run a workflow at an event.
#[derive(Debug, Clone)]
pub struct Refusal {
    pub message: String,
    pub hint: Option<String>,
}

impl Refusal {
    pub fn error(&self) -> Error {
        Error::Input { message: self.message.clone(), hint: self.hint.clone() }
    }
}

/// The base of a pull request, as the user gives it.
#[derive(Clone, Copy)]
pub struct Base<'a> {
    pub branch: &'a str,
    pub sha: Option<&'a str>,
}

impl Tested {
    pub fn head_of(revision: &Revision) -> Self {
        Self { sha: revision.head.clone(), head: revision.head.clone(), ..Self::default() }
    }

    /// Tests the merge of the user's work into the base. A failure to merge becomes the refusal.
    pub fn merge_of(revision: &Revision, base: Base) -> Self {
        let mut tested = Self::head_of(revision);
        if let Some(repository) = &revision.repository {
            tested.refusal = tested.merge_into(repository, revision, base).err().map(|fault| match fault {
                Error::Input { message, hint } => Refusal { message, hint },
                other => {
                    Refusal { message: format!("the pull request cannot be merged: {other}"), hint: None }
                }
            });
        }
        tested
    }

    /// Tests the default branch, as `pull_request_target` does whether or not the pull request can be merged.
    pub fn target_of(revision: &Revision, merged: &Self) -> Result<Self> {
        let tip = revision.pushed(&revision.default_ref());
        let Some((repository, tip)) = revision.repository.as_ref().zip(tip) else {
            return Ok(merged.clone());
        };
        let mut changed_from_head = files_changed(repository, &revision.head, &tip.commit)?;
        // A workflow that the default branch does not have yet can still be tried.
        changed_from_head.retain(|_, exists| *exists);
        Ok(Self { sha: tip.commit.clone(), changed_from_head, refusal: None, ..merged.clone() })
    }

    fn merge_into(&mut self, repository: &Repository, revision: &Revision, base: Base) -> Result<()> {
        let stated = base.sha.map(|sha| repository.commit(sha)).transpose()?.flatten();
        let tip = revision.pushed(&revision.qualify(base.branch)?).map(|tip| tip.commit.clone());
        let shown = revision
            .remote
            .as_ref()
            .map_or(base.branch.into(), |remote| format!("{}/{}", remote.name, base.branch));
        self.base = stated.or(tip);
        let Some(base) = self.base.clone() else {
            let Some(remote) = &revision.remote else { return Ok(()) };
            return Err(Error::with_hint(
                format!("the pull request's base, {shown}, is not in this repository"),
                format!("run `git fetch {}`, or name another base with --payload", remote.name),
            ));
        };
        let Some(quarantine) = repository.quarantine.as_ref().filter(|_| base != self.head) else {
            return Ok(());
        };

        if repository.merge_base(&base, &self.head)?.is_none() {
            return Err(Error::with_hint(
                format!("the pull request cannot be merged: it has no history in common with {shown}"),
                "if this clone is shallow, run `git fetch --unshallow`",
            ));
        }
        let tree = match merge(repository, quarantine, &base, &self.head)? {
            Merged::Tree(tree) => tree,
            Merged::Conflict(paths) => {
                let files = repro_model::first_of(MAX_LISTED, paths.iter()).join("\n  ");
                return Err(Error::with_hint(
                    format!(
                        "the pull request conflicts with {shown}, so GitHub would not test it:\n  {files}"
                    ),
                    format!("merge {shown} or rebase on it, or build the branch alone with --event push"),
                ));
            }
        };
        let base_time = repository.read_commit(&base)?.map_or(0, |base| base.commit.time);
        let new = NewCommit {
            tree: &tree,
            message: &format!("Merge {} into {base}", self.head),
            parents: &[base, self.head.clone()],
            time: base_time.max(revision.commit_time),
        };
        let merge = if self.head == revision.sha {
            quarantine.commit(&new)?
        } else {
            quarantine.commit_edits(&new, &revision.tree)?
        };
        self.changed_from_head = files_changed(repository, &self.head, &merge)?;
        self.sha.clone_from(&merge);
        self.merge = Some(merge);
        Ok(())
    }
}

fn files_changed(repository: &Repository, from: &str, to: &str) -> Result<BTreeMap<PathBuf, bool>> {
    let files = repository.changes(from, to)?.into_iter().filter(|change| !change.is_folder());
    Ok(files.map(|change| (change.path.clone(), !change.is_deletion())).collect())
}
