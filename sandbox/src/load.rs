//! Keeps a job's cores busy, as other work on a shared runner would.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::thread::{CpuSet, sched_setaffinity};

use crate::{Share, available_cores};

/// Threads that compute nothing, until this is dropped.
pub struct Load {
    is_over: Arc<AtomicBool>,
}

impl Load {
    /// A record may ask for any number, and gets at most this many.
    const MAX_THREADS_PER_CORE: u8 = 4;

    pub fn start(share: &Share, threads_per_core: u8) -> io::Result<Self> {
        let load = Self { is_over: Arc::default() };
        for _ in 0..threads_per_core.min(Self::MAX_THREADS_PER_CORE) {
            for core in share.cores.clone().unwrap_or_else(available_cores) {
                let is_over = load.is_over.clone();
                std::thread::Builder::new().spawn(move || {
                    let mut cores = CpuSet::new();
                    cores.set(core);
                    sched_setaffinity(None, &cores).ok();
                    while !is_over.load(Ordering::Relaxed) {
                        std::hint::spin_loop();
                    }
                })?;
            }
        }
        Ok(load)
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
    }
}
