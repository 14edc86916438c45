//! The cells that a selector names.

use repro_core::{Error, Result};
use repro_workflow::{Cell, Selector, nearest};

use super::Plan;
use crate::PlannedCell;

/// How many cells a message lists.
const MAX_LISTED: usize = 30;

impl Plan {
    /// Selects all cells. Those of workflows that only a call can start are left out, unless there are no others.
    pub fn select_all(&self) -> Vec<&PlannedCell> {
        let is_started = |cell: &&PlannedCell| {
            self.event.name.is_some()
                || cell.root().model().triggers.iter().any(|on| on.event != "workflow_call")
        };
        let started: Vec<_> = self.cells.iter().filter(is_started).collect();
        if started.is_empty() { self.cells.iter().collect() } else { started }
    }

    /// Returns the planned cells, and then the presumed ones.
    pub fn selectable(&self) -> impl Iterator<Item = &PlannedCell> {
        self.cells.iter().chain(&self.presumed)
    }

    /// Makes `id` selectable if it lies below a cell that stands in for others. The presumed cell is that stand-in under
    /// the longer id, so it selects only what has that id.
    pub fn presume(&mut self, id: &str) {
        let id = as_id(id);
        let presumed = self.cells.iter().filter(|cell| cell.is_stand_in()).find_map(|above| {
            let cell = Cell { id: above.cell.id.extended_to(id)?, ..above.cell.clone() };
            Some(PlannedCell { cell, ..above.clone() })
        });
        self.presumed.extend(presumed);
    }

    /// Selects the one cell that `selector` names.
    pub fn select_one(&self, selector: &str) -> Result<&PlannedCell> {
        match self.select(selector)?.as_slice() {
            [cell] => Ok(cell),
            many => Err(Error::with_hint(
                format!("`{selector}` matches {} cells:{}", many.len(), listed(many.iter().copied())),
                "name one of them, or add --all",
            )),
        }
    }

    /// Selects the cells that `selector` matches, and fails if there are none.
    pub fn select(&self, selector: &str) -> Result<Vec<&PlannedCell>> {
        // A call's own name and matrix values select the cells that it leads to.
        let all: Vec<&PlannedCell> = self.calls.iter().chain(&self.cells).collect();
        let named = Selector(selector).select(&all, |planned| &planned.cell);
        let found: Vec<_> = self
            .cells
            .iter()
            .filter(|cell| named.iter().any(|one| one.covers(cell.cell.id.as_str())))
            .collect();
        if !found.is_empty() {
            return Ok(found);
        }
        if let Some(cell) = self.presumed.iter().find(|cell| cell.cell.id.as_str() == as_id(selector)) {
            return Ok(vec![cell]);
        }
        for file in &self.files {
            if let Some(cause) =
                file.workflow.as_ref().and_then(|workflow| Selector(selector).lost_zero(workflow))
            {
                return Err(file.error(cause));
            }
        }
        let names = self
            .cells
            .iter()
            .flat_map(|planned| [planned.cell.id.as_str(), &planned.cell.name, &planned.cell.job]);
        let hint = nearest(selector, names).map(|name| format!("did you mean `{name}`?"));
        let others = if self.cells.is_empty() {
            String::new()
        } else {
            format!(". The cells are:{}", listed(&self.cells))
        };
        Err(Error::Input { message: format!("no cell matches `{selector}`{others}"), hint })
    }
}

fn as_id(selector: &str) -> &str {
    selector.trim().trim_end_matches('/')
}

fn listed<'a>(cells: impl IntoIterator<Item = &'a PlannedCell>) -> String {
    let cells: Vec<&Cell> = cells.into_iter().map(|planned| &planned.cell).collect();
    let width = cells.iter().take(MAX_LISTED).map(|cell| cell.id.as_str().len()).max().unwrap_or(0);
    let lines = cells.iter().take(MAX_LISTED).map(|cell| format!("\n  {:width$}  {}", cell.id, cell.name));
    let more = (cells.len() > MAX_LISTED).then(|| format!("\n  and {} more", cells.len() - MAX_LISTED));
    lines.chain(more).collect()
}
