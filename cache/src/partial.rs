//! Cache entries that release 0.1.0 saved without the files that held a secret.
//!
//! Such an entry looks like any other. Only the log of the run that saved it tells.

use std::collections::BTreeSet;

use repro_model::{Digest, RunInputs, RunRecord};

use crate::{CacheEntry, Loss, Result, Store};

/// The warning that release 0.1.0 printed on the line before it reported such a save.
const WARNING: &str = "what holds a secret is left out: ";
/// The counter that says that the runs have been searched.
const SEARCHED: &str = "searched for partial entries";
/// The prefix of the counter that marks one entry as partial.
const PARTIAL: &str = "partial entry";
/// Only this much of the end of each log is read, since the save was the last thing that its step printed.
const LOG_BYTES: u64 = 1 << 20;

impl Store {
    /// Drops the partial entries. The search runs once for each store.
    pub(crate) fn drop_partial_entries(&self) -> Result<()> {
        if self.has_counter(SEARCHED)? {
            return Ok(());
        }
        let query = "SELECT record FROM runs WHERE instr(record, ?) > 0";
        for text in self.index.rows(query, [WARNING], |row| row.get::<_, String>(0))? {
            let Ok(run) = RunRecord::from_json(&text) else { continue };
            let used = self.entries_used_by(&run);
            let lines = self.lines_after_warnings(&run)?;
            for entry in self.entries(Some(&run.project))? {
                let saved = format!("Cache saved as `{}` ({})", entry.key, entry.totals);
                if used.contains(&entry.identity()) && lines.iter().any(|line| line.starts_with(&saved)) {
                    self.index.count(&format!("{PARTIAL} {}", entry.identity()), 1)?;
                    self.drop_entry(&entry, Loss::Damaged)?;
                }
            }
        }
        self.index.count(SEARCHED, 1).map(drop)
    }

    /// Whether this store has dropped the entry as partial. A server may still have it.
    pub(crate) fn is_partial(&self, entry: &CacheEntry) -> bool {
        self.has_counter(&format!("{PARTIAL} {}", entry.identity())).unwrap_or(false)
    }

    fn has_counter(&self, name: &str) -> Result<bool> {
        Ok(!self.index.rows("SELECT 1 FROM counters WHERE name = ?", [name], |_| Ok(()))?.is_empty())
    }

    fn entries_used_by(&self, run: &RunRecord) -> BTreeSet<Digest> {
        let text = std::fs::read(self.inputs_path(&run.id)).unwrap_or_default();
        serde_json::from_slice::<RunInputs>(&text).map(|inputs| inputs.entries).unwrap_or_default()
    }

    fn lines_after_warnings(&self, run: &RunRecord) -> Result<Vec<String>> {
        let mut lines = Vec::new();
        for position in 0..run.steps.len() {
            let log = self.end_of_log(&run.id, position, LOG_BYTES)?;
            let log = String::from_utf8_lossy(&log);
            let pairs = log.lines().zip(log.lines().skip(1));
            lines.extend(pairs.filter(|(line, _)| line.contains(WARNING)).map(|(_, next)| next.to_owned()));
        }
        Ok(lines)
    }
}
