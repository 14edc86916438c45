//! Gets the stages of JavaScript and Docker actions ready, and adds layers to a running job.

use std::path::Path;

use repro_containers::{Build, ContainerSpec, ContextSource, Launch, parse_name};
use repro_core::{CONTAINER_HOME, Event, RequestSite, StepError, StepResult, TEMP, blame};
use repro_envs::{CondaSpec, Environment};
use repro_model::{Image, RunRecord};
use repro_sandbox::{Command, DOCKER_SOCKET, Mount, Options};

use super::Worker;
use crate::handler::{Program, Stage, StepContext};
use crate::state::baseline::{OF_CI, owned};

/// GitHub's runner has no older Node, and gives this one to the actions that ask for less.
const OLDEST_NODE: u32 = 20;
/// Where a Docker action sees the workspace.
const WORKSPACE: &str = "/github/workspace";

impl<'a> Worker<'a> {
    pub(super) fn launch_of(
        &mut self,
        Stage { program, env, own }: Stage,
        step: &mut StepContext<'_, 'a>,
    ) -> StepResult<Launch> {
        let state = step.state;
        match program {
            Program::Node { version, script } => {
                let node = self.add_node(version, step.record)?;
                if self.machine.files().metadata(&script).is_err() {
                    return Err(StepError::failed(format!(
                        "the action's script {} does not exist",
                        script.display()
                    )));
                }
                let mut all = self.toolkit.offer(self.job);
                all.extend(state.variables(&env).into_iter().chain(own));
                let command = self.machine.command(
                    state,
                    vec![node, script.display().to_string()],
                    state.workspace(),
                    &env,
                );
                Ok(Command { env: all.into_iter().collect(), ..command }.into())
            }
            Program::Docker { image, folder, entrypoint, arguments, env: of_action } => {
                let image = self.image_of_action(&image, &folder, step)?;
                let mounts = mounts_of_action(state.workspace());
                // A variable that names a path of the job gets the path that the container has for it.
                let moved = |value: &str| {
                    let within = |(outside, inside): &(String, &str)| {
                        Some(repro_cache::joined(
                            inside.as_ref(),
                            Path::new(value).strip_prefix(outside).ok()?,
                        ))
                    };
                    mounts.iter().find_map(within).map_or(value.into(), |path| path.display().to_string())
                };
                let fixed = owned(OF_CI.into_iter().chain([("HOME", CONTAINER_HOME)]));
                let all = state.variables_above(fixed, of_action.into_iter().chain(env));
                let machine = self.machine.sandbox.handle()?;
                let mut passed = vec![machine.clone_mount(DOCKER_SOCKET.as_ref(), true, false)?];
                for (folder, _) in &mounts {
                    self.machine.files().create_directory(folder.as_ref())?;
                    passed.push(machine.clone_mount(folder.as_ref(), true, false)?);
                }
                let targets =
                    ["/var/run/docker.sock"].into_iter().chain(mounts.iter().map(|(_, target)| *target));
                let spec = ContainerSpec {
                    env: all.into_iter().chain(own).map(|(name, value)| (name, moved(&value))).collect(),
                    directory: Some(WORKSPACE.into()),
                    options: Options {
                        mounts: targets.map(|target| Mount::Passed(target.into())).collect(),
                        ..Options::default()
                    },
                    image,
                    entrypoint,
                    arguments,
                    ..ContainerSpec::default()
                };
                let (docker, mut context) = self.docker(step);
                docker.start_container(spec, passed, &mut context)
            }
        }
    }

    /// `image` is `docker://NAME`, or a Dockerfile within `folder`.
    fn image_of_action(
        &mut self,
        image: &str,
        folder: &Path,
        step: &mut StepContext<'_, 'a>,
    ) -> StepResult<Image> {
        if let Some(name) = image.strip_prefix("docker://") {
            let (docker, mut context) = self.docker(step);
            return Ok(docker.containers.find_image(&parse_name(name)?, &mut context.site())?);
        }
        let file = folder.join(image);
        let context = ContextSource::Folder(file.parent().unwrap_or(&file).into());
        self.build_image(Build { context, file: Some(file), ..Build::default() }, step)
    }

    /// Builds an image, and neither tags it nor writes it anywhere.
    pub(super) fn build_image(&mut self, build: Build, step: &mut StepContext<'_, 'a>) -> StepResult<Image> {
        let (docker, mut context) = self.docker(step);
        docker.start_build(build, &mut context)?;
        // A wait lasts until no image is being built.
        self.wait(step, |_| true)?;
        self.docker.take_built().unwrap_or(Err(StepError::Stopped(None)))
    }

    /// Adds a Node for actions, unless the job has it. Returns the program.
    pub fn add_node(&mut self, version: u32, record: &mut RunRecord) -> StepResult<String> {
        let version = if self.job.spec.is_format_1() { version } else { version.max(OLDEST_NODE) };
        let role = format!("node{version}");
        let prefix = format!("/opt/repro/{role}");
        if !self.machine.environment.has_role(&role) {
            let spec = || CondaSpec::tool(&prefix, [format!("nodejs={version}").as_str()]);
            self.add_layers(&[], &mut |environment| environment.add_conda(&role, spec()).map(drop), record)?;
        }
        Ok(format!("{prefix}/bin/node"))
    }

    /// Lets `add` add layers, and makes them part of the sandbox.
    pub(super) fn add_layers(
        &mut self,
        sites: &[RequestSite],
        add: &mut dyn FnMut(&mut Environment) -> repro_envs::Result<()>,
        record: &mut RunRecord,
    ) -> StepResult {
        let before = self.machine.environment.layers.len();
        let added = add(&mut self.machine.environment);
        self.job.host.report(Event::TaskEnded);
        added.map_err(|error| blame(error, sites))?;
        self.machine.mount_layers_from(before, self.processes.first_background().is_none())?;
        self.note_layers(record);
        Ok(())
    }
}

/// The folders that a Docker action gets, and where it sees each. A folder comes before those that hold it.
fn mounts_of_action(workspace: &Path) -> [(String, &'static str); 5] {
    [
        (workspace.display().to_string(), WORKSPACE),
        (format!("{TEMP}/_github_home"), CONTAINER_HOME),
        (format!("{TEMP}/_github_workflow"), "/github/workflow"),
        (format!("{TEMP}/_runner_file_commands"), "/github/file_commands"),
        (TEMP.into(), "/github/runner_temp"),
    ]
}
