//! Selects and answers the system calls that a seed or a clock concerns, for one sandbox.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::libc;
use rustix::io::Errno;

use super::clock;
use super::layout::{self, Layout};
use super::lineage::{Lineage, NAMING_FLAGS};
use super::memory::{self, read_proc};
use super::random::{self, Stream, derive};
use super::shared::Determinism;
use super::waits::{self, Wait};
use crate::seccomp::{self, Answer, Call, Selector};

/// Every runtime makes this call as it starts, before it reads the clock or the kernel's random bytes. On x86-64 it
/// sets up thread-local storage. Elsewhere only Go needs to be seen, which counts the cores.
#[cfg(target_arch = "x86_64")]
const PROGRAM_START: Selector =
    Selector { number: libc::SYS_arch_prctl, only: Some((0, u32::MAX, 0x1002)), unless: None };
#[cfg(not(target_arch = "x86_64"))]
const PROGRAM_START: Selector = Selector { number: libc::SYS_sched_getaffinity, only: None, unless: None };
/// glibc and musl make one of these calls first in a new process, and so before it has children or exits.
const BIRTHS: [i64; 2] = [libc::SYS_set_robust_list, libc::SYS_set_tid_address];
const READS: [i64; 2] = [libc::SYS_read, libc::SYS_pread64];
const VECTOR_READS: [i64; 3] = [libc::SYS_readv, libc::SYS_preadv, libc::SYS_preadv2];
/// The libc crate lacks this number on some architectures.
const SENDFILE: i64 = if cfg!(target_arch = "x86_64") { 40 } else { 71 };
const MAP_DROPPABLE: u32 = 8;
const UNREADABLE: &str = "keeps others out of its memory";

/// Takes away the randomness that no intercepted call would show. The init calls this.
pub fn prepare_for_seed() -> io::Result<()> {
    // The vDSO's `getrandom` keeps its state in such memory. Without it, glibc and Go make the system call.
    let is_droppable = Some((3, libc::MAP_TYPE as u32, MAP_DROPPABLE));
    seccomp::refuse(&[Selector { number: libc::SYS_mmap, only: is_droppable, unless: None }], Errno::INVAL)?;
    layout::disable_randomization()
}

/// Selects the calls to intercept in a sandbox that has a seed, a clock or both.
pub fn selectors(has_seed: bool, has_clock: bool) -> Vec<Selector> {
    let mut selectors = vec![PROGRAM_START, seccomp::START_OF_32_BITS.into()];
    if has_clock {
        let is_absolute = Some((1, libc::TFD_TIMER_ABSTIME as u32, libc::TFD_TIMER_ABSTIME as u32));
        selectors.push(Selector { number: libc::SYS_timerfd_settime, only: is_absolute, unless: None });
        selectors.extend(clock::selectors().into_iter().chain(waits::selectors()));
    }
    if has_seed {
        let others = [libc::SYS_getrandom, libc::SYS_splice, SENDFILE];
        let numbers = BIRTHS.into_iter().chain(READS).chain(VECTOR_READS).chain(others);
        selectors.extend(numbers.map(Selector::from));
        selectors.push(Selector { number: libc::SYS_brk, only: Some((0, u32::MAX, 0)), unless: None });
    }
    selectors
}

pub struct Interceptor {
    shared: Arc<Determinism>,
    lineage: Lineage,
    layout: Layout,
    waits: Vec<Wait>,
    last_tick: Instant,
}

impl Interceptor {
    pub fn new(shared: Arc<Determinism>, launcher: u32) -> Self {
        let lineage = Lineage::new(launcher);
        Self { shared, lineage, layout: Layout::default(), waits: Vec::new(), last_tick: Instant::now() }
    }

    /// Answers a call, now or from a later [`Self::tick`]. One that concerns neither seed nor clock is handed back.
    pub fn serve(&mut self, listener: BorrowedFd, call: Call) -> Option<Call> {
        let thread = call.thread;
        let [first, second, third, ..] = call.arguments;
        let answer = match call.number {
            number if READS.contains(&number) => random::is_random_device(thread, first)
                .then(|| self.fill(thread, &[[second, third]]))
                .flatten(),
            number if VECTOR_READS.contains(&number) => random::is_random_device(thread, first)
                .then(|| self.fill(thread, &random::buffers(thread, second, third).ok()?))
                .flatten(),
            // Programs then fall back to `read`, as they must on kernels whose devices cannot be spliced.
            libc::SYS_splice => random::is_random_device(thread, first).then_some(Err(Errno::INVAL)),
            SENDFILE => random::is_random_device(thread, second).then_some(Err(Errno::INVAL)),
            libc::SYS_getrandom => self.get_random(&call),
            libc::SYS_brk => self.find_heap(&call),
            seccomp::START_OF_32_BITS => {
                self.note_escape(thread, "is a 32-bit program");
                None
            }
            libc::SYS_timerfd_settime => self.set_timer(&call),
            number if number == PROGRAM_START.number => self.start_program(thread),
            number if BIRTHS.contains(&number) => self.lineage.process_of(thread).and(None),
            number if clock::READINGS.contains(&number) => {
                self.shared.clock.as_ref().and_then(|clock| clock.tell(&call))
            }
            libc::SYS_futex | libc::SYS_clock_nanosleep => match Wait::of(call) {
                Some(wait) => {
                    self.waits.push(wait);
                    return None;
                }
                None => None,
            },
            _ => return Some(call),
        };
        seccomp::respond(listener, &call, answer);
        None
    }

    /// Ends the waits that are over. Returns how soon it must be called again, if any is left.
    pub fn tick(&mut self, listener: BorrowedFd) -> Option<Duration> {
        let clock = self.shared.clock.as_ref().filter(|_| !self.waits.is_empty())?;
        if self.last_tick.elapsed() >= waits::TICK {
            let now = clock.now();
            self.waits.retain_mut(|wait| {
                wait.result(now).map(|result| seccomp::respond(listener, &wait.call, Some(result))).is_none()
            });
            self.last_tick = Instant::now();
        }
        Some(waits::TICK)
    }

    fn note_escape(&self, thread: u32, cause: &str) {
        if let Some(name) = read_proc(thread, "comm").filter(|_| !self.lineage.is_init(thread)) {
            self.shared.note_escape(name.trim_end(), cause);
        }
    }

    fn get_random(&mut self, call: &Call) -> Answer {
        match call.arguments {
            [0, 0, NAMING_FLAGS, name, ..] => self.lineage.rename(call.thread, name).map(|()| Ok(0)),
            [address, length, flags, ..] if random::are_valid_flags(flags as u32) => {
                self.fill(call.thread, &[[address, length]])
            }
            _ => None,
        }
    }

    fn fill(&mut self, thread: u32, buffers: &[[u64; 2]]) -> Answer {
        let seed = self.shared.seed?;
        let program = std::fs::read_link(format!("/proc/{thread}/exe")).unwrap_or_default();
        let program = program.file_name().unwrap_or_default();
        let filled = self.lineage.process_of(thread).map(|process| {
            let drawn = process.drawn.entry(program.into()).or_default();
            Stream::new(seed, process.name, program, drawn).fill(thread, buffers)
        });
        if matches!(filled, None | Some(Err(Errno::PERM))) {
            self.note_escape(thread, UNREADABLE);
            return None;
        }
        filled
    }

    /// Returns a number that follows from the seed, the thread's process and the purpose.
    fn draw(&mut self, thread: u32, purpose: &str) -> Option<u64> {
        let seed = self.shared.seed?;
        // No program's name has a slash, so this is the key of no stream.
        Some(derive(&[seed.into(), self.lineage.process_of(thread)?.name], format!("/{purpose}").as_bytes()))
    }

    fn find_heap(&mut self, call: &Call) -> Answer {
        // The filter sees only the lower half of the argument.
        let random = self.draw(call.thread, "layout").filter(|_| call.arguments[0] == 0)?;
        self.layout.find_heap(call, random).map(|address| Ok(address.cast_signed()))
    }

    fn start_program(&mut self, thread: u32) -> Answer {
        let has_clock = self.shared.clock.as_ref().is_none_or(|clock| clock.install(thread).is_ok());
        let has_seed = self.draw(thread, "start").is_none_or(|random| {
            // Go takes the order of its maps from these bytes, and C its stack protector.
            let bytes = [random, derive(&[random], b"")].map(u64::to_le_bytes).concat();
            let address = memory::auxiliary_value(thread, libc::AT_RANDOM).ok().flatten();
            address.is_some_and(|address| memory::write(thread, address, &bytes).is_ok())
        });
        if !(has_clock && has_seed) {
            self.note_escape(thread, UNREADABLE);
        }
        None
    }

    fn set_timer(&self, call: &Call) -> Answer {
        let details = read_proc(call.thread, &format!("fdinfo/{}", call.arguments[0] as i32))?;
        if memory::status_field(&details, "clockid")?.parse() == Ok(libc::CLOCK_REALTIME) {
            self.note_escape(call.thread, "sets a timer for a time of day, which follows the real clock");
        }
        None
    }
}
