//! Makes the addresses in a process follow from the seed.
//!
//! The kernel's own randomization takes no seed, so it is turned off. One layout for all seeds would hide each failure
//! that depends on addresses, so the heap and the mapped memory are then moved by a number of pages that the seed gives.

use std::collections::HashMap;
use std::io;

use nix::errno::Errno;
use nix::libc;

use super::memory::{Resource, range_of, read_proc, set_soft_limit, soft_limit, stat_field};

const PAGE_BYTES: u64 = 4096;
/// The kernel maps memory below the room that the stack's limit asks for, and leaves at least this much.
const LEAST_STACK_ROOM: u64 = 128 << 20;
const MAX_MAPPING_PAGES: u64 = 1 << 18;
/// The skipped pages of the heap count against a limit on data, so there are few.
const MAX_HEAP_PAGES: u64 = 1 << 10;
/// A heap with less room than this stays where it is.
const LEAST_HEAP_ROOM: u64 = 64 << 20;
/// The number of a field in `/proc/PID/stat`.
const HEAP_START: usize = 47;

/// Turns the kernel's randomization off for the programs that this process and its children start.
pub fn disable_randomization() -> io::Result<()> {
    // SAFETY: the call takes a number, and only changes how later programs are loaded.
    let result = unsafe { libc::personality(libc::ADDR_NO_RANDOMIZE as libc::c_ulong) };
    Ok(Errno::result(result).map(drop)?)
}

#[derive(Default)]
pub struct Layout {
    /// The real limits on the stacks of the processes that are starting a program.
    stack_limits: HashMap<u32, u64>,
}

impl Layout {
    /// Moves the mapped memory of the program that a process is about to start, by raising the limit on its stack.
    pub fn move_mappings(&mut self, process: u32, random: u64) -> Option<()> {
        // A search along `PATH` tries several programs in a row.
        let known = self.stack_limits.get(&process).copied();
        let real = known.or_else(|| soft_limit(process, Resource::Stack))?;
        // A program that asks for a huge stack must get the room for it.
        if real <= LEAST_STACK_ROOM {
            let raised = LEAST_STACK_ROOM + random % MAX_MAPPING_PAGES * PAGE_BYTES;
            set_soft_limit(process, Resource::Stack, raised)?;
            self.stack_limits.insert(process, real);
        }
        Some(())
    }

    /// Puts the limit back. A program makes its first intercepted call before it looks at the limit.
    pub fn restore_stack_limit(&mut self, process: u32) {
        if let Some(real) = self.stack_limits.remove(&process) {
            set_soft_limit(process, Resource::Stack, real);
        }
    }
}

/// Returns where a process that asks is to believe that its heap ends. `None` means that it gets the truth.
pub fn moved_heap(thread: u32, random: u64) -> Option<u64> {
    let start = stat_field(&read_proc(thread, "stat")?, HEAP_START)?;
    is_heap_unused(&read_proc(thread, "maps")?, start).then(|| start + random % MAX_HEAP_PAGES * PAGE_BYTES)
}

fn is_heap_unused(maps: &str, start: u64) -> bool {
    let is_in_the_way =
        |range: std::ops::Range<u64>| range.end > start && range.start < start + LEAST_HEAP_ROOM;
    // The start reads as 0 if the kernel hides it.
    start != 0 && !maps.lines().filter_map(range_of).any(is_in_the_way)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_heap_that_is_empty_and_has_room_is_moved() {
        let program = "00400000-00402000 rw-p 00000000 00:00 0\n";
        let far = "7ffff7dd0000-7ffff7df0000 r--p 00000000 00:00 0\n";
        assert!(is_heap_unused(&[program, far].concat(), 0x40_2000));
        assert!(!is_heap_unused(&[program, "00402000-00423000 rw-p 0 0 0 [heap]\n"].concat(), 0x40_2000));
        assert!(!is_heap_unused(far, 0x7fff_f7dc_0000));
    }
}
