//! Makes the addresses in a process follow from the seed.
//!
//! The kernel's own randomization takes no seed, so it is turned off. One layout for all seeds would hide each failure
//! that depends on addresses, so the heap and the mapped memory are then moved by a number of pages that the seed gives.
//! That happens when a new program asks where its heap ends, which the loader does before it maps any library.
//! Intercepting `execve` would be simpler, but a signal could then make that call fail.

use std::collections::HashMap;
use std::io;
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use nix::libc;

use super::memory::{self, range_of, read_proc, stat_field};
use crate::seccomp::Call;

const PAGE_BYTES: u64 = 4096;
/// The skipped pages count against a process's limits on memory, so there are few.
const MAX_MAPPING_PAGES: u64 = 1 << 11;
const MAX_HEAP_PAGES: u64 = 1 << 10;
/// A heap with less room than this stays where it is.
const LEAST_HEAP_ROOM: u64 = 64 << 20;
/// The numbers of fields in `/proc/PID/stat`.
const THREADS: usize = 20;
const HEAP_START: usize = 47;
const DETOUR_BYTES: usize = 96;

// A process runs this in place of the code after its `brk`. It reserves some memory, and then makes that call again.
#[cfg(target_arch = "x86_64")]
std::arch::global_asm!(
    ".pushsection .rodata.repro_detour, \"a\"",
    ".globl REPRO_DETOUR",
    ".hidden REPRO_DETOUR",
    "REPRO_DETOUR:",
    // The first answer, in `rax`, is the size to reserve. The 128 bytes below the stack pointer may be in use.
    "2: lea rsp, [rsp - 128]
     push rdi; push rsi; push rdx; push r10; push r8; push r9
     mov rsi, rax
     xor edi, edi
     xor edx, edx
     mov r10d, {flags}
     mov r8, -1
     xor r9d, r9d
     mov eax, {mmap}
     syscall
     pop r9; pop r8; pop r10; pop rdx; pop rsi; pop rdi
     lea rsp, [rsp + 128]
     mov eax, {brk}
     jmp 2b - 2",
    ".org REPRO_DETOUR + {size}",
    ".popsection",
    flags = const libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE,
    mmap = const libc::SYS_mmap,
    brk = const libc::SYS_brk,
    size = const DETOUR_BYTES,
);

#[cfg(target_arch = "x86_64")]
fn detour() -> Option<[u8; DETOUR_BYTES]> {
    // SAFETY: the assembly above defines exactly this many bytes, which never change.
    unsafe extern "C" {
        safe static REPRO_DETOUR: [u8; DETOUR_BYTES];
    }
    Some(REPRO_DETOUR)
}

/// Elsewhere only the heap moves.
#[cfg(not(target_arch = "x86_64"))]
fn detour() -> Option<[u8; DETOUR_BYTES]> {
    None
}

/// Turns the kernel's randomization off for the programs that this process and its children start.
pub fn disable_randomization() -> io::Result<()> {
    // SAFETY: the call takes a number, and only changes how later programs are loaded.
    let result = unsafe { libc::personality(libc::ADDR_NO_RANDOMIZE as libc::c_ulong) };
    Ok(Errno::result(result).map(drop)?)
}

#[derive(Default)]
pub struct Layout {
    /// The own code of each process that is on its detour.
    replaced: HashMap<u32, [u8; DETOUR_BYTES]>,
}

impl Layout {
    /// Answers `brk(0)`. `None` means that the process gets the truth.
    pub fn find_heap(&mut self, call: &Call, random: u64) -> Option<u64> {
        let is_back = self.end_detour(call).is_some();
        let stat = read_proc(call.thread, "stat")?;
        let start = stat_field(&stat, HEAP_START)?;
        is_heap_unused(&read_proc(call.thread, "maps")?, start).then_some(())?;
        // Another thread might run into the replaced code.
        if !is_back && stat_field(&stat, THREADS) == Some(1) && self.begin_detour(call).is_some() {
            return Some((1 + (random >> 32) % MAX_MAPPING_PAGES) * PAGE_BYTES);
        }
        Some(start + random % MAX_HEAP_PAGES * PAGE_BYTES)
    }

    fn begin_detour(&mut self, call: &Call) -> Option<()> {
        let own = memory::read(call.thread, call.next_instruction).ok()?;
        memory::open(call.thread).ok()?.write_all_at(&detour()?, call.next_instruction).ok()?;
        self.replaced.insert(call.thread, own);
        Some(())
    }

    fn end_detour(&mut self, call: &Call) -> Option<()> {
        let own = self.replaced.remove(&call.thread)?;
        // A process may have been killed on its way, and its id be another's by now.
        (memory::read(call.thread, call.next_instruction).ok() == detour()).then_some(())?;
        memory::open(call.thread).ok()?.write_all_at(&own, call.next_instruction).ok()
    }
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
