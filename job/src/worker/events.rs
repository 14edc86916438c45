//! Starts the processes of steps, and waits for them. While a job waits, it attends to all else that is running.

use std::cell::Cell;
use std::time::{Duration, Instant};

use repro_cache::size;
use repro_containers::Launch;
use repro_core::{Result, StepError, StepResult};
use repro_model::Level;
use repro_sandbox::Exit;

use super::Worker;
use crate::handler::StepContext;
use crate::processes::{Ended, Event, ProcessId, Sandboxes};

/// GitHub's limit on background steps. A further one starts when one has ended.
const MAX_IN_BACKGROUND: usize = 10;
/// After this long with no event, the diagnostic log says what the job is waiting for.
const SILENCE: Duration = Duration::from_secs(10);

/// Lets go of a build when a wait ends early, even by a panic. Its thread would otherwise wait for an answer for ever.
struct Waiting<'w, 'a>(&'w mut Worker<'a>);

impl Drop for Waiting<'_, '_> {
    fn drop(&mut self) {
        self.0.docker.abandon_build();
    }
}

impl<'a> Worker<'a> {
    /// Handles events until `is_done` holds and no image is being built. Nothing that handles an event can call this,
    /// since no part has the worker.
    pub(super) fn wait(
        &mut self,
        step: &mut StepContext<'_, 'a>,
        is_done: impl Fn(&Self) -> bool,
    ) -> Result<()> {
        std::thread::scope(|scope| {
            let waiting = Waiting(self);
            let worker = &mut *waiting.0;
            let mut last_event = Instant::now();
            while !is_done(worker) || worker.docker.is_building() {
                if let Some(build) = worker.docker.take_unstarted() {
                    let span = tracing::Span::current();
                    std::thread::Builder::new().spawn_scoped(scope, move || span.in_scope(build))?;
                }
                worker.docker.cancel_abandoned_build(&mut worker.processes);
                let sources =
                    worker.docker.sources(&mut worker.machine, worker.job, worker.toolkit.is_offered);
                let event = worker.processes.next_event(sources)?;
                if !matches!(event, Event::Idle) {
                    last_event = Instant::now();
                } else if last_event.elapsed() >= SILENCE {
                    last_event = Instant::now();
                    worker.log_silence();
                }
                worker.handle(event, step)?;
            }
            Ok(())
        })
    }

    /// Handles one event, or waits a tick for one.
    pub fn serve_once(&mut self, step: &mut StepContext<'_, 'a>) -> Result<()> {
        let has_begun = Cell::new(false);
        self.wait(step, |_| has_begun.replace(true))
    }

    fn handle(&mut self, event: Event, step: &mut StepContext<'_, 'a>) -> Result<()> {
        match event {
            Event::Output(process) => {
                self.processes.read_output(process, step.effects, step.log, self.machine.files())
            }
            Event::Finished(process) => {
                let (docker, mut context) = self.docker(step);
                docker.on_finished(process, &mut context)
            }
            Event::DockerClient => self.docker.listen(&mut self.machine, self.job, &self.pinning),
            Event::EngineRequest => {
                let (docker, mut context) = self.docker(step);
                docker.on_engine_request(&mut context)
            }
            Event::ToolCall(request, client) => {
                let refusal = self.machine.serve_tool(&request, client)?;
                self.note_layers(step.record);
                // A script may hide the stub's own complaint, and go on as it would not on GitHub.
                Ok(refusal
                    .map_or(Ok(()), |cause| step.effects.annotate(Level::Warning, &cause, None, step.log))?)
            }
            Event::BuildRequest => {
                let (docker, mut context) = self.docker(step);
                docker.on_build_request(&mut context)
            }
            Event::ToolkitRequest(call) => self.toolkit.serve(*call, self.job, &mut self.caches, step),
            Event::Idle => Ok(()),
        }
    }

    /// Names the programs that are running. Their arguments are left out, since those may hold a secret.
    fn log_silence(&self) {
        if !tracing::enabled!(tracing::Level::INFO) {
            return;
        }
        let running = self.machine.sandbox.processes().map(|table| table.list()).unwrap_or_default();
        // Process 1 is the sandbox's init.
        let programs = running
            .iter()
            .filter(|process| process.id != 1)
            .filter_map(|process| process.arguments.first()?.rsplit('/').next());
        tracing::info!(
            processes = self.processes.alive(),
            building = self.docker.is_building(),
            programs = programs.collect::<Vec<_>>().join(" "),
            "no output for {} seconds",
            SILENCE.as_secs()
        );
    }

    /// Starts a process whose output belongs to this step.
    pub(super) fn spawn(&mut self, launch: &Launch, step: &StepContext<'_, 'a>) -> Result<ProcessId> {
        let sandboxes = Sandboxes { own: &mut self.machine.sandbox, containers: &mut self.docker.containers };
        let spawned =
            self.processes.spawn(launch, sandboxes, step.limits, step.effects.step, Some(step.effects.tag()));
        if spawned.is_err() {
            self.docker.remove_container(launch.container, &self.pinning)?;
        }
        spawned
    }

    /// Waits for a process and the last of its output.
    pub(super) fn wait_for(&mut self, process: ProcessId, step: &mut StepContext<'_, 'a>) -> Result<Ended> {
        self.wait(step, |worker| worker.processes.is_finished(process))?;
        self.processes.take(process, step.effects, step.log, self.machine.files())
    }

    /// Starts a process that may use the `GITHUB_*` files of its step.
    fn start_process(&mut self, launch: &Launch, step: &StepContext<'_, 'a>) -> StepResult<ProcessId> {
        step.effects.create_files(self.machine.files())?;
        self.machine.prepare_compilers(&launch.command)?;
        self.watcher.begin_script(&self.machine.home);
        Ok(self.spawn(launch, step).inspect_err(|_| self.watcher.end_script())?)
    }

    /// Waits for such a process, and takes in its files. Also returns when it ended.
    pub(super) fn finish_process(
        &mut self,
        process: ProcessId,
        step: &mut StepContext<'_, 'a>,
    ) -> (StepResult, Instant) {
        let ended = self.wait_for(process, step);
        self.watcher.end_script();
        self.has_run_process = true;
        match ended {
            Ok(ended) => (self.judge_exit(&ended, step), ended.time),
            Err(fault) => (Err(fault.into()), Instant::now()),
        }
    }

    fn judge_exit(&mut self, ended: &Ended, step: &mut StepContext<'_, 'a>) -> StepResult {
        self.docker.remove_container(ended.container, &self.pinning)?;
        step.effects.exit_code = Some(ended.exit.code());
        self.report_memory_kill(ended.exit, step)?;
        step.effects.read_files(self.machine.files(), step.log)?;
        match (ended.stop, ended.exit, step.effects.fault.take()) {
            (Some(stop), ..) => Err(StepError::Stopped(Some(stop))),
            (_, _, Some(fault)) => Err(StepError::Failed(fault)),
            (_, Exit::Code(0), _) => Ok(()),
            (_, exit, _) => Err(StepError::Exited(exit)),
        }
    }

    fn report_memory_kill(&mut self, exit: Exit, step: &mut StepContext<'_, 'a>) -> Result<()> {
        let limit = self.job.allotment.memory_limit();
        let has_failed = exit != Exit::Code(0);
        // Without a limit the count is the whole host's, so it is taken up only to explain a failure.
        if (limit.is_some() || has_failed) && self.machine.take_memory_kill() {
            let message = match limit {
                Some(bytes) => {
                    format!("out of memory: the kernel killed a process at the limit of {}", size(bytes))
                }
                None => {
                    "out of memory: the kernel killed a process on this machine, perhaps one of this step"
                        .into()
                }
            };
            step.effects.annotate(
                if has_failed { Level::Error } else { Level::Warning },
                &message,
                None,
                step.log,
            )?;
        }
        Ok(())
    }

    pub(super) fn run_or_start(
        &mut self,
        launch: &Launch,
        is_background: bool,
        step: &mut StepContext<'_, 'a>,
    ) -> StepResult {
        if is_background { self.start_in_background(launch, step) } else { self.run_process(launch, step) }
    }

    pub(super) fn run_process(&mut self, launch: &Launch, step: &mut StepContext<'_, 'a>) -> StepResult {
        let process = self.start_process(launch, step)?;
        self.finish_process(process, step).0
    }

    pub(super) fn start_in_background(
        &mut self,
        launch: &Launch,
        step: &mut StepContext<'_, 'a>,
    ) -> StepResult {
        self.wait(step, |worker| worker.processes.running_in_background() < MAX_IN_BACKGROUND)?;
        let process = self.start_process(launch, step)?;
        self.processes.move_to_background(process, step.effects.step);
        step.effects.is_detached = true;
        Ok(())
    }
}
