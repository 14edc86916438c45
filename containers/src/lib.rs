//! Images, the containers that run on them, and what a workflow says of its `container` and its `services`.
//!
//! Nothing here waits for a process. [`Containers`] starts a container and returns the command for it, and a
//! [`BuildTask`] asks for each command that its Dockerfile has. The job runs those in its event loop.

mod build;
mod channel;
mod gateway;
mod images;
mod installed;
mod job_container;
mod registry;
mod running;
mod service;
mod source;

pub use build::{Build, BuildRequest, BuildTask, ContextSource, Output, RunInstruction, pairs};
pub use channel::{Reply, Requester, Requests, channel};
pub use gateway::{attach, gateway, serve_lists};
pub use images::{AptLists, ImageProvider, JobImages, LocalImage, id_of};
pub use installed::NewFiles;
pub use job_container::{JobContainer, Volume};
pub use registry::{HUB_ACCOUNT, Login};
pub use running::{
    BuiltImage, ContainerId, ContainerSpec, Containers, InstructionStart, JobAccess, Launch, NamedVolumes,
    PreparedContainer, RunningInstruction, Settings, is_recorder_file, mounts_of,
};
pub use service::Service;
pub use source::{ImageSource, parse_name};
