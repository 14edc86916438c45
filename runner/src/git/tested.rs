//! The commit that GitHub would test at an event.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::merge::{Merged, merge};
use super::quarantine::NewCommit;
use super::{Repository, Revision};
use crate::{Error, Result};

/// How many files in conflict a message names.
const LISTED: usize = 20;

#[derive(Debug, Clone, Default)]
pub struct Tested {
    /// `github.sha`.
    pub sha: String,
    /// The user's work, with the edits.
    pub head: String,
    /// A pull request's base, and its merge.
    pub base: Option<String>,
    pub merge: Option<String>,
    /// The files that `sha` has otherwise than `head`, and whether it has them at all.
    pub beyond_head: BTreeMap<PathBuf, bool>,
    /// Why GitHub would test nothing. It matters only if a workflow is to run at this event.
    pub refusal: Option<Refusal>,
}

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

/// What the user says of a pull request's base.
#[derive(Clone, Copy)]
pub struct Base<'a> {
    pub branch: &'a str,
    pub sha: Option<&'a str>,
}

impl Tested {
    pub fn head_of(revision: &Revision) -> Self {
        Self { sha: revision.head.clone(), head: revision.head.clone(), ..Self::default() }
    }

    /// The merge of the user's work into the base.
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

    /// For `pull_request_target`: the default branch, whether or not the pull request can be merged.
    pub fn target_of(revision: &Revision, merged: &Self) -> Result<Self> {
        let tip = revision.pushed(&revision.default_ref());
        let Some((repository, tip)) = revision.repository.as_ref().zip(tip) else {
            return Ok(merged.clone());
        };
        let mut beyond_head = files_changed(repository, &revision.head, &tip.commit)?;
        // A workflow that the default branch does not have yet can still be tried.
        beyond_head.retain(|_, exists| *exists);
        Ok(Self { sha: tip.commit.clone(), beyond_head, refusal: None, ..merged.clone() })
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
            return revision.remote.as_ref().map_or(Ok(()), |remote| {
                Err(Error::with_hint(
                    format!("the pull request's base, {shown}, is not in this repository"),
                    format!("run `git fetch {}`, or name another base with --payload", remote.name),
                ))
            });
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
                let files = repro_model::first_of(LISTED, paths.iter()).join("\n  ");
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
        self.beyond_head = files_changed(repository, &self.head, &merge)?;
        self.sha.clone_from(&merge);
        self.merge = Some(merge);
        Ok(())
    }
}

fn files_changed(repository: &Repository, from: &str, to: &str) -> Result<BTreeMap<PathBuf, bool>> {
    let files = repository.changes(from, to)?.into_iter().filter(|change| !change.is_folder());
    Ok(files.map(|change| (change.path.clone(), !change.is_deletion())).collect())
}
