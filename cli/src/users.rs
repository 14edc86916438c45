//! Gets this process the user's subordinate ids, for the commands that run sandboxes or delete what those left.

use std::io::PipeWriter;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::time::Duration;

use repro_cache::Store;
use repro_core::{Error, Result};
use repro_model::IdMap;
use repro_sandbox::NoRange;

use crate::settings;

/// The first argument with which the program deletes what a killed command left.
pub const SWEEP: &str = "__sweep";
/// The processes of a killed command's sandboxes are gone well within this time.
const DYING: Duration = Duration::from_millis(500);

static IDS: OnceLock<Result<IdMap, OneId>> = OnceLock::new();

/// Says why sandboxes have one id.
pub enum OneId {
    Chosen,
    Lacking(NoRange),
}

/// Returns the ids that [`take`] got, or why it got none. It is `None` before that.
pub fn outcome() -> Option<&'static Result<IdMap, OneId>> {
    IDS.get()
}

pub fn ids() -> Option<IdMap> {
    outcome()?.as_ref().ok().copied()
}

/// Takes the ids if the user has any. The process must have one thread. Keep the result until the command ends.
pub fn take() -> Result<Option<Janitor>> {
    let mut janitor = None;
    let mut take_range = || {
        let ids = repro_sandbox::find_ids()?;
        if !ids.is_of_root() {
            janitor = Some(Janitor::start()?);
        }
        repro_sandbox::take_ids(ids).map(|()| ids)
    };
    let taken = match std::env::var("REPRO_USERS").unwrap_or_default().trim().to_lowercase().as_str() {
        "" => take_range().map_err(OneId::Lacking),
        "one" => Err(OneId::Chosen),
        "range" => {
            Ok(take_range().map_err(|cause| Error::Machine(format!("REPRO_USERS=range, but {cause}")))?)
        }
        other => return Err(Error::input(format!("REPRO_USERS: `{other}` is neither `range` nor `one`"))),
    };
    IDS.set(taken).ok();
    Ok(janitor)
}

/// A process that waits for this one. If this one is killed, that one deletes its working space, whose folders may
/// belong to subordinate ids and so would resist `rm -rf`.
pub struct Janitor(PipeWriter);

impl Janitor {
    /// It starts before this process takes the ids, since `newuidmap` works only from outside.
    fn start() -> std::io::Result<Self> {
        let (reader, writer) = std::io::pipe()?;
        let mut child = Command::new("/bin/sh")
            .args(["-c", r#"read -r _ || exec "$0" "$1""#])
            .arg(std::env::current_exe()?)
            .arg(SWEEP)
            .process_group(0)
            .stdin(reader)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        // It outlives this process, so nothing waits for it.
        child.try_wait()?;
        Ok(Self(writer))
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        std::io::Write::write_all(&mut self.0, b"\n").ok();
    }
}

/// Does a [`Janitor`]'s work.
pub fn sweep() -> Result<()> {
    let taken = repro_sandbox::find_ids().and_then(repro_sandbox::take_ids);
    taken.map_err(|cause| Error::Machine(cause.to_string()))?;
    std::thread::sleep(DYING);
    Ok(Store::existing(&settings::home()?)?.sweep()?)
}
