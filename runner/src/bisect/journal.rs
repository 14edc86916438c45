//! Remembers which run tried what, so that a search goes on where it was stopped.
//!
//! A search is a function of its verdicts. So it simply starts again, and finds its earlier runs here.

use std::collections::HashMap;
use std::io::Write;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use fs_err as fs;
use repro_cache::{Lease, Lock};
use repro_core::{Error, Result, absent_as_none};
use repro_model::{Digest, RunId};

/// The default one is kept in memory alone.
#[derive(Default)]
pub struct Journal {
    runs: Mutex<HashMap<Digest, RunId>>,
    /// Each line of the file is a digest and a run's id.
    file: Option<(PathBuf, Lock)>,
}

impl Journal {
    pub fn open(lease: &Lease, identity: &str) -> Result<Self> {
        let busy = || Error::with_hint("the same search is running already", "wait for it, or stop it");
        let lock = lease.store().try_lock(&format!("bisect {identity}"))?.ok_or_else(busy)?;
        let path = lease.kept_directory("bisect", identity)?.join("journal");
        let text = absent_as_none(fs::read_to_string(&path))?.unwrap_or_default();
        // A kill may have cut the last line.
        let entry = |line: &str| {
            let (key, run) = line.strip_suffix('\n')?.split_once(' ')?;
            Some((Digest::from_hex(key).ok()?, RunId::try_from(run.to_owned()).ok()?))
        };
        Ok(Self {
            runs: Mutex::new(text.split_inclusive('\n').filter_map(entry).collect()),
            file: Some((path, lock)),
        })
    }

    fn runs(&self) -> MutexGuard<'_, HashMap<Digest, RunId>> {
        self.runs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn count(&self) -> usize {
        self.runs().len()
    }

    pub fn find(&self, key: Digest) -> Option<RunId> {
        self.runs().get(&key).cloned()
    }

    /// Adds an entry in memory alone.
    pub fn assume(&self, key: Digest, run: &RunId) {
        self.runs().insert(key, run.clone());
    }

    pub fn add(&self, key: Digest, run: &RunId) -> Result<()> {
        self.assume(key, run);
        if let Some((path, _)) = &self.file {
            let line = format!("{} {run}\n", key.hex());
            fs::OpenOptions::new().append(true).create(true).open(path)?.write_all(line.as_bytes())?;
        }
        Ok(())
    }

    /// Forgets all, so that the next search observes everything anew.
    pub fn close(&self) -> Result<()> {
        let Some((path, _)) = &self.file else { return Ok(()) };
        Ok(absent_as_none(fs::remove_file(path)).map(drop)?)
    }
}
