//! Calls of reusable workflows.

use std::sync::Arc;

use repro_builtins::ActionLocation;
use repro_core::{Result, SourceFile, decode};
use repro_workflow::expr::Context;
use repro_workflow::{Diagnostic, InputKind, MAX_FILE_BYTES, Object, Value, WorkflowCall, check_calls};

use super::Plan;
use crate::{Caller, PlannedCell, PlannedWorkflow, with_matrix};

/// GitHub's limit on nested calls of workflows.
const MAX_DEPTH: usize = 10;

/// Reads a file of another repository, given the repository, the ref and the path.
type ReadRemote<'a> = &'a dyn Fn(&str, &str, &str) -> Result<Option<Vec<u8>>>;

impl Plan {
    /// Reads and checks the workflow that the cell calls, and evaluates its inputs.
    pub fn called(
        &self,
        cell: &PlannedCell,
        call: &WorkflowCall,
        context: &Context,
        read: ReadRemote,
    ) -> Result<Arc<PlannedWorkflow>> {
        let fault = |message: String| cell.file().error(Diagnostic::error(call.uses.span, message));
        if cell.workflow.lineage().count() > MAX_DEPTH {
            return Err(fault(format!("reusable workflows nest over {MAX_DEPTH} deep")));
        }
        let (path, home, bytes) = match cell.called_place(call)? {
            ActionLocation::Remote { repository, git_ref, folder } => {
                let bytes = read(&repository, &git_ref, &folder)?;
                (format!("{repository}/{folder}@{git_ref}"), Some((repository, git_ref)), bytes)
            }
            ActionLocation::Beside(path)
            | ActionLocation::Workspace(path)
            | ActionLocation::Replaced(path) => {
                let bytes =
                    self.project.file_in(path.as_ref(), &self.revision, &cell.workflow.trigger.tested);
                let bytes = repro_core::absent_as_none(bytes)
                    .map_err(|cause| fault(format!("cannot read {path}: {cause}")))?;
                (path, None, bytes)
            }
        };
        let bytes = bytes.ok_or_else(|| fault(format!("there is no workflow {path}")))?;
        let file = Arc::new(SourceFile::parse(
            path.clone(),
            decode(bytes.as_slice(), path.as_ref(), MAX_FILE_BYTES)?,
        ));
        let Some(model) = &file.workflow else {
            return Err(file
                .diagnostics
                .iter()
                .find(|one| one.is_error())
                .map_or_else(|| fault(path), |one| file.error(one.clone())));
        };
        // The call is checked alone, and the callee is given only once, so that its own calls are not followed.
        let mut is_first = true;
        let mut only_this =
            |uses: &str| (uses == call.uses.value && std::mem::take(&mut is_first)).then(|| model.clone());
        let alone =
            repro_workflow::Workflow { jobs: vec![cell.job().clone()], ..cell.workflow.model().clone() };
        if let Some(fault) = check_calls(&alone, &mut only_this).into_iter().find(Diagnostic::is_error) {
            return Err(cell.file().error(fault));
        }

        let context = with_matrix(context, &cell.cell);
        let given = call
            .with
            .as_ref()
            .map(|with| with.evaluate(&context))
            .transpose()
            .map_err(|fault| cell.file().error(fault))?;
        let mut inputs = Object::default();
        for input in model.trigger("workflow_call").iter().flat_map(|trigger| &trigger.inputs) {
            let name = &input.name.value;
            let given =
                given.as_ref().map(|given| given.get(name).clone()).filter(|value| *value != Value::Null);
            let default = || input.default.as_ref().map(|default| default.evaluate(&context)).transpose();
            let value =
                given.map_or_else(default, |given| Ok(Some(given))).map_err(|fault| file.error(fault))?;
            let text = value
                .as_ref()
                .map(Value::text)
                .filter(|text| !text.is_empty() || input.kind == InputKind::Text);
            let optional = repro_workflow::Input { required: false, ..input.clone() };
            let typed = crate::trigger::typed(&optional, text.as_deref());
            inputs
                .set(name, typed.map_err(|expected| fault(format!("the input `{name}` needs {expected}")))?);
        }
        Ok(Arc::new(PlannedWorkflow {
            file,
            short_name: cell.cell.id.to_string(),
            trigger: cell.workflow.trigger.clone(),
            build: cell.workflow.build.clone(),
            caller: Some(Caller { cell: cell.clone(), contexts: context.values, inputs, home }),
        }))
    }
}
