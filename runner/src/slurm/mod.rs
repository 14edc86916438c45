//! Runs cells as Slurm jobs.
//!
//! The job graph stays with the process that the user started, since `if` and matrices may depend on the outputs of
//! needed jobs. It submits each cell that is due, and the two sides talk through a private folder on a shared
//! filesystem:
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

use repro_core::Result;
use repro_model::Digest;
use tempfile::TempDir;

use self::follow::Submitted;
pub use self::messages::{End, Fault, Messenger};
pub use self::order::Order;
use self::queue::Queue;
use crate::executor::{Attempt, Executor};
use crate::planned::PlannedJob;

/// The subcommand of `repro` that a Slurm job runs. Its argument is the job's folder.
pub const COMMAND: &str = "slurm-job";
const ORDER: &str = "order.json";
const VARIABLES: &str = "variables";
const MESSAGES: &str = "messages";
const BUNDLE: &str = "run.repro";
const WITHHELD_IN: &str = "withheld.in";
const WITHHELD_OUT: &str = "withheld.out";
const OUTPUT: &str = "slurm.out";

pub struct Settings {
    /// The path of `repro`, which must be the same on the nodes.
    pub program: PathBuf,
    /// The options of `repro build` that also apply on the node.
    pub arguments: Vec<String>,
    /// The environment variables that the job gets.
    pub variables: Vec<(String, String)>,
    pub partition: Option<String>,
    pub minutes: Option<u32>,
    /// The user's further options for `sbatch`, which override ours.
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
    /// The id of each submitted cell, with the id of its Slurm job.
    submitted: Mutex<Vec<(String, String)>>,
    /// The artifacts that have been copied into the folder.
    laid_out: Mutex<HashSet<Digest>>,
}

impl Cluster {
    pub fn new(settings: Settings) -> Result<Self> {
        queue::call("sbatch", &["--version"], "")?;
        fs_err::create_dir_all(&settings.spool)?;
        let mut folder = tempfile::Builder::new();
        let folder = folder.prefix("build-").permissions(std::fs::Permissions::from_mode(0o700));
        let folder = folder.tempdir_in(std::path::absolute(&settings.spool)?)?;
        Ok(Self {
            settings,
            folder,
            queue: Queue::default(),
            submitted: Mutex::default(),
            laid_out: Mutex::default(),
        })
    }
}

impl Executor for Cluster {
    fn run(&self, job: PlannedJob) -> Attempt {
        self.submit(&job).and_then(Submitted::follow).unwrap_or_else(Attempt::Broke)
    }
}
