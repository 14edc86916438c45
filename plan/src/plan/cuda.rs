//! Finds the versions of CUDA in a plan, which `repro doctor` compares with the host's driver.

use std::collections::BTreeMap;

use repro_envs::CudaVersion;
use repro_workflow::{JobBody, StepBody};

use super::Plan;
use crate::{PlannedCell, with_matrix};

impl Plan {
    /// Returns the cell's CUDA. It comes from `repro.toml`, from `Jimver/cuda-toolkit`, or from the tag of an image named
    /// `cuda`.
    pub(super) fn cuda_of(&self, cell: &PlannedCell) -> Option<CudaVersion> {
        let JobBody::Steps(body) = &cell.job().body else { return None };
        let context = with_matrix(&self.context(&cell.workflow), &cell.cell);
        let of_action = body.steps.iter().find_map(|step| match &step.body {
            StepBody::Uses { action, with }
                if action.value.to_string().to_lowercase().starts_with("jimver/cuda-toolkit") =>
            {
                with.as_ref()?.get("cuda")?.text(&context).ok()
            }
            _ => None,
        });
        let image =
            body.container.as_ref().and_then(|own| own.get("image").unwrap_or(own).text(&context).ok());
        let of_image =
            image.and_then(|name| Some(name.split_once("/cuda:")?.1.split('-').next()?.to_owned()));
        let declared = self.declared(&cell.cell, &context).ok()?.spec.cuda;
        declared.or_else(|| CudaVersion::parse(&of_action.or(of_image)?))
    }

    /// Maps each major version of CUDA in use to the first cell that has it.
    pub fn cuda_versions(&self) -> BTreeMap<u32, String> {
        let of_cell = |cell: &PlannedCell| Some((self.cuda_of(cell)?.major, cell.cell.id.to_string()));
        // A later entry replaces an earlier one in the map, so the first cell must come last.
        self.cells.iter().rev().filter_map(of_cell).collect()
    }
}
