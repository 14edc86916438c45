//! Keeps the job as its first failure leaves it, and enters such a snapshot again.

use std::path::Path;

use repro_core::{Event, FolderKind, Limits, Result, store_folder};
use repro_engine::Services;
use repro_model::{RunInputs, Slice, Snapshot};
use repro_plan::StartingPoint;

use super::Worker;
use crate::edits::lay_edits;
use crate::handler::StepContext;
use crate::part::Part;

impl<'a> Worker<'a> {
    /// A snapshot that cannot be taken costs only a warning, since the job's result stands.
    pub(super) fn snapshot_failure(&mut self, step: &mut StepContext<'_, 'a>) {
        let is_wanted = self.job.outputs.record && self.job.kept.is_none() && !self.step_cache.had_head_start;
        if !is_wanted || step.consumed.failure.is_some() {
            return;
        }
        let host = self.job.host;
        host.begin_task("Keeping the files as the step left them");
        let snapshot = tracing::info_span!("keep failure").in_scope(|| self.snapshot(step));
        host.report(Event::TaskEnded);
        match snapshot {
            Ok(snapshot) => step.consumed.failure = Some(snapshot),
            Err(fault) => host.warn(&step.log.masker.mask(&format!("the files could not be kept: {fault}"))),
        }
    }

    pub(super) fn snapshot(&self, step: &mut StepContext<'_, 'a>) -> Result<Snapshot> {
        let screen = step.log.masker.screen();
        let mut snapshot = step.state.snapshot(&screen);
        // A job that starts from here must start a `background` step anew.
        let unfinished = self.processes.first_background().into_iter().chain(step.record.first_failure());
        snapshot.step = unfinished.min().unwrap_or(step.record.steps.len());
        snapshot.layers = self.machine.environment.layers.len();
        snapshot.tags = self.docker.containers.images.tags_without_secrets(&screen);
        snapshot.services = self.machine.services();
        for service in self.docker.services.iter().flat_map(Services::all) {
            let files = service.store_files(
                &self.docker.containers,
                &screen,
                &step.limits,
                &mut step.consumed.left_out,
            )?;
            snapshot.service_files.extend(files.map(|files| (service.id.clone(), files)));
        }
        let ids = self.machine.ids();
        let mut store = |folder: &Path, shown: &Path, kind| {
            let stored = store_folder(self.job.lease, folder, shown, kind, screen.clone(), &step.limits)?;
            step.consumed.left_out.extend(stored.left_out);
            Result::<_>::Ok(stored.tree)
        };
        for part in self.machine.stack() {
            snapshot.stack.push(match part {
                Part::Stored(slice) => slice,
                Part::Upper(upper) => Slice::Changes(store(&upper, "/".as_ref(), FolderKind::Upper(ids))?),
            });
        }
        for bind in self.machine.folders() {
            snapshot.folders.push(store(&bind.source, &bind.target, FolderKind::Home(ids))?);
        }
        Ok(snapshot)
    }

    /// The machine has started on the snapshot's files. This brings back the rest, and lays any edits over them.
    pub fn enter_snapshot(
        &mut self,
        start: &StartingPoint,
        consumed: &mut RunInputs,
        limits: Limits,
    ) -> Result<()> {
        self.docker.containers.images.tags.clone_from(&start.snapshot.tags);
        self.machine.trust_recorder()?;
        consumed.sources.clone_from(&start.sources);
        consumed.checkout.clone_from(&start.checkout);
        if let Some((before, (after, place))) = start.unedited.zip(start.sources.as_ref()) {
            lay_edits(
                self.job.lease,
                &self.machine.home,
                before,
                *after,
                place.as_ref(),
                start.checkout.is_some(),
            )?;
        }
        // A service that no longer starts may be the very fault that the user has come to look at.
        if let Err(fault) = self.machine.control_services("start", &start.snapshot.services, limits) {
            self.job.host.warn(&fault.into_error().to_string());
        }
        Ok(())
    }
}
