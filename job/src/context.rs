//! What stays the same while a job runs, and what each part of the job therefore shares.

use repro_builtins::WithheldFiles;
use repro_cache::Lease;
use repro_core::Host;
use repro_model::RunRecord;
use repro_plan::JobSpec;
use repro_recorder::Recorder;
use repro_sandbox::Allotment;

use crate::inputs::JobInputs;
use crate::keep::KeptFiles;

/// What a job leaves behind. The default is nothing.
#[derive(Clone, Copy, Default)]
pub struct JobOutputs {
    /// Its logs, its record as it goes on, the files that its first failure leaves, and its artifacts.
    pub record: bool,
    pub caches: bool,
    /// The deletion of artifacts that the store has.
    pub deletions: bool,
    /// The results of steps that can be stored. Without this, it does not look for any either.
    pub steps: bool,
    /// The layers of the images that it builds.
    pub image_layers: bool,
    /// The images that it pushes, as far as the user allows writes.
    pub pushes: bool,
}

impl JobOutputs {
    /// Leaves out all that later builds would take up. They must not get a key that a seed made, or a false date.
    pub(crate) fn for_this_run_alone(self) -> Self {
        Self { caches: false, steps: false, image_layers: false, ..self }
    }
}

#[derive(Clone, Copy)]
pub struct JobContext<'a> {
    pub spec: &'a JobSpec,
    pub inputs: &'a dyn JobInputs,
    pub outputs: JobOutputs,
    pub host: &'a Host<'a>,
    pub lease: &'a Lease<'a>,
    /// The files of the build's artifacts that hold a secret.
    pub withheld: &'a WithheldFiles,
    /// The files that the job works in, if they outlast it.
    pub kept: Option<&'a KeptFiles>,
    /// The job's cores and memory.
    pub allotment: &'a Allotment,
    /// There is none on the host's network.
    pub recorder: Option<&'a Recorder<'a>>,
    /// The run's record as it was before the first step, for its ids and its start time.
    pub run: &'a RunRecord,
}

impl<'a> JobContext<'a> {
    /// Whether the job goes on among the files that an earlier one has kept.
    pub fn is_continued(&self) -> bool {
        self.kept.is_some_and(KeptFiles::is_continued)
    }

    /// Returns a folder for the sandbox to write in. It is new and empty, unless it is among kept files.
    pub fn directory(&self, name: &str) -> repro_core::Result<std::path::PathBuf> {
        self.kept.map_or_else(|| Ok(self.lease.directory(name)?), |kept| kept.directory(name))
    }

    /// The recorder, if what steps install is observed.
    pub fn observing_recorder(&self) -> Option<&'a Recorder<'a>> {
        self.recorder.filter(|_| !matches!(self.spec.pins, repro_plan::PinMode::Off))
    }
}
