//! What `repro flake` is asked for, and what it needs of the cell or the run that it tries.

use repro_cache::Lease;
use repro_core::{CellResult, Host, Reporter, Result};
use repro_job::{Job, JobReport};
use repro_model::{Digest, RunId, RunRecord};
use repro_plan::{JobSpec, StartingPoint};

use super::tally::{Tally, Try};
use crate::recorded::Recorded;

pub struct FlakeOptions<'a> {
    pub count: u32,
    /// How many tries run at a time.
    pub jobs: usize,
    /// The first step of each try, if the user has chosen one.
    pub from: Option<&'a str>,
    /// Each further try has the next number.
    pub first_seed: u32,
    pub reporter: &'a dyn FlakeReporter,
}

/// Gets the events of all tries, mixed. Those of the setup go to the host's reporter.
pub trait FlakeReporter: Reporter {
    /// The setup is done, and each try begins with the step at this position.
    fn tries_begin(&self, position: usize, step: &str);

    fn try_ended(&self, ended: &Try);
}

pub enum FlakeOutcome {
    /// Nothing was tried. The setup's run is kept.
    SetupFailed(Box<CellResult>),
    Tried(Tally),
}

/// A setup that has run.
pub struct Setup {
    pub run: Recorded,
    pub start: StartingPoint,
    /// The repository that steps see as `origin`.
    pub origin: Digest,
}

/// A planned cell, or a recorded run.
pub trait Subject {
    fn host(&self) -> Host<'_>;

    fn spec(&self) -> &JobSpec;

    /// The position of a step that is known to have failed.
    fn failed_step(&self) -> Option<usize>;

    /// Returns the record with which the setup begins.
    fn setup_record(&self, id: RunId) -> Result<RunRecord>;

    /// Starts the job for its setup, as [`repro_job::JobRun::start`] does.
    fn start_setup(
        &self,
        lease: &Lease,
        record: &mut RunRecord,
        work: &mut dyn FnMut(&mut Job) -> Result<()>,
    ) -> Result<(Result<()>, JobReport)>;

    /// Saves what the setup took in.
    fn keep_setup(&self, lease: &Lease, record: &mut RunRecord, report: JobReport) -> Result<()>;

    fn try_runner(&self) -> Box<TryRunner<'_>>;
}

/// Runs one try, and leaves its record. A spec cannot leave its thread, so each call makes its own.
pub type TryRunner<'s> = dyn Fn(Host, TryPlan) -> Result<CellResult> + Sync + 's;

#[derive(Clone, Copy)]
pub struct TryPlan<'s> {
    pub seed: u32,
    pub cores: usize,
    pub load: u8,
    pub setup: Option<&'s Setup>,
}

impl TryPlan<'_> {
    pub fn apply(&self, spec: &mut JobSpec) {
        spec.conditions.seed = Some(self.seed);
        spec.conditions.load = self.load;
        spec.resources.cores = Some(self.cores);
        if let Some(setup) = self.setup {
            spec.start = Some(setup.start.clone());
        }
    }
}
