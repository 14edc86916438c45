//! A cell's last green run, for comparison.

use repro_model::{RunInputs, RunRecord};

use super::Remote;
use super::wire::{GreenSearch, INPUTS, RECORD, SharedRun};
use crate::documents::{MAX_DOCUMENT_BYTES, parse_documents};
use crate::{Content, Lease, Result, Tree};

/// What a comparison reads of a run. Its layers and files stay on the server.
pub struct GreenRun {
    pub url: String,
    pub record: RunRecord,
    pub inputs: RunInputs,
    pub sources: Tree,
}

impl Remote {
    /// Returns the cell's clean, green run on `refs` that is nearest to the commit of `red` in its history.
    pub fn last_green(&self, lease: &Lease, red: &RunRecord, refs: &[String]) -> Result<Option<GreenRun>> {
        let search = GreenSearch {
            cell: red.cell.clone(),
            refs: refs.into(),
            sha: red.sha.clone(),
            commit: red.commit.clone(),
        };
        let Some(run): Option<SharedRun> = self.post_if_known("green", &search)? else { return Ok(None) };
        let papers = self.read_tree(run.papers)?;
        let document = |path: &str| match papers.object_at(path) {
            Some((digest, ..=MAX_DOCUMENT_BYTES))
                if self.take(lease.batch()?, &[Content::Object(digest)], &())? =>
            {
                lease.store.read_object(digest)
            }
            _ => Err(self.fault(format!("its run has no `{path}`"))),
        };
        let inputs = document(INPUTS)?;
        let (record, inputs) = parse_documents(&document(RECORD)?, &inputs)
            .map_err(|cause| self.fault(format!("its run is not valid: {cause}")))?;
        let sources = inputs.sources.as_ref().map(|(tree, _)| self.read_tree(*tree)).transpose()?;
        let url = self.url(&format!("projects/{}/runs/{}", self.session()?.key, run.id)).into();
        Ok(Some(GreenRun { url, record, inputs, sources: sources.unwrap_or_default() }))
    }
}
