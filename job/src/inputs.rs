//! The one way by which a job gets anything from outside.
//!
//! A job reads content from the store by its digest, which cannot vary. All that can vary is asked for here, apart
//! from what steps fetch themselves, which the recorder answers.

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use repro_builtins::{AvailableArtifact, CheckoutRequest};
use repro_cache::{CacheEntry, CacheRequest, Meter, Screen};
use repro_containers::{ImageProvider, JobImages};
use repro_core::{Limits, Result, StepResult};
use repro_envs::{Environment, Session};
use repro_model::{Digest, Exchange, Found, LockedAction, RunRecord, SourceCheckout, StepPins, StoredStep};

use crate::cache_entry::{Cache, Restored};
use crate::install_pool::PoolAccess;

pub trait JobInputs: ImageProvider {
    /// Finds or builds the layers that the job starts on. apt is to prefer the versions in `pins`.
    fn environment<'e>(
        &self,
        session: Session<'e>,
        images: &mut JobImages,
        pins: &StepPins,
    ) -> Result<Environment<'e>>;

    /// The responses that the recorder gives before it asks any server.
    fn responses(&self) -> Option<Vec<Exchange>>;

    fn origin(&self) -> Result<Origin>;

    /// Whether the files that the job is yet to take from the project may hold what `secrets` finds.
    fn may_bring(&self, secrets: &Screen) -> bool;

    /// Whether the repository with this name in the lock is known to be out of reach.
    fn lacks_action(&self, name: &str) -> bool;

    /// The files that a record has under `name`: those of the `remote` repository and ref, or else the project's.
    fn action(
        &self,
        name: &str,
        remote: Option<(&str, &str)>,
        screen: Screen,
        limits: Limits,
    ) -> Result<LockedAction>;

    /// Makes a checkout in a folder of the job's lease.
    fn checkout(&self, key: InputKey, request: &CheckoutRequest, site: &CheckoutSite)
    -> StepResult<Checkout>;

    /// Finds an entry for `cache`, and writes it unless `lookup_only` is set.
    fn restore_cache(&self, key: InputKey, cache: &Cache, lookup_only: bool) -> Result<CacheAnswer>;

    /// Finds an entry for an action that unpacks it itself. `None` means that no search was made.
    fn find_cache(&self, request: &CacheRequest, meter: &dyn Meter) -> Result<Option<Restored>>;

    /// The entries that the compiler cache starts with, which the lease holds. `None` means that the job must do without
    /// that cache. `record` says whether the run is clean so far.
    fn compiled_objects(
        &self,
        environment: &Environment,
        record: &RunRecord,
    ) -> Result<Option<Vec<CacheEntry>>>;

    fn artifacts(&self, key: InputKey, query: &ArtifactQuery) -> Result<Vec<AvailableArtifact>>;

    /// The files that an artifact lacks if the job has not uploaded it itself. `None` means that it is this build's.
    fn lacking_files(&self, artifact: &str) -> Option<Vec<String>>;

    /// Whether an artifact that lacks files is to be used as it is. Otherwise its step fails.
    fn accepts_partial_artifacts(&self) -> bool;

    /// Answers a JavaScript action that has asked this `index` times before. `ask` works the answer out anew.
    fn recall(
        &self,
        question: &str,
        index: usize,
        ask: &mut dyn FnMut() -> StepResult<Vec<Found>>,
    ) -> StepResult<Vec<Found>>;

    /// The result that must stand for running the script with this tag.
    fn given_step(&self, tag: &str) -> Option<StoredStep>;

    /// What the same job has installed under other pins, if it is one of a search's.
    fn install_pool(&self) -> Option<PoolAccess<'_>>;

    /// What the team's server has under this name.
    fn find_shared(&self, name: &str) -> Result<Option<Digest>>;
}

/// Identifies one of the checkouts, caches and artifacts that a job takes in.
#[derive(Clone, Copy)]
pub struct InputKey {
    /// The step's position, and how many such inputs that step has taken before.
    pub step: usize,
    pub index: usize,
}

/// What steps see as the workspace's `origin`.
pub struct Origin {
    /// The repository as it is at the start. Without one it is empty until a checkout writes it.
    pub view: Option<Digest>,
    /// The folder of the host that has its objects.
    pub objects: PathBuf,
}

pub struct CheckoutSite<'s> {
    pub screen: Screen,
    pub limits: Limits<'s>,
    /// The time that every file gets.
    pub mtime: Timestamp,
    /// The folder of the host that steps see as `origin`.
    pub origin: &'s Path,
    /// Whether the job leaves a record, which needs the checkout's tree.
    pub needs_tree: bool,
}

pub struct Checkout {
    pub folder: PathBuf,
    pub tree: Digest,
    pub git_ref: String,
    pub commit: String,
    /// The files that the tree lacks, because they hold a secret.
    pub left_out: Vec<String>,
    /// The line for the log, and a warning to go before it.
    pub message: String,
    pub warning: Option<String>,
    /// These are the project's files at the commit under test.
    pub is_under_test: bool,
    pub how: Option<SourceCheckout>,
    /// git's index lacks the times of the files, and only the sandbox's git may be trusted to read it.
    pub needs_refresh: bool,
}

pub enum CacheAnswer {
    /// The store was searched.
    Searched(Box<Restored>),
    /// This entry has been written, and `note` says so.
    Given {
        key: String,
        tree: Digest,
        note: String,
    },
    Nothing,
}

pub struct ArtifactQuery<'q> {
    /// The job's record so far, which names its build and its uploads.
    pub record: &'q RunRecord,
    /// The `github.run_id` of another build, if the step asks for one.
    pub run_id: Option<u32>,
    /// The job's uploads are in its record alone, and not in the store.
    pub has_unstored: bool,
}
