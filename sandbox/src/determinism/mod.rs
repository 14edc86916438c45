//! Holds a job's randomness to a seed, and starts its clock at a chosen time.
//!
//! Both work through seccomp notifications, and by writing to the memory of the process that waits for the answer.
//! rr and Hermit trace every process instead, which would shut out the debuggers and the leak sanitizer that tests use.
//! A sandbox with neither a seed nor a clock has none of this in its filter.

mod clock;
mod interceptor;
mod layout;
mod lineage;
mod memory;
mod random;
mod shared;
mod vdso;
mod waits;

pub(crate) use self::interceptor::{Interceptor, prepare_for_seed, selectors};
pub(crate) use self::layout::disable_randomization;
pub(crate) use self::lineage::take_name;
pub use self::shared::Determinism;
