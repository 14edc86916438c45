//! `repro shell`: prepares a cell's sandbox for a person rather than for its steps.

use repro_builtins::Role;
use repro_core::{Error, Host, Result};
use repro_git::Source;
use repro_job::{Job, Shell};
use repro_plan::PlannedCell;
use repro_plan::analysis::role_of;

use crate::boundary;
use crate::kept::KeptShell;
use crate::planned::PlannedJob;
use crate::runner::Runner;
use crate::set_up::SetUp;

impl Runner<'_> {
    /// Hands a cell's sandbox to `session`. With `before`, all earlier steps run first. Without, only those that set the
    /// cell up.
    ///
    /// If the options keep the cell's files, the steps before its tests run as far as they need to. `after` gets those
    /// files once the sandbox is gone.
    pub fn shell<T, U>(
        &self,
        cell: &PlannedCell,
        before: Option<&str>,
        mut session: impl FnMut(Shell) -> T,
        after: impl FnOnce(T, Option<KeptShell>) -> Result<U>,
    ) -> Result<U> {
        self.vet(&[cell])?;
        let lease = self.store.lease()?;
        let source = Source::new(self.plan.revision.clone(), &self.plan.project.id, &lease)?;
        // Earlier steps may read what the needed jobs put out.
        let runs_steps = before.is_some() || self.options.keep.is_on;
        let context = match runs_steps && !self.options.no_needs {
            true => self.run_needs(&source, cell)?,
            false => self.context_without_needs(cell),
        };
        let mut planned = PlannedJob::new(*self, &source, cell.clone(), &context)?;
        planned.spec.check_runnable()?;
        let next = before.map(|name| planned.spec.position_of(name)).transpose()?;
        planned.open_kept(&lease)?;
        let next = next.or(planned.kept.as_ref().map(|_| boundary::first_test(&planned.spec)));
        planned.spec.gpus = planned.granted_gpus()?;
        planned.spec.conditions.clock = self.options.clock;
        let spec = &planned.spec;
        let work = |job: &mut Job| {
            if next.is_none() {
                SetUp { planner: self.planner(), spec, restores_caches: true }.run(job)?;
                if !spec.steps().iter().any(|step| role_of(spec, step) == Some(Role::Checkout)) {
                    job.check_out()?;
                }
            }
            open(&self.host(), job, next).map(&mut session)
        };
        let ended = planned
            .start(
                &lease,
                &planned.inputs(&lease),
                planned.basic_outputs(),
                &mut planned.unsaved_record(),
                work,
            )?
            .0?;
        after(ended, planned.kept.as_ref().map(|files| KeptShell { files, lease: &lease, plan: self.plan }))
    }
}

/// Takes the job up to the step at `next`, if that is given, and opens a shell there.
pub fn open<'j>(host: &Host, job: &'j mut Job, next: Option<usize>) -> Result<Shell<'j>> {
    if let Some(next) = next {
        job.run_until(next)?;
    }
    if host.interrupt.is_cancelled() {
        return Err(Error::Interrupted);
    }
    let record = job.record();
    if let Some(failed) = record.first_failure().map(|position| &record.steps[position]) {
        let cause = failed.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        host.warn(&format!("the step `{}` failed{cause}", failed.name));
    }
    job.open_shell(next)
}
