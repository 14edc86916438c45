//! Applies the policy for requests to work that an observer watches.

use repro_net::{Patience, Waiter};

use crate::{Error, Observer, Progress, Result};

/// Shows waits among an observer's progress.
pub struct Watched<'a>(pub &'a dyn Observer);

impl Waiter for Watched<'_> {
    fn is_interrupted(&self) -> bool {
        self.0.is_interrupted()
    }

    fn show(&self, text: &str) {
        self.0.progress(Progress::Note(text.into()));
    }
}

impl Watched<'_> {
    /// Calls `work` again while it fails with a fault of `server` that may pass.
    pub fn retry<T>(&self, server: &str, mut work: impl FnMut() -> Result<T>) -> Result<T> {
        let judge = |error: &Error| match error {
            Error::Download { cause, .. } | Error::Image { cause, .. } => cause.setback(),
            _ => None,
        };
        let attempt = || if self.is_interrupted() { Err(Error::Interrupted) } else { work() };
        let result = Patience::usual().retry(server, self, judge, attempt);
        result.map_err(|error| if self.is_interrupted() { Error::Interrupted } else { error })
    }
}
