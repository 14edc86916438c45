//! Decides whether a run is clean, so that its result counts for its commit.

use std::collections::HashMap;
use std::sync::Mutex;

use repro_cache::remote::wire::{INPUTS, RECORD};
use repro_cache::{LegacyRunExaminer, MAX_EXAMINED_BYTES, RunContent, Tree};
use repro_model::{Deviation, Deviations, Digest, RunInputs, RunRecord};

use super::Project;
use crate::facts::{Kind, Root};
use crate::{Error, Result, locked};

const MAX_RECORD_BYTES: u64 = 16 << 20;
const MAX_INPUTS_BYTES: u64 = 32 << 20;

/// Caches the verdicts on old runs, whose facts do not say whether they were clean.
#[derive(Default)]
pub struct Examined {
    examiner: LegacyRunExaminer,
    /// Maps the digest of a run's papers to whether the run was clean.
    verdicts: Mutex<HashMap<Digest, bool>>,
}

impl RunContent for Project {
    type Error = Error;

    fn tree(&self, digest: Digest) -> Result<Tree> {
        Project::tree(self, digest)
    }

    fn object(&self, digest: Digest) -> Result<Vec<u8>> {
        self.with_document(digest, MAX_EXAMINED_BYTES, |bytes| Ok(bytes.to_vec()))
    }
}

impl Project {
    /// Returns the record among a run's papers, and its digest.
    pub fn record(&self, papers: &Tree) -> Result<(RunRecord, Digest)> {
        let (digest, _) =
            papers.object_at(RECORD).ok_or_else(|| Error::invalid("the papers have no record"))?;
        let parse =
            |bytes: &[u8]| RunRecord::from_json(&String::from_utf8_lossy(bytes)).map_err(Error::invalid);
        Ok((self.with_document(digest, MAX_RECORD_BYTES, parse)?, digest))
    }

    pub fn inputs(&self, papers: &Tree) -> Result<RunInputs> {
        let (digest, _) = papers.object_at(INPUTS).ok_or_else(|| Error::invalid("a run has no inputs"))?;
        self.with_document(digest, MAX_INPUTS_BYTES, |bytes| {
            serde_json::from_slice(bytes).map_err(Error::invalid)
        })
    }

    /// Returns how a run departed from its commit. An old record does not say, so its inputs are examined.
    pub fn deviations(&self, record: &RunRecord, papers: &Tree) -> Result<Deviations> {
        let examine = || self.examined.examiner.deviations(record, &self.inputs(papers)?, self);
        match record.deviations.clone().map_or_else(examine, Ok) {
            Err(Error::TooLarge(_) | Error::Invalid(_) | Error::NotFound(_)) => {
                Ok([Deviation::Unknown].into())
            }
            found => found,
        }
    }

    pub fn is_clean(&self, root: &Root) -> Result<bool> {
        match &root.kind {
            Kind::Run { is_clean, .. } => return Ok(*is_clean),
            Kind::DescribedRun { details, .. } => return Ok(details.is_clean),
            _ => {}
        }
        if let Some(is_clean) = locked(&self.examined.verdicts).get(&root.tree) {
            return Ok(*is_clean);
        }
        let papers = self.tree(root.tree)?;
        let is_clean = self.deviations(&self.record(&papers)?.0, &papers)?.is_empty();
        locked(&self.examined.verdicts).insert(root.tree, is_clean);
        Ok(is_clean)
    }
}
