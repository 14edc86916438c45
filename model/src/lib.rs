//! The formats that `repro` stores and shares, as plain types. The crate does no I/O of its own.

mod digest;
mod lock;
mod record;

pub use digest::{Digest, Hasher, InvalidDigest, LayerId, RootfsId};
pub use lock::{Lock, LockError, LockedLayer, Package};
pub use record::{Annotation, Level, Outcome, RecordError, RunId, RunRecord, StepRecord};
