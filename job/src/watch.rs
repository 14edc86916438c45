//! Observes which files of the workspace, and of the job's actions, a step's processes open.
//!
//! One inotify instance serves the whole job. It watches each folder of the workspace, and so hears of the files in them,
//! whichever link or mount a process came through. Folders that appear are watched when the next script starts: all
//! that they hold until then is of the running script's own making, or was moved from a place that is watched.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use repro_core::{ACTIONS, HOME};
use repro_sandbox::Files;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{FileType, Mode, OFlags, RawDir, ResolveFlags};
use rustix::io::Errno;

/// Events gather for this long between two reads, so that a compiler does not wake the thread for each header.
const PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
const BUFFER_BYTES: usize = 32 << 10;

/// Why a list of opened files may lack some.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Gap {
    #[error("the workspace is not watched")]
    Off,
    #[error("it opened files faster than inotify's queue could be read")]
    Overflow,
    #[error("inotify cannot start: {0}")]
    NoInstance(String),
    #[error("the workspace has more folders than fs.inotify.max_user_watches allows")]
    TooManyFolders,
    #[error("{} cannot be watched: {}", .0.display(), .1)]
    Unwatched(PathBuf, Errno),
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Opened {
    /// The files that were opened, run or renamed, by the paths that they had in the sandbox when their script began.
    /// What a script makes is none of its inputs, and is not listed for it.
    pub files: BTreeSet<PathBuf>,
    /// `None` if the list is complete.
    pub gap: Option<Gap>,
}

/// A handle through which any thread can ask a [`Watcher`].
#[derive(Clone, Default)]
pub struct Watch(Arc<Mutex<State>>);

impl Watch {
    fn drained(&self) -> MutexGuard<'_, State> {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        state.drain();
        state
    }

    /// What the job's current step has opened so far, in all of its parts. What repro itself reads does not count.
    pub fn opened(&self) -> Opened {
        self.drained().of_step.clone()
    }

    /// The same for the latest script alone, which may be one of several in a composite action.
    pub fn opened_by_script(&self) -> Opened {
        self.drained().of_script.clone()
    }

    /// The files and folders that the latest script has added to folders that were there before it.
    pub fn made_by_script(&self) -> Vec<PathBuf> {
        let state = self.drained();
        state.arrived.iter().chain(&state.made).cloned().collect()
    }
}

pub struct Watcher<'a> {
    watch: Watch,
    is_on: bool,
    workspace: PathBuf,
    /// Closing the descriptor ends the thread.
    thread: Option<(OwnedFd, JoinHandle<()>)>,
    close: Box<dyn Fn(OwnedFd) + 'a>,
}

impl<'a> Watcher<'a> {
    /// It costs nothing until a script starts. The kernel takes 5 to 20 ms to close an instance, so that is left to `close`.
    pub fn new(workspace: &Path, is_on: bool, close: impl Fn(OwnedFd) + 'a) -> Self {
        let watcher = Self {
            watch: Watch::default(),
            is_on,
            workspace: workspace.into(),
            thread: None,
            close: Box::new(close),
        };
        watcher.begin_step();
        watcher
    }

    pub fn watch(&self) -> Watch {
        self.watch.clone()
    }

    /// Forgets what earlier steps opened.
    pub fn begin_step(&self) {
        let gap = (!self.is_on).then_some(Gap::Off);
        self.watch.drained().of_step = Opened { files: BTreeSet::new(), gap };
    }

    /// Call it before a script's process starts, with the home folder as the host has it.
    pub fn begin_script(&mut self, home: &Files) {
        let started = if self.is_on { self.start() } else { Err(Gap::Off) };
        let mut state = self.watch.drained();
        if state.running == 0 {
            state.of_script = Opened::default();
            state.made.clear();
        }
        if let Err(gap) = started.and_then(|()| state.watch_new_folders(home, &self.workspace)) {
            state.note_gap(gap);
        }
        state.running += 1;
    }

    /// Call it once for each `begin_script`, when that process has ended or could not start.
    pub fn end_script(&self) {
        let mut state = self.watch.drained();
        state.running = state.running.saturating_sub(1);
    }

    fn start(&mut self) -> Result<(), Gap> {
        if self.thread.is_some() {
            return Ok(());
        }
        let start = || {
            let instance = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
            let events = instance.try_clone()?;
            let (stopped, stop) = std::io::pipe()?;
            let watch = self.watch();
            self.watch.drained().instance = Some(instance);
            let thread =
                std::thread::Builder::new().spawn(move || read_until(&watch, &events, &stopped.into()))?;
            std::io::Result::Ok((stop.into(), thread))
        };
        self.thread = Some(start().map_err(|cause| Gap::NoInstance(cause.to_string()))?);
        Ok(())
    }
}

impl Drop for Watcher<'_> {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            thread.join().ok();
        }
        if let Some(instance) = self.watch.drained().instance.take() {
            (self.close)(instance);
        }
    }
}

/// Keeps the kernel's queue short. Whoever asks reads the rest, so nothing is lost if this thread is late.
fn read_until(watch: &Watch, events: &OwnedFd, stopped: &OwnedFd) {
    loop {
        poll(&mut [PollFd::new(events, PollFlags::IN), PollFd::new(stopped, PollFlags::IN)], None).ok();
        drop(watch.drained());
        if poll(&mut [PollFd::new(stopped, PollFlags::IN)], Some(&PAUSE)) == Ok(1) {
            return;
        }
    }
}

#[derive(Default)]
struct State {
    instance: Option<OwnedFd>,
    /// The path of each watch's folder. One that is renamed keeps its old path until the next script starts.
    folders: HashMap<i32, PathBuf>,
    /// The folders that have appeared since the last walk, and those that were renamed.
    arrived: BTreeSet<PathBuf>,
    departed: HashSet<PathBuf>,
    is_out_of_watches: bool,
    /// How many scripts are running. While there is none, only repro opens files.
    running: usize,
    /// The files that the running script has made.
    made: HashSet<PathBuf>,
    of_step: Opened,
    of_script: Opened,
}

impl State {
    fn note_gap(&mut self, gap: Gap) {
        self.of_step.gap.get_or_insert(gap.clone());
        self.of_script.gap.get_or_insert(gap);
    }

    fn drain(&mut self) {
        let Some(instance) = self.instance.take() else { return };
        self.read(&instance);
        self.instance = Some(instance);
    }

    fn read(&mut self, instance: &OwnedFd) {
        let mut buffer = [MaybeUninit::uninit(); BUFFER_BYTES];
        // Only what is queued now is read, or a busy step could keep the lock held for as long as it runs.
        let mut queued = rustix::io::ioctl_fionread(instance).unwrap_or(u64::MAX);
        let mut reader = inotify::Reader::new(instance, &mut buffer);
        while queued > 0 || !reader.is_buffer_empty() {
            match reader.next() {
                Ok(event) => {
                    let name = OsStr::from_bytes(event.file_name().unwrap_or_default().to_bytes());
                    // An event has 16 bytes and its padded name, so this errs on the side of reading more.
                    queued = queued.saturating_sub(16 + name.len() as u64);
                    self.note(event.wd(), event.events(), name);
                }
                Err(Errno::INTR) => {}
                Err(_) => break,
            }
        }
    }

    fn note(&mut self, watch: i32, event: ReadFlags, name: &OsStr) {
        if event.contains(ReadFlags::QUEUE_OVERFLOW) {
            // New folders may have been missed too, so the next script begins with a whole walk.
            self.departed.insert("/".into());
            if self.running > 0 {
                self.note_gap(Gap::Overflow);
            }
            return;
        }
        if event.contains(ReadFlags::IGNORED) {
            self.folders.remove(&watch);
            return;
        }
        let is_folder = event.contains(ReadFlags::ISDIR);
        let is_new = event.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO);
        let matters = if is_folder { !event.contains(ReadFlags::OPEN) } else { self.running > 0 };
        let Some(folder) = self.folders.get(&watch).filter(|_| matters) else { return };
        let path = folder.join(name);
        match (is_folder, is_new) {
            (true, true) => _ = self.arrived.insert(path),
            (true, false) => _ = self.departed.insert(path),
            (false, true) => _ = self.made.insert(path),
            (false, false) if self.made.contains(&path) => {}
            (false, false) => {
                self.of_step.files.insert(path.clone());
                self.of_script.files.insert(path);
            }
        }
    }

    /// Stops watching the folders that were renamed, and all within them.
    fn forget_departed(&mut self, instance: &OwnedFd) {
        let departed = std::mem::take(&mut self.departed);
        if departed.is_empty() {
            return;
        }
        let has_left = |path: &Path| path.ancestors().any(|above| departed.contains(above));
        for (watch, _) in self.folders.extract_if(|_, path| has_left(path)) {
            inotify::remove_watch(instance, watch).ok();
        }
        // Another folder may have that name by now.
        self.arrived.extend(departed.into_iter().filter(|path| path.starts_with(HOME)));
    }

    fn watch_new_folders(&mut self, home: &Files, workspace: &Path) -> Result<(), Gap> {
        if self.is_out_of_watches {
            return Err(Gap::TooManyFolders);
        }
        let Some(instance) = self.instance.take() else { return Err(Gap::Off) };
        let mut walked = self.walk(&instance, home, workspace);
        if matches!(walked, Err(Gap::Unwatched(_, Errno::NOSPC))) {
            // The user's other programs share that limit, and get their part of it back.
            self.departed.insert("/".into());
            self.forget_departed(&instance);
            self.is_out_of_watches = true;
            walked = Err(Gap::TooManyFolders);
        }
        self.instance = Some(instance);
        walked
    }

    fn walk(&mut self, instance: &OwnedFd, home: &Files, workspace: &Path) -> Result<(), Gap> {
        let unwatched = |path: &Path, cause| Gap::Unwatched(path.into(), cause);
        let home = home.resolve("".as_ref(), OFlags::PATH).map_err(|_| unwatched(workspace, Errno::NOENT))?;
        let add = |path: &Path| {
            let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
            let confined = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
            let within = path.strip_prefix(HOME).map_err(|_| Errno::XDEV)?;
            let folder = rustix::fs::openat2(&home, within, flags, Mode::empty(), confined)?;
            let events = WatchFlags::OPEN | WatchFlags::CREATE | WatchFlags::MOVE;
            let watch =
                inotify::add_watch(instance, format!("/proc/self/fd/{}", folder.as_raw_fd()), events)?;
            Ok((watch, folder))
        };
        self.forget_departed(instance);
        // No watch tells when one of these is made or replaced.
        for root in [workspace, ACTIONS.as_ref()] {
            let watch = match add(root) {
                Err(Errno::NOENT) if root != workspace => continue,
                added => added.map_err(|cause| unwatched(root, cause))?.0,
            };
            if self.folders.get(&watch).is_none_or(|known| known != root) {
                self.departed.insert(root.into());
                self.forget_departed(instance);
            }
        }
        let mut buffer = [MaybeUninit::uninit(); BUFFER_BYTES];
        // A folder comes before all within it, so none is walked twice.
        while let Some(path) = self.arrived.pop_first() {
            let listed = add(&path).and_then(|(watch, folder)| {
                self.folders.insert(watch, path.clone());
                let mut entries = RawDir::new(folder, &mut buffer);
                while let Some(entry) = entries.next().transpose()? {
                    let name = OsStr::from_bytes(entry.file_name().to_bytes());
                    let may_be_folder = matches!(entry.file_type(), FileType::Directory | FileType::Unknown);
                    if may_be_folder && name != "." && name != ".." {
                        self.arrived.insert(path.join(name));
                    }
                }
                Ok(())
            });
            match listed {
                // It has gone again, or has become a file or a link.
                Ok(()) | Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {}
                Err(cause) => {
                    let gap = unwatched(&path, cause);
                    self.arrived.insert(path);
                    return Err(gap);
                }
            }
            // The walk's own events must not fill the queue.
            if self.folders.len().is_multiple_of(256) {
                self.read(instance);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Bench {
        home: tempfile::TempDir,
        watcher: Watcher<'static>,
    }

    impl Bench {
        fn new() -> Self {
            let watcher = Watcher::new(&Path::new(HOME).join("app"), true, drop);
            let bench = Self { home: tempfile::tempdir().unwrap(), watcher };
            std::fs::create_dir(bench.home.path().join("app")).unwrap();
            bench.sh("mkdir -p a/b; touch top a/one a/b/two; ln -s a/b link");
            bench
        }

        fn sh(&self, script: &str) {
            let mut shell = std::process::Command::new("sh");
            assert!(
                shell
                    .args(["-ec", script])
                    .current_dir(self.home.path().join("app"))
                    .status()
                    .unwrap()
                    .success()
            );
        }

        fn begin(&mut self) {
            self.watcher.begin_script(&Files::under(self.home.path()).unwrap());
        }

        fn step(&mut self, script: &str) -> String {
            self.watcher.begin_step();
            self.begin();
            self.sh(script);
            self.watcher.end_script();
            shown(self.watcher.watch().opened())
        }
    }

    fn shown(opened: Opened) -> String {
        assert_eq!(opened.gap, None);
        let within = |path: &PathBuf| path.iter().skip(4).collect::<PathBuf>().display().to_string();
        opened.files.iter().map(within).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn each_step_has_the_files_that_it_opened_by_the_paths_that_they_had() {
        let mut bench = Bench::new();
        for (script, opened) in [
            ("cat top link/two; test -e a/one; ls -R > /dev/null", "a/b/two top"),
            ("mkdir -p new/deep; touch new/deep/file made; cat new/deep/file made", ""),
            ("cat new/deep/file made", "made new/deep/file"),
            ("mv a new/deep/moved; cat new/deep/moved/b/two", "a/b/two"),
            ("cat new/deep/moved/one; mv top new/top", "new/deep/moved/one top"),
            ("mv new ../outside; mkdir new; touch new/top", ""),
            ("cat ../outside/top", ""),
            ("cat new/top", "new/top"),
            ("cd ..; mv app old; mv outside app", ""),
            ("cat top deep/file ../old/made", "deep/file top"),
        ] {
            assert_eq!(bench.step(script), opened, "{script}");
        }
    }

    #[test]
    fn only_what_scripts_open_counts_and_any_thread_can_ask_at_any_time() {
        let mut bench = Bench::new();
        assert_eq!(bench.step("cat top"), "top");
        bench.sh("cat a/one");
        bench.begin();
        bench.sh("cat a/b/two");
        let watch = bench.watcher.watch();
        assert_eq!(shown(watch.opened_by_script()), "a/b/two");
        assert_eq!(shown(std::thread::spawn(move || watch.opened()).join().unwrap()), "a/b/two top");
    }

    #[test]
    fn an_overflow_is_a_gap_for_that_step_alone() {
        let mut bench = Bench::new();
        bench.begin();
        let limit = std::fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
        let watch = bench.watcher.watch();
        let stalled = watch.drained();
        // The kernel merges an event with an equal one before it.
        for name in ["app/top", "app/a/one"].iter().cycle().take(limit.trim().parse::<usize>().unwrap() + 1) {
            std::fs::File::open(bench.home.path().join(name)).unwrap();
        }
        bench.sh("mkdir missed; touch missed/file");
        drop(stalled);
        bench.watcher.end_script();
        assert_eq!(watch.opened().gap, Some(Gap::Overflow));
        assert_eq!(bench.step("cat missed/file"), "missed/file");
    }

    #[test]
    fn a_workspace_that_is_a_link_is_a_gap() {
        let mut bench = Bench::new();
        bench.sh("cd ..; mv app real; ln -s real app");
        bench.begin();
        assert!(matches!(bench.watcher.watch().opened().gap, Some(Gap::Unwatched(..))));
    }
}
