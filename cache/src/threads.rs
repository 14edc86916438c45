//! Threads for work on many files.

use std::io;

use crate::Result;

/// A file that is not in memory holds up its thread, and a disk serves this many about as quickly as one.
const AT_ONCE: usize = 16;
/// Fewer files do not repay starting the threads.
const MANY: usize = 1000;

/// Runs the parallel iterators in `work` on enough threads to keep the disk busy, even with few cores.
pub fn for_files<T: Send>(files: usize, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    if files < MANY || rayon::current_num_threads() >= AT_ONCE {
        return work();
    }
    rayon::ThreadPoolBuilder::new().num_threads(AT_ONCE).build().map_err(io::Error::other)?.install(work)
}
