//! Tries a recorded run again. Its setup is replayed, and its tries take from the record what that has.

use repro_cache::Lease;
use repro_core::{CellResult, Host, Result};
use repro_job::{Job, JobReport};
use repro_model::{Outcome, Repeats, RunId, RunRecord};
use repro_plan::{JobSpec, check_seed};

use super::subject::{FlakeOptions, FlakeOutcome, Subject, TryPlan, TryRunner};
use super::tries;
use crate::inputs::Reach;
use crate::record::save_inputs;
use crate::recorded::{Recorded, Repeat, carry_over};

impl Recorded {
    pub fn flake(&self, host: Host, options: &FlakeOptions) -> Result<FlakeOutcome> {
        check_seed(&host)?;
        let mut replay = self.exactly(host)?;
        replay.grant_gpus()?;
        tries::flake(&replay, options)
    }
}

impl Subject for Repeat<'_> {
    fn host(&self) -> Host<'_> {
        self.host
    }

    fn spec(&self) -> &JobSpec {
        &self.spec
    }

    /// A step that failed under `continue-on-error` may be what made a later one fail.
    fn failed_step(&self) -> Option<usize> {
        let mut steps = self.of.record.steps.iter();
        steps.position(|step| matches!(step.outcome, Outcome::Failure | Outcome::Cancelled))
    }

    fn setup_record(&self, id: RunId) -> Result<RunRecord> {
        Ok(self.new_record(id, Repeats::Flake(self.of.record.id.clone())))
    }

    fn start_setup(
        &self,
        lease: &Lease,
        record: &mut RunRecord,
        work: &mut dyn FnMut(&mut Job) -> Result<()>,
    ) -> Result<(Result<()>, JobReport)> {
        self.start(lease, record, true, work)
    }

    fn keep_setup(&self, lease: &Lease, record: &mut RunRecord, mut report: JobReport) -> Result<()> {
        carry_over(&self.of.inputs, &self.spec, &mut report);
        save_inputs(&self.host, lease, &self.spec, record, report)
    }

    fn try_runner(&self) -> Box<TryRunner<'_>> {
        let of = self.of;
        Box::new(move |host, plan| run_try(of.clone(), host, plan))
    }
}

fn run_try(mut of: Recorded, host: Host, plan: TryPlan) -> Result<CellResult> {
    // The snapshot counts the setup's layers, which it may have called for in another order than the run did.
    if let Some(setup) = plan.setup {
        let own = &setup.run.inputs.environment.layers;
        let layers = &mut of.inputs.environment.layers;
        layers.retain(|layer| !own.iter().any(|known| known.id == layer.id));
        layers.splice(..0, own.iter().cloned());
    }
    let mut repeat = of.exactly(host)?;
    plan.apply(&mut repeat.spec);
    // A try may get further than the run did, and so needs what a resumed run may have.
    repeat.reach = if of.record.is_foreign { Reach::Network } else { Reach::NetworkAndStore };
    repeat.spec = repeat.spec.with_pins(of.inputs.met.clone());
    repeat.run(Repeats::Flake(of.record.id.clone()))
}
