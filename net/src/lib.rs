//! The rules that all requests to outside services follow: when one is sent, when it is sent again, and through which
//! proxy.
//!
//! A service limits a whole machine, and not one of its cells. So the state here belongs to the process.

pub mod apt_proxy;
pub mod pace;
mod retry;
mod setback;

pub use self::retry::{Patience, Waiter, configure, pause};
pub use self::setback::Setback;
