//! Spaces out the requests to a server that limits their rate.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use url::Url;

use crate::{Patience, Setback, Waiter, pause};

/// The gap between requests to a server that is known to limit them, or that has just shown so.
const GAP: Duration = Duration::from_millis(200);
const WIDEST_GAP: Duration = Duration::from_secs(4);
/// Each request narrows a widened gap by this factor.
const RECOVERY: f64 = 0.97;

#[derive(Default)]
struct Pace {
    least_gap: Duration,
    gap: Duration,
    /// No request starts before this moment.
    next: Option<Instant>,
    /// Whether the gap has been widened since the last request started.
    is_widened: bool,
    has_answered: bool,
}

impl Pace {
    /// Takes the turn, or else returns how long it is until the next.
    fn take_turn(&mut self, now: Instant) -> Result<(), Duration> {
        if let Some(next) = self.next.filter(|next| *next > now) {
            return Err(next - now);
        }
        self.gap = self.gap.mul_f64(RECOVERY).max(self.least_gap);
        self.next = Some(now + self.gap);
        self.is_widened = false;
        Ok(())
    }

    fn slow_down(&mut self, now: Instant, wait: Duration) {
        // The requests that were under way are refused together, and count as one.
        if !std::mem::replace(&mut self.is_widened, true) {
            self.gap = (self.gap * 2).clamp(GAP, WIDEST_GAP);
        }
        self.next = self.next.max(Some(now + wait));
    }
}

fn with_pace<T>(url: &Url, work: impl FnOnce(&mut Pace) -> T) -> T {
    static PACES: Mutex<BTreeMap<String, Pace>> = Mutex::new(BTreeMap::new());
    let mut paces = PACES.lock().unwrap_or_else(PoisonError::into_inner);
    work(paces.entry(url.origin().ascii_serialization()).or_default())
}

/// Spaces out the requests to this address's server from the start.
pub fn expect_limit(url: &Url) {
    with_pace(url, |pace| pace.least_gap = GAP);
}

/// Waits until a request may go to this address's server, or the user interrupts.
pub fn await_turn(url: &Url, waiter: &dyn Waiter) {
    while let Err(wait) = with_pace(url, |pace| pace.take_turn(Instant::now())) {
        pause(wait, waiter);
        if waiter.is_interrupted() {
            return;
        }
    }
}

/// Notes that this address's server has answered a request.
pub fn note_answer(url: &Url) {
    with_pace(url, |pace| pace.has_answered = true);
}

/// Holds back all requests to this address's server, if the setback says that there were too many. Returns the setback
/// to act on.
pub fn note(url: &Url, setback: Setback) -> Setback {
    if let Setback::Busy { status: 429, retry_after } = setback {
        // A request that is told to wait beyond the patience fails. The others then must not wait either.
        let wait = retry_after.filter(|wait| *wait < Patience::usual().0).unwrap_or_default();
        with_pace(url, |pace| pace.slow_down(Instant::now(), wait));
    }
    // The address of a server that has answered is right. It is restarting, or limits rates by dropping connections.
    let is_passing = setback == Setback::Unreachable && with_pace(url, |pace| pace.has_answered);
    if is_passing { Setback::Broken } else { setback }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_that_has_answered_is_waited_for_when_it_takes_no_connection() {
        let known = "http://mirror.test/a".parse().unwrap();
        note_answer(&"http://mirror.test/b".parse().unwrap());
        assert_eq!(note(&known, Setback::Unreachable), Setback::Broken);
        let other = "http://mirror.test:81/a".parse().unwrap();
        assert_eq!(note(&other, Setback::Unreachable), Setback::Unreachable);
    }

    #[test]
    fn only_a_server_with_a_limit_is_paced() {
        let now = Instant::now();
        let mut free = Pace::default();
        assert_eq!([free.take_turn(now), free.take_turn(now)], [Ok(()); 2]);
        let mut limited = Pace { least_gap: GAP, ..Pace::default() };
        assert_eq!([now, now, now + GAP].map(|time| limited.take_turn(time)), [Ok(()), Err(GAP), Ok(())]);
    }

    #[test]
    fn refusals_hold_every_request_back_and_widen_the_gap_once_until_it_recovers() {
        let mut now = Instant::now();
        let wait = Duration::from_secs(5);
        let mut pace = Pace { least_gap: GAP, ..Pace::default() };
        pace.take_turn(now).unwrap();
        pace.slow_down(now, wait);
        pace.slow_down(now, Duration::ZERO);
        assert_eq!(pace.take_turn(now), Err(wait));
        assert_eq!(pace.gap, GAP * 2);
        for _ in 0..30 {
            now += wait;
            pace.take_turn(now).unwrap();
        }
        assert_eq!(pace.gap, GAP);
    }
}
