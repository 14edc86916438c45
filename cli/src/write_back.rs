//! Lists what a shell among kept files has changed in the project's files, and copies that to the working tree.

use dialoguer::Confirm;
use repro_core::Result;
use repro_runner::KeptShell;

use crate::ui::{self, BOLD, Out, paint, plain};

/// How many changed files are named.
const NAMED: usize = 40;

/// Without `is_wanted` it only lists the changes, and with `may_ask` asks. Returns whether one was refused.
pub fn settle(kept: &KeptShell, is_wanted: bool, may_ask: bool) -> Result<bool> {
    let changes = kept.changes()?;
    if changes.is_empty() {
        return Ok(false);
    }
    Out::Stderr.line(paint(BOLD, "Changed in the cell:"));
    for change in changes.iter().take(NAMED) {
        let mark = if change.is_deletion() { " (deleted)" } else { "" };
        Out::Stderr.line(plain(&format!("  {}{mark}", change.path.display())));
    }
    if changes.len() > NAMED {
        Out::Stderr.line(format!("  and {} more", changes.len() - NAMED));
    }
    let ask = || Confirm::new().with_prompt("Copy that to your working tree?").interact().unwrap_or(false);
    if !(is_wanted || may_ask && ask()) {
        ui::hint("the next run puts these back: with --write-back they would go to your working tree");
        return Ok(false);
    }
    let mut copied = 0;
    for change in &changes {
        match kept.write_back(change)? {
            Ok(()) => copied += 1,
            Err(cause) => ui::warning(&format!("{} is not copied, because {cause}", change.path.display())),
        }
    }
    Out::Stderr.line(format!("Copied {copied} of {} to your working tree", changes.len()));
    Ok(copied < changes.len())
}
