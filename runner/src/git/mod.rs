//! Everything that is done with git, which runs on the host.
//!
//! Only commands that read run in the user's repository. No command ever runs in a directory that a
//! step has touched, since its configuration could name programs: a checkout is made aside, then moved.

mod address;
mod clone;
mod command;
mod edits;
mod index;
mod repository;
mod revision;
mod source;
mod stored;
mod submodules;
mod upstream;
mod work_tree;

pub use address::Address;
pub use clone::{Cloner, Submodules};
pub use edits::Edits;
pub use repository::Repository;
pub use revision::Revision;
pub use source::{OBJECTS_MOUNT, ORIGIN_MOUNT, ORIGIN_USED, Source, project_files};
pub use upstream::Upstream;
