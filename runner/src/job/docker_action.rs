//! Docker actions, and `uses: docker://`.

use std::path::{Path, PathBuf};

use repro_workflow::{ActionFile, DockerAction, Runs};

use super::action_files::Loaded;
use super::baseline::{OF_CI, owned};
use super::guest::Visit;
use super::process::Launch;
use super::staged::Stage;
use super::{Job, StepError, StepResult};
use crate::actions::{Definition, Place};
use crate::containers::{Build, ContextPlace, Volume, parse_name};
use crate::github::{CONTAINER_HOME, TEMP};

const WORKSPACE: &str = "/github/workspace";

impl<'a> Job<'a> {
    /// An action that has no `action.yml`.
    pub(super) fn docker_action(&self, place: Place, folder: PathBuf, image: String) -> Loaded {
        let runs = Runs::Docker(DockerAction { image, ..DockerAction::default() }.into());
        let file = crate::WorkflowFile {
            path: self.file().path.clone(),
            source: String::new(),
            workflow: None,
            diagnostics: Vec::new(),
        };
        Loaded {
            place,
            folder,
            definition: Definition { file: file.into(), action: ActionFile { inputs: Vec::new(), runs } },
        }
    }

    pub(super) fn contained(&mut self, action: &DockerAction, stage: Stage<'_, 'a>) -> StepResult<Launch> {
        let Stage { loaded, script, inputs, env, own, limits, step } = stage;
        let image = match action.image.strip_prefix("docker://") {
            Some(name) => self.find_image(&parse_name(name)?, step)?,
            None => {
                let file = loaded.folder.join(&action.image);
                let context = ContextPlace::Folder(file.parent().unwrap_or(&file).into());
                self.make_image(&Build { context, file: Some(file), ..Build::default() }, limits, step)?
            }
        };
        let evaluated = self.with_context(&env, |context| {
            let context = &context.with("inputs", inputs.clone());
            let arguments = action.args.as_ref().map(|args| args.evaluate(context)).transpose()?;
            Ok((arguments, action.env.as_ref().map(|env| env.pairs(context)).transpose()?))
        });
        let (arguments, of_action) = evaluated.map_err(|fault| loaded.definition.file.error(fault))?;
        let input =
            |name| inputs.get(name).map(|value| value.text().into_owned()).filter(|text| !text.is_empty());
        let arguments = match arguments {
            Some(list) => list.leaves().iter().map(|word| word.text().into()).collect(),
            None => shlex::split(&input("args").unwrap_or_default())
                .ok_or(StepError::failed("a quote in `args` is not closed"))?,
        };

        // A folder comes before those that hold it.
        let mounts = [
            (self.state.workspace().display().to_string(), WORKSPACE),
            (format!("{TEMP}/_github_home"), CONTAINER_HOME),
            (format!("{TEMP}/_github_workflow"), "/github/workflow"),
            (format!("{TEMP}/_runner_file_commands"), "/github/file_commands"),
            (TEMP.into(), "/github/runner_temp"),
        ];
        let moved = |value: &str| {
            let within = |(outside, inside): &(String, &str)| {
                Some(repro_cache::joined(inside.as_ref(), Path::new(value).strip_prefix(outside).ok()?))
            };
            mounts.iter().find_map(within).map_or(value.into(), |path| path.display().to_string())
        };
        let fixed = owned(OF_CI.into_iter().chain([("HOME", CONTAINER_HOME)]));
        let all = self.state.variables_above(fixed, of_action.into_iter().flatten().chain(env));
        let volume = |(source, target): &(String, &str)| Volume {
            source: Some(source.clone()),
            target: target.into(),
            is_writable: true,
        };
        self.visit(Visit {
            entrypoint: script.map(String::from).or(action.entrypoint.clone()).or(input("entrypoint")),
            env: all.into_iter().chain(own).map(|(name, value)| (name, moved(&value))).collect(),
            directory: Some(WORKSPACE.into()),
            volumes: mounts.iter().map(volume).collect(),
            image,
            arguments,
            ..Visit::default()
        })
    }
}
