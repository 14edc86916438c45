//! Tells when the user has saved a file of the project.
//!
//! inotify only says when to look. The files that git does not ignore, with their times, decide.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use repro_core::Result;
use repro_envs::LOCK_FILE;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use crate::project_files;

/// An editor saves in several steps, and a checkout writes many files. They are done after this long without an event.
const QUIET: Duration = Duration::from_millis(40);
/// The longest time between two looks. inotify misses new folders, other machines' writes, and all beyond its limits.
const INTERVAL: Duration = Duration::from_secs(2);

/// Each file, with its size, its mode and its time of modification.
type Listing = Vec<(PathBuf, (u64, u32, i64, i64))>;

pub struct Saves {
    root: PathBuf,
    scratch: PathBuf,
    events: Option<OwnedFd>,
    listing: Listing,
    looked: Instant,
}

impl Saves {
    /// `scratch` is an empty folder for its own use.
    pub fn watch(root: &Path, scratch: PathBuf) -> Result<Self> {
        let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        let mut saves =
            Self { root: root.into(), scratch, events, listing: Vec::new(), looked: Instant::now() };
        saves.look()?;
        Ok(saves)
    }

    /// Waits about this long, and returns whether the project has changed since the last time that it said so.
    pub fn wait(&mut self, timeout: Duration) -> Result<bool> {
        let is_overdue = |saves: &Self| saves.looked.elapsed() > INTERVAL;
        if !self.take_events(timeout) && !is_overdue(self) {
            return Ok(false);
        }
        let clock = Instant::now();
        while self.take_events(QUIET) && clock.elapsed() < INTERVAL {}
        self.look()
    }

    fn take_events(&self, timeout: Duration) -> bool {
        let Some(events) = &self.events else {
            std::thread::sleep(timeout);
            return false;
        };
        poll(&mut [PollFd::new(events, PollFlags::IN)], Timespec::try_from(timeout).ok().as_ref()).ok();
        rustix::io::read(events, &mut [0; 16 << 10]).is_ok()
    }

    fn look(&mut self) -> Result<bool> {
        let mut paths = project_files(&self.root, &self.scratch)?;
        // A run writes the lock itself.
        paths.retain(|path| path != Path::new(LOCK_FILE) && !repro_cache::NewFile::is_temporary(path));
        // git lists a file elsewhere once it is added.
        paths.sort();
        let folders: BTreeSet<&Path> = paths.iter().flat_map(|path| path.ancestors().skip(1)).collect();
        let wanted = WatchFlags::CLOSE_WRITE
            | WatchFlags::CREATE
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::ATTRIB;
        for folder in folders {
            self.events.as_ref().map(|events| inotify::add_watch(events, self.root.join(folder), wanted));
        }
        let describe = |path: PathBuf| {
            let found = self.root.join(&path).symlink_metadata().ok()?;
            Some((path, (found.size(), found.mode(), found.mtime(), found.mtime_nsec())))
        };
        let listing: Listing = paths.into_iter().filter_map(describe).collect();
        self.looked = Instant::now();
        Ok(std::mem::replace(&mut self.listing, listing) != self.listing)
    }
}
