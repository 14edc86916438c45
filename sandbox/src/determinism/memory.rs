//! Reads and writes the memory and the limits of a process that waits in a system call.

use std::io::{IoSlice, IoSliceMut};

use nix::libc;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;
use rustix::io::{Errno, Result};

fn converted(error: nix::Error) -> Errno {
    Errno::from_raw_os_error(error as i32)
}

/// Returns how many bytes were written, which is fewer where the process's memory ends.
pub fn write(thread: u32, address: u64, bytes: &[u8]) -> Result<usize> {
    let remote = RemoteIoVec { base: address as usize, len: bytes.len() };
    process_vm_writev(Pid::from_raw(thread.cast_signed()), &[IoSlice::new(bytes)], &[remote])
        .map_err(converted)
}

/// Unlike [`write`], this file also writes to code. The process gets a private copy of each page that changes.
pub fn open(thread: u32) -> std::io::Result<std::fs::File> {
    std::fs::File::options().read(true).write(true).open(format!("/proc/{thread}/mem"))
}

pub fn read<const LENGTH: usize>(thread: u32, address: u64) -> Result<[u8; LENGTH]> {
    let mut bytes = [0; LENGTH];
    let remote = RemoteIoVec { base: address as usize, len: LENGTH };
    let caller = Pid::from_raw(thread.cast_signed());
    let count = process_vm_readv(caller, &mut [IoSliceMut::new(&mut bytes)], &[remote]).map_err(converted)?;
    if count == LENGTH { Ok(bytes) } else { Err(Errno::FAULT) }
}

/// Reads a structure of two words, such as an `iovec` or a `timespec`.
pub fn read_pair(thread: u32, address: u64) -> Result<[u64; 2]> {
    let bytes = read::<16>(thread, address)?;
    let (words, _) = bytes.as_chunks();
    Ok([words[0], words[1]].map(u64::from_ne_bytes))
}

/// Returns an entry of the vector that the kernel gave the process's program at its start.
pub fn auxiliary_value(thread: u32, kind: u64) -> std::io::Result<Option<u64>> {
    let bytes = std::fs::read(format!("/proc/{thread}/auxv"))?;
    let (words, _) = bytes.as_chunks();
    let entry = words.chunks_exact(2).find(|entry| u64::from_ne_bytes(entry[0]) == kind);
    Ok(entry.map(|entry| u64::from_ne_bytes(entry[1])))
}

/// Returns the addresses that a line of `/proc/PID/maps` is about.
pub fn range_of(line: &str) -> Option<std::ops::Range<u64>> {
    let (start, end) = line.split(' ').next()?.split_once('-')?;
    Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
}

/// Returns a field of `/proc/PID/stat`, by the number that the kernel's manual gives it.
pub fn stat_field(stat: &str, number: usize) -> Option<u64> {
    // The second field is the program's name, which may hold anything.
    stat.rsplit_once(") ")?.1.split(' ').nth(number - 3)?.trim_end().parse().ok()
}

/// Returns a line of `/proc/PID/status`, without its label.
pub fn status_field<'s>(status: &'s str, label: &str) -> Option<&'s str> {
    status.lines().find_map(|line| line.strip_prefix(label)?.strip_prefix(':')).map(str::trim)
}

/// Reads a file of the thread's folder in `/proc`. A program's name need not be UTF-8.
pub fn read_proc(thread: u32, name: &str) -> Option<String> {
    let bytes = std::fs::read(format!("/proc/{thread}/{name}")).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

fn exchange_lock_limit(process: u32, new: Option<&libc::rlimit>) -> Option<libc::rlimit> {
    let mut old = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    let new = new.map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: the call reads one limit unless that is null, and writes one.
    let result = unsafe { libc::prlimit(process.cast_signed(), libc::RLIMIT_LOCKS, new, &mut old) };
    (result == 0).then_some(old)
}

/// Returns the process's soft limit on file locks.
pub fn lock_limit(process: u32) -> Option<u64> {
    Some(exchange_lock_limit(process, None)?.rlim_cur)
}

/// Returns `None` if the hard limit is lower, or the process is gone.
pub fn set_lock_limit(process: u32, value: u64) -> Option<()> {
    let old = exchange_lock_limit(process, None)?;
    exchange_lock_limit(process, Some(&libc::rlimit { rlim_cur: value, ..old })).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_programs_name_cannot_shift_the_fields_of_stat() {
        assert_eq!(stat_field("7 (a) S 1 (b) S 42 43\n", 4), Some(42));
        assert_eq!(stat_field("7 (a) S 42 43\n", 5), Some(43));
    }
}
