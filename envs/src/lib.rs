//! Builds the layers of a cell's root filesystem from packages, and keeps them in the store.
//!
//! A [`Spec`] says what a cell wants. Each part of it becomes a recipe for one layer. The lock gives
//! the recipe its packages, or the recipe resolves them and they enter the lock. The store gives the
//! layer for those packages, or the recipe builds it.

mod compare;
mod conda;
mod debian;
pub mod defaults;
pub mod dockerfile;
mod download;
mod edits;
mod environment;
mod error;
mod fittings;
pub mod image;
mod indexes;
mod layer;
mod normalise;
mod pins;
mod pypi;
mod session;
mod sources;
mod spec;
pub mod specifier;
mod toolchain;
mod workshop;

pub use compare::{Difference, Listing};
pub use conda::{CONDA_ROOT, CondaSpec, EnvironmentFile, Prefix, Priority};
pub use debian::lists::{APT_HOST, APT_LISTS};
pub use debian::{AptSource, Base, Mirror};
pub use environment::Environment;
pub use error::{Error, Result};
pub use fittings::{CA_BUNDLE, Fittings, Gateway, IMAGE_TRUST, TRUST_VARIABLES};
pub use indexes::{ClientSettings, Index, Indexes, Login, client_variable};
pub use layer::Layer;
pub use pins::{LOCK_FILE, Pins, Policy, Update};
pub use pypi::Requirements;
pub use session::{Network, NetworkError, Observer, Progress, Relay, Session};
pub use sources::Sources;
pub use spec::Spec;
pub use toolchain::{Compiler, CudaVersion, Tool, packaged};
