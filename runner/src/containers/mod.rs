//! Images, and what asks for them. Nothing here starts a sandbox.

mod build;
mod container;
mod docker;
mod registry;
mod shelf;
mod source;

pub use self::build::{Build, ContextPlace, Output, pairs};
pub use self::container::{Container, Volume};
pub use self::docker::{Docker, DockerBuild, DockerRun};
pub use self::registry::Login;
pub use self::shelf::{Shelf, describe, parse_name};
pub use self::source::ImageSource;
