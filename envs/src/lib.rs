//! Builds the layers of a cell's root filesystem from packages, and keeps them in the store.
//!
//! A [`Spec`] says what a cell wants. Each part of it becomes a recipe for one layer. The lock gives
//! the recipe its packages, or the recipe resolves them and they enter the lock. The store gives the
//! layer for those packages, or the recipe builds it.

mod address;
mod base;
mod build_sandbox;
mod bytecode;
mod compare;
mod compiler_cache;
mod complaint;
mod compression;
mod conda;
mod debian;
pub mod defaults;
pub mod dockerfile;
mod download;
mod edits;
mod environment;
mod error;
mod holds;
pub mod image;
mod image_name;
mod indexes;
mod keystore;
mod latest;
mod layer;
mod mirror;
pub mod mirror_check;
mod normalise;
mod pins;
mod policy;
mod prepare;
mod pypi;
mod rebuild;
pub mod releases;
mod retry;
mod runner_image;
mod runtime_overlay;
mod session;
mod sources;
mod spec;
pub mod specifier;
mod toolchain;
mod user_config;

pub use base::Base;
pub use compare::{Difference, Listing};
pub use compiler_cache::CCACHE;
pub use complaint::names_in_complaint;
pub use compression::decompressed;
pub use conda::{CONDA_ROOT, CondaSpec, EnvironmentFile, Prefix, Priority};
pub use debian::lists::{APT_HOST, APT_LISTS, LOCAL_LISTS};
pub use debian::{ARCHIVES, AptSource, archive_roots, trim_lists};
pub use environment::Environment;
pub use error::{Error, NetworkError, Result};
pub use holds::Hold;
pub use indexes::{ClientSettings, Index, Indexes, Login, client_variable};
pub use layer::Layer;
pub use mirror::Mirror;
pub use pins::{LOCK_FILE, Pins, lock_of_run};
pub use policy::{Policy, Update};
pub use pypi::Requirements;
pub use rebuild::Rebuild;
pub use retry::Watched;
pub use runner_image::{
    JAVA_ARCHITECTURE, RUNNER_ROLE, RunnerImage, TOOL_ROLE, Tool, UNFETCHED_VCPKG, conda_script, is_stub,
};
pub use runtime_overlay::{CA_BUNDLE, Gateway, IMAGE_TRUST, RuntimeOverlay, TRUST_VARIABLES};
pub use session::{Network, Observer, Progress, Relay, Session};
pub use sources::Sources;
pub use spec::{Compiler, CudaVersion, Spec};
pub use toolchain::packages_of_part;
