//! Turns SIGINT, SIGTERM and SIGHUP into an [`Interrupt`].

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use repro_core::{Interrupt, Result};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::io_error::cannot;
use crate::{failure, ui};

/// How long an abort may take to tidy up. After that the process just exits: its sandboxes die with
/// it, and the next run deletes their files.
const TIDY_UP: Duration = Duration::from_secs(5);

static INTERRUPT: LazyLock<Interrupt> = LazyLock::new(Interrupt::default);

/// Starts watching for signals, unless that is done already. The first Ctrl-C cancels. A second, or a request
/// to terminate, aborts.
pub fn watch() -> Result<&'static Interrupt> {
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    if IS_WATCHING.swap(true, Ordering::Relaxed) {
        return Ok(&INTERRUPT);
    }
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP]).map_err(cannot("watch for signals"))?;
    std::thread::spawn(move || {
        let mut signals = signals.forever();
        if signals.next() == Some(SIGINT) {
            INTERRUPT.cancel();
            // The note gets a thread of its own, because the terminal may be what is stuck.
            std::thread::spawn(|| ui::note("cancelling: press Ctrl-C again to end everything at once"));
            signals.next();
        }
        INTERRUPT.abort();
        std::thread::sleep(TIDY_UP);
        signal_hook::low_level::exit(failure::INTERRUPTED.into());
    });
    Ok(&INTERRUPT)
}
