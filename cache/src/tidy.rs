//! Work that no one need wait for: deleting a working space, and making [spares](crate::spare).
//!
//! A lease that ends hands its folder and its lock to another process. If that dies, the next lease deletes the folder.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use fs_err::{self as fs, File};
use repro_model::Digest;

use crate::remove::remove_in_parallel;
use crate::{Lease, Result, Store, remove_all};

/// The first argument with which the program must call [`tidy`].
pub const TIDY: &str = "__tidy";

/// Marks the folder of a lease that has ended.
const ENDED: &str = "ended";

/// A folder with fewer entries and fewer bytes than these is deleted sooner than a process could start.
const FEW_FILES: usize = 10;
const FEW_BYTES: u64 = 32 << 20;

fn is_small(folder: &Path) -> bool {
    let size = |entry: walkdir::DirEntry| {
        if entry.file_type().is_file() { entry.metadata().map_or(0, |found| found.len()) } else { 0 }
    };
    let entries = walkdir::WalkDir::new(folder).into_iter().flatten();
    let sizes: Vec<u64> = entries.take(FEW_FILES).map(size).collect();
    sizes.len() < FEW_FILES && sizes.iter().sum::<u64>() < FEW_BYTES
}

impl Lease<'_> {
    /// Leaves the closing of a descriptor to the process that tidies up. Only one is kept, so any earlier one is
    /// closed now.
    pub fn close_later(&self, descriptor: OwnedFd) {
        if let Ok(mut slot) = self.slow_to_close.lock() {
            *slot = Some(descriptor);
        }
    }
}

impl Store {
    /// Ends the lease that has this folder and this lock. `spare_requests` lists the folder and the tree of each spare to
    /// make.
    pub(crate) fn end_lease(
        &self,
        folder: &Path,
        lock: &File,
        spare_requests: &[(PathBuf, Digest)],
        slow_to_close: Option<OwnedFd>,
    ) {
        let hand_over = || {
            if !rustix::process::geteuid().is_root() {
                crate::remove::reclaim_folders(folder);
            }
            fs::write(folder.join(ENDED), "")?;
            let mut command = Command::new("/proc/self/exe");
            command
                .arg0("repro")
                .arg(TIDY)
                .args([self.root(), folder])
                .current_dir("/")
                .env_clear()
                .process_group(0);
            command.args(
                spare_requests
                    .iter()
                    .flat_map(|(place, tree)| [place.into(), OsString::from(tree.to_string())]),
            );
            // The child inherits the lock as its input, which keeps the folder from being taken for a dead lease's.
            let mut child = command
                .stdin(lock.file().try_clone()?)
                // The child prints nothing, so its output can carry the descriptor that it is to close.
                .stdout(slow_to_close.map_or_else(Stdio::null, Stdio::from))
                .stderr(Stdio::null())
                .spawn()?;
            // The thread reaps the child, so that no zombie is left.
            std::thread::Builder::new().spawn(move || child.wait()).map(drop)
        };
        if !self.tidies_later || spare_requests.is_empty() && is_small(folder) || hand_over().is_err() {
            remove_all(folder).ok();
        }
    }

    /// Deletes the working space of processes that have died.
    pub fn sweep(&self) -> Result<()> {
        self.sweep_scratch().map(drop)
    }

    /// Returns once no lease that has ended is being tidied.
    pub fn await_tidying(&self) -> io::Result<()> {
        for entry in fs::read_dir(self.root().join("scratch"))? {
            let folder = entry?.path();
            if folder.join(ENDED).exists()
                && let Ok(lock) = File::open(&folder)
            {
                let _span = tracing::debug_span!("await_tidying").entered();
                // The process that tidies holds the lock until it exits.
                lock.file().lock_shared().ok();
            }
        }
        Ok(())
    }
}

/// Makes a lease's spares and deletes its folder. `arguments` are those after [`TIDY`], and the process's standard
/// input must be the lease's lock.
pub fn tidy(arguments: &[OsString]) -> Result<()> {
    let [root, folder, spare_requests @ ..] = arguments else { return Ok(()) };
    let root = Path::new(root);
    let folder = Path::new(folder);
    if folder.parent() != Some(&root.join("scratch")) || !folder.join(ENDED).exists() {
        return Ok(());
    }
    rustix::process::nice(10).ok();
    for [place, tree] in spare_requests.as_chunks().0 {
        if let Ok(tree) = tree.to_string_lossy().parse()
            && let Ok(store) = Store::existing(root)
        {
            // A failure is ignored: without a spare, the next run simply copies.
            store.make_spare(place.as_ref(), tree, folder).ok();
        }
    }
    // The mark is deleted last, since `await_tidying` waits only for folders that have it.
    let entries = fs::read_dir(folder)?.flatten().filter(|entry| entry.file_name() != ENDED);
    remove_in_parallel(entries.map(|entry| entry.path()).collect())?;
    Ok(remove_all(folder)?)
}
