//! Waits for what happens to a unit's processes.

use std::collections::HashMap;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use fs_err as fs;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, WaitOptions, WaitStatus, getpid, set_child_subreaper, wait};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGTERM};

/// Stands in for a cgroup: this process adopts every orphan below it, so all of a unit's processes descend from it.
pub struct Children {
    signals: UnixStream,
    notifications: UnixDatagram,
    must_stop: Arc<AtomicBool>,
    must_reload: Arc<AtomicBool>,
    pub exits: HashMap<Pid, WaitStatus>,
    /// Whether the service has sent `READY=1`.
    pub is_ready: bool,
    pub main: Option<Pid>,
}

impl Children {
    /// `notify_socket` is where the service may tell of itself, as with `sd_notify`.
    pub fn new(notify_socket: &Path) -> io::Result<Self> {
        set_child_subreaper(Some(getpid()))?;
        let must_stop = Arc::default();
        let must_reload = Arc::default();
        signal_hook::flag::register(SIGTERM, Arc::clone(&must_stop))?;
        signal_hook::flag::register(SIGHUP, Arc::clone(&must_reload))?;
        let (signals, writer) = UnixStream::pair()?;
        for signal in [SIGCHLD, SIGHUP, SIGTERM] {
            signal_hook::low_level::pipe::register(signal, writer.try_clone()?)?;
        }
        fs::remove_file(notify_socket).ok();
        let notifications = UnixDatagram::bind(notify_socket)?;
        fs::set_permissions(notify_socket, PermissionsExt::from_mode(0o666))?;
        signals.set_nonblocking(true)?;
        notifications.set_nonblocking(true)?;
        Ok(Self {
            signals,
            notifications,
            must_stop,
            must_reload,
            exits: HashMap::new(),
            is_ready: false,
            main: None,
        })
    }

    pub fn must_stop(&self) -> bool {
        self.must_stop.load(Ordering::SeqCst)
    }

    pub fn must_reload(&self) -> bool {
        self.must_reload.load(Ordering::SeqCst)
    }

    pub fn take_reload(&self) -> bool {
        self.must_reload.swap(false, Ordering::SeqCst)
    }

    /// Returns how the main process ended, if it has.
    pub fn main_exit(&self) -> Option<WaitStatus> {
        self.exits.get(&self.main?).copied()
    }

    /// Waits until `holds` does, and returns false if the deadline comes first.
    pub fn wait_until(&mut self, deadline: Option<Instant>, holds: impl Fn(&Self) -> bool) -> bool {
        loop {
            self.take_events();
            if holds(self) {
                return true;
            }
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left.is_some_and(|left| left.is_zero()) {
                return false;
            }
            let mut sources =
                [PollFd::new(&self.signals, PollFlags::IN), PollFd::new(&self.notifications, PollFlags::IN)];
            poll(&mut sources, left.and_then(|left| Timespec::try_from(left).ok()).as_ref()).ok();
        }
    }

    fn take_events(&mut self) {
        let mut buffer = [0; 4096];
        while (&self.signals).read(&mut buffer).is_ok_and(|count| count > 0) {}
        while let Ok(length) = self.notifications.recv(&mut buffer) {
            for line in String::from_utf8_lossy(&buffer[..length]).lines() {
                self.is_ready |= line == "READY=1";
                self.main = line.strip_prefix("MAINPID=").and_then(parse_pid).or(self.main);
            }
        }
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            self.exits.insert(pid, status);
        }
    }
}

pub fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.trim().parse().ok().filter(|pid| *pid > 1)?)
}

/// Lists the processes below this one, its own children first.
pub fn descendants() -> Vec<Pid> {
    let with_parent = |entry: std::fs::DirEntry| {
        let pid = parse_pid(entry.file_name().to_str()?)?;
        let status = std::fs::read_to_string(entry.path().join("status")).ok()?;
        Some((pid, parse_pid(status.lines().find_map(|line| line.strip_prefix("PPid:"))?)?))
    };
    let all: Vec<(Pid, Pid)> =
        std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(with_parent).collect();
    let mut found = vec![getpid()];
    let mut next = 0;
    while let Some(&parent) = found.get(next) {
        found.extend(all.iter().filter(|(_, above)| *above == parent).map(|(pid, _)| *pid));
        next += 1;
    }
    found.split_off(1)
}
