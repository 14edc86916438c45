//! Gives a job's sandboxes fewer cores and less memory than the host has.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use fs_err as fs;
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::{Determinism, Error, Share};

const CGROUP_PREFIX: &str = "repro-";
/// Counts the cores that were handed out, so that jobs which run side by side get different ones.
static CORES_GIVEN: AtomicUsize = AtomicUsize::new(0);
static CGROUPS_MADE: AtomicUsize = AtomicUsize::new(0);

/// Holds a [`Share`] for the sandboxes of one job. Drop it after them.
#[derive(Default)]
pub struct Allotment(Share);

/// Lists the cores that this process may run on.
pub fn available_cores() -> Vec<usize> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core)).collect()
}

impl Allotment {
    /// Takes at most `cores` cores, and sets a limit of `memory` bytes.
    pub fn new(cores: Option<usize>, memory: Option<u64>) -> Result<Self, Error> {
        let available = available_cores();
        let cores = cores.filter(|count| *count < available.len()).map(|count| {
            // Starting from the process's id spreads separate commands too.
            let first = std::process::id() as usize + CORES_GIVEN.fetch_add(count, Ordering::Relaxed);
            let mut chosen: Vec<usize> =
                (0..count).map(|n| available[(first + n) % available.len()]).collect();
            chosen.sort_unstable();
            chosen
        });
        let limit = |bytes| {
            let own = fs::read_to_string("/proc/self/cgroup")?;
            Ok((bytes, create_cgroup("/sys/fs/cgroup".as_ref(), &own, bytes)?))
        };
        Ok(Self(Share {
            cores,
            memory: memory.map(limit).transpose().map_err(Error::NoCgroup)?,
            ..Share::default()
        }))
    }

    /// Gives the job's sandboxes a seed for their randomness, and the second since 1970 at which their clock starts.
    pub fn with_determinism(mut self, seed: Option<u32>, clock: Option<i64>) -> Result<Self, Error> {
        if seed.is_some() || clock.is_some() {
            self.0.has_seed = seed.is_some();
            self.0.has_clock = clock.is_some();
            self.0.determinism = Some(Determinism::new(seed, clock)?.into());
        }
        Ok(self)
    }

    pub fn determinism(&self) -> Option<&Determinism> {
        self.0.determinism.as_deref()
    }

    pub fn share(&self) -> Share {
        self.0.clone()
    }

    pub fn memory_limit(&self) -> Option<u64> {
        self.0.memory.as_ref().map(|(bytes, _)| *bytes)
    }

    /// Counts the processes that the kernel has killed for lack of memory: within the limit, or else on the host.
    pub fn memory_kills(&self) -> u64 {
        let files = match &self.0.memory {
            Some((_, cgroup)) => vec![cgroup.join("memory.events"), cgroup.join("memory.oom_control")],
            None => vec!["/proc/vmstat".into()],
        };
        let text = files.iter().find_map(|file| fs::read_to_string(file).ok()).unwrap_or_default();
        text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
    }
}

impl Drop for Allotment {
    fn drop(&mut self) {
        if let Some((_, cgroup)) = &self.0.memory {
            fs::remove_dir(cgroup).ok();
        }
    }
}

impl Share {
    /// Confines a process that has no children yet.
    pub(crate) fn confine(&self, process: Pid) -> Result<(), Error> {
        if let Some(cores) = &self.cores {
            let mut set = CpuSet::new();
            cores.iter().for_each(|core| set.set(*core));
            sched_setaffinity(Some(process), &set).map_err(io::Error::from)?;
        }
        let Some((_, cgroup)) = &self.memory else { return Ok(()) };
        fs::write(cgroup.join("cgroup.procs"), process.as_raw_pid().to_string()).map_err(Error::NoCgroup)
    }
}

/// Makes a cgroup with a memory limit and no swap. `own` is the text of `/proc/self/cgroup`.
fn create_cgroup(hierarchy: &Path, own: &str, bytes: u64) -> io::Result<PathBuf> {
    let path_for = |controller: &str| {
        own.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|name| name == controller).then(|| path.trim_start_matches('/'))
        })
    };
    let (parent, limit, swap) = match path_for("memory") {
        Some(path) => (
            hierarchy.join("memory").join(path),
            "memory.limit_in_bytes",
            ("memory.memsw.limit_in_bytes", bytes),
        ),
        None => {
            // In version 2, a cgroup that holds processes passes no controller on. So the new one is a sibling.
            let own = Path::new(path_for("").unwrap_or_default());
            let parent = hierarchy.join(own.parent().unwrap_or(own));
            let controllers = fs::read_to_string(parent.join("cgroup.subtree_control"))?;
            if !controllers.split_whitespace().any(|name| name == "memory") {
                return Err(io::Error::other(format!("{} has no memory controller", parent.display())));
            }
            (parent, "memory.max", ("memory.swap.max", 0))
        }
    };
    remove_abandoned(&parent);
    let number = CGROUPS_MADE.fetch_add(1, Ordering::Relaxed);
    let cgroup = parent.join(format!("{CGROUP_PREFIX}{}-{number}", std::process::id()));
    fs::create_dir(&cgroup)?;
    fs::write(cgroup.join(limit), bytes.to_string()).inspect_err(|_| _ = fs::remove_dir(&cgroup))?;
    // A kernel that does not account for swap lacks this file.
    fs::write(cgroup.join(swap.0), swap.1.to_string()).ok();
    Ok(cgroup)
}

/// Removes the cgroups of commands that were killed. The kernel refuses to remove one that still has a process.
fn remove_abandoned(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let owner = name.to_str().and_then(|name| name.strip_prefix(CGROUP_PREFIX)?.split_once('-'));
        let owner = owner.and_then(|(process, _)| process.parse::<u32>().ok());
        if owner.is_some_and(|process| !Path::new(&format!("/proc/{process}")).exists()) {
            fs::remove_dir(entry.path()).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn in_version_2_the_cgroup_is_a_sibling_under_a_parent_that_delegates_memory() {
        let hierarchy = tempfile::tempdir().unwrap();
        let slice = hierarchy.path().join("user/app.slice");
        let create = || create_cgroup(hierarchy.path(), "0::/user/app.slice/run.scope\n", 4096);
        fs::create_dir_all(&slice).unwrap();
        fs::write(slice.join("cgroup.subtree_control"), "cpu pids\n").unwrap();
        assert!(create().unwrap_err().to_string().ends_with("app.slice has no memory controller"));

        fs::write(slice.join("cgroup.subtree_control"), "memory pids\n").unwrap();
        let cgroup = create().unwrap();
        assert_eq!(cgroup.parent(), Some(&*slice));
        assert_eq!(fs::read_to_string(cgroup.join("memory.max")).unwrap(), "4096");
        assert_eq!(fs::read_to_string(cgroup.join("memory.swap.max")).unwrap(), "0");
    }
}
