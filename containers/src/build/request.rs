//! What a build, on a thread of its own, asks of the job's event loop.

use repro_core::StepResult;
use repro_envs::dockerfile::Mount;
use repro_envs::image::{ImageName, View};
use repro_model::{Digest, Image, LayerId};

use crate::Reply;

/// A request from a build to its job. The build waits for the answer to each request that has a [`Reply`].
pub enum BuildRequest {
    /// A line for the step's log.
    Print(String),
    Image(ImageName, Reply<Image>),
    Run(Box<RunInstruction>, Reply<LayerId>),
    /// Runs a command in the job's own sandbox, to download what `ADD` or the context names.
    Download(Vec<String>, Reply<()>),
    /// Stores a layer under a name, unless it holds a secret.
    Keep(String, Digest, Reply<()>),
    /// The last request of every build.
    Finished(Box<StepResult<Image>>),
}

/// A `RUN` instruction, with everything that is needed to run it.
pub struct RunInstruction {
    /// The cache key, which covers everything that decides whether the command must run again.
    pub key: String,
    pub image: Image,
    pub view: View,
    pub arguments: Vec<String>,
    pub env: Vec<(String, String)>,
    pub mounts: Vec<Mount>,
    pub is_offline: bool,
    pub ignores_cache: bool,
}
