//! The seed and the clock that all sandboxes of one job share.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::clock::Clock;
use super::lineage;
use super::random::derive;
use crate::Error;

/// A step is told of at most this many programs that were out of reach.
const MAX_ESCAPES: usize = 10;

#[derive(Debug)]
pub struct Determinism {
    pub(crate) seed: Option<u32>,
    pub(crate) clock: Option<Clock>,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// The position of the step that is running. There is none while the job's services start.
    step: Option<usize>,
    /// How many commands have been started under each name.
    started: HashMap<u64, u64>,
    escapes: BTreeSet<String>,
}

impl Determinism {
    /// Fails if this machine cannot enforce what is asked for.
    pub fn new(seed: Option<u32>, clock: Option<i64>) -> Result<Self, Error> {
        let check = || {
            if fs_err::read_to_string("/proc/sys/kernel/yama/ptrace_scope").is_ok_and(|it| it.trim() == "3") {
                return Err(io::Error::other("kernel.yama.ptrace_scope is 3"));
            }
            if seed.is_some() {
                lineage::check_support()?;
            }
            clock.map(Clock::new).transpose()
        };
        let clock = check().map_err(|cause| Error::NotDeterministic(cause.to_string()))?;
        Ok(Self { seed, clock, state: Mutex::default() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Commands are named after their step, so a job that starts at a later step gives them the same bytes.
    pub fn begin_step(&self, position: usize) {
        self.state().step = Some(position);
    }

    /// Returns the name that the current step's first command with this purpose has. There is none without a seed.
    pub fn first_name(&self, purpose: &str) -> Option<u64> {
        let step = self.state().step.map_or(0, |position| position as u64 + 1);
        self.seed.map(|_| derive(&[step], purpose.as_bytes()))
    }

    /// Returns the name of a command that is about to start.
    pub(crate) fn next_name(&self, purpose: &str) -> Option<u64> {
        let first = self.first_name(purpose)?;
        let mut state = self.state();
        let earlier = state.started.entry(first).and_modify(|count| *count += 1).or_default();
        Some(first.wrapping_add(*earlier))
    }

    /// Notes that the seed or the clock does not reach a program, and why.
    pub(super) fn note_escape(&self, program: &str, cause: &str) {
        let escapes = &mut self.state().escapes;
        if escapes.len() < MAX_ESCAPES {
            escapes.insert(format!("`{program}` {cause}"));
        }
    }

    /// Returns what has been noted since the last call.
    pub fn take_escapes(&self) -> BTreeSet<String> {
        std::mem::take(&mut self.state().escapes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_commands_name_depends_only_on_its_step_and_on_earlier_commands_like_it() {
        let whole = Determinism::new(Some(1), None).unwrap();
        let of_first_step = whole.next_name("a");
        whole.begin_step(3);
        whole.next_name("b");
        let names = [whole.next_name("a"), whole.next_name("a")];
        assert_eq!(BTreeSet::from([of_first_step, names[0], names[1]]).len(), 3);

        let resumed = Determinism::new(Some(1), None).unwrap();
        resumed.begin_step(3);
        assert_eq!(resumed.next_name("a"), names[0]);
        assert_eq!(resumed.first_name("a"), names[0]);
    }
}
