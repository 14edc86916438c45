//! How the user stops a run.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

/// A request to stop, which another thread may make at any time. Clones share their state.
#[derive(Debug, Default, Clone)]
pub struct Interrupt {
    level: Arc<AtomicU8>,
    /// Interrupting the parent interrupts this one too.
    parent: Option<Arc<Self>>,
}

const CANCELLED: u8 = 1;
const ABORTED: u8 = 2;

impl Interrupt {
    /// Returns an interrupt that fires with this one, and can also be fired alone.
    pub fn child(&self) -> Self {
        Self { level: Arc::default(), parent: Some(self.clone().into()) }
    }

    fn level(&self) -> u8 {
        self.level.load(Ordering::Relaxed).max(self.parent.as_ref().map_or(0, |parent| parent.level()))
    }

    /// Cancels as GitHub does: `always()` steps and post steps still run.
    pub fn cancel(&self) {
        self.level.fetch_max(CANCELLED, Ordering::Relaxed);
    }

    /// Ends everything at once.
    pub fn abort(&self) {
        self.level.store(ABORTED, Ordering::Relaxed);
    }

    pub fn is_cancelled(&self) -> bool {
        self.level() >= CANCELLED
    }

    pub fn is_aborted(&self) -> bool {
        self.level() == ABORTED
    }
}
