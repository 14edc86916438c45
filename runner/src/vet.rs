//! The checks of a selection that need nothing to have run.

use std::collections::BTreeSet;

use repro_core::{Error, Event, Result};
use repro_plan::{PlannedCell, no_such_step, step_names, why_not_started, with_matrix};

use crate::runner::Runner;

impl Runner<'_> {
    /// Returns the cells that the event starts, and says what is doubtful in their workflows.
    pub(crate) fn vet<'c>(&self, selected: &[&'c PlannedCell]) -> Result<Vec<&'c PlannedCell>> {
        let event = self.plan.event.name.as_deref().filter(|_| !self.options.force);
        let starts =
            |cell: &&PlannedCell| event.is_none_or(|event| cell.root().model().trigger(event).is_some());
        let (mut started, unstarted): (Vec<_>, Vec<_>) = selected.iter().copied().partition(starts);
        if let Some(cell) = unstarted.first().filter(|_| started.is_empty() || !self.options.all) {
            let events: Vec<&str> = cell.root().model().triggers.iter().map(|on| on.event.as_str()).collect();
            let message =
                format!("{} does not start on `{}`", cell.root().file.path, event.unwrap_or_default());
            return Err(Error::with_hint(
                message,
                format!("pass --force, or one of its events: {}", events.join(", ")),
            ));
        }
        self.planner().warn_about_config();
        let lacks_input = |cell: &&PlannedCell| cell.root().trigger.input_fault.is_some();
        if self.options.all && self.plan.event.inputs.is_empty() && !started.iter().all(lacks_input) {
            let paths: BTreeSet<_> =
                started.extract_if(.., |cell| lacks_input(cell)).map(|cell| &cell.root().file.path).collect();
            for path in paths {
                self.report(Event::Warning(&format!("{path} is skipped, because it needs an --input")));
            }
        }
        let mut workflows: Vec<_> = started.iter().map(|cell| cell.root()).collect();
        workflows.dedup_by_key(|workflow| std::ptr::from_ref(*workflow));
        for workflow in &workflows {
            if let Some(refusal) = &workflow.trigger.refusal {
                return Err(refusal.error());
            }
            workflow
                .file
                .diagnostics
                .iter()
                .for_each(|doubt| self.report(Event::Diagnostic(&workflow.file, doubt)));
            let filtered = why_not_started(self.plan, workflow).filter(|_| !self.options.force);
            if let Some(doubt) = &filtered {
                self.report(Event::Diagnostic(&workflow.file, doubt));
            }
            if let Some(fault) = &workflow.trigger.input_fault {
                return Err(workflow.file.error(fault.clone()));
            }
        }
        // An input or a step need only exist somewhere in the selection.
        let checks = workflows.iter().map(|workflow| workflow.trigger.check_names(&self.plan.event));
        checks.reduce(Result::or).transpose()?;
        for wanted in &self.options.skip {
            let related = self
                .plan
                .cells
                .iter()
                .filter(|cell| workflows.iter().any(|one| std::ptr::eq(*one, cell.root())));
            let names: Vec<String> = related
                .flat_map(|cell| {
                    step_names(cell.steps(), &with_matrix(&self.plan.context(&cell.workflow), &cell.cell))
                })
                .flatten()
                .collect();
            // What a call leads to may be known only when it is run.
            if !names.contains(wanted) && !started.iter().any(|cell| cell.call().is_some()) {
                return Err(no_such_step(wanted, &names));
            }
        }
        Ok(started)
    }
}
