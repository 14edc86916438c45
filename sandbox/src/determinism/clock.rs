//! A wall clock that starts at a chosen time, and runs at the usual speed.

use std::io;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use nix::libc;

use super::memory;
use super::vdso::{PASSWORD, Patch};
use crate::seccomp::{Answer, Call, Selector};

#[cfg(target_arch = "x86_64")]
const TIME: i64 = libc::SYS_time;
/// Other architectures have no such call.
#[cfg(not(target_arch = "x86_64"))]
const TIME: i64 = -1;
/// The system calls that tell the time.
pub const READINGS: [i64; 3] = [libc::SYS_clock_gettime, libc::SYS_gettimeofday, TIME];

#[derive(Debug)]
pub struct Clock {
    /// In seconds since 1970.
    start: i64,
    /// How many seconds it is ahead of the real clock. This is fixed by the first program, since fetching layers before
    /// that may take long.
    offset: OnceLock<i64>,
    patch: Patch,
}

/// Selects the calls of programs that do not use the vDSO.
pub fn selectors() -> [Selector; 3] {
    READINGS.map(|number| Selector {
        number,
        only: (number == libc::SYS_clock_gettime).then_some((0, u32::MAX, libc::CLOCK_REALTIME as u32)),
        unless: Some((5, PASSWORD)),
    })
}

fn real_time() -> Duration {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

impl Clock {
    pub fn new(start: i64) -> io::Result<Self> {
        Ok(Self { start, offset: OnceLock::new(), patch: Patch::new()? })
    }

    fn offset(&self) -> i64 {
        *self.offset.get_or_init(|| self.start - real_time().as_secs().cast_signed())
    }

    /// Returns the time that programs see, since 1970.
    pub fn now(&self) -> Duration {
        let offset = self.offset();
        let real = real_time();
        Duration::new(real.as_secs().saturating_add_signed(offset), real.subsec_nanos())
    }

    /// Sets the clock of a process that has just started its program.
    pub fn install(&self, thread: u32) -> io::Result<()> {
        self.patch.apply(thread, self.offset())
    }

    /// Answers one of [`READINGS`].
    pub fn tell(&self, call: &Call) -> Answer {
        let now = self.now();
        let [first, second, ..] = call.arguments;
        let write = |address: u64, words: &[u64]| {
            let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
            if address == 0 { Ok(0) } else { memory::write(call.thread, address, &bytes).map(|_| 0) }
        };
        Some(match call.number {
            libc::SYS_clock_gettime if second == 0 => return None,
            libc::SYS_clock_gettime => write(second, &[now.as_secs(), now.subsec_nanos().into()]),
            // The second structure is the kernel's time zone, which is UTC.
            libc::SYS_gettimeofday => {
                write(first, &[now.as_secs(), now.subsec_micros().into()]).and(write(second, &[0]))
            }
            _ => write(first, &[now.as_secs()]).and(Ok(now.as_secs().cast_signed())),
        })
    }
}
