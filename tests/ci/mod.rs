//! Real CI: drivers, our actions, and what `repro build` tells the system that runs it.

mod actions;
mod driven;
mod id_token;
mod init;
mod reports;
