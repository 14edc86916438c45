//! Finds what a plan's cells will fetch first, whose servers `repro doctor` checks.

use repro_envs::Spec;
use repro_workflow::JobBody;

use super::Plan;
use crate::{PlannedCell, with_matrix};

impl Plan {
    fn runnable_cells(&self) -> impl Iterator<Item = &PlannedCell> {
        self.cells.iter().filter(|cell| self.why_left_out(cell).is_none())
    }

    /// Returns the environment of each cell that runs here on a base, and not in a container.
    pub fn specs_on_bases(&self) -> Vec<Spec> {
        let spec = |cell: &PlannedCell| {
            let JobBody::Steps(body) = &cell.job().body else { return None };
            let context = with_matrix(&self.context(&cell.workflow), &cell.cell);
            let spec = self.declared(&cell.cell, &context).ok()?.spec;
            body.container.is_none().then(|| Spec { cuda: self.cuda_of(cell), ..spec })
        };
        self.runnable_cells().filter_map(spec).collect()
    }

    /// Whether a cell that runs here has a container or a service.
    pub fn has_images(&self) -> bool {
        self.runnable_cells().any(|cell| {
            matches!(&cell.job().body, JobBody::Steps(body) if body.container.is_some() || body.services.is_some())
        })
    }
}
