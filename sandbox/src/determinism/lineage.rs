//! Names each process by its place in the tree of processes: its parent's name, and how many children that had before.
//!
//! Process ids would not do, since they depend on what else has started meanwhile. Nor is `fork` intercepted: a signal
//! could then make it fail, which no shell expects. A process is instead named at its first intercepted call, together
//! with any older siblings that have not made theirs.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::io;

use nix::errno::Errno;
use nix::libc;

use super::memory::{lock_limit, read_proc, set_lock_limit, stat_field, status_field};
use super::random::derive;

/// With these flags, which the kernel would refuse, `getrandom` gives the caller the name in its fourth argument.
pub const NAMING_FLAGS: u64 = 0x7270_0000;
/// A process's limit on file locks is this plus its position in [`Lineage::processes`]. Linux ignores that limit, but
/// children inherit it, so it tells whose child a process is even after the parent has exited.
const FIRST_MARK: u64 = 1 << 40;
/// The numbers of fields in `/proc/PID/stat`.
const PARENT: usize = 4;
const START_TIME: usize = 22;

pub struct Process {
    pub name: u64,
    /// How many random words it has drawn, in each program that it has run.
    pub drawn: HashMap<OsString, u64>,
    children: u64,
}

/// Identifies a thread by its id and its start time, since ids are used again.
type Identity = (u32, u64);

pub struct Lineage {
    /// The id of the process that started the sandbox's init.
    launcher: u32,
    processes: Vec<Process>,
    positions: HashMap<Identity, usize>,
}

pub fn check_support() -> io::Result<()> {
    fs_err::metadata("/proc/thread-self/children").map(drop)
}

/// Gives the calling process of a seeded sandbox this name, so that it draws the bytes of that name from their start.
pub fn take_name(name: u64) -> io::Result<()> {
    // SAFETY: the buffer is empty, so nothing is written.
    let result = unsafe { libc::syscall(libc::SYS_getrandom, 0usize, 0usize, NAMING_FLAGS, name) };
    Ok(Errno::result(result).map(drop)?)
}

impl Lineage {
    pub fn new(launcher: u32) -> Self {
        Self { launcher, processes: Vec::new(), positions: HashMap::new() }
    }

    /// Returns the process of a thread, unless that is gone.
    pub fn process_of(&mut self, thread: u32) -> Option<&mut Process> {
        let position = self.position_of(thread)?;
        self.processes.get_mut(position)
    }

    /// Serves [`take_name`].
    pub fn rename(&mut self, thread: u32, name: u64) -> Option<()> {
        let process = self.process_of(thread)?;
        *process = Process { name, drawn: HashMap::new(), children: 0 };
        Some(())
    }

    pub fn is_init(&self, thread: u32) -> bool {
        read_proc(thread, "stat").and_then(|stat| stat_field(&stat, PARENT)) == Some(self.launcher.into())
    }

    fn position_of(&mut self, thread: u32) -> Option<usize> {
        let stat = read_proc(thread, "stat")?;
        let identity = (thread, stat_field(&stat, START_TIME)?);
        if let Some(known) = self.positions.get(&identity) {
            return Some(*known);
        }
        let leader = status_field(&read_proc(thread, "status")?, "Tgid")?.parse().ok()?;
        if leader != thread {
            let position = self.position_of(leader)?;
            self.positions.insert(identity, position);
            return Some(position);
        }
        let parent = stat_field(&stat, PARENT)? as u32;
        if parent == self.launcher {
            return Some(self.add(identity, 0));
        }
        // A parent that has just exited has left the process to another one.
        let Some(of_parent) = self.position_of(parent) else {
            let has_moved = stat_field(&read_proc(thread, "stat")?, PARENT)? != u64::from(parent);
            return if has_moved { self.position_of(thread) } else { None };
        };
        for sibling in self.older_siblings(parent, thread) {
            self.add_child(sibling, of_parent);
        }
        Some(self.add_child(identity, of_parent))
    }

    /// Lists the unnamed children of `parent` that were started before `child`, the oldest first.
    fn older_siblings(&self, parent: u32, child: u32) -> Vec<Identity> {
        let mut children = BTreeSet::new();
        let threads = std::fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
        for path in threads.map(|thread| thread.path().join("children")) {
            // The kernel may skip a child while another one is being reaped, so the list is read twice.
            for list in [&path, &path].into_iter().filter_map(|path| std::fs::read_to_string(path).ok()) {
                children.extend(list.split_whitespace().filter_map(|id| id.parse::<u32>().ok()));
            }
        }
        children.remove(&child);
        let identify = |id: u32| Some((id, stat_field(&read_proc(id, "stat")?, START_TIME)?));
        let unnamed = children.into_iter().filter_map(identify).filter(|it| !self.positions.contains_key(it));
        let mut ordered: Vec<_> = unnamed.filter_map(|it| Some((id_in_sandbox(it.0)?, it))).collect();
        if !ordered.is_empty() {
            let own = id_in_sandbox(child);
            ordered.retain(|(id, _)| Some(*id) < own);
            ordered.sort_unstable();
        }
        ordered.into_iter().map(|(_, identity)| identity).collect()
    }

    /// `current_parent` counts only if a program such as `su` has removed the mark of the real one.
    fn add_child(&mut self, child: Identity, current_parent: usize) -> usize {
        let mark = lock_limit(child.0).and_then(|mark| mark.checked_sub(FIRST_MARK));
        let marked = mark.map(|position| position as usize).filter(|it| *it < self.processes.len());
        let parent = &mut self.processes[marked.unwrap_or(current_parent)];
        parent.children += 1;
        let name = derive(&[parent.name, parent.children], b"child");
        self.add(child, name)
    }

    fn add(&mut self, identity: Identity, name: u64) -> usize {
        let position = self.processes.len();
        self.processes.push(Process { name, drawn: HashMap::new(), children: 0 });
        self.positions.insert(identity, position);
        set_lock_limit(identity.0, FIRST_MARK + position as u64);
        position
    }
}

/// The host's ids wrap around far sooner than those of a sandbox, which start at 1.
fn id_in_sandbox(process: u32) -> Option<u32> {
    status_field(&read_proc(process, "status")?, "NSpid")?.split_whitespace().last()?.parse().ok()
}
