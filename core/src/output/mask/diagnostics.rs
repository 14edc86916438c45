//! Keeps secrets out of the diagnostic log.
//!
//! No span or event is given a secret on purpose. A step may still put one where any text can stand, such as the
//! path of a request. So every line of the log also goes through a masker that knows the secrets of all jobs.

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::Masker;

/// The secrets of this process. Nothing is collected while there is no log.
static SECRETS: Mutex<Option<Masker>> = Mutex::new(None);

fn secrets() -> MutexGuard<'static, Option<Masker>> {
    SECRETS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts to collect secrets. Call it before any is read.
pub fn begin() {
    secrets().get_or_insert_default();
}

/// Hides `secret` in all later lines of the log.
pub fn hide(secret: &str) {
    if let Some(masker) = &mut *secrets() {
        masker.add_forms(secret);
    }
}

pub fn mask(line: &str) -> String {
    secrets().as_ref().map_or_else(|| line.into(), |masker| masker.mask(line))
}
