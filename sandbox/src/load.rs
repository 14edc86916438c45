//! Keeps a job's cores busy, as other work on a shared runner would.
//!
//! The busy threads are in processes and sessions of their own. The scheduler shares time among sessions, so threads of
//! the host would take it from the supervisor and the recorder instead of from the steps.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::thread::{CpuSet, sched_setaffinity};

use crate::{Share, available_cores, runtime};

/// Processes that compute nothing, until this is dropped or the host ends.
pub struct Load(Vec<Child>);

impl Load {
    /// A record may ask for any number, and gets at most this many.
    const MAX_THREADS_PER_CORE: u8 = 4;

    pub fn start(share: &Share, threads_per_core: u8) -> io::Result<Self> {
        let mut load = Self(Vec::new());
        for _ in 0..threads_per_core.min(Self::MAX_THREADS_PER_CORE) {
            let cores = share.cores.clone().unwrap_or_else(available_cores);
            let mut command = Command::new("/proc/self/exe");
            command.arg0("repro-load").arg(runtime::AS_LOAD).args(cores.iter().map(usize::to_string));
            command.env_clear().stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
            load.0.push(command.spawn()?);
        }
        Ok(load)
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        for child in &mut self.0 {
            child.kill().and_then(|()| child.wait()).ok();
        }
    }
}

/// Keeps a thread busy on each of these cores, until standard input closes.
pub(crate) fn run(cores: &[OsString]) -> io::Result<()> {
    nix::unistd::setsid()?;
    for core in cores.iter().filter_map(|core| core.to_str()?.parse().ok()) {
        std::thread::Builder::new().spawn(move || {
            let mut only = CpuSet::new();
            only.set(core);
            sched_setaffinity(None, &only).ok();
            loop {
                std::hint::spin_loop();
            }
        })?;
    }
    io::stdin().read_to_end(&mut Vec::new()).map(drop)
}
