//! Threads for work on many files.

use std::io;

use crate::Result;

/// The number of threads. Each one waits while its file is read from the disk, and a disk serves this many requests
/// about as quickly as one.
const THREADS: usize = 16;
/// With fewer files than this, starting the threads costs more than it saves.
const MANY_FILES: usize = 1000;

/// Runs the parallel iterators in `work` on enough threads to keep the disk busy, even with few cores.
pub fn for_files<T: Send>(files: usize, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    if files < MANY_FILES || rayon::current_num_threads() >= THREADS {
        return work();
    }
    on_many_threads(work)?
}

/// Does the same for any number of files.
pub fn on_many_threads<T: Send>(work: impl FnOnce() -> T + Send) -> io::Result<T> {
    Ok(rayon::ThreadPoolBuilder::new().num_threads(THREADS).build().map_err(io::Error::other)?.install(work))
}
