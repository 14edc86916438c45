//! The bytes that a process gets from `getrandom` and from the random devices.
//!
//! The devices stay the real ones, so that every check of what they are passes. Their reads are answered here.

use std::os::unix::ffi::OsStrExt;

use nix::libc;
use repro_model::Digest;
use rustix::fs::{FileType, Stat, makedev};
use rustix::io::{Errno, Result};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::memory;

/// The kernel's limits on one read, and on the buffers of one `readv`.
const MAX_READ_BYTES: u64 = 0x7fff_f000;
const MAX_BUFFERS: u64 = 1024;
const CHUNK_BYTES: u64 = 64 << 10;

/// Hashes its arguments into a number. Recorded seeds depend on this, so it must never change.
pub fn derive(numbers: &[u64], text: &[u8]) -> u64 {
    let numbers = numbers.iter().flat_map(|number| number.to_le_bytes());
    let digest = Digest::of(numbers.chain(text.iter().copied()).collect::<Vec<u8>>());
    u64::from_le_bytes(digest.0.as_chunks().0[0])
}

/// The words of SplitMix64. The seed is no secret, so nothing stronger would help. Libraries keep no promise that
/// their generators stay the same, and a recorded seed needs that.
pub struct Stream<'p> {
    key: u64,
    drawn: &'p mut u64,
}

impl<'p> Stream<'p> {
    /// `program` is part of the key, so that it makes no difference which of our helpers ran in the process before.
    pub fn new(seed: u32, name: u64, program: &std::ffi::OsStr, drawn: &'p mut u64) -> Self {
        Self { key: derive(&[seed.into(), name], program.as_bytes()), drawn }
    }

    fn next_word(&mut self) -> u64 {
        *self.drawn += 1;
        let mut word = self.key.wrapping_add(self.drawn.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        word ^ (word >> 31)
    }

    fn bytes(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(length + 8);
        while bytes.len() < length {
            bytes.extend_from_slice(&self.next_word().to_le_bytes());
        }
        bytes.truncate(length);
        bytes
    }

    /// Fills the thread's buffers, each an address and a length. Returns how many bytes that took.
    pub fn fill(&mut self, thread: u32, buffers: &[[u64; 2]]) -> Result<i64> {
        let mut total = 0;
        for &[address, length] in buffers {
            let length = length.min(MAX_READ_BYTES - total);
            for offset in (0..length).step_by(CHUNK_BYTES as usize) {
                let bytes = self.bytes((length - offset).min(CHUNK_BYTES) as usize);
                match memory::write(thread, address.wrapping_add(offset), &bytes) {
                    Ok(count) if count == bytes.len() => total += count as u64,
                    Ok(count) => return Ok(total as i64 + count as i64),
                    Err(error) => return if total == 0 { Err(error) } else { Ok(total as i64) },
                }
            }
        }
        Ok(total as i64)
    }
}

/// Reads the list of buffers that `readv` takes.
pub fn buffers(thread: u32, address: u64, count: u64) -> Result<Vec<[u64; 2]>> {
    if count > MAX_BUFFERS {
        return Err(Errno::INVAL);
    }
    (0..count).map(|index| memory::read_pair(thread, address.wrapping_add(16 * index))).collect()
}

/// Whether the kernel would accept these flags of `getrandom`.
pub fn are_valid_flags(flags: u32) -> bool {
    let exclusive = libc::GRND_RANDOM | libc::GRND_INSECURE;
    flags & !(exclusive | libc::GRND_NONBLOCK) == 0 && flags & exclusive != exclusive
}

/// Whether the thread's descriptor is `/dev/random` or `/dev/urandom`, by whatever path it was opened.
pub fn is_random_device(thread: u32, descriptor: u64) -> bool {
    let descriptor = descriptor as i32;
    let found = match rustix::fs::stat(format!("/proc/{thread}/fd/{descriptor}")) {
        Err(Errno::ACCESS) => stat_of_copy(thread, descriptor),
        found => found.ok(),
    };
    found.is_some_and(|found| {
        FileType::from_raw_mode(found.st_mode) == FileType::CharacterDevice
            && [makedev(1, 8), makedev(1, 9)].contains(&found.st_rdev)
    })
}

/// `/proc` hides the descriptors of a process that has asked not to be dumped, as `ssh-agent` does.
fn stat_of_copy(thread: u32, descriptor: i32) -> Option<Stat> {
    let leader = memory::status_field(&memory::read_proc(thread, "status")?, "Tgid")?.parse().ok()?;
    let process = pidfd_open(Pid::from_raw(leader)?, PidfdFlags::empty()).ok()?;
    rustix::fs::fstat(pidfd_getfd(process, descriptor, PidfdGetfdFlags::empty()).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// If this fails, runs that earlier releases recorded no longer replay.
    #[test]
    fn the_bytes_of_a_seed_never_change() {
        let mut drawn = 0;
        assert_eq!(Stream { key: 0, drawn: &mut drawn }.next_word(), 0xe220_a839_7b1d_cdaf);
        assert_eq!(derive(&[1, 2], b"python3"), 0x6204_254f_48e9_b499);
    }

    #[test]
    fn a_stream_goes_on_where_it_stopped_and_a_bad_buffer_is_a_fault() {
        let own = std::process::id();
        let mut drawn = 0;
        let whole = Stream::new(7, 1, "a".as_ref(), &mut drawn).bytes(24);
        let mut parts = [0u8; 24];
        let address = parts.as_mut_ptr() as u64;
        drawn = 0;
        assert_eq!(Stream::new(7, 1, "a".as_ref(), &mut drawn).fill(own, &[[address, 8]]), Ok(8));
        let mut stream = Stream::new(7, 1, "a".as_ref(), &mut drawn);
        assert_eq!(stream.fill(own, &[[address + 8, 16], [0, 4]]), Ok(16));
        assert_eq!(std::hint::black_box(parts), whole[..]);
        assert_eq!(stream.fill(own, &[[0, 4]]), Err(Errno::FAULT));
    }
}
