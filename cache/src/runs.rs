//! Run records, and where their logs lie.

use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use fs_err as fs;
use repro_model::{Digest, Outcome, RunId, RunInputs, RunRecord};
use rusqlite::Row;

use crate::disk_usage::folder_size;
use crate::documents::{INPUTS, OMISSIONS};
use crate::{Content, Error, Lease, Result, Store};

/// Which runs to list. The newest come first.
#[derive(Debug, Clone, Copy)]
pub struct RunQuery<'a> {
    pub project: Option<&'a str>,
    pub id_prefix: &'a str,
    pub limit: u32,
}

pub fn random_run_id() -> RunId {
    RunId::new(fastrand::u32(..))
}

impl Lease<'_> {
    /// Adds a run from elsewhere, whose content the lease holds. `folder` has its inputs and its logs.
    pub(crate) fn import_run(
        &self,
        mut record: RunRecord,
        identity: Digest,
        folder: &Path,
    ) -> Result<RunRecord> {
        let same_id = self.store.runs(RunQuery { project: None, id_prefix: record.id.as_str(), limit: 1 })?;
        let is_same = |known: &RunRecord| {
            *known == RunRecord { imported: known.imported, is_foreign: known.is_foreign, ..record.clone() }
                && fs::read(self.store.inputs_path(&known.id)).ok() == fs::read(folder.join(INPUTS)).ok()
        };
        // Two thin bundles may have the same documents, and still differ in what they leave out.
        if let Some(known) = same_id.into_iter().find(is_same).filter(|_| !folder.join(OMISSIONS).exists()) {
            return Ok(known);
        }
        record.imported = Some(identity);
        record.is_foreign = true;
        self.add_run(record, folder)
    }

    /// Adds a run that has ended, under a new id if its own is taken. `folder` has its logs, and is moved into the
    /// store.
    pub fn add_run(&self, mut record: RunRecord, folder: &Path) -> Result<RunRecord> {
        if self.store.run_directory(&record.id).exists() {
            record.id = self.begin_run()?;
        }
        fs::rename(folder, self.store.run_directory(&record.id))?;
        self.save_run(&record)?;
        Ok(record)
    }

    /// Reserves an unused id for a run, by making its folder.
    pub fn begin_run(&self) -> Result<RunId> {
        loop {
            let id = random_run_id();
            match fs::create_dir(self.store.run_directory(&id)) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                Err(error) => return Err(error.into()),
                Ok(()) => return Ok(id),
            }
        }
    }

    /// Writes the record as it stands. If the lease ends before the run does, the run reads as cancelled.
    pub fn save_run(&self, record: &RunRecord) -> Result<()> {
        let upsert = "INSERT INTO runs (id, project, lease, record) VALUES (?, ?, ?, ?)
                      ON CONFLICT (id) DO UPDATE SET record = excluded.record";
        let row = (record.id.as_str(), &record.project, self.name(), record.to_json());
        self.store.index.execute(upsert, row)?;
        let logs = record.result.map(|_| folder_size(&self.store.run_directory(&record.id)));
        self.store.index.count_growth(logs.unwrap_or(0))
    }

    /// Writes a run's inputs. The run's record must list the trees that they refer to.
    pub fn save_inputs(&self, run: &RunId, inputs: &RunInputs) -> Result<()> {
        self.save_offered(run)?;
        Ok(fs::write(self.store.inputs_path(run), serde_json::to_vec(inputs)?)?)
    }

    /// Reads a run's inputs, and holds all the trees that they refer to.
    pub fn inputs(&self, run: &RunRecord) -> Result<RunInputs> {
        if self.store.is_thin(&run.id) {
            return Err(Error::Thin(run.id.clone()));
        }
        self.inputs_to_read(run)
    }

    /// Reads a run's inputs, and holds the trees that its record lists. A run that came in a thin bundle has no right
    /// to any other tree that its inputs name, so it must be neither run nor sent on with these.
    pub fn inputs_to_read(&self, run: &RunRecord) -> Result<RunInputs> {
        let text = match fs::read(self.store.inputs_path(&run.id)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(Error::NoInputs(run.id.clone()));
            }
            text => text?,
        };
        run.trees.iter().try_for_each(|tree| self.require(Content::Tree(*tree)))?;
        Ok(serde_json::from_slice(&text).map_err(repro_model::RecordError::from)?)
    }

    /// Deletes the logs and artifacts of a run that starts again.
    pub fn clear_run(&self, run: &RunId) -> Result<()> {
        fs::read_dir(self.store.run_directory(run))?.try_for_each(|log| fs::remove_file(log?.path()))?;
        self.store.index.execute("DELETE FROM artifacts WHERE run = ?", [run.as_str()]).map(drop)
    }

    /// Deletes a run of this process, with its logs and artifacts. Collection frees its content later.
    pub fn remove_run(&self, run: &RunId) -> Result<()> {
        self.store.index.execute("DELETE FROM artifacts WHERE run = ?", [run.as_str()])?;
        self.store.index.execute("DELETE FROM runs WHERE id = ?", [run.as_str()])?;
        self.discard(&self.store.run_directory(run))
    }
}

impl Store {
    pub(crate) fn imported_run(&self, identity: Digest) -> Result<Option<RunRecord>> {
        let query = "SELECT record FROM runs WHERE json_extract(record, '$.imported') = ?";
        let found: Option<String> = self.index.rows(query, [identity.to_string()], |row| row.get(0))?.pop();
        Ok(found.as_deref().map(RunRecord::from_json).transpose()?)
    }

    pub(crate) fn inputs_path(&self, run: &RunId) -> PathBuf {
        self.run_directory(run).join(INPUTS)
    }

    /// Counts a build of a workflow, and returns its number within the project.
    pub fn count_build(&self, project: &str) -> Result<u64> {
        self.index.count(&format!("runs {project}"), 1)
    }

    pub(crate) fn run_directory(&self, run: &RunId) -> PathBuf {
        self.root().join("runs").join(run.as_str())
    }

    /// Returns the path of the log of the step at this position in the record. A step that printed nothing has no
    /// log.
    pub fn log_path(&self, run: &RunId, step: usize) -> PathBuf {
        self.run_directory(run).join(format!("{step}.log"))
    }

    /// Returns up to `bytes` from the end of a step's log. The result is empty if the step has no log.
    pub fn end_of_log(&self, run: &RunId, step: usize, bytes: u64) -> io::Result<Vec<u8>> {
        let mut end = Vec::new();
        if let Ok(mut log) = fs::File::open(self.log_path(run, step)) {
            log.seek(SeekFrom::Start(log.metadata()?.len().saturating_sub(bytes)))?;
            log.read_to_end(&mut end)?;
        }
        Ok(end)
    }

    pub fn runs(&self, query: RunQuery) -> Result<Vec<RunRecord>> {
        let filter = if query.project.is_some() { "project = ?1" } else { "?1 IS NULL" };
        let select = format!(
            "SELECT record, lease FROM runs WHERE {filter} AND substr(id, 1, length(?2)) = ?2
             ORDER BY number DESC LIMIT ?3"
        );
        let columns = |row: &Row| Ok((row.get(0)?, row.get(1)?));
        let rows = self.index.rows(&select, (query.project, query.id_prefix, query.limit), columns)?;
        let record = |(json, lease): (String, String)| {
            let mut record = RunRecord::from_json(&json)?;
            if record.result.is_none() && !self.is_lease_live(&lease) {
                record.result = Some(Outcome::Cancelled);
                record.error = Some("repro was stopped before the run ended".into());
            }
            Ok(record)
        };
        rows.into_iter().map(record).collect()
    }
}
