//! Waits that end at a time of day, as those of `pthread_cond_timedwait` and `sem_timedwait` do.
//!
//! The kernel would compare such a deadline with the real clock, and so return at once or never. The supervisor keeps
//! the call waiting instead, and looks at it every [`TICK`].

use std::time::{Duration, Instant};

use nix::libc;
use rustix::io::{Errno, Result};

use super::memory::{self, read_proc, status_field};
use crate::seccomp::{Call, Selector};

pub const TICK: Duration = Duration::from_millis(1);
/// How often a thread's signals are looked at, which cannot interrupt it while it waits here.
const SIGNAL_TICK: Duration = Duration::from_millis(20);

pub fn selectors() -> [Selector; 2] {
    let operation = (libc::FUTEX_WAIT_BITSET | libc::FUTEX_CLOCK_REALTIME) as u32;
    let realtime = libc::CLOCK_REALTIME as u32;
    [
        Selector {
            number: libc::SYS_futex,
            only: Some((1, !(libc::FUTEX_PRIVATE_FLAG as u32), operation)),
            unless: Some((3, 0)),
        },
        Selector {
            number: libc::SYS_clock_nanosleep,
            only: Some((0, u32::MAX, realtime)),
            unless: Some((1, 0)),
        },
    ]
}

pub struct Wait {
    pub call: Call,
    deadline: Duration,
    signals_seen: Instant,
}

impl Wait {
    /// Returns `None` for a call that the kernel can make itself: one without a deadline, or one that it will refuse.
    pub fn of(call: Call) -> Option<Self> {
        let [_, flags, of_sleep, of_futex, ..] = call.arguments;
        let address = match call.number {
            libc::SYS_futex => of_futex,
            _ => (flags as i32 & libc::TIMER_ABSTIME != 0).then_some(of_sleep)?,
        };
        let [seconds, nanoseconds] = memory::read_pair(call.thread, address).ok()?;
        let is_valid = seconds.cast_signed() >= 0 && nanoseconds < 1_000_000_000;
        let deadline = is_valid.then(|| Duration::new(seconds, nanoseconds as u32))?;
        Some(Self { call, deadline, signals_seen: Instant::now() })
    }

    /// Returns the call's result, once it has one.
    pub fn result(&mut self, now: Duration) -> Option<Result<i64>> {
        let is_futex = self.call.number == libc::SYS_futex;
        let [address, _, expected, ..] = self.call.arguments;
        if is_futex {
            match memory::read(self.call.thread, address).map(u32::from_ne_bytes) {
                Ok(value) if value == expected as u32 => {}
                changed => return Some(changed.and(Ok(0))),
            }
        }
        if now >= self.deadline {
            return Some(if is_futex { Err(Errno::TIMEDOUT) } else { Ok(0) });
        } else if self.signals_seen.elapsed() < SIGNAL_TICK {
            return None;
        }
        self.signals_seen = Instant::now();
        if read_proc(self.call.thread, "status").is_none_or(|status| has_signal(&status)) {
            return Some(Err(Errno::INTR));
        }
        // A wake that left the futex's value alone has gone unseen. A futex may wake for no reason, so it does now.
        is_futex.then_some(Ok(0))
    }
}

fn has_signal(status: &str) -> bool {
    let set =
        |label| status_field(status, label).and_then(|set| u64::from_str_radix(set, 16).ok()).unwrap_or(0);
    (set("SigPnd") | set("ShdPnd")) & !set("SigBlk") != 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_blocked_signal_interrupts_nothing() {
        assert!(has_signal("SigPnd:\t0000\nShdPnd:\t0002\nSigBlk:\t0004\n"));
        assert!(!has_signal("SigPnd:\t0004\nShdPnd:\t0000\nSigBlk:\t0004\n"));
    }
}
