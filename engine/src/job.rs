//! What the engine's threads ask of the job's event loop.

use std::io::PipeWriter;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use repro_cache::Meter;
use repro_containers::{Build, Containers, JobAccess, Reply, Requester};
use repro_core::{Error, Result, StepError, StepResult};
use repro_model::Digest;

use crate::fault::Outcome;

/// If it fails, the job cannot go on.
type Work = Box<dyn FnOnce(&mut Containers, &mut JobAccess, &dyn Meter) -> Result<()> + Send>;

pub enum EngineRequest {
    Work(Work),
    Build(Box<(Build, ClientBuild)>),
}

/// A client that waits for an image to be built.
pub struct ClientBuild {
    /// Takes all that the build prints, and never blocks for long.
    pub output: PipeWriter,
    pub is_gone: Arc<AtomicBool>,
    /// Takes the image's id.
    pub reply: Reply<Digest>,
}

pub struct Job(pub Requester<EngineRequest>);

impl Job {
    /// Has the event loop do `work`, and waits for that. The event loop itself must not call this.
    pub fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Containers, &mut JobAccess, &dyn Meter) -> StepResult<T> + Send + 'static,
    ) -> Outcome<T> {
        let request = |reply: Reply<T>| {
            EngineRequest::Work(Box::new(move |containers, site, meter| {
                reply.send(unless_fatal(work(containers, site, meter))?);
                Ok(())
            }))
        };
        Ok(self.0.ask(request)?)
    }
}

/// Separates the errors that end the job from those that only a client hears of.
pub fn unless_fatal<T>(done: StepResult<T>) -> Result<StepResult<T>> {
    match done {
        // A script may go on without an image that cannot be had.
        Err(StepError::Fatal(Error::Environment(fault @ repro_envs::Error::Image { .. }))) => Ok(Err(
            StepError::failed(format!("{fault}\nhint: [images] in repro.toml can give it a stand-in")),
        )),
        Err(StepError::Fatal(error)) => Err(error),
        other => Ok(other),
    }
}
