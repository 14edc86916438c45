//! Builds the layers of a cell's root filesystem from packages, and keeps them in the store.

mod debian;
pub mod defaults;
mod download;
mod error;
mod host_files;
mod normalise;
mod session;

use std::path::PathBuf;

use repro_model::LayerId;

pub use debian::{Base, Mirror};
pub use error::{Error, Result};
pub use session::{Network, NetworkError, Observer, Progress, Session};

/// A root filesystem that is ready to mount.
pub struct Environment {
    /// What the `rootfs` digest covers, from the bottom up.
    pub layers: Vec<LayerId>,
    /// The layers' checkouts, then what is laid in for this run: apt's lists and the host's files.
    pub directories: Vec<PathBuf>,
}

/// Finds `base` in the store or builds it. The session's lease holds the result.
pub fn prepare(session: &Session, base: Base, mirror: &Mirror) -> Result<Environment> {
    let (layer, lists) = debian::prepare(session, base, mirror)?;
    let mut directories = Vec::new();
    for tree in [layer].into_iter().chain(lists) {
        directories.push(session.lease.checkout(tree)?);
    }
    directories.push(host_files::lay_out(session.lease, &directories[0])?);
    Ok(Environment { layers: vec![layer], directories })
}

pub use host_files::CA_BUNDLE;
