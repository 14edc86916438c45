//! Everything that is done with git, which runs on the host.
//!
//! A cell sees what it would see had the user run `git add -A`, committed and pushed. The commit of the edits and a
//! pull request's merge are made in a [`Quarantine`], so nothing is added to the user's repository. No command ever
//! runs in a directory that a step has touched, since its configuration could name programs: a checkout is made
//! aside, then moved.

mod address;
mod clone;
mod command;
mod edits;
mod history;
pub mod index;
mod lfs;
mod loose;
mod merge;
mod origin;
mod quarantine;
mod repository;
mod revision;
mod source;
mod sparse;
mod stored;
mod submodules;
mod tested;
mod upstream;
mod work_tree;

pub use address::Address;
pub use clone::Cloner;
pub use edits::{Edits, SharedEdits, project_files};
pub use origin::Push;
pub use quarantine::Quarantine;
pub use repository::Repository;
pub use revision::Revision;
pub use source::{OBJECTS_MOUNT, ORIGIN_MOUNT, ORIGIN_USED, Source};
pub use tested::{Base, Refusal, Tested};
pub use upstream::Upstream;
