//! Tells whether a run was clean. A record of format 1 does not say, so its steps and its checkout are examined.
//!
//! Such a record holds no trace of `--as-of`, `--force` or `--no-needs`.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use repro_model::{Deviation, Deviations, Digest, RunInputs, RunRecord};

use crate::{Node, Store, Tree, git_index};

/// A file of a checkout, or its index, is read whole up to this size.
pub const MAX_EXAMINED_BYTES: u64 = 128 << 20;

/// Reads a run's content, from the store or from the server's storage.
pub trait RunContent {
    type Error;

    fn tree(&self, digest: Digest) -> Result<Tree, Self::Error>;
    fn object(&self, digest: Digest) -> Result<Vec<u8>, Self::Error>;
}

/// Examines records of format 1. It remembers git's id of each file that it has read, since the runs of a project
/// share most of their files.
#[derive(Default)]
pub struct LegacyRunExaminer(Mutex<HashMap<Digest, Vec<u8>>>);

impl LegacyRunExaminer {
    /// Works out the deviations of a record that lacks [`RunRecord::deviations`].
    pub fn deviations<C: RunContent>(
        &self,
        record: &RunRecord,
        inputs: &RunInputs,
        content: &C,
    ) -> Result<Deviations, C::Error> {
        if record.format > 1 {
            return Ok([Deviation::Unknown].into());
        }
        let has_edits = match &inputs.sources {
            _ if !inputs.untracked.is_empty() => true,
            Some((tree, _)) => self.differs_from_index(&content.tree(*tree)?, content)?,
            None => false,
        };
        let has_skip = record.steps.iter().any(|step| step.reason.as_deref() == Some("--skip"));
        let found = [
            (Deviation::Edits, has_edits),
            (Deviation::Skip, has_skip),
            (Deviation::Resumed, inputs.resumed.is_some()),
        ];
        Ok(found.into_iter().filter_map(|(deviation, holds)| holds.then_some(deviation)).collect())
    }

    /// Whether the checkout has edits. In format 1 it holds the commit's index beside the files of the working
    /// tree, so the two can be compared. What cannot be compared counts as edited.
    fn differs_from_index<C: RunContent>(&self, checkout: &Tree, content: &C) -> Result<bool, C::Error> {
        let Some((index, ..=MAX_EXAMINED_BYTES)) = checkout.object_at(".git/index") else { return Ok(true) };
        let index = content.object(index)?;
        let Some(tracked) = git_index::read(&index) else { return Ok(true) };
        let mut tracked: HashMap<&Path, _> = tracked.iter().map(|one| (one.path, one)).collect();
        let submodules = tracked.extract_if(|_, one| one.mode == git_index::SUBMODULE).map(|(path, _)| path);
        let others: Vec<&Path> = submodules.chain([Path::new(".git")]).collect();
        // Any build may add to the lock.
        let counts = |path: &Path| {
            !path.ends_with("repro.lock") && !others.iter().any(|other| path.starts_with(other))
        };
        for entry in
            checkout.entries().iter().filter(|entry| !entry.node.is_directory() && counts(&entry.path))
        {
            let Some(committed) = tracked.remove(entry.path.as_path()) else { return Ok(true) };
            let id = match &entry.node {
                Node::File { mode, size: ..=MAX_EXAMINED_BYTES, digest, .. }
                    if u32::from(*mode) & 0o100 == committed.mode & 0o100 =>
                {
                    self.id_of(*digest, content)?
                }
                Node::Link(target) => git_index::blob_id(target.as_os_str().as_encoded_bytes()),
                _ => return Ok(true),
            };
            if id != committed.id {
                return Ok(true);
            }
        }
        Ok(tracked.into_keys().any(counts))
    }

    fn id_of<C: RunContent>(&self, file: Digest, content: &C) -> Result<Vec<u8>, C::Error> {
        let known = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(id) = known().get(&file) {
            return Ok(id.clone());
        }
        let id = git_index::blob_id(&content.object(file)?);
        known().insert(file, id.clone());
        Ok(id)
    }
}

impl RunContent for Store {
    type Error = crate::Error;

    fn tree(&self, digest: Digest) -> crate::Result<Tree> {
        self.read_tree(digest)
    }

    fn object(&self, digest: Digest) -> crate::Result<Vec<u8>> {
        self.read_object(digest)
    }
}

impl Store {
    /// Returns why a run of this store is not clean. The cause is unknown if the content to examine is gone.
    pub fn deviations(&self, record: &RunRecord, examiner: &LegacyRunExaminer) -> Deviations {
        let examined = || {
            let inputs = serde_json::from_slice(&std::fs::read(self.inputs_path(&record.id)).ok()?).ok()?;
            examiner.deviations(record, &inputs, self).ok()
        };
        record.deviations.clone().or_else(examined).unwrap_or([Deviation::Unknown].into())
    }

    /// The project's runs that uploaded an artifact of this name.
    pub fn uploaders(&self, project: &str, artifact: &str) -> crate::Result<Vec<RunRecord>> {
        let query = "SELECT record FROM runs WHERE project = ?
                     AND EXISTS (SELECT 1 FROM json_each(record, '$.artifacts') WHERE key = ?)";
        let records: Vec<String> = self.index.rows(query, (project, artifact), |row| row.get(0))?;
        records.iter().map(|json| Ok(RunRecord::from_json(json)?)).collect()
    }
}
