//! `repro build`: takes the jobs of workflows through their `needs`.
//!
//! A `Flow` is one run of a workflow, and knows which of its jobs are due. The `Schedule` starts their cells as there is
//! room, and gives each to an [`Executor`].

mod ended;
mod flow;
mod schedule;
#[cfg(test)]
mod tests;

use repro_core::{CellResult, Result};
use repro_git::Source;
use repro_plan::PlannedCell;
use repro_workflow::Job;
use repro_workflow::expr::Context;

use self::flow::Flow;
pub(crate) use self::schedule::STACK_BYTES;
use self::schedule::Schedule;
use crate::executor::{Executor, Local};
use crate::runner::Runner;

impl Runner<'_> {
    /// Runs `selected`, each after the jobs that it needs. It is an error if nothing of it would run.
    pub fn build(&self, selected: &[&PlannedCell], executor: &dyn Executor) -> Result<Vec<CellResult>> {
        let selected = self.vet(selected)?;
        let lease = self.store.lease()?;
        let source = Source::new(self.plan.revision.clone(), &self.plan.project.id, &lease)?;
        let workflows = self.plan.workflows.iter();
        let mut flows: Vec<Flow> =
            workflows.map(|workflow| Flow::of_selected(workflow, self, &selected, self.interrupt)).collect();
        self.run_flows(&mut flows, executor, &source, &selected)
    }

    /// Runs the jobs that the cell needs, and returns the contexts that it then has.
    pub(crate) fn run_needs(&self, source: &Source, cell: &PlannedCell) -> Result<Context<'static>> {
        let is_needed =
            |job: &Job| cell.job().needs.iter().any(|need| need.value.eq_ignore_ascii_case(&job.id.value));
        let mut flows = [Flow::new(&cell.workflow, self, is_needed, self.interrupt)];
        self.run_flows(&mut flows, &Local, source, &[])?;
        Ok(flows[0].context_of(cell.job(), self))
    }

    /// The cell's contexts if the jobs that it needs count as done, without having run.
    pub(crate) fn context_without_needs(&self, cell: &PlannedCell) -> Context<'static> {
        Flow::new(&cell.workflow, self, |_| false, self.interrupt).context_of(cell.job(), self)
    }

    fn run_flows(
        &self,
        flows: &mut [Flow],
        executor: &dyn Executor,
        source: &Source,
        selected: &[&PlannedCell],
    ) -> Result<Vec<CellResult>> {
        std::thread::scope(|scope| {
            let mut schedule = Schedule::new(self, executor, source, selected, scope);
            loop {
                let mut is_over = true;
                for flow in &mut *flows {
                    // The scope waits for the cells that are running, so a fault must stop them.
                    is_over &= flow.advance(&mut schedule).inspect_err(|_| schedule.cancel_running())?;
                }
                if is_over {
                    return schedule.finish();
                }
                schedule.wait();
            }
        })
    }
}
