//! Answers the `docker` command of a job's steps, and attends to the job's containers and builds.
//!
//! Each method here handles one event, and returns without waiting for any process.

mod build;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::AsFd;

use repro_containers::{
    ContainerId, ContainerSpec, Containers, Docker as Command, DockerBuild, DockerRun, JobAccess, Launch,
};
use repro_core::{Error, Gpus, Result, StepError, StepResult};
use repro_model::Image;
use repro_sandbox::{DockerClient, DockerRequest, DockerResponse};

use self::build::ActiveBuild;
use crate::context::JobContext;
use crate::handler::StepContext;
use crate::machine::Machine;
use crate::pinning::Pinning;
use crate::processes::{ProcessId, Processes, Sandboxes, Sources};

/// What Docker exits with when it cannot start a container.
const NOT_STARTED: u8 = 125;

pub struct Docker<'a> {
    pub containers: Containers<'a>,
    /// Each `docker run` that waits for its container.
    runs: BTreeMap<ProcessId, DockerClient>,
    /// Builds take turns, so that the recorder can tell what each instruction installed.
    build: Option<ActiveBuild>,
    queued_builds: VecDeque<(DockerBuild, DockerRequest, DockerClient)>,
    /// The work of the active build, until the event loop has given it a thread.
    unstarted: Option<Box<dyn FnOnce() + Send + 'a>>,
    /// How the latest build ended that an action asked for.
    built: Option<StepResult<Image>>,
    /// How many times steps have run `docker`.
    pub calls: usize,
}

/// The other parts of the job that handling an event takes.
pub struct DockerContext<'s, 'a> {
    pub job: JobContext<'a>,
    pub machine: &'s mut Machine<'a>,
    pub processes: &'s mut Processes<'a>,
    pub pinning: &'s Pinning<'a>,
    pub step: StepContext<'s, 'a>,
}

impl<'a> DockerContext<'_, 'a> {
    pub fn site(&mut self) -> JobAccess<'_, 'a> {
        self.machine.site(self.step.log, self.step.effects.step)
    }
}

impl<'a> Docker<'a> {
    pub fn new(containers: Containers<'a>) -> Self {
        Self {
            containers,
            runs: BTreeMap::new(),
            build: None,
            queued_builds: VecDeque::new(),
            unstarted: None,
            built: None,
            calls: 0,
        }
    }

    /// The sources of events that this part and the machine have.
    pub fn sources<'s>(
        &'s mut self,
        machine: &'s mut Machine,
        job: JobContext<'s>,
        expects_toolkit: bool,
    ) -> Sources<'s, 'a> {
        Sources {
            sandboxes: Sandboxes { own: &mut machine.sandbox, containers: &mut self.containers },
            build: self.build.as_ref().map(|build| &build.requests),
            recorder: job.recorder,
            expects_toolkit,
        }
    }

    /// Starts a container, and returns the command that is to run in it.
    pub fn start_container(
        &mut self,
        spec: ContainerSpec,
        context: &mut DockerContext<'_, 'a>,
    ) -> StepResult<Launch> {
        let launch = self.containers.start(spec, &context.site())?;
        self.observe(&launch, context.pinning)?;
        Ok(launch)
    }

    /// Lets the observer see which installers run in a container that has just started.
    fn observe(&mut self, Launch { command, container }: &Launch, pinning: &Pinning) -> Result<()> {
        if let Some(sandbox) = container.and_then(|id| self.containers.sandbox(id)) {
            pinning.observer.begin_container(sandbox.processes()?, &command.arguments, &command.env);
        }
        Ok(())
    }

    /// Ends a container, and deletes what it wrote. `None` stands for the job's own sandbox, which stays.
    pub fn remove_container(&mut self, container: Option<ContainerId>, pinning: &Pinning) -> Result<()> {
        if let Some(id) = container {
            self.containers.remove(id)?;
            pinning.observer.end_container();
        }
        Ok(())
    }

    pub fn on_call(
        &mut self,
        request: DockerRequest,
        client: DockerClient,
        context: &mut DockerContext<'_, 'a>,
    ) -> Result<()> {
        self.calls += 1;
        let limits = context.step.limits;
        let done = match Command::read(&request.arguments) {
            Ok(Command::Run(run)) => {
                return match self.start_run(&run, &request, &client, context) {
                    Ok(process) => {
                        self.runs.insert(process, client);
                        Ok(())
                    }
                    Err(fault) => answer(client, Err(fault), NOT_STARTED),
                };
            }
            Ok(Command::Build(build)) => {
                self.queued_builds.push_back((build, request, client));
                return self.start_queued_build(context);
            }
            Ok(Command::Tag { source, target }) => {
                self.containers.tag(&source, &target, &mut context.site()).map(|()| String::new())
            }
            Ok(Command::Push { name, .. }) => self.containers.push_tag(&name, &mut context.site(), &limits),
            Err((help, 0)) => Ok(help),
            Err((refusal, code)) => return answer(client, Err(StepError::Failed(refusal)), code),
        };
        answer(client, done, 1)
    }

    fn start_run(
        &mut self,
        run: &DockerRun,
        request: &DockerRequest,
        client: &DockerClient,
        context: &mut DockerContext<'_, 'a>,
    ) -> StepResult<ProcessId> {
        let spec = run.to_container(request, context.machine.files())?;
        if spec.has_gpus && context.job.spec.gpus.is_none() && context.job.host.gpus != Some(&Gpus::None) {
            return Err(StepError::failed(
                "`--gpus` needs `repro build --gpus all`, or `--gpus none` to run without any",
            ));
        }
        let image = self.containers.image_called(run.image(), &mut context.site())?;
        let launch = self.start_container(ContainerSpec { image, ..spec }, context)?;
        let (nothing, _) = io::pipe()?;
        let [input, output, errors] = &client.stdio;
        let stdio =
            [if run.interactive { input.as_fd() } else { nothing.as_fd() }, output.as_fd(), errors.as_fd()];
        let sandboxes = Sandboxes { own: &mut context.machine.sandbox, containers: &mut self.containers };
        let spawned = context.processes.spawn_with(&launch, sandboxes, context.step.limits, stdio);
        if spawned.is_err() {
            self.remove_container(launch.container, context.pinning)?;
        }
        Ok(spawned?)
    }

    /// Handles the end of a process, if it is that of a `docker run` or of a build.
    pub fn on_finished(&mut self, process: ProcessId, context: &mut DockerContext<'_, 'a>) -> Result<()> {
        let Some(client) = self.runs.remove(&process) else {
            return self.on_build_command_finished(process, context);
        };
        let ended = context.processes.take(
            process,
            context.step.effects,
            context.step.log,
            context.machine.files(),
        )?;
        self.remove_container(ended.container, context.pinning)?;
        client.answer(&DockerResponse { code: ended.exit.code() as u8, ..DockerResponse::default() });
        Ok(())
    }

    /// Stops the containers whose `docker run` has been killed.
    pub fn cancel_abandoned(&self, processes: &mut Processes) {
        for (process, _) in self.runs.iter().filter(|(_, client)| client.is_gone()) {
            processes.cancel(*process);
        }
    }
}

/// Tells a client how its command ended. One that failed exits with `failure`, unless the job cannot go on.
fn answer(client: DockerClient, done: StepResult<String>, failure: u8) -> Result<()> {
    let cause = match done {
        Ok(output) => {
            client.answer(&DockerResponse { output, ..DockerResponse::default() });
            return Ok(());
        }
        Err(StepError::Stopped(_)) => "stopped".into(),
        // A script may go on without an image that cannot be had.
        Err(StepError::Fatal(Error::Environment(fault @ repro_envs::Error::Image { .. }))) => {
            format!("{fault}\nhint: [images] in repro.toml can give it a stand-in")
        }
        Err(StepError::Fatal(error)) => return Err(error),
        Err(other) => other.into_error().to_string(),
    };
    let errors = format!("docker: {}\n", cause.trim_end());
    client.answer(&DockerResponse { errors, code: failure, ..DockerResponse::default() });
    Ok(())
}
