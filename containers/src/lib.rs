//! Images, the containers that run on them, and the `docker` command.
//!
//! Nothing here waits for a process. [`Containers`] starts a container and returns the command for it, and a
//! [`BuildTask`] asks for each command that its Dockerfile has. The job runs those in its event loop.

mod build;
mod docker;
mod gateway;
mod images;
mod installed;
mod job_container;
mod registry;
mod running;
mod source;

pub use build::{
    Build, BuildRequest, BuildRequests, BuildTask, ContextSource, Output, Reply, RunInstruction, pairs,
};
pub use docker::{Docker, DockerBuild, DockerRun};
pub use gateway::{attach, gateway, serve_lists};
pub use images::{AptLists, ImageProvider, JobImages};
pub use installed::NewFiles;
pub use job_container::{JobContainer, Volume};
pub use registry::Login;
pub use running::{
    BuiltImage, ContainerId, ContainerSpec, Containers, InstructionStart, JobAccess, Launch,
    RunningInstruction, Settings, is_recorder_file, mounts_of,
};
pub use source::{ImageSource, parse_name};
