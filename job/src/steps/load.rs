//! Reads the definition of an action that is made of files.

use std::path::{Path, PathBuf};

use repro_builtins::ActionLocation;
use repro_core::{SourceFile, StepError, StepResult, absent_as_none, plain_path};
use repro_plan::fetch::name_of;
use repro_plan::{Definition, MAX_DEPTH};
use repro_workflow::{ActionFile, Diagnostic, DockerAction, MAX_FILE_BYTES, Runs, Step, StepBody};

use super::{LoadedAction, StepRunner};
use crate::effects::Effects;
use crate::handler::Handler;

impl<'a, H: Handler<'a>> StepRunner<'a, H> {
    pub(super) fn load(&mut self, step: &Step, location: ActionLocation) -> StepResult<LoadedAction> {
        let StepBody::Uses { action, .. } = &step.body else {
            return Err(StepError::failed("the step uses no action"));
        };
        let fault =
            |text: &str| Diagnostic::error(action.span, format!("the action {} {text}", action.value));
        let location = location.named_by(self.state.scopes.last().map(|outer| &outer.location));
        let root = self.with_handler(&mut Effects::default(), self.limits, |handler, step| {
            handler.action_root(&location, step)
        })?;
        let (within, shown) = match &location {
            ActionLocation::Workspace(folder)
            | ActionLocation::Replaced(folder)
            | ActionLocation::Beside(folder) => (folder, folder.clone()),
            ActionLocation::Remote { repository, git_ref, folder } => {
                (folder, format!("{}/{folder}", name_of(repository, git_ref)))
            }
        };
        let folder = plain_path(&root.join(within)).unwrap_or_default();
        let is_same = |(name, value): &(&str, String)| *name == "action_path" && folder == Path::new(value);
        if self.state.scopes.iter().flat_map(|outer| &outer.github).any(is_same) {
            return Err(fault("uses itself").into());
        }
        if self.state.scopes.len() >= MAX_DEPTH {
            return Err(fault(&format!("lies within {MAX_DEPTH} others, which is the limit")).into());
        }
        let files = self.handler.files();
        let read = |name: &str| Ok(absent_as_none(files.read(&folder.join(name), MAX_FILE_BYTES as u64))?);
        match Definition::read(&shown, read)? {
            Some(definition) => Ok(LoadedAction { location, folder, definition }),
            None if files.metadata(&folder.join("Dockerfile")).is_ok() => {
                Ok(self.docker_action(location, folder, "Dockerfile".into()))
            }
            None if matches!(location, ActionLocation::Workspace(_)) && files.metadata(&folder).is_err() => {
                let hint = "an earlier step must check the project out, or write the action";
                Err(fault("is not in the workspace").hint(hint).into())
            }
            None => Err(fault("has no action.yml").into()),
        }
    }

    /// Makes up the definition of an action that is only an image or a Dockerfile.
    pub(super) fn docker_action(
        &self,
        location: ActionLocation,
        folder: PathBuf,
        image: String,
    ) -> LoadedAction {
        let runs = Runs::Docker(DockerAction { image, ..DockerAction::default() }.into());
        let file = SourceFile::new(self.file().path.clone(), String::new()).into();
        LoadedAction {
            location,
            folder,
            definition: Definition { file, action: ActionFile { inputs: Vec::new(), runs } },
        }
    }
}
