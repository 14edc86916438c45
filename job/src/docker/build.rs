//! Serves the requests of an image's build, which runs on a thread of its own.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering;

use repro_cache::Tree;
use repro_containers::{
    Build, BuildRequest, BuildTask, ContextSource, InstructionStart, JobAccess, Launch, Output, Reply,
    Requests, RunInstruction, RunningInstruction,
};
use repro_core::{Result, StepError, StepResult, TEMP};
use repro_engine::{ClientBuild, unless_fatal};
use repro_envs::image::ImageName;
use repro_model::{Image, LayerId};
use repro_sandbox::Exit;

use super::{Docker, DockerContext};
use crate::action_files;
use crate::effects::Effects;
use crate::processes::{ProcessId, Processes, Sandboxes};
use crate::state::Variables;

pub struct ActiveBuild {
    pub requests: Requests<BuildRequest>,
    /// A build that an action asked for has none.
    client: Option<BuildClient>,
    /// The process that the build is waiting for.
    command: Option<(ProcessId, BuildCommand)>,
}

/// A client that waits for its image, with what is to be done with that.
struct BuildClient {
    waiting: ClientBuild,
    tags: Vec<ImageName>,
    outputs: Vec<Output>,
}

/// Returns the parts of the job for a build, whose messages go to its client if it has one.
fn site_of<'s, 'a>(
    build: &'s Option<ActiveBuild>,
    context: &'s mut DockerContext<'_, 'a>,
) -> JobAccess<'s, 'a> {
    JobAccess { client: client_of(build).map(|client| &client.output), ..context.site() }
}

fn client_of(build: &Option<ActiveBuild>) -> Option<&ClientBuild> {
    Some(&build.as_ref()?.client.as_ref()?.waiting)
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

    /// Begins the first build that a client waits for, unless one is active.
    pub(super) fn start_queued_build(&mut self, context: &mut DockerContext<'_, 'a>) -> Result<()> {
        while self.build.is_none()
            && let Some((build, waiting)) = self.queued_builds.pop_front()
        {
            let client = BuildClient { waiting, tags: build.tags.clone(), outputs: build.outputs.clone() };
            match self.start_build(build, context) {
                Ok(()) => self
                    .build
                    .as_mut()
                    .into_iter()
                    .zip([client])
                    .for_each(|(active, client)| active.client = Some(client)),
                Err(fault) => client.waiting.reply.send(unless_fatal(Err(fault))?),
            }
        }
        Ok(())
    }

    /// Stops the command of a build whose client has gone.
    pub fn cancel_abandoned_build(&self, processes: &mut Processes) {
        if client_of(&self.build).is_some_and(|client| client.is_gone.load(Ordering::SeqCst))
            && let Some((process, _)) = self.build.as_ref().and_then(|build| build.command.as_ref())
        {
            processes.cancel(*process);
        }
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
        // The other end closes without a last request only if its thread has panicked.
        let lost = || BuildRequest::Finished(Err(StepError::failed("repro has a bug")).into());
        match build.requests.receive().unwrap_or_else(lost) {
            BuildRequest::Print(line) => site_of(&self.build, context).print(&line)?,
            BuildRequest::Image(name, reply) => {
                reply.send(
                    self.containers
                        .find_image(&name, &mut site_of(&self.build, context))
                        .map_err(StepError::from),
                );
            }
            BuildRequest::Keep(name, layer, reply) => {
                reply.send(self.containers.keep_layer(&name, layer, &mut site_of(&self.build, context)))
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
        let accepts = |met: &_| pinning.accepts_stored_layer(met);
        let started =
            self.containers.start_instruction(instruction, &accepts, &mut site_of(&self.build, context));
        match started {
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
            let limits = context.step.limits;
            let Some(ClientBuild { output, .. }) = client_of(&self.build) else {
                return context.processes.spawn(launch, sandboxes, limits, context.step.effects.step, None);
            };
            let (nothing, _) = io::pipe()?;
            context.processes.spawn_with(
                launch,
                sandboxes,
                limits,
                [nothing.as_fd(), output.as_fd(), output.as_fd()],
            )
        });
        match (spawned, &mut self.build) {
            (Ok(process), Some(build)) => build.command = Some((process, command)),
            (spawned, _) => self.end_command(command, spawned.map(drop).map_err(StepError::from), context),
        }
    }

    /// Handles the end of a process, if it is that of a build.
    pub fn on_finished(&mut self, process: ProcessId, context: &mut DockerContext<'_, 'a>) -> Result<()> {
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
            Some(BuildClient { waiting: ClientBuild { output, reply, .. }, tags, outputs }) => {
                let limits = context.step.limits;
                let site = &mut JobAccess { client: Some(&output), ..context.site() };
                let done = built
                    .and_then(|image| self.containers.finish_build(image, &tags, &outputs, site, &limits));
                reply.send(unless_fatal(done.map(|built| built.id))?);
            }
        }
        self.start_queued_build(context)
    }
}
