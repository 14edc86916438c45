//! Calls of reusable workflows.

use std::collections::BTreeMap;
use std::sync::Arc;

use repro_cache::Lease;
use repro_workflow::expr::Context;
use repro_workflow::{
    Diagnostic, InputKind, JobBody, MAX_FILE_BYTES, Object, Value, WorkflowCall, check_calls,
};

use crate::actions::Place;
use crate::plan::PlannedWorkflow;
use crate::project::decode;
use crate::{Error, Plan, PlannedCell, Result, Runner, Secrets, WorkflowFile, fetch};

/// GitHub's limit.
const MAX_DEPTH: usize = 10;

/// Gives a file, by its repository, ref and path.
type ReadRemote<'a> = &'a dyn Fn(&str, &str, &str) -> Result<Option<Vec<u8>>>;

/// What a called workflow has of its call.
pub struct Caller {
    pub cell: PlannedCell,
    /// Those of the calling cell.
    pub contexts: Object,
    pub inputs: Object,
    /// The repository and the ref that the called file is in, unless it is the project's.
    pub home: Option<(String, String)>,
}

impl PlannedCell {
    pub(crate) fn call(&self) -> Option<&WorkflowCall> {
        if let JobBody::Call(call) = &self.job().body { Some(call) } else { None }
    }

    /// Where the called file is, with its path for a folder.
    pub(crate) fn called_place(&self, call: &WorkflowCall) -> Result<Place> {
        let (uses, home) = (&call.uses.value, self.workflow.home());
        match (uses.strip_prefix("./").or(uses.strip_prefix("$/")), home, uses.split_once('@')) {
            (Some(path), None, _) => Ok(Place::Beside(path.into())),
            (Some(path), Some((repository, git_ref)), _) => {
                Ok(Place::remote(&format!("{repository}/{path}"), git_ref))
            }
            (None, _, Some((name, git_ref))) => Ok(Place::remote(name, git_ref)),
            _ => Err(self.file().error(
                Diagnostic::error(call.uses.span, format!("`{uses}` names no workflow")).hint(
                    "write `./.github/workflows/FILE` or `owner/repository/.github/workflows/FILE@ref`",
                ),
            )),
        }
    }
}

impl PlannedWorkflow {
    /// Itself, its caller's, and so on up to the one that the event started.
    pub fn lineage(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |workflow| Some(&*workflow.caller.as_ref()?.cell.workflow))
    }

    pub fn home(&self) -> Option<&(String, String)> {
        self.caller.as_ref()?.home.as_ref()
    }

    /// The secrets that it sees, if they are not just those that the user gave.
    pub fn passed_secrets(&self, given: &Secrets) -> Result<Option<Secrets>> {
        let Some(Caller { cell, contexts, .. }) = &self.caller else { return Ok(None) };
        let (outer, passed) =
            (cell.workflow.passed_secrets(given)?, cell.call().and_then(|call| call.secrets.as_ref()));
        if passed.is_some_and(|passed| passed.literal().is_some()) {
            return Ok(outer);
        }
        let context =
            Context::new(contexts.clone()).with("secrets", outer.as_ref().unwrap_or(given).context());
        let pairs = passed
            .map(|passed| passed.pairs(&context))
            .transpose()
            .map_err(|fault| cell.file().error(fault))?;
        Ok(Some(given.passing(pairs.unwrap_or_default())))
    }
}

impl Secrets {
    /// For each of these, the name that the same value has among `given`, else its own.
    pub(crate) fn names_in(&self, given: &Self) -> BTreeMap<String, String> {
        let original =
            |name: &String| given.names().into_iter().find(|other| given.get(other) == self.get(name));
        self.names().into_iter().map(|name| (name.clone(), original(&name).unwrap_or(name))).collect()
    }
}

impl Plan {
    /// The workflow that the cell calls.
    pub(crate) fn called(
        &self,
        (cell, call): (&PlannedCell, &WorkflowCall),
        context: &Context,
        read: ReadRemote,
    ) -> Result<Arc<PlannedWorkflow>> {
        let fault = |message: String| cell.file().error(Diagnostic::error(call.uses.span, message));
        if cell.workflow.lineage().count() > MAX_DEPTH {
            return Err(fault(format!("reusable workflows nest over {MAX_DEPTH} deep")));
        }
        let (path, home, bytes) = match cell.called_place(call)? {
            Place::Remote { repository, git_ref, folder } => {
                let bytes = read(&repository, &git_ref, &folder)?;
                (format!("{repository}/{folder}@{git_ref}"), Some((repository, git_ref)), bytes)
            }
            Place::Beside(path) | Place::Workspace(path) | Place::Replaced(path) => {
                let bytes =
                    self.project.file_in(path.as_ref(), &self.revision, &cell.workflow.trigger.tested);
                (path, None, bytes.ok())
            }
        };
        let bytes = bytes.ok_or_else(|| fault(format!("there is no workflow {path}")))?;
        let file = Arc::new(WorkflowFile::parse(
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
        let mut is_first = true;
        let mut only_this =
            |uses: &str| (uses == call.uses.value && std::mem::take(&mut is_first)).then(|| model.clone());
        let alone =
            repro_workflow::Workflow { jobs: vec![cell.job().clone()], ..cell.workflow.model().clone() };
        if let Some(fault) = check_calls(&alone, &mut only_this).into_iter().find(Diagnostic::is_error) {
            return Err(cell.file().error(fault));
        }

        let context = crate::job::with_matrix(context, cell);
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

impl Runner<'_> {
    /// The workflow that the cell calls, fetched and pinned if it is another repository's.
    pub(crate) fn called(
        &self,
        lease: &Lease,
        call: (&PlannedCell, &WorkflowCall),
        context: &Context,
    ) -> Result<Arc<PlannedWorkflow>> {
        let read = |repository: &str, git_ref: &str, path: &str| {
            let tree = self.fetch(lease, call.0.cell.id.as_str(), repository, git_ref)?.digest;
            fetch::file_in(self.store, &self.store.read_tree(tree).map_err(Error::from)?, "", path)
        };
        self.plan.called(call, context, &read)
    }
}
