//! Keeps the pins of a cell's steps true to what those steps ask for.
//!
//! `witness` watches a step, and `wishes` reads its requests from what that saw. `search` decides which pins move when
//! a request is not one that the lock has.

mod search;
mod wishes;
mod witness;

pub use search::{Doubt, Next, StepPinning, Turn};
pub use witness::StepWitness;
