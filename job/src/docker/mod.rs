//! Attends to the job's containers and builds, and to the engine that serves Docker's clients.
//!
//! Each method here handles one event, and returns without waiting for any process.

mod build;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use repro_containers::{Build, ContainerId, ContainerSpec, Containers, JobAccess, Launch};
use repro_core::{Gpus, Result, StepResult};
use repro_engine::{ClientBuild, Engine, EngineRequest, Guest, Services, Settings};
use repro_model::Image;

use self::build::ActiveBuild;
use crate::context::JobContext;
use crate::handler::StepContext;
use crate::machine::Machine;
use crate::pinning::Pinning;
use crate::processes::{Processes, Sandboxes, Sources};

pub struct Docker<'a> {
    /// It starts with the first client, or with the job's services.
    engine: Option<Engine>,
    pub services: Option<Services>,
    pub containers: Containers<'a>,
    /// The containers of Docker actions that have joined the services' network.
    guests: BTreeMap<ContainerId, Guest>,
    /// Builds take turns, so that the recorder can tell what each instruction installed.
    build: Option<ActiveBuild>,
    queued_builds: VecDeque<(Build, ClientBuild)>,
    /// The work of the active build, until the event loop has given it a thread.
    unstarted: Option<Box<dyn FnOnce() + Send + 'a>>,
    /// How the latest build ended that an action asked for.
    built: Option<StepResult<Image>>,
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
            engine: None,
            services: None,
            containers,
            guests: BTreeMap::new(),
            build: None,
            queued_builds: VecDeque::new(),
            unstarted: None,
            built: None,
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
            build: self.build.as_ref().map(|build| build.requests.as_fd()),
            engine: self.engine.as_ref().and_then(Engine::requests).map(AsFd::as_fd),
            recorder: job.recorder,
            expects_toolkit,
        }
    }

    /// Returns the engine, which is started if need be.
    pub fn engine(
        &mut self,
        machine: &mut Machine,
        job: JobContext,
        pinning: &Pinning,
    ) -> Result<&mut Engine> {
        let engine = match self.engine.take() {
            Some(engine) => engine,
            None => {
                let observer = pinning.observer.clone();
                Engine::new(Settings {
                    folder: job.lease.directory("engine")?,
                    machine: machine.share()?,
                    machine_in_use: Arc::downgrade(&machine.in_use),
                    has_network: !job.host.network.uses_host_network,
                    is_container: job.spec.container.is_some(),
                    has_range: machine.ids().is_some(),
                    volumes: machine.volumes.clone(),
                    has_chosen_gpus: job.spec.gpus.is_some() || job.host.gpus == Some(&Gpus::None),
                    observe: Box::new(move |processes| observer.watch_container(processes)),
                })?
            }
        };
        Ok(self.engine.insert(engine))
    }

    /// Has the engine serve the sandbox's socket.
    pub fn listen(&mut self, machine: &mut Machine, job: JobContext, pinning: &Pinning) -> Result<()> {
        let Some(socket) = machine.sandbox.docker_socket.take() else { return Ok(()) };
        Ok(self.engine(machine, job, pinning)?.listen(socket)?)
    }

    /// How many requests Docker's clients have made.
    pub fn calls(&self) -> usize {
        self.engine.as_ref().map_or(0, Engine::calls)
    }

    pub fn on_engine_request(&mut self, context: &mut DockerContext<'_, 'a>) -> Result<()> {
        let limits = context.step.limits;
        match self.engine.as_ref().and_then(|engine| engine.requests()?.receive()) {
            Some(EngineRequest::Work(work)) => work(&mut self.containers, &mut context.site(), &limits),
            Some(EngineRequest::Build(build)) => {
                self.queued_builds.push_back(*build);
                self.start_queued_build(context)
            }
            None => Ok(()),
        }
    }

    /// Starts the container of a Docker action, and returns the command that is to run in it.
    pub fn start_container(
        &mut self,
        spec: ContainerSpec,
        mounts: Vec<OwnedFd>,
        context: &mut DockerContext<'_, 'a>,
    ) -> StepResult<Launch> {
        let launch = self.containers.start(spec, mounts, &context.site())?;
        self.observe(&launch, context.pinning)?;
        if let Some((id, services)) = launch.container.zip(self.services.as_ref())
            && let Some(sandbox) = self.containers.sandbox(id)
        {
            self.guests.insert(id, services.admit(sandbox)?);
        }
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
            self.guests.remove(&id);
            self.containers.remove(id)?;
            pinning.observer.end_container();
        }
        Ok(())
    }

    /// Ends every container.
    pub fn kill_all(&mut self) {
        self.engine.iter_mut().for_each(Engine::stop);
        self.containers.kill_all();
    }
}
