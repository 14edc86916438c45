//! The one policy by which a request is sent again.

use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use crate::Setback;

const USUAL_LIMIT: Duration = Duration::from_secs(180);
/// A server that takes no connection is most likely wrong or out of reach, and the user should soon hear so.
const LIMIT_IF_UNREACHABLE: Duration = Duration::from_secs(2);
const LONGEST_SILENCE: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A shorter pause goes unmentioned.
const SHOWN_PAUSE: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

struct Settings {
    limit: Option<Duration>,
    show: fn(&str),
}

static SETTINGS: OnceLock<Settings> = OnceLock::new();

/// Sets the user's limit for [`Patience::usual`], and how a wait is shown by default. Only the first call counts.
pub fn configure(limit: Option<Duration>, show: fn(&str)) {
    SETTINGS.get_or_init(|| Settings { limit, show });
}

/// Whoever waits for a request. A function that tells whether the user has interrupted is one.
pub trait Waiter {
    fn is_interrupted(&self) -> bool;

    /// Tells the user of a wait.
    fn show(&self, text: &str) {
        if let Some(settings) = SETTINGS.get() {
            (settings.show)(text);
        }
    }
}

impl<F: Fn() -> bool> Waiter for F {
    fn is_interrupted(&self) -> bool {
        self()
    }
}

/// Sleeps until the time is over or the user interrupts.
pub fn pause(duration: Duration, waiter: &dyn Waiter) {
    let start = Instant::now();
    while let Some(rest) = duration.checked_sub(start.elapsed()).filter(|_| !waiter.is_interrupted()) {
        std::thread::sleep(rest.min(POLL_INTERVAL));
    }
}

/// For how long after its first failure a request is sent again.
#[derive(Debug, Clone, Copy)]
pub struct Patience(pub Duration);

impl Patience {
    pub fn usual() -> Self {
        Self(SETTINGS.get().and_then(|settings| settings.limit).unwrap_or(USUAL_LIMIT))
    }

    /// Returns for how long a server may send nothing before its connection counts as broken.
    pub fn silence(self) -> Duration {
        self.0.min(LONGEST_SILENCE)
    }

    /// Calls `attempt` until it succeeds, `judge` finds no setback in its error, the patience ends, or the user
    /// interrupts. `server` is what the user is told that the wait is for.
    pub fn retry<T, E>(
        self,
        server: &str,
        waiter: &dyn Waiter,
        judge: impl Fn(&E) -> Option<Setback>,
        mut attempt: impl FnMut() -> Result<T, E>,
    ) -> Result<T, E> {
        let mut first_failure = None;
        let mut failures = 0;
        loop {
            let error = match attempt() {
                Err(error) => error,
                done => return done,
            };
            let Some(setback) = judge(&error) else { return Err(error) };
            let spent = first_failure.get_or_insert_with(Instant::now).elapsed();
            let Some(wait) = self.next_pause(setback, failures, spent, fastrand::f64()) else {
                return Err(error);
            };
            failures += 1;
            tracing::debug!(?setback, ?wait, "retrying after a network error");
            if wait >= SHOWN_PAUSE && is_news(server, wait) {
                waiter.show(&format!("{}. Trying again in {} s", describe(setback, server), wait.as_secs()));
            }
            pause(wait, waiter);
            if waiter.is_interrupted() {
                return Err(error);
            }
        }
    }

    /// Returns `None` if the pause would outlast the patience. `chance` lies between 0 and 1, and keeps requests that
    /// failed together from coming back together.
    fn next_pause(self, setback: Setback, failures: u32, spent: Duration, chance: f64) -> Option<Duration> {
        let doubled = FIRST_PAUSE.saturating_mul(2u32.saturating_pow(failures)).min(LONGEST_PAUSE);
        let wait =
            doubled.mul_f64(0.5 + chance / 2.0).saturating_add(setback.retry_after().unwrap_or_default());
        let limit = if setback == Setback::Unreachable { self.0.min(LIMIT_IF_UNREACHABLE) } else { self.0 };
        (spent.saturating_add(wait) <= limit).then_some(wait)
    }
}

fn describe(setback: Setback, server: &str) -> String {
    match setback {
        Setback::Unreachable => format!("{server} cannot be reached"),
        Setback::Broken => format!("the connection to {server} broke"),
        Setback::Busy { status, .. } => format!("{server} answered with status {status}"),
    }
}

/// Whether the user has yet to be told of a wait for this server. Many requests often wait at once.
fn is_news(server: &str, wait: Duration) -> bool {
    static SHOWN: Mutex<Vec<(String, Instant)>> = Mutex::new(Vec::new());
    let mut shown = SHOWN.lock().unwrap_or_else(PoisonError::into_inner);
    shown.retain(|(_, until)| *until > Instant::now());
    let is_news = shown.iter().all(|(known, _)| known != server);
    shown.extend(is_news.then(|| (server.into(), Instant::now() + wait)));
    is_news
}

#[cfg(test)]
mod tests {
    use super::*;

    fn millis(setback: Setback, failures: u32, spent: u64, chance: f64) -> Option<u128> {
        let wait = Patience(USUAL_LIMIT).next_pause(setback, failures, Duration::from_secs(spent), chance);
        wait.map(|wait| wait.as_millis())
    }

    #[test]
    fn pauses_double_up_to_a_ceiling_and_vary_by_half() {
        assert_eq!(
            [0, 1, 2, 99].map(|count| millis(Setback::Broken, count, 0, 1.0)),
            [200, 400, 800, 30_000].map(Some)
        );
        assert_eq!(millis(Setback::Broken, 2, 0, 0.0), Some(400));
    }

    #[test]
    fn the_servers_wait_is_kept_unless_it_outlasts_the_patience() {
        let busy = |seconds| Setback::Busy { status: 429, retry_after: Some(Duration::from_secs(seconds)) };
        assert_eq!(millis(busy(60), 0, 100, 0.0), Some(60_100));
        assert_eq!(millis(busy(60), 0, 120, 0.0), None);
        assert_eq!(millis(busy(u64::MAX), 0, 1, 1.0), None);
    }

    #[test]
    fn a_server_that_takes_no_connection_is_soon_given_up() {
        assert_eq!([1, 2].map(|spent| millis(Setback::Unreachable, 0, spent, 1.0)), [Some(200), None]);
    }

    #[test]
    fn an_interruption_or_a_lasting_fault_ends_the_attempts() {
        for (is_interrupted, setback) in [(true, Some(Setback::Broken)), (false, None)] {
            let mut attempts = 0;
            let fail = || {
                attempts += 1;
                Err::<(), _>(attempts)
            };
            assert_eq!(Patience(USUAL_LIMIT).retry("a", &|| is_interrupted, |_| setback, fail), Err(1));
        }
    }
}
