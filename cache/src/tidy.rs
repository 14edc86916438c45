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

use crate::{Lease, Result, Store, remove_all};

/// The first argument with which the program must call [`tidy`].
pub const TIDY: &str = "__tidy";

/// Marks the folder of a lease that has ended.
const ENDED: &str = "ended";

/// So little is deleted sooner than a process starts.
const FEW_FILES: usize = 10;
const FEW_BYTES: u64 = 32 << 20;

fn is_small(folder: &Path) -> bool {
    let sizes = walkdir::WalkDir::new(folder)
        .into_iter()
        .flatten()
        .map(|entry| entry.file_type().is_file().then(|| entry.metadata()));
    let sizes: Vec<u64> = sizes
        .take(FEW_FILES)
        .map(|found| found.and_then(Result::ok).map_or(0, |found| found.len()))
        .collect();
    sizes.len() < FEW_FILES && sizes.iter().sum::<u64>() < FEW_BYTES
}

impl Lease<'_> {
    /// Leaves the closing of a descriptor to the process that tidies up. It takes one, and closes any earlier one now.
    pub fn close_later(&self, descriptor: OwnedFd) {
        if let Ok(mut slot) = self.slow_to_close.lock() {
            *slot = Some(descriptor);
        }
    }
}

impl Store {
    /// Ends the lease that has this folder and this lock. `wishes` are places for spares, each with its tree.
    pub(crate) fn end_lease(
        &self,
        folder: &Path,
        lock: &File,
        wishes: &[(PathBuf, Digest)],
        slow_to_close: Option<OwnedFd>,
    ) {
        let hand_over = || {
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
                wishes.iter().flat_map(|(place, tree)| [place.into(), OsString::from(tree.to_string())]),
            );
            let mut child = command
                .stdin(lock.file().try_clone()?)
                // It prints nothing.
                .stdout(slow_to_close.map_or_else(Stdio::null, Stdio::from))
                .stderr(Stdio::null())
                .spawn()?;
            std::thread::Builder::new().spawn(move || child.wait()).map(drop)
        };
        if !self.tidies_later || wishes.is_empty() && is_small(folder) || hand_over().is_err() {
            remove_all(folder).ok();
        }
    }

    /// Returns once no lease that has ended is being tidied.
    pub fn await_tidying(&self) -> io::Result<()> {
        for entry in fs::read_dir(self.root().join("scratch"))? {
            let folder = entry?.path();
            folder
                .join(ENDED)
                .exists()
                .then(|| File::open(&folder).and_then(|lock| lock.file().lock_shared()));
        }
        Ok(())
    }
}

/// Takes the arguments after [`TIDY`]. Its standard input is the lease's lock.
pub fn tidy(arguments: &[OsString]) -> Result<()> {
    let [root, folder, wishes @ ..] = arguments else { return Ok(()) };
    let (root, folder) = (Path::new(root), Path::new(folder));
    if folder.parent() != Some(&root.join("scratch")) || !folder.join(ENDED).exists() {
        return Ok(());
    }
    rustix::process::nice(10).ok();
    for [place, tree] in wishes.as_chunks().0 {
        // Without a spare, the next run only copies.
        tree.to_string_lossy()
            .parse()
            .map(|tree| Store::existing(root)?.make_spare(place.as_ref(), tree, folder))
            .ok();
    }
    // The mark goes last, since those who wait go by it.
    for entry in fs::read_dir(folder)?.flatten().filter(|entry| entry.file_name() != ENDED) {
        remove_all(&entry.path())?;
    }
    Ok(remove_all(folder)?)
}
