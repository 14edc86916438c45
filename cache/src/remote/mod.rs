//! The client of a team's server.
//!
//! All that is shared is a tree. `send` and `take` move a tree's content, and the modules above them give it a
//! name on the server once all of it is there. Nothing that arrives is believed before it gives its digest.

pub mod chunk;
mod client;
mod entries;
mod green;
mod names;
mod runs;
mod send;
mod take;
pub mod wire;

pub use self::client::{Remote, RemoteSettings};
pub use self::green::GreenRun;
pub(crate) use self::names::Names;
pub use self::runs::{Pushed, RunAddress};
use crate::{Content, Lease, Meter, Result};

impl Lease<'_> {
    /// Holds `contents`, taking from the server what the store lacks and the server has. Says whether it has all.
    pub fn obtain(&self, contents: &[Content], meter: &dyn Meter) -> Result<bool> {
        let mut lacking = Vec::new();
        for content in contents {
            lacking.extend((!self.hold(*content)?).then_some(*content));
        }
        match self.store.remote() {
            Some(remote) if !lacking.is_empty() => {
                Ok(remote.if_possible(|remote| remote.take(self, &lacking, meter))? == Some(true))
            }
            _ => Ok(lacking.is_empty()),
        }
    }
}
