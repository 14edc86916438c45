//! Moves the store's content to and from a team's server.
//!
//! Everything is shared as a tree. `send` and `take` move a tree's content. The other modules give the tree a name
//! on the server once all of its content is there. Whatever arrives is checked against its digest before use.
//!
//! A run's *papers* are the tree of its record, its inputs, its logs and the indexes that it read.

pub mod chunk;
mod entries;
mod green;
mod names;
mod runs;
mod send;
mod take;

pub use self::green::GreenRun;
pub use self::runs::{Pushed, RunAddress};
pub use crate::api::client::{Remote, RemoteSettings};
pub use crate::api::credentials::{Credentials, IdTokens};
pub use crate::api::wire;
use crate::{Content, Lease, Meter, Result};

impl Lease<'_> {
    /// Holds `contents`, fetching from the server whatever the store lacks. Returns whether the lease now holds all
    /// of them.
    pub fn obtain(&self, contents: &[Content], meter: &dyn Meter) -> Result<bool> {
        let mut lacking = Vec::new();
        for content in contents {
            if !self.hold(*content)? {
                lacking.push(*content);
            }
        }
        match self.store.remote() {
            Some(remote) if !lacking.is_empty() => {
                Ok(remote.if_possible(|remote| remote.take(self.batch()?, &lacking, meter))? == Some(true))
            }
            _ => Ok(lacking.is_empty()),
        }
    }
}
