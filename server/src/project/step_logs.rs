//! Reads parts of the logs among a run's papers.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};

use repro_cache::Tree;
use repro_model::Digest;

use super::Project;
use crate::step_log::{Hit, Line, Outline, read_lines, search};
use crate::{Result, locked};

/// The cache of outlines starts afresh when it has this many.
const MAX_OUTLINES: usize = 100;

/// The outlines of the logs that were shown lately, so that moving within one does not read all of it again.
#[derive(Default)]
pub struct Outlines(Mutex<HashMap<Digest, Arc<Outline>>>);

pub struct StepLog<'a> {
    project: &'a Project,
    digest: Digest,
    pub bytes: u64,
    pub outline: Arc<Outline>,
}

impl Project {
    /// Opens the log of the step at this position, if that step printed anything.
    pub fn step_log(&self, papers: &Tree, position: usize) -> Result<Option<StepLog<'_>>> {
        let Some((digest, bytes)) = papers.object_at(&format!("logs/{position}")) else { return Ok(None) };
        let known = locked(&self.outlines.0).get(&digest).cloned();
        let outline = known.map_or_else(|| self.stream_from(digest, 0, Outline::of).map(Arc::new), Ok)?;
        let mut outlines = locked(&self.outlines.0);
        if outlines.len() >= MAX_OUTLINES {
            outlines.clear();
        }
        outlines.insert(digest, outline.clone());
        Ok(Some(StepLog { project: self, digest, bytes, outline }))
    }
}

impl StepLog<'_> {
    pub fn lines(&self, wanted: RangeInclusive<u64>) -> Result<Vec<Line>> {
        let (line, offset) = self.outline.start_before(*wanted.start());
        self.project.stream_from(self.digest, offset, |log| read_lines(log, line, wanted))
    }

    pub fn search(&self, from: u64, wanted: &str, limit: usize) -> Result<Vec<Hit>> {
        let (line, offset) = self.outline.start_before(from);
        self.project.stream_from(self.digest, offset, |log| search(log, line, from, wanted, limit))
    }
}
