//! Finds what a shell has changed in the project's files, and copies that to the working tree.

use std::collections::BTreeMap;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use repro_cache::{NewFile, Node};
use repro_core::Result;
use repro_sandbox::Files;

use super::sources::{KeptCheckout, Sources};

/// What lies in the place of each source that is not as it was checked out. `None` means that nothing does.
pub type Alterations = BTreeMap<PathBuf, Option<Node>>;

/// A file of the project that a shell has changed or deleted.
pub struct SourceChange {
    /// Its path in the project.
    pub path: PathBuf,
    checked_out: Node,
    now: Option<Node>,
    /// A step had changed it before the shell did.
    has_steps_change: bool,
}

/// Why a change stays out of the working tree.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("the working tree's file is no longer the one that the cell got")]
    ChangedMeanwhile,
    #[error("a step of the workflow changes it too")]
    ChangedByStep,
    #[error("git does not have what the file holds")]
    Uncommitted,
    #[error("it is a link")]
    Link,
}

pub fn alterations(sources: Sources, kept: &KeptCheckout) -> Result<Alterations> {
    let tree = sources.lease.store().read_tree(kept.tree)?;
    let files = sources.altered(kept, &tree).into_iter().filter(|entry| !entry.node.is_directory());
    Ok(files.map(|entry| (entry.path.clone(), sources.node_at(&entry.path))).collect())
}

/// Lists what has changed since the sources had the alterations `before`.
pub fn since(sources: Sources, kept: &KeptCheckout, before: &Alterations) -> Result<Vec<SourceChange>> {
    let tree = sources.lease.store().read_tree(kept.tree)?;
    let new = alterations(sources, kept)?.into_iter().filter(|(path, now)| before.get(path) != Some(now));
    let change = |(path, now): (PathBuf, _)| {
        let checked_out = tree.get(&path)?.node.clone();
        Some(SourceChange { has_steps_change: before.contains_key(&path), path, checked_out, now })
    };
    Ok(new.filter_map(change).collect())
}

impl SourceChange {
    pub fn is_deletion(&self) -> bool {
        self.now.is_none()
    }

    /// Makes the same change in the working tree at `root`, unless that could lose something there.
    pub(super) fn write_back(&self, sources: Sources, root: &Path) -> Result<Result<(), Refusal>> {
        let Node::File { digest, mode: old_mode, .. } = self.checked_out else {
            return Ok(Err(Refusal::Link));
        };
        if self.has_steps_change {
            return Ok(Err(Refusal::ChangedByStep));
        }
        let project = Files::under(root)?;
        let working_tree = Sources { home: &project, place: "".as_ref(), ..sources };
        let own_mode = || match working_tree.node_at(&self.path) {
            Some(Node::File { digest: own, mode, .. }) if own == digest => Some(mode),
            _ => None,
        };
        let Some(own) = own_mode() else { return Ok(Err(Refusal::ChangedMeanwhile)) };
        // No link can lead a write to this path out of the project.
        let target = project.host_path(&self.path)?;
        match self.now {
            None => fs_err::remove_file(&*target)?,
            Some(Node::File { mode, .. }) => {
                let new = NewFile::beside(&target, 0o600)?;
                std::io::copy(&mut sources.home.open(&sources.place.join(&self.path))?, &mut new.file())?;
                // The user's file keeps its mode, but for a change in whether it may be run.
                let flipped = (old_mode ^ mode) & 0o111;
                new.file()
                    .set_permissions(Permissions::from_mode((own & !flipped | mode & flipped).into()))?;
                // An editor may have saved during the copy.
                if own_mode().is_none() {
                    return Ok(Err(Refusal::ChangedMeanwhile));
                }
                new.persist(&target)?;
            }
            Some(_) => return Ok(Err(Refusal::Link)),
        }
        Ok(Ok(()))
    }
}
