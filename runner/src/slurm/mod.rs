//! Runs cells as Slurm jobs.
//!
//! The job graph stays with the process that the user started, since `if` and matrices may turn on what needed jobs
//! put out. It submits each cell that is due, and the two meet in a private folder on a shared filesystem:
//!
//! | File | Written by | Holds |
//! |---|---|---|
//! | `order.json`, `variables` | The submitter | The cell, secrets and the server's token. The job deletes both as it starts. |
//! | `messages` | The job | Its events, as lines of JSON, and last how it ended. |
//! | `run.repro` | The job | Its run's bundle, without the layers that the server or the submitter has. |
//! | `withheld.in`, `withheld.out` | The submitter, the job | The files of artifacts that hold a secret, if any. The reader deletes each. |
//! | `slurm.out` | Slurm | What else the job printed. |

mod follow;
mod messages;
mod order;
mod queue;
mod submit;

use std::collections::HashSet;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Mutex;

use repro_model::Digest;
use tempfile::TempDir;

pub use self::messages::{End, Fault, Messenger};
pub use self::order::Order;
use self::queue::Queue;
use crate::job::Request;
use crate::{CellResult, Error, Result};

/// The command of `repro` that a job runs, with its folder.
pub const COMMAND: &str = "slurm-job";
const ORDER: &str = "order.json";
const VARIABLES: &str = "variables";
const MESSAGES: &str = "messages";
const BUNDLE: &str = "run.repro";
const WITHHELD_IN: &str = "withheld.in";
const WITHHELD_OUT: &str = "withheld.out";
const OUTPUT: &str = "slurm.out";

pub struct Settings {
    /// `repro`, at a path that the nodes have too.
    pub program: PathBuf,
    /// The options of `repro build` that hold on the node, and the variables that it gets.
    pub arguments: Vec<String>,
    pub variables: Vec<(String, String)>,
    pub partition: Option<String>,
    pub minutes: Option<u32>,
    /// More for `sbatch`, which win over ours.
    pub sbatch: Vec<String>,
    /// A folder that the nodes share with this machine.
    pub spool: PathBuf,
    /// `REPRO_HOME` on a node, with `%N` for its name.
    pub node_store: String,
}

pub struct Cluster {
    settings: Settings,
    folder: TempDir,
    queue: Queue,
    /// Each cell's id with its job's.
    submitted: Mutex<Vec<(String, String)>>,
    /// The artifacts that the folder has.
    laid_out: Mutex<HashSet<Digest>>,
}

impl Cluster {
    pub fn new(settings: Settings) -> Result<Self> {
        queue::call("sbatch", &["--version"], "")?;
        fs_err::create_dir_all(&settings.spool)?;
        let mut folder = tempfile::Builder::new();
        let folder = folder.prefix("build-").permissions(std::fs::Permissions::from_mode(0o700));
        let folder = folder.tempdir_in(std::path::absolute(&settings.spool)?)?;
        let (queue, submitted, laid_out) = Default::default();
        Ok(Self { settings, folder, queue, submitted, laid_out })
    }

    /// The outer error is the node's refusal of the cell.
    pub(crate) fn run(&self, request: &Request) -> Result<Result<CellResult>> {
        let mut refusal: Option<Error> = None;
        let ran = self.submit(request).and_then(|job| job.follow(&mut refusal));
        refusal.map_or(Ok(ran), Err)
    }
}
