//! Brings the files of actions into the sandbox.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use repro_cache::{Content, Lease, Tree};
use repro_envs::Spec;
use repro_model::LockedAction;
use repro_workflow::{Diagnostic, MAX_FILE_BYTES, Step, StepBody};

use super::staged::Staged;
use super::{Job, Request, StepError, StepResult};
use crate::actions::{Definition, MAX_DEPTH, Place, plain_path};
use crate::caching::write_tree;
use crate::fetch::name_of;
use crate::glob::absent_as_none;
use crate::{Error, Event, Result, named};

pub const FOLDER: &str = "/home/runner/work/_actions";
/// In a record, the names of the project's files, and of those of the repository that the workflow is in.
const PROJECT: &str = ".";
const HOME_OF_WORKFLOW: &str = "$";
/// The same files, as the context of an image.
const CONTEXT: &str = "context";

#[derive(Default)]
pub struct Actions {
    /// Why a repository could not be fetched. That counts only if a step that uses it is reached.
    unfetched: HashMap<String, Error>,
    /// The JavaScript actions that have begun.
    pub staged: HashMap<String, Staged>,
    /// Those whose `pre` has had its turn.
    pub offered_pre: HashSet<String>,
}

/// An action whose files are in the sandbox.
#[derive(Clone)]
pub struct Loaded {
    pub place: Place,
    pub folder: PathBuf,
    pub definition: Definition,
}

impl Actions {
    /// Fetches and pins the actions of the steps that may run. Returns the cell's spec with the tools that they name.
    pub fn fetch_ahead(request: &Request, lease: &Lease) -> (Self, Spec) {
        let (runner, mut actions, mut spec) =
            (request.runner, Self::default(), request.declared.spec.clone());
        let mut read = |place: &Place| {
            if let Place::Remote { repository, git_ref, .. } = place
                && let name = name_of(repository, git_ref)
                && !actions.unfetched.contains_key(&name)
                && let Err(fault) = runner.fetch(lease, request.cell.cell.id.as_str(), repository, git_ref)
            {
                runner.report(Event::Warning(&format!(
                    "a step that uses {name} will fail if it is reached: {fault}"
                )));
                actions.unfetched.insert(name, fault);
            }
            Definition::peek(runner, place).ok()?
        };
        if request.repeat.is_none() {
            named::add_to(&mut spec, request, &mut read);
        }
        let Spec { compilers, tools, packaged, .. } = spec;
        (actions, Spec { compilers, tools, packaged, ..request.declared.spec.clone() })
    }

    pub fn lacks(&self, place: &Place) -> bool {
        matches!(place, Place::Remote { repository, git_ref, .. } if self.unfetched.contains_key(&name_of(repository, git_ref)))
    }

    pub fn first_fault(&mut self) -> Option<Error> {
        self.unfetched.drain().min_by(|(one, _), (other, _)| one.cmp(other)).map(|(_, fault)| fault)
    }
}

impl Loaded {
    /// Its properties of the `github` context.
    pub fn github(&self) -> Vec<(&'static str, String)> {
        let (repository, git_ref) = match &self.place {
            Place::Remote { repository, git_ref, .. } => (repository.clone(), git_ref.clone()),
            _ => Default::default(),
        };
        vec![
            ("action_path", self.folder.display().to_string()),
            ("action_repository", repository),
            ("action_ref", git_ref),
        ]
    }
}

impl Job<'_> {
    pub(super) fn load(&mut self, step: &Step, place: Place) -> StepResult<Loaded> {
        let StepBody::Uses { action, .. } = &step.body else {
            return Err(StepError::failed("the step uses no action"));
        };
        let fault =
            |text: &str| Diagnostic::error(action.span, format!("the action {} {text}", action.value));
        let place = place.named_by(self.state.scopes.last().map(|outer| &outer.place));
        let (root, within, shown) = match &place {
            Place::Workspace(folder) => (self.state.workspace().to_owned(), folder, folder.clone()),
            Place::Replaced(folder) => (self.lay_out(PROJECT, None)?, folder, folder.clone()),
            Place::Beside(folder) => (
                self.lay_out(HOME_OF_WORKFLOW, self.request.cell.workflow.home().cloned())?,
                folder,
                folder.clone(),
            ),
            Place::Remote { repository, git_ref, folder } => {
                let name = name_of(repository, git_ref);
                (
                    self.lay_out(&name, Some((repository.clone(), git_ref.clone())))?,
                    folder,
                    format!("{name}/{folder}"),
                )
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
        let files = self.machine.sandbox.files();
        let read = |name: &str| Ok(absent_as_none(files.read(&folder.join(name), MAX_FILE_BYTES as u64))?);
        match Definition::read(&shown, read)? {
            Some(definition) => Ok(Loaded { place, folder, definition }),
            None if files.metadata(&folder.join("Dockerfile")).is_ok() => {
                Ok(self.docker_action(place, folder, "Dockerfile".into()))
            }
            None if matches!(place, Place::Workspace(_)) && files.metadata(&folder).is_err() => {
                Err(fault("is not in the workspace")
                    .hint("an earlier step must check the project out, or write the action")
                    .into())
            }
            None => Err(fault("has no action.yml").into()),
        }
    }

    /// Writes a repository's files, or the project's, unless they are there. Returns their folder.
    fn lay_out(&mut self, name: &str, remote: Option<(String, String)>) -> StepResult<PathBuf> {
        let own = if name == PROJECT {
            "_project".into()
        } else {
            name.replace('@', "/").replace('$', "_workflow")
        };
        let folder = Path::new(FOLDER).join(own);
        if !self.inputs.actions.contains_key(name) {
            let pin = self.actions.unfetched.remove(name).map_or_else(|| self.files_of(name, remote), Err)?;
            write_tree(
                self.lease,
                &self.lease.store().read_tree(pin.digest)?,
                (self.machine.sandbox.files(), &folder),
                &self.limits,
            )?;
            self.inputs.actions.insert(name.into(), pin);
        }
        Ok(folder)
    }

    /// The project's files, whatever steps have done to their checkout.
    pub(super) fn sources(&mut self) -> Result<Tree> {
        let pin =
            self.inputs.actions.get(CONTEXT).cloned().map_or_else(|| self.files_of(CONTEXT, None), Ok)?;
        Ok(self.lease.store().read_tree(self.inputs.actions.entry(CONTEXT.into()).or_insert(pin).digest)?)
    }

    fn files_of(&self, name: &str, remote: Option<(String, String)>) -> Result<LockedAction> {
        let (Request { runner, source, cell, repeat, .. }, lease) = (self.request, self.lease);
        let digest =
            match (repeat.map(|repeat| (repeat.of.inputs.actions.get(name), repeat.is_replay())), remote) {
                (Some((Some(pin), _)), _) => {
                    let edited =
                        repeat.and_then(|repeat| repeat.own_actions).filter(|_| pin.commit.is_empty());
                    let digest = edited.unwrap_or(pin.digest);
                    return Ok(lease
                        .require(Content::Tree(digest))
                        .map(|()| LockedAction { digest, ..pin.clone() })?);
                }
                (None | Some((_, false)), Some((repository, git_ref))) => {
                    return runner.fetch(lease, cell.cell.id.as_str(), &repository, &git_ref);
                }
                (Some(_), _) => return Err(Error::input("the run's record does not have this action")),
                _ => source.store_files(
                    &cell.workflow.trigger.tested.sha,
                    self.log.masker.screen(),
                    &|| self.limits.stop().is_some(),
                )?,
            };
        Ok(LockedAction { commit: String::new(), digest })
    }
}
