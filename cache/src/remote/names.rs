//! The indexes and lists that a run read, which no digest in a lock leads to.
//!
//! They go to the server among the run's papers. A later run of that cell finds them in the newest run of the refs
//! whose caches it may read, so they are trusted as far as those caches are.

use std::path::PathBuf;
use std::sync::PoisonError;

use jiff::Timestamp;
use repro_model::{Digest, RunId};

use super::Remote;
use super::wire::RunSearch;
use crate::shared_names::{Offered, Reader};
use crate::{Content, Lease, Named, Result, Store, Tree};

pub(super) const TREES: &str = "names/trees/";

fn path_of(name: &str, is_tree: bool) -> String {
    format!("{}{}", if is_tree { TREES } else { "names/objects/" }, Digest::of(name).hex())
}

impl Lease<'_> {
    /// Says whose runs [`Lease::find_shared`] may look in.
    pub fn read_as(&self, project: &str, cell: &str, refs: Vec<String>) {
        self.names.reader.set(Reader { project: project.into(), cell: cell.into(), refs }).ok();
    }

    /// Notes that the run read `content` under this name, so that pushing the run sends it too.
    pub fn offer(&self, name: &str, content: Content) {
        let mut offered = self.names.offered.lock().unwrap_or_else(PoisonError::into_inner);
        offered.insert(path_of(name, matches!(content, Content::Tree(_))), content.digest());
    }

    /// Finds and holds what a teammate's run offered under this name, if that run began at or after `since`.
    pub fn find_shared(&self, name: &str, since: Timestamp) -> Result<Option<Named>> {
        let Some(Reader { project, cell, refs }) = self.names.reader.get() else { return Ok(None) };
        // The local name covers the project and the refs, so that a run with other refs does not find it.
        let local = format!("shared/{}", Digest::of(format!("{project} {refs:?} {name}")).hex());
        let mut papers = self.names.papers.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(remote) = self.store.remote().filter(|_| papers.is_none()) {
            *papers = Some(remote.if_possible(|remote| remote.latest_papers(cell, refs))?.flatten());
        }
        let listed =
            papers.iter().flatten().filter(|(_, started)| *started >= since).find_map(|(tree, _)| {
                let digest = |is_tree| Some(tree.object_at(&path_of(name, is_tree))?.0);
                digest(true).map(Content::Tree).or(digest(false).map(Content::Object))
            });
        drop(papers);
        if let Some(content) = listed
            && self.obtain(&[content], &())?
        {
            self.set_name(&local, content)?;
        }
        Ok(self.find(&local)?.filter(|named| named.since >= since))
    }

    pub(crate) fn save_offered(&self, run: &RunId) -> Result<()> {
        let offered = self.names.offered.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(fs_err::write(self.store.offered_path(run), serde_json::to_vec(&*offered)?)?)
    }
}

impl Store {
    fn offered_path(&self, run: &RunId) -> PathBuf {
        self.run_directory(run).join("names.json")
    }

    /// Returns what a run offered. An imported run offers nothing.
    pub(super) fn offered(&self, run: &RunId) -> Offered {
        serde_json::from_slice(&std::fs::read(self.offered_path(run)).unwrap_or_default()).unwrap_or_default()
    }
}

impl Remote {
    fn latest_papers(&self, cell: &str, refs: &[String]) -> Result<Option<(Tree, Timestamp)>> {
        for git_ref in refs {
            let search = RunSearch { cell: cell.into(), git_ref: git_ref.clone(), ..RunSearch::default() };
            if let Some(run) = self.runs(&search)?.iter().find(|run| !run.repeat) {
                return Ok(Some((self.read_tree(run.papers)?, run.started)));
            }
        }
        Ok(None)
    }
}
