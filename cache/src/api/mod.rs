//! The server's HTTP API: its messages, and a connection to it. This knows nothing of the store.

pub mod client;
pub mod credentials;
pub mod wire;
