//! Keeps a job that has not failed as it stands between two steps, so that other jobs can go on from there.

use std::time::{Duration, Instant};

use repro_core::{Event, FolderKind, Result, StepError, store_folder};
use repro_model::{Digest, Snapshot};

use super::Worker;
use crate::handler::StepContext;

/// How long the processes that are ending, such as those that watched a service, may take before they count as left.
const GRACE: Duration = Duration::from_secs(2);

pub struct Checkpoint {
    pub snapshot: Snapshot,
    /// The repository that steps see as `origin`.
    pub origin: Digest,
    /// What the job has that the snapshot lacks, and the position of the step since which it has had such a thing.
    pub loss: Option<(usize, Loss)>,
}

/// Something that a step leaves behind, and that no snapshot holds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Loss {
    BackgroundStep,
    Process,
    Docker,
    Settings,
    SharedMemory,
    MaskedValue,
}

impl Loss {
    /// Completes a sentence about the step.
    pub fn describe(self) -> &'static str {
        match self {
            Self::BackgroundStep => "runs in the background",
            Self::Process => "leaves a process running",
            Self::Docker => "uses Docker",
            Self::Settings => "mounts something, or changes a setting of the kernel",
            Self::SharedMemory => "leaves files in /dev/shm",
            Self::MaskedValue => "masks a value",
        }
    }
}

impl<'a> Worker<'a> {
    /// `masked` is the size that the masker had before the first step.
    pub fn loss(&self, masked: usize, step: &StepContext<'_, 'a>) -> Result<Option<Loss>> {
        let shared_memory = self.machine.files().list("/dev/shm".as_ref())?;
        let all = [
            (Loss::BackgroundStep, self.processes.first_background().is_some()),
            (Loss::Docker, self.docker.calls() > 0),
            (Loss::MaskedValue, step.log.masker.size() > masked),
            (Loss::Process, self.machine.is_busy()?),
            (Loss::Settings, !self.machine.sandbox.alterations()?.is_empty()),
            (Loss::SharedMemory, !shared_memory.is_empty()),
        ];
        Ok(all.into_iter().find_map(|(loss, holds)| holds.then_some(loss)))
    }

    /// The job cannot go on afterwards. `since` is the step after which [`Self::loss`] has always found something.
    pub fn checkpoint(
        &mut self,
        masked: usize,
        since: usize,
        step: &mut StepContext<'_, 'a>,
    ) -> Result<Checkpoint> {
        // A service that is stopped leaves its files whole, and a job that starts from them starts it again.
        let services = self.machine.services();
        self.machine.control_services("stop", &services, step.limits).map_err(StepError::into_error)?;
        let clock = Instant::now();
        while self.machine.sandbox.is_busy()? && clock.elapsed() < GRACE {
            self.serve_once(step)?;
        }
        let loss = self.loss(masked, step)?.map(|loss| (since, loss));
        let host = self.job.host;
        host.begin_task("Keeping the files as the setup left them");
        let snapshot = self.snapshot(step);
        host.report(Event::TaskEnded);
        let screen = step.log.masker.screen();
        let folder = &self.machine.origin;
        let origin =
            store_folder(self.job.lease, folder, "origin".as_ref(), FolderKind::Timeless, screen, &())?;
        Ok(Checkpoint { snapshot: Snapshot { services, ..snapshot? }, origin: origin.tree, loss })
    }
}
