//! The content-addressed store.
//!
//! # Layout
//!
//! | Path | Holds |
//! |---|---|
//! | `format` | The store's format version. |
//! | `objects/ab/cd…` | File contents and encoded [`Tree`]s, named by SHA-256, uncompressed. |
//! | `layers/DIGEST/` | Trees checked out for overlay mounts. They can be made again. |
//! | `index.sqlite` | Names that lead to objects and trees, and run records. |
//! | `runs/ID/` | A run's logs. |
//! | `scratch/ID/` | The working space of one [`Lease`]. |
//! | `locks/` | Files that exist to be locked. |
//!
//! # Invariants
//!
//! - An object appears whole or not at all. A [`Batch`] syncs its data, renames it into place, and
//!   syncs the directories. Only then may the index refer to it.
//! - No inode is in two checkouts, or twice in one. A checkout takes an object's inode if nothing
//!   else has it, and copies otherwise.
//! - A lease lives as long as its process holds the `flock` on its directory. What a dead process or
//!   an earlier boot left in `scratch/` is deleted by the next lease, never reused.
//! - Collection keeps what a name or a live lease leads to. It takes the collection lock
//!   exclusively. Whoever is about to refer to content takes it shared, from the moment of looking
//!   until the reference is written.

mod batch;
mod checkout;
mod collect;
mod error;
mod index;
mod lease;
mod remove;
mod runs;
mod scan;
mod store;
mod tree;

pub use batch::Batch;
pub use checkout::{LAYER_MTIME, OPAQUE};
pub use collect::Collected;
pub use error::{Error, Result};
pub use index::Named;
pub use lease::{Content, Lease};
pub use remove::remove_all;
pub use runs::RunQuery;
pub use store::{Lock, Store};
pub use tree::{Entry, Mtime, Node, Tree};
