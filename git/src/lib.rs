//! Reads the user's git repository, and makes the checkouts that jobs see.
//!
//! A [`Project`] is the user's folder. A [`Revision`] is the commit to build, with any uncommitted edits as a commit
//! of their own in a [`Quarantine`], so that the user's repository is never written to. A [`Source`] works out the
//! refs that the server would have at an event, as an [`Upstream`], and a [`Cloner`] checks that out.

mod address;
mod clone;
mod command;
pub mod index;
mod loose;
mod merge;
mod origin;
mod project;
mod repository;
mod retry;
mod revision;
mod saves;
mod source;
mod upstream;

pub use address::Address;
pub use clone::Cloner;
pub use origin::Push;
pub use project::{Project, WORKFLOWS};
pub use repository::{LoggedCommit, Quarantine, Repository};
pub use revision::{Base, Edits, Refusal, Revision, SharedEdits, Tested, project_files, short_ref};
pub use saves::Saves;
pub use source::{EventRefs, Source};
pub use upstream::{Upstream, Wanted};

/// Where the sandbox sees the workspace's `origin`, and the objects behind it.
pub const ORIGIN_MOUNT: &str = "/run/repro/origin.git";
pub const OBJECTS_MOUNT: &str = "/run/repro/origin-objects";
/// git makes this file when a step fetches from `origin`. Only then does the record need that history.
pub const ORIGIN_USED: &str = "/run/repro/origin-used";
