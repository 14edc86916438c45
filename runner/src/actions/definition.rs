//! An action that is made of files, and its `action.yml`.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use repro_workflow::expr::Context;
use repro_workflow::{
    ActionFile, Diagnostic, MAX_FILE_BYTES, Object, Runs, Span, Step, StepBody, Template, parse_action,
};

use super::Place;
use crate::project::decode;
use crate::{Error, Result, Runner, WorkflowFile};

/// GitHub's limit on actions within actions.
pub const MAX_DEPTH: usize = 10;

#[derive(Clone)]
pub struct Definition {
    pub file: Arc<WorkflowFile>,
    pub action: ActionFile,
}

/// The path without `.` and `..`, unless it leads above its start.
pub fn plain_path(path: &Path) -> Option<PathBuf> {
    path.components().try_fold(PathBuf::new(), |mut plain, part| match part {
        Component::ParentDir => plain.pop().then_some(plain),
        Component::CurDir => Some(plain),
        _ => Some(plain.join(part)),
    })
}

impl Definition {
    /// `read` is given a file's name within the action's folder, which messages call `shown`.
    pub fn read(shown: &str, read: impl Fn(&str) -> Result<Option<Vec<u8>>>) -> Result<Option<Self>> {
        for name in ["action.yml", "action.yaml"] {
            let Some(bytes) = read(name)? else { continue };
            let path = format!("{}/{name}", shown.trim_end_matches('/')).trim_start_matches("./").to_owned();
            let source = decode(bytes.as_slice(), path.as_ref(), MAX_FILE_BYTES)?;
            let (action, diagnostics) = parse_action(&source);
            let file = Arc::new(WorkflowFile { path, source, workflow: None, diagnostics });
            return match (action, file.diagnostics.iter().find(|fault| fault.is_error())) {
                (Some(action), _) => Ok(Some(Self { file, action })),
                (None, fault) => {
                    Err(fault.map_or_else(|| Error::input(&file.path), |fault| file.error(fault.clone())))
                }
            };
        }
        Ok(None)
    }

    /// As far as the project, the lock and the store tell before anything runs.
    pub fn peek(runner: &Runner, place: &Place) -> Result<Option<Self>> {
        match place {
            Place::Workspace(folder) | Place::Beside(folder) | Place::Replaced(folder) => {
                Self::read(folder, |name| {
                    let path = plain_path(&Path::new(folder).join(name));
                    Ok(path.and_then(|path| runner.plan.project.file(&path, &runner.plan.revision).ok()))
                })
            }
            Place::Remote { repository, git_ref, folder } => {
                let name = crate::fetch::name_of(repository, git_ref);
                let tree =
                    runner.options.pins.action(&name).and_then(|pin| runner.store.read_tree(pin.digest).ok());
                let read = |file: &str| {
                    crate::fetch::file_in(
                        runner.store,
                        tree.as_ref().unwrap_or(&Default::default()),
                        folder,
                        file,
                    )
                };
                Self::read(&format!("{name}/{folder}"), read)
            }
        }
    }

    pub fn steps(&self) -> &[Step] {
        if let Runs::Composite { steps, .. } = &self.action.runs { steps } else { &[] }
    }

    /// Whether the default of an input is `github.token`.
    pub fn takes_token(&self) -> bool {
        let defaults = self.action.inputs.iter().filter_map(|input| input.default.as_ref());
        defaults
            .flat_map(|default| default.properties_of("github"))
            .any(|name| name.value.eq_ignore_ascii_case("token"))
    }

    /// Its inputs: those that the step gives, and the defaults of the others.
    pub fn inputs(&self, given: Vec<(String, String)>, context: &Context) -> Result<Object> {
        let mut inputs: Object = given.into_iter().collect();
        for input in &self.action.inputs {
            if inputs.get(&input.name.value).is_none() {
                let default = input.default.as_ref().map(|default| default.text(context)).transpose();
                inputs.set(
                    &input.name.value,
                    default.map_err(|fault| self.file.error(fault))?.unwrap_or_default(),
                );
            }
        }
        Ok(inputs)
    }

    /// Its inputs before anything has run, and those of them that no run can change.
    pub fn foresee(&self, with: Option<&Template>, context: &Context) -> (Object, Object) {
        let given = with.map_or(Ok(Vec::new()), |with| with.pairs(context));
        let is_open = |name: &str| {
            let written = with.and_then(|with| with.get(name));
            given.is_err()
                || written.is_some_and(|value| {
                    ["steps", "needs", "secrets", "env"].iter().any(|it| value.reads(it))
                })
        };
        let inputs = self.inputs(given.clone().unwrap_or_default(), context).unwrap_or_default();
        let known = inputs
            .iter()
            .filter(|(name, _)| !is_open(name))
            .map(|(name, value)| (name, value.clone()))
            .collect();
        (inputs, known)
    }

    /// What is wrong with the step's inputs. As on GitHub, the action runs all the same.
    pub fn doubts(&self, step: &Step) -> Vec<Diagnostic> {
        let StepBody::Uses { action, with } = &step.body else { return Vec::new() };
        let Some(given) = with.as_ref().map_or(Some(Vec::new()), |with| with.keys()) else {
            return Vec::new();
        };
        let names = || self.action.inputs.iter().map(|input| input.name.value.as_str());
        let warning =
            |span: Span, text: String| Diagnostic::warning(span, format!("{} {text}", action.value));
        let lacking = self.action.inputs.iter().filter(|input| {
            input.required
                && input.default.is_none()
                && !given.iter().any(|key| key.value.eq_ignore_ascii_case(&input.name.value))
        });
        let is_dockers = |key: &str| {
            matches!(self.action.runs, Runs::Docker(_))
                && ["args", "entrypoint"].contains(&&*key.to_lowercase())
        };
        let unknown = given.iter().filter(|key| {
            !is_dockers(&key.value) && !names().any(|name| name.eq_ignore_ascii_case(&key.value))
        });
        (lacking.map(|input| {
            warning(action.span, format!("requires the input `{}`, which is not given", input.name.value))
        }))
        .chain(unknown.map(|key| {
            warning(key.span, format!("has no input `{}`", key.value)).suggest(&key.value, names())
        }))
        .collect()
    }
}
