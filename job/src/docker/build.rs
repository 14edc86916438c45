//! Serves the requests of an image's build, which runs on a thread of its own.

use std::path::{Path, PathBuf};

use repro_cache::Tree;
use repro_containers::{
    Build, BuildRequest, BuildRequests, BuildTask, ContextSource, InstructionStart, Launch, Output, Reply,
    RunInstruction, RunningInstruction,
};
use repro_core::{Result, StepError, StepResult, TEMP};
use repro_envs::image::ImageName;
use repro_model::{Image, LayerId};
use repro_sandbox::{DockerClient, Exit};

use super::{Docker, DockerContext, answer};
use crate::action_files;
use crate::effects::Effects;
use crate::processes::{ProcessId, Sandboxes};
use crate::state::Variables;

pub struct ActiveBuild {
    pub requests: BuildRequests,
    /// A build that an action asked for has none.
    client: Option<BuildClient>,
    /// The process that the build is waiting for.
    command: Option<(ProcessId, BuildCommand)>,
}

/// A `docker build` that waits for its image, with what is to be done with that.
struct BuildClient {
    client: DockerClient,
    tags: Vec<ImageName>,
    outputs: Vec<Output>,
    /// The file that gets the image's id, and whether the client prints that.
    id_file: Option<PathBuf>,
    prints_id: bool,
}

enum BuildCommand {
    Run(Box<RunningInstruction>, Reply<LayerId>),
    Download(Reply<()>),
}

impl<'a> Docker<'a> {
    /// Begins a build for an action. No other may be active. [`Docker::take_built`] gives its end.
    pub fn start_build(&mut self, build: Build, context: &mut DockerContext<'_, 'a>) -> StepResult {
        let step = &mut context.step;
        for secret in build.options.secrets.values() {
            step.log.masker.add(String::from_utf8_lossy(secret).trim()).map_err(StepError::Failed)?;
        }
        let sources = match build.context {
            ContextSource::Sources(_) => action_files::build_context(context.job, step)?,
            _ => Tree::default(),
        };
        let task = BuildTask {
            build,
            sources,
            lease: context.job.lease,
            files: context.machine.files().try_clone()?,
            workspace: step.state.workspace().into(),
            downloads: format!("{TEMP}/_fetched/{}", step.state.parts_begun()),
            limits: step.limits,
        };
        let (work, requests) = task.prepare()?;
        self.unstarted = Some(Box::new(work));
        self.build = Some(ActiveBuild { requests, client: None, command: None });
        Ok(())
    }

    /// Begins the first `docker build` that waits, unless a build is active.
    pub(super) fn start_queued_build(&mut self, context: &mut DockerContext<'_, 'a>) -> Result<()> {
        while self.build.is_none()
            && let Some((options, request, client)) = self.queued_builds.pop_front()
        {
            let started =
                options.to_build(&request, &client.stdio[0], context.machine.files()).and_then(|build| {
                    let destinations = (build.tags.clone(), build.outputs.clone());
                    self.start_build(build, context).map(|()| destinations)
                });
            match (started, &mut self.build) {
                (Ok((tags, outputs)), Some(active)) => {
                    let id_file = options.iidfile.map(|file| Path::new(&request.directory).join(file));
                    active.client =
                        Some(BuildClient { client, tags, outputs, id_file, prints_id: options.quiet });
                }
                (started, _) => answer(client, started.map(|_| String::new()), 1)?,
            }
        }
        Ok(())
    }

    pub fn is_building(&self) -> bool {
        self.build.is_some()
    }

    /// The work of a build that has just begun. It must get a thread before the next event is waited for.
    pub fn take_unstarted(&mut self) -> Option<Box<dyn FnOnce() + Send + 'a>> {
        self.unstarted.take()
    }

    pub fn take_built(&mut self) -> Option<StepResult<Image>> {
        self.built.take()
    }

    /// Stops listening to the active build, whose thread then ends at its next request.
    pub fn abandon_build(&mut self) {
        self.build = None;
    }

    pub fn on_build_request(&mut self, context: &mut DockerContext<'_, 'a>) -> Result<()> {
        let Some(build) = &self.build else { return Ok(()) };
        match build.requests.receive() {
            BuildRequest::Print(line) => context.step.log.line(context.step.effects.step, &line)?,
            BuildRequest::Image(name, reply) => {
                reply.send(self.containers.find_image(&name, &mut context.site()).map_err(StepError::from));
            }
            BuildRequest::Keep(name, layer, reply) => {
                reply.send(self.containers.keep_layer(&name, layer, &mut context.site()))
            }
            BuildRequest::Run(instruction, reply) => self.start_instruction(*instruction, reply, context),
            BuildRequest::Download(words, reply) => {
                let command =
                    context.machine.command(context.step.state, words, "/".as_ref(), &Variables::new());
                self.start_command(&command.into(), BuildCommand::Download(reply), context);
            }
            BuildRequest::Finished(built) => self.finish_build(*built, context)?,
        }
        Ok(())
    }

    fn start_instruction(
        &mut self,
        instruction: RunInstruction,
        reply: Reply<LayerId>,
        context: &mut DockerContext<'_, 'a>,
    ) {
        let pinning = context.pinning;
        match self.containers.start_instruction(
            instruction,
            &|met| pinning.accepts_stored_layer(met),
            &mut context.site(),
        ) {
            Ok(InstructionStart::Started(launch, running)) => {
                self.start_command(&launch, BuildCommand::Run(running, reply), context);
            }
            Ok(InstructionStart::Cached(layer)) => reply.send(Ok(layer)),
            Err(fault) => reply.send(Err(fault)),
        }
    }

    fn start_command(&mut self, launch: &Launch, command: BuildCommand, context: &mut DockerContext<'_, 'a>) {
        // Records name the stored results of later steps by a count of parts, which has always had these in it.
        context.step.state.next_part();
        let spawned = self.observe(launch, context.pinning).and_then(|()| {
            let sandboxes = Sandboxes { own: &mut context.machine.sandbox, containers: &mut self.containers };
            context.processes.spawn(launch, sandboxes, context.step.limits, context.step.effects.step, None)
        });
        match (spawned, &mut self.build) {
            (Ok(process), Some(build)) => build.command = Some((process, command)),
            (spawned, _) => self.end_command(command, spawned.map(drop).map_err(StepError::from), context),
        }
    }

    pub(super) fn on_build_command_finished(
        &mut self,
        process: ProcessId,
        context: &mut DockerContext<'_, 'a>,
    ) -> Result<()> {
        let own = self.build.as_mut().and_then(|build| build.command.take_if(|(own, _)| *own == process));
        let Some((_, command)) = own else { return Ok(()) };
        let mut dropped = Effects::new(context.step.effects.step);
        let ended =
            context.processes.take(process, &mut dropped, context.step.log, context.machine.files())?;
        let what = if matches!(command, BuildCommand::Run(..)) { "the command" } else { "the download" };
        let ended = match (ended.exit, ended.stop) {
            (Exit::Code(0), None) => Ok(()),
            (exit, None) => Err(StepError::failed(format!("{what} failed with exit code {}", exit.code()))),
            (_, stop) => Err(StepError::Stopped(stop)),
        };
        self.end_command(command, ended, context);
        Ok(())
    }

    fn end_command(&mut self, command: BuildCommand, ended: StepResult, context: &mut DockerContext<'_, 'a>) {
        match command {
            BuildCommand::Download(reply) => reply.send(ended),
            BuildCommand::Run(running, reply) => {
                let step = &mut context.step;
                let site = &mut context.machine.site(step.log, step.effects.step);
                let layer = self.containers.end_instruction(
                    *running,
                    ended,
                    site,
                    &step.limits,
                    &mut step.consumed.left_out,
                );
                context.pinning.observer.end_container();
                reply.send(layer);
            }
        }
    }

    fn finish_build(&mut self, built: StepResult<Image>, context: &mut DockerContext<'_, 'a>) -> Result<()> {
        match self.build.take().and_then(|build| build.client) {
            None => self.built = Some(built),
            Some(BuildClient { client, tags, outputs, id_file, prints_id }) => {
                let limits = context.step.limits;
                let done = built.and_then(|image| {
                    let id = self
                        .containers
                        .finish_build(image, &tags, &outputs, &mut context.site(), &limits)?
                        .id;
                    if let Some(file) = id_file {
                        context.machine.files().write(&file, id.to_string().as_bytes())?;
                    }
                    Ok(if prints_id { format!("{id}\n") } else { String::new() })
                });
                answer(client, done, 1)?;
            }
        }
        self.start_queued_build(context)
    }
}
