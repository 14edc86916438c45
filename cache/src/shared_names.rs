//! What a lease remembers of the names that runs share through a server. `remote/names.rs` works with it.

use std::collections::BTreeMap;
use std::sync::{Mutex, OnceLock};

use jiff::Timestamp;
use repro_model::Digest;

use crate::Tree;

#[derive(Default)]
pub struct SharedNames {
    pub reader: OnceLock<Reader>,
    /// The papers of the cell's latest run on the server, with the time at which that run started. The outer
    /// `None` means that the server has not been asked yet, and the inner one that it had no run.
    pub papers: Mutex<Option<Option<(Tree, Timestamp)>>>,
    pub offered: Mutex<Offered>,
}

/// Selects the runs on the server whose names may be used.
pub struct Reader {
    pub project: String,
    pub cell: String,
    pub refs: Vec<String>,
}

/// The content that a run offers to later runs, by its path among the run's papers.
pub type Offered = BTreeMap<String, Digest>;
