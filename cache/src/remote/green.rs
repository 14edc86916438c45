//! A cell's last green run, for comparison.

use repro_model::{Outcome, RunInputs, RunRecord};

use super::Remote;
use super::wire::{INPUTS, RECORD, RunSearch};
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
    /// Returns the cell's latest clean, green run on the first of `refs` that has one.
    pub fn last_green(&self, lease: &Lease, cell: &str, refs: &[String]) -> Result<Option<GreenRun>> {
        for git_ref in refs {
            let search = RunSearch { cell: cell.into(), git_ref: git_ref.clone(), ..RunSearch::default() };
            let runs = self.runs(&search)?;
            let Some(run) =
                runs.iter().find(|run| run.result == Outcome::Success && run.clean && !run.repeat)
            else {
                continue;
            };
            let papers = self.read_tree(run.papers)?;
            let document = |path: &str| match papers.object_at(path) {
                Some((digest, ..=MAX_DOCUMENT_BYTES))
                    if self.take(lease, &[Content::Object(digest)], &())? =>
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
            return Ok(Some(GreenRun { url, record, inputs, sources: sources.unwrap_or_default() }));
        }
        Ok(None)
    }
}
