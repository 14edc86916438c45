//! A process's claim on working space and on content.

use std::collections::HashSet;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use fs_err::{self as fs, File};
use repro_model::Digest;

use crate::error::with_path;
use crate::shared_names::SharedNames;
use crate::staging::remove_staged;
use crate::{Content, Named, Result, Store, remove_all};

/// The file in a lease's directory that lists what it holds.
const HELD: &str = "held";

/// A working directory, and a list of content that collection must keep. Dropping the lease deletes the directory.
pub struct Lease<'a> {
    pub(crate) store: &'a Store,
    directory: PathBuf,
    held: File,
    pub(crate) names: SharedNames,
    /// The spares to make when the lease ends: the folder for each, and its tree.
    pub(crate) spare_requests: std::sync::Mutex<Vec<(PathBuf, Digest)>>,
    /// Empty staging folders that earlier batches left for reuse.
    pub(crate) idle: std::sync::Mutex<Vec<PathBuf>>,
    /// The descriptor that [`Lease::close_later`] was given.
    pub(crate) slow_to_close: std::sync::Mutex<Option<OwnedFd>>,
    lock: File,
}

impl Store {
    pub fn lease(&self) -> Result<Lease<'_>> {
        self.sweep_scratch()?;
        let (directory, lock) = self.scratch()?;
        let held = fs::OpenOptions::new().create(true).append(true).open(directory.join(HELD))?;
        Ok(Lease {
            store: self,
            directory,
            held,
            names: SharedNames::default(),
            spare_requests: Default::default(),
            idle: Default::default(),
            slow_to_close: Default::default(),
            lock,
        })
    }

    /// Makes a working directory without a lease, and returns it with its lock. Once the lock is closed, the next
    /// lease deletes the directory.
    pub fn scratch(&self) -> Result<(PathBuf, File)> {
        loop {
            let directory = self.root().join(format!("scratch/{:016x}", fastrand::u64(..)));
            fs::create_dir(&directory)?;
            // Until it is locked, another process may take the new directory for a dead one's.
            let Ok(lock) = File::open(&directory) else { continue };
            lock.file().lock().map_err(with_path(&directory))?;
            if lock.metadata()?.nlink() > 0 && directory.exists() {
                return Ok((directory, lock));
            }
        }
    }

    /// Deletes the directories of dead leases, and returns those of live ones.
    pub(crate) fn sweep_scratch(&self) -> Result<Vec<PathBuf>> {
        let mut live = Vec::new();
        for entry in fs::read_dir(self.root().join("scratch"))? {
            let directory = entry?.path();
            match File::open(&directory) {
                // The lock is shared, since an exclusive one would make the lease look alive to others. What cannot be
                // deleted now is tried again by the next lease.
                Ok(lock) if lock.file().try_lock_shared().is_ok() => {
                    remove_staged(&directory);
                    remove_all(&directory).ok();
                }
                _ => live.push(directory),
            }
        }
        Ok(live)
    }

    pub(crate) fn kept_path(&self, kind: &str, identity: impl AsRef<[u8]>) -> PathBuf {
        self.root().join(format!("cache/{kind}-{}", &Digest::of(identity).hex()[..24]))
    }

    pub(crate) fn is_lease_live(&self, name: &str) -> bool {
        File::open(self.root().join("scratch").join(name))
            .is_ok_and(|lock| lock.file().try_lock_shared().is_err())
    }

    /// Returns what all live leases hold.
    pub(crate) fn leased(&self) -> Result<Leased> {
        let mut leased = Leased::default();
        for directory in self.sweep_scratch()? {
            let held = match fs::read_to_string(directory.join(HELD)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                held => held?,
            };
            for (kind, name) in held.lines().filter_map(|line| line.split_once(' ')) {
                match kind {
                    "folder" => {
                        leased.folders.insert(name.to_owned());
                    }
                    "tree" => leased.content.extend(name.parse().map(Content::Tree)),
                    _ => leased.content.extend(name.parse().map(Content::Object)),
                }
            }
        }
        Ok(leased)
    }
}

#[derive(Default)]
pub(crate) struct Leased {
    pub content: HashSet<Content>,
    pub folders: HashSet<String>,
}

impl<'a> Lease<'a> {
    pub fn store(&self) -> &'a Store {
        self.store
    }

    pub(crate) fn name(&self) -> String {
        self.directory.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Makes an empty directory on the store's filesystem. It lasts as long as the lease.
    pub fn directory(&self, purpose: &str) -> Result<PathBuf> {
        let path = self.directory.join(format!("{purpose}-{:08x}", fastrand::u32(..)));
        fs::create_dir(&path)?;
        Ok(path)
    }

    pub(crate) fn root(&self) -> &Path {
        &self.directory
    }

    /// Holds `content` if the store has it, and says whether it does.
    pub fn hold(&self, content: Content) -> Result<bool> {
        let _deferred = self.store.defer_collection()?;
        let kind = if matches!(content, Content::Tree(_)) { "tree" } else { "object" };
        let present = self.store.size_of(content.digest()).is_some();
        if present {
            (&self.held).write_all(format!("{kind} {}\n", content.digest()).as_bytes())?;
        }
        Ok(present)
    }

    /// Holds `content`, and fails if the store lacks it.
    pub fn require(&self, content: Content) -> Result<()> {
        if self.hold(content)? { Ok(()) } else { Err(crate::Error::Missing(content.digest())) }
    }

    /// Returns a folder for data that can be made again, such as a git mirror. It outlasts the lease, until it is
    /// evicted. The same kind and identity always give the same folder.
    pub fn kept_directory(&self, kind: &str, identity: impl AsRef<[u8]>) -> Result<PathBuf> {
        let _deferred = self.store.defer_collection()?;
        let path = self.store.kept_path(kind, identity);
        (&self.held)
            .write_all(format!("folder {}\n", path.file_name().unwrap_or_default().display()).as_bytes())?;
        fs::create_dir_all(&path)?;
        // Collection takes the folder's mtime for the time of its last use.
        File::open(&path)?.file().set_modified(SystemTime::now()).map_err(with_path(&path))?;
        Ok(path)
    }

    /// Says that a kept directory has grown by about this much.
    pub fn count_growth(&self, bytes: u64) -> Result<()> {
        self.store.index.count_growth(bytes)
    }

    /// Finds what a name leads to, and holds it.
    pub fn find(&self, name: &str) -> Result<Option<Named>> {
        let _deferred = self.store.defer_collection()?;
        match self.store.index.name(name)? {
            Some(named) if self.hold(named.content)? => Ok(Some(named)),
            _ => Ok(None),
        }
    }

    /// Makes `name` lead to `content`, which this lease holds, and keeps it beyond the lease.
    pub fn set_name(&self, name: &str, content: Content) -> Result<()> {
        let _deferred = self.store.defer_collection()?;
        self.store.index.set_name(name, content)
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let spare_requests = self.spare_requests.get_mut().map(std::mem::take).unwrap_or_default();
        let slow_to_close = self.slow_to_close.get_mut().ok().and_then(Option::take);
        self.store.end_lease(&self.directory, &self.lock, &spare_requests, slow_to_close);
    }
}
