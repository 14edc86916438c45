//! The content-addressed store.
//!
//! # Layout
//!
//! | Path | Holds |
//! |---|---|
//! | `format` | The store's format version. |
//! | `objects/ab/cd…` | File contents and encoded [`Tree`]s, named by SHA-256, uncompressed. These objects are *loose*. |
//! | `packs/ID` | Compressed objects that are only ever copied out, as [`packs`] describes. |
//! | `layers/DIGEST/` | Trees checked out for overlay mounts. They can be made again. |
//! | `index.sqlite` | Names, cache entries, artifacts, run records and the contents of packs, as in `schema.sql`. |
//! | `cache/NAME/` | Folders that can be made again, such as git mirrors, a cell's kept files, [`Stamps`], spare copies of trees, and layers with their [`Ownership`]. |
//! | `reserve` | Room that collection frees first, so that it works on a full disk. |
//! | `runs/ID/` | A run's logs, its `inputs.json`, and in `names.json` the indexes that it read. A thin run's has its [`ThinParts`] too. |
//! | `scratch/ID/` | The working space of one [`Lease`]. |
//! | `locks/` | Files that exist to be locked. |
//!
//! # Invariants
//!
//! - An object appears whole or not at all. A [`Batch`] syncs its data, renames it into place, and
//!   syncs the directories. Only then may the index refer to it.
//! - No inode is at two paths of any checkouts, but for a tree's own hard links, so no stack of layers shows a link that
//!   a tree lacks. A checkout takes an object's inode if others have it at the same path or not at all, and copies otherwise.
//!   An object that a checkout with owners has taken may belong to a subordinate id, but everyone can read it.
//! - A lease lives as long as its process holds the `flock` on its directory. What a dead process or
//!   an earlier boot left in `scratch/` is deleted by the next lease, never reused.
//! - Collection keeps what the index or a live lease leads to. It takes the collection lock
//!   exclusively. Whoever is about to refer to content takes it shared, from the moment of looking
//!   until the reference is written. An eviction is on the disk before its objects go.
//! - Outside the scratch of live leases and a cell's kept files, the user can delete every folder with a plain `rm -rf`.
//! - A tree in the store has all its files: it is published after them, and deleted before them.

mod api;
mod archives;
mod artifacts;
mod batch;
mod bundle;
mod capture;
mod checkout;
mod chunking;
mod clean;
mod collect;
mod content;
mod disk_usage;
mod documents;
mod entries;
mod error;
mod explain;
mod git_index;
mod index;
mod inventory;
mod key_origin;
mod lease;
mod new_file;
mod object;
mod owned_checkout;
mod owners;
mod packs;
mod partial;
mod place;
pub mod remote;
mod remove;
mod restore;
mod runs;
mod scan;
mod screen;
mod shared_entries;
mod shared_names;
mod siblings;
mod spare;
mod sparse;
mod staging;
mod stamps;
mod stats;
mod store;
mod thin_runs;
mod threads;
mod tidy;
mod tree;
mod verify;
mod write_behind;

pub use artifacts::{Artifact, IfPresent};
pub use batch::{Added, Batch, NewObject};
pub use bundle::is_bundle;
pub use capture::{Capture, Captured, Choice, Select, Withhold};
pub use checkout::{LAYER_MTIME, OPAQUE};
pub use clean::{LegacyRunExaminer, MAX_EXAMINED_BYTES, RunContent};
pub use collect::Collected;
pub use content::{Content, Named};
pub use disk_usage::folder_size;
pub use entries::{CacheEntry, CacheRequest, Loss, check_keys};
pub use error::{Error, Result, describe_io, lacks_room, says_no_room};
pub use explain::{Cause, Lookup};
pub use inventory::{Item, Kind};
pub use key_origin::{Change, KeyOrigin, KeyPart};
pub use lease::Lease;
pub use new_file::NewFile;
pub use object::Object;
pub use owners::{CAPABILITIES, Ownership, hand_over, parse_capabilities, read_capabilities};
pub use place::{Meter, Place, joined};
pub use remove::remove_all;
pub use restore::Target;
pub use runs::{RunQuery, random_run_id};
pub use screen::Screen;
pub use spare::Spare;
pub use stamps::{Stamps, wait_for_clock_tick};
pub use stats::{Stats, Usage};
pub use store::{Lock, Store};
pub use thin_runs::ThinParts;
pub use tidy::{TIDY, tidy};
pub use tree::{Entry, HardLink, LINKED, Mtime, Node, Owner, Totals, Tree, size};
pub use verify::Verdict;
