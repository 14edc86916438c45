//! Shows work while it happens: the events of a run, and progress bars.

mod board;
mod gauge;
mod live;
mod trials;
mod tries;

use std::io::{self, IsTerminal};

use indicatif::ProgressStyle;

pub use self::board::Board;
pub use self::gauge::Gauge;
pub use self::live::Live;
pub use self::trials::TrialLog;
pub use self::tries::Tries;
use crate::ui;

/// Whether progress can be redrawn in place on standard error. GitHub's runner keeps a log, even if it gives
/// its steps a terminal.
fn can_redraw() -> bool {
    io::stderr().is_terminal() && !ui::github::is_guarded()
}

fn style(has_size: bool) -> ProgressStyle {
    let template =
        if has_size { "{msg} [{bar:30}] {bytes}/{total_bytes}" } else { "{spinner} {msg} ({elapsed})" };
    ProgressStyle::with_template(template).expect("the template is valid").progress_chars("=> ")
}
