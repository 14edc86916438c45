//! Writes files to the disk while more are being made, so that the sync at the end has little to wait for.

use std::fs::File;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

/// Work that ends sooner than this is left alone.
const INTERVAL: Duration = Duration::from_millis(300);

/// Runs `work`, and meanwhile syncs the filesystem of `folder` now and then. The caller must still sync at the end.
pub fn with_write_behind<T>(folder: &Path, work: impl FnOnce() -> T) -> T {
    let (is_working, ended) = mpsc::channel::<()>();
    let folder = File::open(folder);
    // Nobody waits for this thread. Its descriptor is its own, so the caller's sync still reports any failed write.
    let flush = move || {
        while let (Ok(folder), Err(RecvTimeoutError::Timeout)) = (&folder, ended.recv_timeout(INTERVAL)) {
            rustix::fs::syncfs(folder).ok();
        }
    };
    std::thread::Builder::new().spawn(flush).ok();
    let result = work();
    drop(is_working);
    result
}
